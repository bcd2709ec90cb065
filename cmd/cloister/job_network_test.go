package main

import (
	"bytes"
	"encoding/pem"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

func TestReadTrustRoots(t *testing.T) {
	server := httptest.NewTLSServer(nil)
	server.Close()
	der := server.Certificate().Raw
	text := string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
	wide, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
	for content, problem := range map[string]string{
		text: "", string(der): "", wide: "", "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n"): "",
		"subject=caf\xe9\n  " + strings.ReplaceAll(text, "\n", " \r  "): "",
		"": "holds no certificate", text + text[:200]: "cut short",
	} {
		name := filepath.Join(t.TempDir(), "root")
		if err := os.WriteFile(name, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		roots, err := readTrustRoots(name)
		if problem == "" && (err != nil || len(roots) != 1 || !bytes.Equal(roots[0].Raw, der)) || problem != "" && (err == nil || !strings.Contains(err.Error(), problem)) {
			t.Errorf("%.40q gives %d roots and %v", content, len(roots), err)
		}
	}
}

func TestUpstreamProxyFlag(t *testing.T) {
	t.Setenv("HTTPS_PROXY", "http://env.test:1")
	t.Setenv("NO_PROXY", ".corp.test")
	for _, c := range [][3]string{{"", "a.test:22", "env.test:1"}, {"http://flag.test:2", "a.test:443", "flag.test:2"}, {"", "db.corp.test:5432", ""}, {"none", "a.test:443", ""}} {
		g, err := (&gatewayFlags{proxy: c[0]}).gateway()
		var got string
		if err == nil && g.Proxy != nil {
			if proxy, _ := g.Proxy(c[1]); proxy != nil {
				got = proxy.Host
			}
		}
		if err != nil || got != c[2] {
			t.Errorf("%q: got %q, %v", c, got, err)
		}
	}
}
