package manifest

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"strings"
)

// Packages says what the workload may install through the agent's gate.
type Packages struct {
	Pip Index `json:"pip,omitzero"`
	NPM Index `json:"npm,omitzero"`
}

// An Index is one source of packages, and the terms on which it is read.
// A package must pass all of them.
type Index struct {
	// URL is https, and ends in a slash. If it is empty the gate is shut.
	URL string `json:"url,omitempty"`
	// Hosts are where files may come from besides URL's host, as HOST or HOST:PORT.
	Hosts []string `json:"hosts,omitempty"`
	// Allow, unless empty, lists the only names. In it and in Deny, a final *
	// matches any rest.
	Allow []string `json:"allow,omitempty"`
	Deny  []string `json:"deny,omitempty"`
	// Trust lists names that are meant, though near misses of popular ones.
	Trust []string `json:"trust,omitempty"`
	// Lock, unless empty, lists the only files. It is sorted by name.
	Lock []Pin `json:"lock,omitempty"`
	// Before, unless zero, is the Unix time by which a file must have been
	// published. It is no age, because the guest's clock is the host's.
	Before int64 `json:"before,omitempty"`
}

// A Pin gives the files that a package may have.
type Pin struct {
	Name string `json:"name"`
	// Digests are sorted. Each is sha1, sha256, sha384 or sha512, a colon and hex.
	Digests []string `json:"digests"`
}

// An Ecosystem is a family of indexes and installers.
type Ecosystem string

// The ecosystems that the gate speaks.
const (
	Pip Ecosystem = "pip"
	NPM Ecosystem = "npm"
)

// Index returns the part of p that is for e.
func (p *Packages) Index(e Ecosystem) *Index {
	if e == Pip {
		return &p.Pip
	}
	return &p.NPM
}

// Hosts returns the destinations of the gate, which verifies the TLS of each.
// There are none if it is shut.
func (p Packages) Hosts() []Egress {
	var rules []Egress
	for _, authority := range slices.Compact(slices.Sorted(slices.Values(append(p.Pip.Authorities(), p.NPM.Authorities()...)))) {
		host, port, _ := splitAuthority(authority)
		rules = append(rules, Egress{Host: host, Port: port})
	}
	return rules
}

// Authorities returns the host of x.URL, and then x.Hosts.
func (x Index) Authorities() []string {
	if x.URL == "" {
		return nil
	}
	first, _, _ := strings.Cut(strings.TrimPrefix(x.URL, "https://"), "/")
	return append([]string{first}, x.Hosts...)
}

// LockDigest names x.Lock in a policy, and is empty if there is none.
func (x Index) LockDigest() string {
	if len(x.Lock) == 0 {
		return ""
	}
	text := []byte("cloister package lock v1\n")
	for _, pin := range x.Lock {
		text = fmt.Appendln(text, pin.Name, strings.Join(pin.Digests, " "))
	}
	return Bytes32(sha256.Sum256(text)).String()
}

const lowerAlphanumeric = "abcdefghijklmnopqrstuvwxyz0123456789"

func madeOf(text, alphabet string) bool { return text != "" && strings.Trim(text, alphabet) == "" }

// splitAuthority accepts one spelling only, so that authorities compare as text.
func splitAuthority(authority string) (host string, port uint16, ok bool) {
	host, digits, hasPort := strings.Cut(authority, ":")
	ok = madeOf(host, lowerAlphanumeric+".-") && !slices.Contains(strings.Split(host, "."), "")
	if !hasPort {
		return host, 443, ok
	}
	n, err := strconv.ParseUint(digits, 10, 16)
	return host, uint16(n), ok && err == nil && digits[0] != '0' && n != 443
}

// Name returns a package's name as e's indexes spell it, and whether it is one.
func (e Ecosystem) Name(text string) (string, bool) {
	const alphanumeric = lowerAlphanumeric + "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
	part := func(s string) bool { return madeOf(s, alphanumeric+"-_.") && s[0] != '.' && s != "-" }
	switch scope, rest, scoped := strings.Cut(text, "/"); {
	case len(text) > 214: // npm's limit; Python has none
		return "", false
	case e == Pip:
		words := strings.FieldsFunc(strings.ToLower(text), func(r rune) bool { return r == '-' || r == '_' || r == '.' })
		return strings.Join(words, "-"), part(text) && strings.Trim(text, "-_.") == text
	case scoped:
		return text, strings.HasPrefix(scope, "@") && part(scope[1:]) && part(rest)
	}
	return text, part(text) && text[0] != '_'
}

// Pattern is Name for an entry of Allow or Deny.
func (e Ecosystem) Pattern(text string) (string, bool) {
	prefix, wild := strings.CutSuffix(text, "*")
	if !wild {
		return e.Name(text)
	}
	name, ok := e.Name(prefix + "x")
	return strings.TrimSuffix(name, "x") + "*", ok
}

// MatchPackage says whether any of patterns covers name, or a narrower pattern.
func MatchPackage(patterns []string, name string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		prefix, wild := strings.CutSuffix(pattern, "*")
		return pattern == name || wild && strings.HasPrefix(name, prefix)
	})
}

// IsPackageDigest says whether text has the form of a Pin's digests.
func IsPackageDigest(text string) bool {
	algorithm, digits, _ := strings.Cut(text, ":")
	size := map[string]int{"sha1": 20, "sha256": 32, "sha384": 48, "sha512": 64}[algorithm]
	return len(digits) == hex.EncodedLen(size) && madeOf(digits, "0123456789abcdef")
}

func (p Packages) validate(f *faults) {
	p.Pip.validate(f, Pip)
	p.NPM.validate(f, NPM)
}

func (x Index) validate(f *faults, e Ecosystem) {
	field := "packages." + string(e)
	if x.URL == "" {
		f.require(len(x.Hosts)+len(x.Allow)+len(x.Deny)+len(x.Trust)+len(x.Lock) == 0 && x.Before == 0, field, "has terms but no index")
		return
	}
	u, err := url.Parse(x.URL)
	f.require(err == nil && x.URL == "https://"+u.Host+u.EscapedPath() && strings.HasSuffix(x.URL, "/"),
		field, "needs an https URL that ends in a slash, with no password or query")
	for _, authority := range x.Authorities() {
		_, _, ok := splitAuthority(authority)
		f.require(ok, field, "needs each host in lower case, with a port only if that is not 443")
	}
	spelled := func(spell func(string) (string, bool), texts ...string) {
		for _, text := range texts {
			name, ok := spell(text)
			f.require(ok && name == text, field, fmt.Sprintf("has %.60q, which is not a package's name in its normal form", text))
		}
	}
	spelled(e.Pattern, slices.Concat(x.Allow, x.Deny)...)
	spelled(e.Name, x.Trust...)
	for i, pin := range x.Lock {
		spelled(e.Name, pin.Name)
		ok := len(pin.Digests) > 0 && slices.IsSorted(pin.Digests) && (i == 0 || x.Lock[i-1].Name < pin.Name)
		for _, digest := range pin.Digests {
			ok = ok && IsPackageDigest(digest)
		}
		f.require(ok, field, fmt.Sprintf("has a lock on %.60q that is malformed or out of order", pin.Name))
	}
	f.require(x.Before >= 0, field, "has a cut-off before 1970")
}
