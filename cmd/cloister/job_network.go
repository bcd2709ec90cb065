package main

import (
	"bytes"
	"cmp"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"net/url"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
	"golang.org/x/net/http/httpproxy"

	"github.com/cloister/cloister/attest/activity"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/shared/smallfile"
	"github.com/cloister/cloister/cmd/cloister/internal/flagtext"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host"
)

// networkFlags say where a job may connect.
type networkFlags struct {
	allow, roots, credentials []string
	maxUpload, maxDownload    flagtext.Size
	packages                  packageFlags
}

func (f *networkFlags) add(flags *pflag.FlagSet) {
	flags.StringArrayVar(&f.allow, "allow", nil, "let the workload reach `HOST[:PORT]`, such as api.example.com, '*.example.com' or 'GET https://example.com:8443/v1'; only with tcp:// or http:// before it can the host read and answer")
	flags.Var(&f.maxUpload, "max-upload", "let all connections together send at most `SIZE`")
	flags.Var(&f.maxDownload, "max-download", "let all connections together receive at most `SIZE`")
	f.addUpstream(flags)
	f.packages.add(flags)
}

func (f *networkFlags) addUpstream(flags *pflag.FlagSet) {
	flags.StringArrayVar(&f.roots, "trust-root", nil, "have the agent trust the certificates in `FILE` for upstreams, besides the public roots")
	flags.StringArrayVar(&f.credentials, "credential", nil, "keep a secret from the workload, and send it as a header: `NAME=HOST[,header=H][,scheme=S]` (default: Authorization: Bearer)")
}

func (f *networkFlags) apply(job *launcher.Job) error {
	n := &job.Network
	n.MaxUpload, n.MaxDownload = int64(f.maxUpload), int64(f.maxDownload)
	var errs []error
	for _, text := range f.allow {
		rule, err := manifest.ParseEgress(text)
		if n.Allow = append(n.Allow, rule); err != nil && strings.Contains(text, "@") {
			errs = append(errs, errors.New("--allow takes no user's name or password: use --credential"))
		} else if err != nil {
			errs = append(errs, fmt.Errorf("--allow %q %w", text, err))
		}
	}
	for _, name := range f.roots {
		roots, err := readTrustRoots(name)
		if n.Roots = append(n.Roots, roots...); err != nil {
			errs = append(errs, fmt.Errorf("--trust-root: %w", err))
		}
	}
	for _, text := range f.credentials {
		c, err := parseCredential(text)
		n.Credentials, errs = append(n.Credentials, c), append(errs, err)
	}
	var err error
	n.Packages, err = f.packages.packages()
	return errors.Join(append(errs, err)...)
}

// parseCredential quotes nothing, since text may be a secret typed by mistake.
func parseCredential(text string) (c manifest.Credential, err error) {
	parts := strings.Split(text, ",")
	c.Secret, c.Host, _ = strings.Cut(parts[0], "=")
	ok := c.Secret != "" && strings.Contains(c.Host, ".") && !strings.ContainsAny(c.Host, "*:/@")
	for _, option := range parts[1:] {
		key, value, _ := strings.Cut(strings.TrimSpace(option), "=")
		field := map[string]*string{"header": &c.Header, "scheme": &c.Scheme}[key]
		if ok = ok && field != nil && value != ""; ok {
			*field = value
		}
	}
	if !ok {
		return c, errors.New("--credential: want a secret's name and one host, with no port, as in token=api.example.com or key=api.example.com,header=X-Api-Key")
	}
	return c, nil
}

