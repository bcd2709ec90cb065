package manifest

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
)

// An Egress rule allows TCP connections to one port.
type Egress struct {
	// Host is a lower-case name, "*." and a name, an address or a CIDR range. The
	// star stands for exactly one label.
	Host string `json:"host"`
	Port uint16 `json:"port"`
	// HostVisible marks a rule whose traffic the host can read, because the
	// agent does not itself verify the upstream's TLS. Any other rule is for HTTPS.
	HostVisible bool `json:"host_visible,omitempty"`
	// Methods, if set, are the only HTTP methods allowed. They are sorted.
	Methods []string `json:"methods,omitempty"`
	// Path, if set, allows only itself and what lies below it. On a host-visible
	// rule it also means that the traffic must be plain HTTP.
	Path string `json:"path,omitempty"`
}

// IsHTTP reports whether the agent reads and judges each request.
func (e Egress) IsHTTP() bool { return !e.HostVisible || e.Path != "" }

// Destination returns HOST:PORT.
func (e Egress) Destination() string { return net.JoinHostPort(e.Host, strconv.Itoa(int(e.Port))) }

// Range returns the addresses of a rule that has no name.
func (e Egress) Range() (netip.Prefix, bool) {
	if addr, err := netip.ParseAddr(e.Host); err == nil {
		return netip.PrefixFrom(addr, addr.BitLen()), true
	}
	prefix, err := netip.ParsePrefix(e.Host)
	return prefix, err == nil
}

// Covers reports whether the rule's Host stands for host, a name or an address.
// Only the canonical spelling of either is ever covered.
func (e Egress) Covers(host string) bool {
	if prefix, ok := e.Range(); ok {
		addr, err := netip.ParseAddr(host)
		return err == nil && addr.String() == host && !addr.Is4In6() && prefix.Contains(addr)
	}
	_, parent, _ := strings.Cut(host, ".")
	return isName(host) && (e.Host == host || e.Host == "*."+parent)
}

// Match returns the rules that apply to a destination. Those that name it
// exactly hide any others. For a valid manifest, they are all of one kind.
func Match(rules []Egress, host string, port uint16) []Egress {
	var exact, broad []Egress
	for _, e := range rules {
		if e.Port != port || !e.Covers(host) {
			continue
		}
		if e.Host == host {
			exact = append(exact, e)
		} else {
			broad = append(broad, e)
		}
	}
	if exact != nil {
		return exact
	}
	return broad
}

// Permits reports whether the rule allows a request. path is as it was sent.
func (e Egress) Permits(method, path string) bool {
	if len(e.Methods) > 0 && !slices.Contains(e.Methods, method) {
		return false
	}
	if e.Path == "" || e.Path == "/" {
		return true
	}
	below := path == e.Path || strings.HasPrefix(path, strings.TrimSuffix(e.Path, "/")+"/")
	_, malformed := url.PathUnescape(path) // servers read %u002e and %%32e in many ways
	return below && malformed == nil && !mayClimb(path)
}

// mayClimb reports whether some server could find ".." in path. Servers differ
// over escapes, backslashes and semicolons, and some decode twice.
func mayClimb(path string) bool {
	path = strings.NewReplacer("%2e", ".", "%2f", "/", "%5c", "/", `\`, "/", "%3b", ";").Replace(strings.ToLower(path))
	if strings.Contains(path, "%25") || strings.Contains(path, "%c0") {
		return true
	}
	return slices.ContainsFunc(strings.Split(path, "/"), func(s string) bool { return strings.HasPrefix(s, "..") })
}

// Validate says what is wrong with the rule, if anything is.
func (e Egress) Validate() error {
	prefix, isRange := e.Range()
	parent, isWildcard := strings.CutPrefix(e.Host, "*.")
	switch {
	case e.Port == 0:
		return errors.New("needs a port from 1 to 65535")
	case isRange && (prefix.Addr().Is4In6() || e.Host != spell(prefix)):
		return fmt.Errorf("must have its address spelled %s", spell(prefix))
	case isRange && (!e.HostVisible || e.Path != ""):
		return errors.New("names an address, which is only for raw TCP, spelled tcp://")
	case !isRange && !isName(parent):
		return errors.New(`needs a host name in ASCII, "*." and a name, an address or a CIDR range`)
	case isWildcard && !strings.Contains(parent, "."):
		return errors.New("has a wildcard for a whole top-level domain")
	case e.Path != "" && (e.Path[0] != '/' || len(e.Path) > 1024 || !only(e.Path, lower+upper+digits+"/-._~%@:+=,") || mayClimb(e.Path)):
		return errors.New(`needs a plain path, which covers all below it: no "*", "?" or ".."`)
	case len(e.Methods) > 0 && !e.IsHTTP():
		return errors.New("has methods, which raw TCP does not")
	}
	for i, method := range e.Methods {
		if method == "" || !only(method, upper) || i > 0 && e.Methods[i-1] >= method {
			return errors.New("needs methods such as GET, each once and in order")
		}
	}
	return nil
}

// spell gives the one spelling of an address or a range.
func spell(p netip.Prefix) string {
	if p.Addr().Is4In6() && p.Bits() >= 96 {
		p = netip.PrefixFrom(p.Addr().Unmap(), p.Bits()-96)
	}
	if p.IsSingleIP() {
		return p.Addr().String()
	}
	return p.Masked().String()
}

const (
	lower  = "abcdefghijklmnopqrstuvwxyz"
	upper  = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
	digits = "0123456789"
)

func only(s, alphabet string) bool { return strings.Trim(s, alphabet) == "" }

// isName requires a last label that starts with a letter, because resolvers read
// 2130706433 and 0x7f.1 as addresses.
func isName(s string) bool {
	labels := strings.Split(s, ".")
	return len(s) <= 253 && !slices.ContainsFunc(labels, func(l string) bool {
		return l == "" || len(l) > 63 || l[0] == '-' || !only(l, lower+digits+"-_")
	}) && only(labels[len(labels)-1][:1], lower)
}

// FoldHost returns a host name as rules spell it. It folds only ASCII: Unicode
// would turn the Kelvin sign into k.
func FoldHost(host string) string {
	return strings.Map(func(r rune) rune {
		if 'A' <= r && r <= 'Z' {
			return r + 'a' - 'A'
		}
		return r
	}, strings.TrimSuffix(host, "."))
}
