package manifest

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// ParseEgress reads a rule as people type it:
//
//	[METHOD,... ][https://|http://|tcp://]HOST[:PORT][/PATH]
//
// https is verified by the agent, and the others are host-visible. Only a name
// on port 443, which is the default, may go without a scheme, and gets https.
func ParseEgress(text string) (Egress, error) {
	var e Egress
	words := strings.Fields(text)
	if len(words) == 0 {
		return e, errors.New("is empty")
	}
	e.Methods = strings.FieldsFunc(strings.ToUpper(strings.Join(words[:len(words)-1], ",")), func(r rune) bool { return r == ',' })
	slices.Sort(e.Methods)
	if e.Methods = slices.Compact(e.Methods); len(e.Methods) == 0 {
		e.Methods = nil
	}
	scheme, rest, hasScheme := strings.Cut(words[len(words)-1], "://")
	// A path may hold "://" too.
	if scheme = strings.ToLower(scheme); !hasScheme || strings.Contains(scheme, "/") {
		scheme, rest = "", words[len(words)-1]
	}
	port, err := e.readDestination(rest)
	if err != nil {
		return e, err
	}
	_, isRange := e.Range()
	if port == "" && (isRange || scheme == "tcp") {
		return e, errors.New("needs a port, as in tcp://10.0.0.0/8:5432 or tcp://[2001:db8::1]:22")
	}
	if scheme == "http" {
		port = cmp.Or(port, "80")
	}
	n, err := strconv.ParseUint(cmp.Or(port, "443"), 10, 16)
	if err != nil {
		return e, errors.New("needs a port from 1 to 65535")
	}
	e.Port = uint16(n)
	if scheme == "" && (isRange || e.Port != 443) {
		return e, e.missingScheme()
	}
	return e.withScheme(cmp.Or(scheme, "https"))
}

func (e Egress) withScheme(scheme string) (Egress, error) {
	switch {
	case scheme == "https":
		if e.Path == "/" {
			e.Path = ""
		}
	case scheme == "http":
		e.HostVisible, e.Path = true, cmp.Or(e.Path, "/")
	case scheme != "tcp":
		return e, errors.New("needs the scheme https, http or tcp")
	case e.Path != "" || e.Methods != nil:
		return e, errors.New("has a method or a path, and so needs https:// or http://")
	default:
		e.HostVisible = true
	}
	return e, e.Validate()
}

// readDestination sets Host and Path.
func (e *Egress) readDestination(text string) (port string, err error) {
	host := text
	if inside, ok := strings.CutPrefix(text, "["); ok {
		host, port, _ = strings.Cut(inside, "]")
		port = strings.TrimPrefix(port, ":")
	} else {
		// After an address, a slash starts the length of a range.
		before, after, hasPath := strings.Cut(text, "/")
		if _, err := netip.ParseAddr(before); err != nil && hasPath {
			host, e.Path = before, "/"+after
		}
		if strings.Count(host, ":") > 1 {
			return "", errors.New("needs brackets around an IPv6 address, and a port, as in tcp://[2001:db8::/32]:22")
		}
		host, port, _ = strings.Cut(host, ":")
	}
	e.Host = FoldHost(host)
	if prefix, ok := e.Range(); ok && prefix == prefix.Masked() && !strings.Contains(host, "%") {
		e.Host = spell(prefix)
	}
	return port, nil
}

// missingScheme names the rules that e may have been meant as. To guess https would
// leave a database's client waiting, and to guess another would show traffic to the host.
func (e Egress) missingScheme() error {
	var choices []string
	var problem error
	for _, c := range []struct{ scheme, meaning string }{
		{"https", "HTTPS, which the agent verifies"},
		{"http", "plain HTTP, which the host can read and answer"},
		{"tcp", "any protocol, which the host can read and answer"},
	} {
		if rule, err := e.withScheme(c.scheme); err == nil {
			choices = append(choices, fmt.Sprintf("%q for %s", rule, c.meaning))
		} else if problem == nil || e.Path == "" && e.Methods == nil {
			problem = err
		}
	}
	if len(choices) == 0 {
		return problem
	}
	return errors.New("needs a scheme: write " + strings.Join(choices, ", or "))
}

// String returns the shortest text that ParseEgress reads as e.
func (e Egress) String() string {
	var text string
	switch {
	case !e.IsHTTP():
		text = "tcp://" + e.Destination()
	case e.HostVisible:
		text = "http://" + strings.TrimSuffix(e.Destination(), ":80")
	case e.Port == 443:
		text = e.Host
	default:
		text = "https://" + e.Destination()
	}
	if e.Path != "/" {
		text += e.Path
	}
	return strings.TrimSpace(strings.Join(e.Methods, ",") + " " + text)
}