// readTrustRoots reads PEM, in UTF-8 or UTF-16 and however it is indented, or DER.
func readTrustRoots(name string) (roots []*x509.Certificate, err error) {
	data, err := smallfile.Read(name, 1<<20)
	if err != nil {
		return nil, err
	}
	if roots, err := x509.ParseCertificates(data); err == nil && len(roots) > 0 {
		return roots, nil
	}
	text := smallfile.Text(data)
	lines := bytes.FieldsFunc(text, func(r rune) bool { return r == '\r' || r == '\n' })
	for i := range lines {
		lines[i] = bytes.Trim(lines[i], " \t\u00a0\ufeff")
	}
	text = bytes.Join(lines, []byte("\n"))
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		if block.Type != "CERTIFICATE" {
			continue
		}
		root, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return nil, fmt.Errorf("%s: certificate %d: %w", name, len(roots)+1, err)
		}
		roots = append(roots, root)
	}
	if len(roots) < bytes.Count(text, []byte("BEGIN CERTIFICATE-")) {
		return nil, fmt.Errorf("%s has a certificate that is damaged or cut short", name)
	} else if len(roots) == 0 {
		return nil, fmt.Errorf("%s holds no certificate in PEM or DER", name)
	}
	return roots, nil
}

// gatewayFlags say how a runner reaches what its jobs may connect to.
type gatewayFlags struct {
	maps  []string
	proxy string
}

func (f *gatewayFlags) add(flags *pflag.FlagSet) {
	flags.StringArrayVar(&f.maps, "allow-map", nil, "point an allowed name at another server: `NAME:PORT=ADDRESS:PORT`")
	flags.StringVar(&f.proxy, "upstream-proxy", "", "make workloads' connections through the HTTP proxy at `URL`, or \"none\" (default: $HTTPS_PROXY, except for $NO_PROXY)")
}

func (f *gatewayFlags) gateway() (host.Gateway, error) {
	g := host.Gateway{Map: make(map[string]string)}
	for _, text := range f.maps {
		from, to, _ := strings.Cut(text, "=")
		rule, err := manifest.ParseEgress(from)
		if err != nil {
			rule, err = manifest.ParseEgress("tcp://" + from) // only its destination counts
		}
		address, port, _ := net.SplitHostPort(to)
		if n, _ := strconv.ParseUint(port, 10, 32); err != nil || strings.ContainsAny(from, "/ ") || address == "" || n == 0 || n > 65535 {
			return g, fmt.Errorf("--allow-map %q: want NAME:PORT=ADDRESS:PORT, as in api.example.com:443=127.0.0.1:8443", text)
		}
		g.Map[rule.Destination()] = to
	}
	if f.proxy == "none" {
		return g, nil
	}
	// No error quotes the URL, which may hold a password.
	if u, err := url.Parse(f.proxy); f.proxy != "" && (err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "") {
		return g, errors.New("--upstream-proxy: want a URL such as http://proxy.example.com:3128")
	}
	config := httpproxy.FromEnvironment()
	config.HTTPSProxy = cmp.Or(f.proxy, config.HTTPSProxy)
	choose := config.ProxyFunc()
	g.Proxy = func(destination string) (*url.URL, error) {
		return choose(&url.URL{Scheme: "https", Host: destination})
	}
	return g, nil
}

// sayActivity tells a person what was denied.
func sayActivity(log activity.Log) {
	const shown = 10
	workload.Flush()
	for _, d := range log.Denials[:min(len(log.Denials), shown)] {
		// The text is the workload's, and must not pass for a line of ours.
		text := strings.ReplaceAll("denied: "+d.Tried+": "+d.Rule, "\n", `\n`)
		if d.Count > 1 {
			text += fmt.Sprintf(" (%d times)", d.Count)
		}
		if d.Flag != "" {
			text += "\n  to allow it: " + strings.ReplaceAll(d.Flag, "\n", `\n`)
		}
		if strings.Contains(d.Flag, "tcp://") || strings.Contains(d.Flag, "http://") {
			text += "\n  the host could then read and answer that traffic"
		}
		say(text)
	}
	if more := len(log.Denials) - shown; more > 0 {
		say(fmt.Sprintf("%d more denials are not shown: --report FILE lists them", more))
	}
	if log.Dropped > 0 {
		say(fmt.Sprintf("the activity log was full, and left out %d entries", log.Dropped))
	}
}
