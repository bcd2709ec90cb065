package manifest

import (
	"bytes"
	"encoding/json"
	"path"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/cloister/cloister/test/fuzztest"
)

// networked sets the fields that full leaves out, and few others.
func networked() *Manifest {
	return &Manifest{
		Version: 1, Image: Image{RootHash: Bytes32{1}, Blocks: 1}, Owner: Bytes32{2}, Nonce: Bytes32{3}, Interactive: true,
		Limits:   Limits{CPUs: 1, Memory: 1, Disk: 1, PIDs: 1, CPUTimeMS: 1, Output: 1},
		Writable: []string{"/opt", "/var"},
		Inputs:   []Input{{ReadOnly: true, Sealed: Sealing{Broker: Bytes32{4}, Key: "k", Folder: true, Header: "age\n"}}},
		Egress: []Egress{
			{Host: "a.example", Port: 443, Methods: []string{"GET", "PUT"}, Path: "/v1"},
			{Host: "*.b.example", Port: 80, HostVisible: true, Path: "/"}, {Host: "2001:db8::/32", Port: 22, HostVisible: true},
		},
		Secrets: []Secret{{Name: "token", Broker: Bytes32{4}}},
		Network: Network{
			Roots: [][]byte{{0x30}}, Credentials: []Credential{{"token", "a.example", "authorization", "Bearer"}}, MaxUpload: 1, MaxDownload: 2,
			Packages: Packages{
				Pip: Index{URL: "https://pip.example/simple/", Hosts: []string{"files.example:8443"}, Allow: []string{"a-b*"}, Deny: []string{"c"}, Before: 1},
				NPM: Index{URL: "https://npm.example/", Trust: []string{"@a/b"}, Lock: []Pin{{"ms", []string{"sha1:" + strings.Repeat("0", 40)}}}},
			},
		},
		Recipients: []string{"age1a"},
		Restore: Restore{Older: true, Checkpoint: Checkpoint{
			Sandbox: Bytes32{5}, Version: 1, Lineage: []Received{{Bytes32{4}, "token", 1}}, Recipients: []string{"age1a"}, SHA256: Bytes32{6}, Size: 1,
		}},
	}
}

// Of all the ways to write a valid manifest in JSON, Parse takes exactly the one that Encode gives.
func FuzzParse(f *testing.F) {
	f.Add(fixture(f))
	encoded, err := networked().Encode()
	fuzztest.Must(f, err)
	f.Add(encoded)
	f.Add(bytes.Replace(fixture(f), []byte(`"owner"`), []byte(`"network":{"roots":[],"packages":{"pip":{"deny":[]}}},"restore":{"checkpoint":{"lineage":[]}},"owner"`), 1))
	f.Fuzz(func(t *testing.T, data []byte) {
		var m Manifest
		if json.Unmarshal(data, &m) != nil {
			return
		}
		canonical, invalid := m.Encode()
		if _, err := Parse(data); (err == nil) != (invalid == nil && bytes.Equal(canonical, data)) {
			t.Fatalf("Parse: %v\nEncode: %s, %v", err, canonical, invalid)
		}
		if invalid == nil {
			_, err := Parse(canonical)
			fuzztest.Must(t, err)
		}
	})
}

// A rule reads back as it is shown, is safe to paste into a shell, and permits
// nothing beside its own path.
func FuzzEgressText(f *testing.F) {
	for _, seed := range []string{"a.example", "GET http://*.b.example:81/x", "tcp://[::1]:2", "tcp://a.example:80", "tcp://10.0.0.0/8:443", "http://a.example:443", "put,get a.example/v1/"} {
		f.Add(seed, "/x/y/%2e/z")
	}
	f.Fuzz(func(t *testing.T, text, asked string) {
		e, err := ParseEgress(text)
		if err != nil {
			return
		}
		if again := mustRules(t, e.String())[0]; !reflect.DeepEqual(again, e) || strings.ContainsAny(e.String(), "'\"$`;&|\\\n") {
			t.Fatalf("%#v is spelled %q", e, e.String())
		}
		if own := path.Clean(e.Path); len(own) > 1 && e.Permits(slices.Concat(e.Methods, []string{"GET"})[0], asked) && !strings.HasPrefix(path.Clean(asked)+"/", own+"/") {
			t.Fatalf("%s permits %q", e, asked)
		}
	})
}
