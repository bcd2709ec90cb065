//go:build linux && amd64

package proxy

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
)

// A request is the head of one, as the server will get it.
type request struct {
	method, target string
	fields         fields
	// protocol is what an HTTP/2 request asks to switch its stream to.
	protocol string
}

// malformed is the denial of what some server might take for another request than the
// proxy does. To repair it would be to send what the workload did not.
type malformed struct{ error }

func (m malformed) Unwrap() error { return m.error }

func (p *Proxy) malformed(to target, fault string) error {
	return malformed{p.deny("send a malformed request to "+to.String(), "servers could read it in more than one way: "+fault, "")}
}

func refusalStatus(err error) int {
	if _, ok := errors.AsType[malformed](err); ok {
		return http.StatusBadRequest
	}
	return http.StatusForbidden
}

// judge returns a denial unless the rules allow r, in every way that a server may read it.
func (p *Proxy) judge(r *request, to target) error {
	if fault := r.fault(); fault != "" {
		return p.malformed(to, fault)
	}
	sites, methods, targets := r.readings()
	if len(methods)+len(targets) > 8 {
		return p.malformed(to, "too many headers stand in for its method or its path")
	}
	var paths []string
	for _, target := range targets {
		path, site := splitTarget(target)
		paths, sites = append(paths, path), append(sites, site...)
	}
	for _, site := range sites {
		if host, port, hasPort := strings.Cut(site, ":"); manifest.FoldHost(host) != to.Host || hasPort && port != strconv.Itoa(int(to.Port)) {
			return p.deny(fmt.Sprintf("ask %s for the site %q", to, site), "the Host header, and any that stands in for it, must be the name that was connected to", "")
		}
	}
	upgrades := append(r.fields.list("Upgrade"), strings.Fields(r.protocol)...)
	credentialed := !to.rules[0].HostVisible && len(headersFor(p.headers, to.Host)) > 0
	for _, method := range methods {
		for _, path := range paths {
			tried := method + " " + to.String() + path
			permits := func(e manifest.Egress) bool { return e.Permits(method, path) }
			switch {
			case strings.EqualFold(method, http.MethodConnect) || path == "" || path == "*" && method != http.MethodOptions:
				return p.deny(tried, "a rule allows requests for paths, and no tunnel", "")
			case credentialed && (len(upgrades) > 0 || strings.EqualFold(method, http.MethodTrace)):
				return p.deny(tried, "TRACE or an upgrade could show the credential", "")
			case !slices.ContainsFunc(to.rules, permits):
				wanted := manifest.Egress{Host: to.Host, Port: to.Port, HostVisible: to.rules[0].HostVisible, Methods: []string{method}, Path: path}
				return p.deny(tried, "no rule allows that method and path", allowFlag(wanted))
			case slices.Contains(upgrades, "websocket") && !slices.ContainsFunc(to.rules, func(e manifest.Egress) bool { return len(e.Methods) == 0 && permits(e) }):
				return p.deny("open a WebSocket to "+to.String()+path, "a rule that lists methods allows none", "")
			}
		}
	}
	return nil
}

// framing lists the fields that say where a request goes and where it ends.
var framing = []string{"host", "content-length", "transfer-encoding"}

// foldName spells a field's name as CGI and its heirs understand it.
func foldName(name string) string { return strings.ReplaceAll(strings.ToLower(name), "_", "-") }

// fault says what, if anything, makes r malformed in any version of HTTP.
func (r *request) fault() string {
	_, lengthOK := r.fields.contentLength()
	switch {
	case !isToken(r.method) || r.target == "" || hasControl(r.target) || strings.ContainsAny(r.target, " \t"):
		return "its method or its path has a space or a control character"
	case !lengthOK || len(r.fields.values("Host")) > 1:
		return "it repeats Host or Content-Length, or its length is no plain number"
	case slices.ContainsFunc(r.fields.list("Connection"), func(name string) bool { return slices.Contains(framing, name) }):
		return "Connection names Host or the body's length"
	}
	for _, f := range r.fields {
		if !isToken(strings.TrimPrefix(f.name, ":")) || hasControl(f.value) {
			return "a header is folded, or has a character that none may have"
		} else if strings.Contains(f.name, "_") && slices.Contains(framing, foldName(f.name)) {
			return "a header looks like the body's length"
		}
	}
	return ""
}

// readings returns r's site, method and target, each with all that frameworks let stand in for it.
func (r *request) readings() (sites, methods, targets []string) {
	sites, methods, targets = append(r.fields.values(":authority"), r.fields.values("Host")...), []string{r.method}, []string{r.target}
	if sites == nil {
		sites = []string{""}
	}
	for _, f := range r.fields {
		switch foldName(f.name) {
		case "x-http-method-override", "x-http-method", "x-method-override":
			methods = append(methods, f.value)
		case "x-original-url", "x-rewrite-url":
			targets = append(targets, f.value)
		case "x-forwarded-host":
			sites = append(sites, f.value)
		case "forwarded":
			for pair := range strings.FieldsFuncSeq(f.value, func(r rune) bool { return r == ';' || r == ',' }) {
				if key, site, _ := strings.Cut(pair, "="); strings.EqualFold(strings.TrimSpace(key), "host") {
					sites = append(sites, strings.Trim(site, `" `))
				}
			}
		}
	}
	return sites, methods, targets
}

// splitTarget returns the path that rules judge, or "" if there is none, and the site
// if the target names one. Bytes beyond ASCII are escaped, as rules spell them.
func splitTarget(target string) (path string, site []string) {
	target, _, _ = strings.Cut(target, "?")
	if scheme, rest, ok := strings.Cut(target, "://"); ok && (strings.EqualFold(scheme, "http") || strings.EqualFold(scheme, "https")) {
		authority, below, _ := strings.Cut(rest, "/")
		target, site = "/"+below, []string{authority}
	}
	if target != "*" && !strings.HasPrefix(target, "/") {
		return "", site
	}
	var escaped []byte
	for _, b := range []byte(target) {
		if b > '~' || b <= ' ' {
			escaped = fmt.Appendf(escaped, "%%%02X", b)
		} else {
			escaped = append(escaped, b)
		}
	}
	return string(escaped), site
}

// judgeTrailers refuses those that would matter to the rules, since some servers add
// trailers to the headers.
func (p *Proxy) judgeTrailers(trailers fields, to target) error {
	r := &request{method: http.MethodGet, target: "/", fields: trailers}
	sites, methods, targets := r.readings()
	if r.fault() != "" || len(sites)+len(methods)+len(targets) > 3 ||
		slices.ContainsFunc(trailers, func(f field) bool { return !isToken(f.name) || slices.Contains(framing, foldName(f.name)) }) {
		return p.malformed(to, "a trailer is invalid, or names a site, method, path or length")
	}
	return nil
}
