package manifest

import (
	"reflect"
	"strings"
	"testing"
)

func mustRules(t testing.TB, texts ...string) (rules []Egress) {
	t.Helper()
	for _, text := range texts {
		e, err := ParseEgress(text)
		if err != nil {
			t.Fatalf("%q %v", text, err)
		}
		rules = append(rules, e)
	}
	return rules
}

func TestParseEgress(t *testing.T) {
	for text, want := range map[string]Egress{
		" API.Example.com. ":            {Host: "api.example.com", Port: 443},
		"https://example.com/":          {Host: "example.com", Port: 443},
		"https://*.example.com:8443":    {Host: "*.example.com", Port: 8443},
		"http://example.com":            {Host: "example.com", Port: 80, HostVisible: true, Path: "/"},
		"http://example.com:8080":       {Host: "example.com", Port: 8080, HostVisible: true, Path: "/"},
		"tcp://db.example.com:5432":     {Host: "db.example.com", Port: 5432, HostVisible: true},
		"tcp://example.com:443":         {Host: "example.com", Port: 443, HostVisible: true},
		"post, GET example.com/v1/Chat": {Host: "example.com", Port: 443, Methods: []string{"GET", "POST"}, Path: "/v1/Chat"},
		"tcp://10.0.0.0/8:443":          {Host: "10.0.0.0/8", Port: 443, HostVisible: true},
		"tcp://10.0.0.1/32:22":          {Host: "10.0.0.1", Port: 22, HostVisible: true},
		"tcp://[2001:DB8:0::/32]:22":    {Host: "2001:db8::/32", Port: 22, HostVisible: true},
		"tcp://[::ffff:10.0.0.1]:22":    {Host: "10.0.0.1", Port: 22, HostVisible: true},
	} {
		if got := mustRules(t, text)[0]; !reflect.DeepEqual(got, want) {
			t.Errorf("%q is read as %#v", text, got)
		}
	}
	for text, want := range map[string]string{
		"": "is empty", "*": "host name", "*.com": "top-level", "a.*.example.com": "host name", "bücher.example": "ASCII",
		"\u212ams.example": "ASCII", "2130706433:80": "host name", "0x7f.1:80": "host name", "0177.0.0.1:80": "host name",
		"10.0.0.1": "needs a port", "10.0.0.1/8:22": "spelled 10.0.0.0/8", "2001:db8::1": "brackets", "[fe80::1%eth0]:22": "spelled",
		"example.com:0": "port", "example.com:65536": "port", "ftp://example.com": "scheme", "https://10.0.0.1:443": "only for raw TCP",
		"GET tcp://db.example.com:5432": "needs https://", "example.com/v1/*": "plain path", "example.com/a/../b": "plain path",
		"a.example.com b.example.com": "methods", "a.example.com,b.example.com": "host name",
	} {
		if _, err := ParseEgress(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives %v, want %q", text, err, want)
		}
	}
}

func TestAHostVisibleRuleIsSpelledOut(t *testing.T) {
	for text, choices := range map[string][]string{
		"db.test:5432":       {"https://db.test:5432", "http://db.test:5432", "tcp://db.test:5432"},
		"a.test:80":          {"https://a.test:80", "http://a.test", "tcp://a.test:80"},
		"*.a.test:8443":      {"https://*.a.test:8443", "http://*.a.test:8443", "tcp://*.a.test:8443"},
		"GET a.test:8080/v1": {"GET https://a.test:8080/v1", "GET http://a.test:8080/v1"},
		"192.0.2.7:443":      {"tcp://192.0.2.7:443"},
		"0.0.0.0/0:80":       {"tcp://0.0.0.0/0:80"},
		"[2001:db8::/32]:22": {"tcp://[2001:db8::/32]:22"},
	} {
		e, err := ParseEgress(text)
		if err == nil || strings.Count(err.Error(), "://") != len(choices) {
			t.Fatalf("%q is read as %+v, %v", text, e, err)
		}
		for i, rule := range mustRules(t, choices...) {
			if !strings.Contains(err.Error(), `"`+choices[i]+`"`) || rule.HostVisible == strings.Contains(choices[i], "https://") {
				t.Errorf("%q gives %v, and %q is read as %#v", text, err, choices[i], rule)
			}
		}
	}
}

