package policies

import (
	"crypto/sha256"
	"fmt"
	"testing"

	"github.com/cloister/cloister/attest/manifest"
)

func TestNetworkConditions(t *testing.T) {
	p := mustParse(t, withConditions(t, fmt.Sprintf(`env: any, inputs: any, secrets: any, recipients: any,
  egress: [{to: "api.example.com:443", methods: [get, POST], path: /v1}, "*.example.com:443", {to: "a.test:80", host_visible: true, path: /},
    {to: "b.test:443", methods: GET}, {to: "b.test:443", methods: PUT}],
  network: {credentials: {salt: {host: api.example.com}}, roots: %x, max_upload: 1M}`, sha256.Sum256([]byte("root")))))
	type mf = manifest.Manifest
	allow := func(texts ...string) func(*mf) {
		return func(m *mf) {
			m.Egress = nil
			for _, text := range texts {
				e, err := manifest.ParseEgress(text)
				if m.Egress = append(m.Egress, e); err != nil {
					t.Fatal(err)
				}
			}
		}
	}
	const narrow = "GET api.example.com/v1/chat"
	for _, c := range []struct {
		change      func(*mf)
		key, reason string
	}{
		{allow(narrow, "*.example.com", "http://a.test"), "", ""},
		{allow(narrow, "https://a.test:80"), "", ""}, // host_visible allows, and does not require
		{allow(narrow, "GET,PUT b.test"), "", ""},    // two rules add up
		{allow(narrow, "GET,POST b.test"), "egress", "more methods or paths"},
		{allow(narrow, "GET http://b.test:443"), "egress", "visible to the host"},
		{allow("api.example.com/v1"), "egress", "more methods or paths"},
		{allow("GET,PUT api.example.com/v1"), "egress", "more methods or paths"},
		{allow("GET api.example.com/v10"), "egress", "more methods or paths"},
		{allow("GET api.example.com"), "egress", "more methods or paths"},
		{allow(narrow, "tcp://a.test:80"), "egress", "more methods or paths"},
		{allow("*.example.com"), "egress", "narrower rule"},
		{func(m *mf) { m.Network.Roots = append(m.Network.Roots, []byte("other")) }, "network", "trusts the root"},
		{func(m *mf) { m.Network.Credentials[0].Header = "origin" }, "network", "in a way that is not in the policy"},
		{func(m *mf) { m.Network.Credentials = nil }, "network", "only as a credential"},
		{func(m *mf) { m.Network.MaxUpload = 0 }, "network", "at most 1M"},
		{func(m *mf) { m.Network.MaxUpload++ }, "network", "at most 1M"},
		{func(m *mf) { m.Network.MaxDownload = 1 }, "network", "has a max_download"},
		{func(m *mf) { m.Network.Packages.Pip.URL = "https://pypi.org/simple/" }, "packages", "not in the policy"},
	} {
		if c.key != "" {
			c.key = "manifest_" + c.key
		}
		wantVerdict(t, judgeJob(t, p, func(_ *Job, m *mf) {
			allow(narrow)(m)
			m.Network = manifest.Network{
				Roots: [][]byte{[]byte("root")}, MaxUpload: 1 << 20,
				Credentials: []manifest.Credential{{Secret: "salt", Host: "api.example.com", Header: "authorization", Scheme: "Bearer"}},
			}
			c.change(m)
		}), c.key, c.reason)
	}
}
