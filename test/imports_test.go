package test

import (
	"slices"
	"strings"
	"testing"
)

const module = "github.com/cloister/cloister/"

// dependencies maps each package that pattern matches to all that it links.
func dependencies(t *testing.T, pattern string) map[string][]string {
	t.Helper()
	all := make(map[string][]string)
	for _, row := range goList(t, "-f", `{{.ImportPath}} {{join .Deps " "}}`, pattern) {
		words := strings.Fields(strings.ReplaceAll(row[0], module, "./"))
		all[words[0]] = words[1:]
	}
	if len(all) == 0 {
		t.Fatalf("no package matches %s", pattern)
	}
	return all
}

func within(pkg, folder string) bool { return pkg == folder || strings.HasPrefix(pkg, folder+"/") }

func TestImportsPointDown(t *testing.T) {
	layers := []string{"./test", "./cmd", "./launcher", "./keys", "./guest", "./policies", "./attest"}
	layer := func(pkg string) int { return slices.IndexFunc(layers, func(l string) bool { return within(pkg, l) }) }
	for pkg, deps := range dependencies(t, "./...") {
		if layer(pkg) < 0 {
			t.Errorf("%s is in no known folder", pkg)
		}
		for _, dep := range deps {
			switch {
			case !strings.HasPrefix(dep, "./"):
			case layer(dep) < layer(pkg):
				t.Errorf("%s links %s, which is above it", pkg, dep)
			case within(pkg, "./attest/shared") && !within(dep, "./attest/shared"), pkg == "./attest" && within(dep, "./attest/shared"):
				t.Errorf("%s links %s; the verifier and the shared code must each stand alone", pkg, dep)
			case within(pkg, "./launcher/host") && (within(dep, "./keys") || within(dep, "./policies")):
				t.Errorf("%s is untrusted, and links %s", pkg, dep)
			case within(dep, "./guest") && !within(dep, "./guest/wire") && !within(pkg, "./guest") && pkg != "./cmd/cloister-guest":
				t.Errorf("%s links %s; only guest/wire is shared", pkg, dep)
			}
		}
	}
}

// Whatever the agent links is measured, and must be audited.
func TestTheAgentLinksLittle(t *testing.T) {
	allowed := []string{
		"./guest", "./attest/manifest", "./attest/activity", "./attest/receipt",
		"filippo.io/age", "filippo.io/hpke", "golang.org/x/crypto", "golang.org/x/net/dns/dnsmessage", "golang.org/x/net/http2/hpack",
		"github.com/hashicorp/yamux", "golang.org/x/sys",
		"github.com/google/go-configfs-tsm", "go.uber.org/multierr", "github.com/google/go-tpm/legacy/tpm2", "github.com/google/go-tpm/tpmutil",
		"github.com/google/go-sev-guest/client/linuxabi", "github.com/google/go-tdx-guest/client/linuxabi",
	}
	for _, dep := range dependencies(t, "./cmd/cloister-guest")["./cmd/cloister-guest"] {
		first, _, _ := strings.Cut(dep, "/")
		standard := !strings.Contains(first, ".")
		if !standard && !slices.ContainsFunc(allowed, func(a string) bool { return within(dep, a) }) {
			t.Errorf("the agent links %s", dep)
		}
	}
}

// HTTP is for the proxy, which is a process without the agent's keys.
func TestOnlyTheProxySpeaksHTTPInTheGuest(t *testing.T) {
	linked := dependencies(t, "./cmd/cloister-guest")["./cmd/cloister-guest"]
	for pkg, deps := range dependencies(t, "./...") {
		speaks := []string{"./guest/internal/proxy", "./guest/internal/gate"}
		starts := []string{"./guest", "./guest/internal/egress"}
		if slices.Contains(linked, pkg) && !slices.Contains(speaks, pkg) && !slices.Contains(starts, pkg) && slices.Contains(deps, "net/http") {
			t.Errorf("%s links net/http", pkg)
		}
	}
	for _, row := range goList(t, "-f", "{{.ImportPath}}\t{{join .Imports \" \"}}", "./guest", "./guest/internal/egress") {
		if strings.Contains(row[1], "net/http") {
			t.Errorf("%s, which has the agent's keys, imports net/http", row[0])
		}
	}
}
