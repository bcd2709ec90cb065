//go:build linux && amd64

package proxy

import (
	"encoding/base64"
	"net/netip"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// A Config is all that a Proxy is told.
type Config struct {
	// Rules include those of the package gate.
	Rules   []manifest.Egress
	Roots   [][]byte
	Headers []Header
	Gate    manifest.Packages
	// MaxUpstreams is how many connections the agent carries at once.
	MaxUpstreams int
	// Authority, with its key, signs the certificates that the workload is shown.
	Authority, AuthorityKey []byte
}

// A Header is a credential, ready to send.
type Header struct {
	Secret, Host, Name, Value string
	// Hide lists the forms of the value that must not come back in a response.
	Hide []string
}

// NewConfig runs in the agent. secrets holds the values of m's credentials.
func NewConfig(m *manifest.Manifest, secrets map[string][]byte) (c Config, err error) {
	c = Config{Rules: slices.Concat(m.Egress, m.Network.Packages.Hosts()), Roots: m.Network.Roots, Gate: m.Network.Packages}
	c.MaxUpstreams = wire.MaxUpstreams(m.Limits.Memory)
	for _, credential := range m.Network.Credentials {
		h, err := newHeader(credential, secrets[credential.Secret])
		if err != nil {
			return c, err
		}
		c.Headers = append(c.Headers, h)
	}
	if slices.ContainsFunc(c.Rules, func(e manifest.Egress) bool { return !e.HostVisible }) {
		c.Authority, c.AuthorityKey, err = newAuthority()
	}
	return c, err
}

func newHeader(c manifest.Credential, secret []byte) (Header, error) {
	value, err := c.Text(secret)
	if err != nil {
		return Header{}, err
	}
	h := Header{Secret: c.Secret, Host: c.Host, Name: c.Header, Hide: []string{value}}
	if strings.EqualFold(c.Scheme, "Basic") {
		user, password, _ := strings.Cut(value, ":")
		if password != "" {
			h.Hide = append(h.Hide, password)
		}
		// Some services take their key as the user. To hide a mere name would spoil responses.
		if user != "" && (password == "" || len(user) >= 16) {
			h.Hide = append(h.Hide, user)
		}
		value = base64.StdEncoding.EncodeToString([]byte(value))
		h.Hide = append(h.Hide, value)
	}
	for _, form := range h.Hide {
		if escaped := strings.ReplaceAll(form, "/", `\/`); escaped != form { // as some JSON has it
			h.Hide = append(h.Hide, escaped)
		}
	}
	h.Value = strings.TrimSpace(c.Scheme + " " + value)
	return h, nil
}

// SpoolFiles returns how many empty files the package gate needs.
func (c Config) SpoolFiles() int { return 4 * min(1, len(c.Gate.Hosts())) }

// Listeners returns where the workload's connections will arrive. Where it can, it
// leaves a port's other addresses to servers of the workload's own.
func (c Config) Listeners() []netip.AddrPort {
	var all []netip.AddrPort
	for _, e := range c.Rules {
		addr := netip.IPv6Unspecified()
		if !slices.ContainsFunc(c.Rules, func(other manifest.Egress) bool { return other.Port == e.Port && isBroad(other) }) {
			addr = fixedAddress(c.Rules, e.Host)
		}
		if at := netip.AddrPortFrom(addr, e.Port); !slices.Contains(all, at) {
			all = append(all, at)
		}
	}
	return all
}

func isBroad(e manifest.Egress) bool {
	prefix, ok := e.Range()
	return strings.HasPrefix(e.Host, "*.") || ok && (!prefix.IsSingleIP() || prefix.Addr().IsUnspecified())
}
