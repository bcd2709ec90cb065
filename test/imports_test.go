package test

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/cloister/cloister/"

// dependencies maps each package that pattern matches to all that it links.
func dependencies(t *testing.T, pattern string) map[string][]string {
	t.Helper()
	cmd := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Deps " "}}`, pattern)
	cmd.Dir = ".."
	out, err := cmd.Output()
	check(t, err)
	all := make(map[string][]string)
	for line := range strings.Lines(strings.ReplaceAll(string(out), module, "./")) {
		words := strings.Fields(line)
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
		"./guest", "./attest/manifest", "./attest/activity",
		"github.com/hashicorp/yamux", "golang.org/x/sys",
		"github.com/google/go-configfs-tsm", "go.uber.org/multierr", "github.com/google/go-tpm/legacy/tpm2", "github.com/google/go-tpm/tpmutil",
		"github.com/google/go-sev-guest/client/linuxabi", "github.com/google/go-tdx-guest/client/linuxabi",
	}
	for _, dep := range dependencies(t, "./cmd/cloister-guest")["./cmd/cloister-guest"] {
		first, _, _ := strings.Cut(dep, "/")
		standard := !strings.Contains(first, ".") && dep != "net/http"
		if !standard && !slices.ContainsFunc(allowed, func(a string) bool { return within(dep, a) }) {
			t.Errorf("the agent links %s", dep)
		}
	}
}
