package policies

import (
	"testing"

	"github.com/cloister/cloister/attest/manifest"
)

func TestAnOpenPolicyGivesACredentialOneUse(t *testing.T) {
	p := &Policy{release: release{delivery: "header:api.test"}}
	key := manifest.Credential{Secret: "key", Host: "api.test", Header: "authorization"}
	for want, credentials := range map[string][]manifest.Credential{
		"":                                      {key, {Secret: "mine", Host: "other.test", Header: "x-key"}},
		" in a header other than Authorization": {{Secret: "key", Host: "api.test", Header: "user-agent"}},
		" beside another credential":            {key, {Secret: "mine", Host: "api.test", Header: "x-key"}},
	} {
		c := p.JudgeDelivery(&manifest.Manifest{Network: manifest.Network{Credentials: credentials}}, "key")
		if c.OK != (want == "") || c.Actual != "header:api.test"+want {
			t.Errorf("got %+v, want %q", c, want)
		}
	}
}