func TestMatch(t *testing.T) {
	rules := mustRules(t, "*.example.com", "GET docs.example.com", "tcp://10.0.0.0/8:443", "tcp://[::/0]:443")
	for host, want := range map[string]string{
		"a.example.com": "*.example.com", "docs.example.com": "GET docs.example.com", "10.1.2.3": "tcp://10.0.0.0/8:443", "2001:db8::1": "tcp://[::/0]:443",
		"example.com": "", "a.b.example.com": "", "aexample.com": "", ".example.com": "", "*.example.com": "", "A.example.com": "",
		"a\r\n.example.com": "", "11.0.0.1": "", "010.1.2.3": "", "::ffff:11.0.0.1": "", "2001:DB8::1": "", "fe80::1%lo": "", "10.0.0.0/8": "",
	} {
		var got string
		for _, e := range Match(rules, host, 443) {
			got += e.String()
		}
		if got != want || Match(rules, host, 444) != nil {
			t.Errorf("%q matches %q, want %q and only on its port", host, got, want)
		}
	}
}

func TestPermits(t *testing.T) {
	rule := mustRules(t, "GET example.com/v1")[0]
	for path, want := range map[string]bool{
		"/v1": true, "/v1/": true, "/v1/a..b/c%20d": true, "/v1/group%2Fproject": true,
		"/": false, "/v10": false, "/V1": false, "//v1": false, "/v1/..": false, "/v1/../x": false, "/v1/%2E%2e/x": false,
		"/v1/..;/x": false, `/v1/a\..\..\x`: false, "/v1/a%2f..%2f..%2fx": false, "/v1/%252e%252e/x": false, "/v1/%c0%ae%c0%ae/x": false,
	} {
		if rule.Permits("GET", path) != want || rule.Permits("get", path) || rule.Permits("POST", path) {
			t.Errorf("%s: want %v for GET, and false for other methods", path, want)
		}
	}
}

func TestValidateNetwork(t *testing.T) {
	for want, spoil := range map[string]func(*Manifest){
		"":                     func(*Manifest) {},
		"more than one of":     func(m *Manifest) { m.Egress = mustRules(t, "api.example.com", "tcp://api.example.com:443") },
		"no https rule allows": func(m *Manifest) { m.Egress = mustRules(t, "*.example.com", "tcp://api.example.com:443") },
		"which no https rule":  func(m *Manifest) { m.Network.Credentials[0].Host = "*.example.com" },
		"among the job's":      func(m *Manifest) { m.Secrets = nil },
		"needs a header":       func(m *Manifest) { m.Network.Credentials[0].Header = "host" },
		"scheme of one word":   func(m *Manifest) { m.Network.Credentials[0].Scheme = "a\r\nb" },
		"repeats a secret":     func(m *Manifest) { m.Network.Credentials = append(m.Network.Credentials, m.Network.Credentials...) },
		"bypass the package":   func(m *Manifest) { m.Network.Packages.Pip.URL = "https://pypi.example.com:8443/" },
		"positive caps":        func(m *Manifest) { m.Network.MaxUpload = -1 },
		"up to 256":            func(m *Manifest) { m.Egress = make([]Egress, MaxEgress+1) },
	} {
		m := &Manifest{Egress: mustRules(t, "*.example.com"), Secrets: []Secret{{Name: "key"}}}
		m.Network.Credentials = []Credential{{Secret: "key", Host: "api.example.com", Header: "x-api-key"}}
		spoil(m)
		var f faults
		if m.validateNetwork(&f); len(f) != min(1, len(want)) || want != "" && !strings.Contains(f[0].Error(), want) {
			t.Errorf("got %v, want %q", f, want)
		}
	}
}
