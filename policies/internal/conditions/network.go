package conditions

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
	"github.com/cloister/cloister/policies/internal/rule"
)

var networkField = field{
	Key: mapping.Key{Name: "network", Schema: document.Named("network", networkKeys.Schema().About("Credentials, extra roots and byte caps"))},
	covers: parts{
		"Manifest": {"Network"}, "Network": {"Roots", "Credentials", "MaxUpload", "MaxDownload"}, "Credential": {"Secret", "Host", "Header", "Scheme"},
	},
	read:  func(cs *Conditions, v document.Value) { cs.network = readNetwork(v) },
	judge: func(cs *Conditions, j job) finding { return cs.network.judge(j.Manifest) },
	draft: func(d *draft) (string, string) { return both(draftNetwork(d.Network)) },
	variables: func(j job) rule.Variables {
		hosts := map[string]string{}
		for _, c := range j.Network.Credentials {
			hosts[c.Secret] = c.Host
		}
		return rule.Variables{"credentials": rule.Of(hosts), "roots": rule.Of(fingerprints(j.Network.Roots))}
	},
	readTest: func(j job, v document.Value) {
		n := readNetwork(v).Network
		n.Packages, n.MaxUpload, n.MaxDownload = j.Network.Packages, max(n.MaxUpload, 0), max(n.MaxDownload, 0)
		j.Network = n
	},
}

var (
	capSchema      = mapping.OrAny(document.SizeSchema).About("The job must have this cap or a lower one")
	credentialKeys = mapping.Keys{
		{Name: "host", Schema: document.TextSchema, Advice: "give the one host that may be sent it"},
		{Name: "header", Schema: document.TextSchema}, {Name: "scheme", Schema: document.TextSchema},
	}
	networkKeys = mapping.Keys{
		{Name: "credentials", Schema: document.Table(credentialKeys.Schema()), About: "For each secret, the one host and header in which it must be sent"},
		{Name: "roots", Schema: document.Some(mapping.Hex), About: "SHA-256 fingerprints of the certificates that --trust-root may add"},
		{Name: "max_upload", Schema: capSchema}, {Name: "max_download", Schema: capSchema},
	}
)

// network holds the conditions under "network". Roots are fingerprints, and a cap
// is the most that a job's may be.
type network struct{ manifest.Network }

// anyCap allows a job any cap, or none.
const anyCap = -1

func readNetwork(v document.Value) (n network) {
	f := networkKeys.Read(v)
	for _, e := range f.Get("credentials").Entries() {
		fields := credentialKeys.Read(e.Value)
		host, _ := fields.Get("host").Text()
		c := manifest.Credential{Secret: e.Key, Host: manifest.FoldHost(host), Header: "authorization", Scheme: "Bearer"}
		if header, ok := fields.Get("header").Text(); ok {
			c.Header, c.Scheme = strings.ToLower(header), ""
		}
		if scheme, ok := fields.Get("scheme").Text(); ok {
			c.Scheme = scheme
		}
		n.Credentials = append(n.Credentials, c)
	}
	for _, item := range f.Get("roots").Some() {
		n.Roots = append(n.Roots, item.Hex("a certificate's SHA-256 fingerprint", sha256.Size))
	}
	n.MaxUpload, n.MaxDownload = readCap(f.Get("max_upload")), readCap(f.Get("max_download"))
	return n
}

func readCap(v document.Value) int64 {
	if v.Is("any") {
		return anyCap
	} else if !v.Present() {
		return 0
	}
	size := v.Size()
	// To a manifest, zero is no cap at all.
	if size == 0 {
		v.Faultf(`want a size above zero, or "any"; to allow no traffic, leave out "egress"`)
	}
	return size
}

// fingerprints returns the SHA-256 of each root. A policy's roots, and a test's, are fingerprints already.
// No certificate is that short, so in a real manifest such a root trusts nothing.
func fingerprints(roots [][]byte) (all []string) {
	for _, root := range roots {
		if sum := sha256.Sum256(root); len(root) != sha256.Size {
			root = sum[:]
		}
		all = append(all, fmt.Sprintf("%x", root))
	}
	return all
}

func (n network) judge(m *manifest.Manifest) finding {
	var problems []string
	for _, root := range fingerprints(m.Network.Roots) {
		if !slices.Contains(fingerprints(n.Roots), root) {
			problems = append(problems, "trusts the root "+root+", which is not in the policy")
		}
	}
	for _, c := range m.Network.Credentials {
		if !slices.Contains(n.Credentials, c) {
			problems = append(problems, "sends the credential "+document.Quote(c.Secret)+" in a way that is not in the policy")
		}
	}
	for _, c := range n.Credentials {
		if m.Delivery(c.Secret) == "file" && slices.ContainsFunc(m.Secrets, func(s manifest.Secret) bool { return s.Name == c.Secret }) {
			problems = append(problems, "can read "+document.Quote(c.Secret)+", which the policy allows only as a credential")
		}
	}
	judgeCap := func(key string, most, have int64) {
		if most == 0 && have != 0 {
			problems = append(problems, "has a "+key+", which is not in the policy")
		} else if most > 0 && (have == 0 || have > most) {
			problems = append(problems, "needs a "+key+" of at most "+showSize(most))
		}
	}
	judgeCap("max_upload", n.MaxUpload, m.Network.MaxUpload)
	judgeCap("max_download", n.MaxDownload, m.Network.MaxDownload)
	return finding{Expected: summary(n.Network), Actual: summary(m.Network)}.unless("the job", problems)
}

func summary(n manifest.Network) string {
	parts := fingerprints(n.Roots)
	for _, c := range n.Credentials {
		parts = append(parts, c.Secret+"="+c.Host)
	}
	for _, c := range caps(n) {
		parts = append(parts, c.name+"="+c.value)
	}
	return list(parts)
}

func caps(n manifest.Network) (set []setting) {
	for i, size := range []int64{n.MaxUpload, n.MaxDownload} {
		if size > 0 {
			set = append(set, setting{name: []string{"max_upload", "max_download"}[i], value: showSize(size)})
		}
	}
	return set
}

func draftNetwork(n manifest.Network) (text string) {
	var credentials string
	for _, c := range n.Credentials {
		credentials += "\n" + scalar(c.Secret) + ": {host: " + scalar(c.Host) + ", header: " + scalar(c.Header)
		if c.Scheme != "" {
			credentials += ", scheme: " + scalar(c.Scheme)
		}
		credentials += "}"
	}
	if credentials != "" {
		text += "\n" + mapping.Entry("credentials", credentials)
	}
	if len(n.Roots) > 0 {
		text += "\nroots:\n  - " + strings.Join(fingerprints(n.Roots), "\n  - ")
	}
	for _, c := range caps(n) {
		text += "\n" + c.name + ": " + c.value
	}
	return text
}
