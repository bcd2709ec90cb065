//go:build integration

package test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// A reading is what a page takes for granted.
type reading struct {
	// before makes the files that the page's commands name.
	before string
	// swaps are pairs of a text in the page and its stand-in. "#" leaves a line out.
	swaps []string
}

const aBroker = `cloister keys init; cloister keys token create --scope release >analyst.token; cloister keys serve --listen :7443
`

var readings = map[string]reading{
	"README.md": {"echo 'print(1)' >client.py", []string{
		"make ", "# make ", "cloister run --simulate --simulate-fault", "exits 123 cloister run --simulate --simulate-fault",
		"verify report.bin", "verify --simulate report.bin",
	}},
	"docs/how-to/broker.md":         {"", []string{"--broker-key KEY", `--broker-key "$(cloister keys log checkpoint | head -1 | cut -d/ -f2)"`}},
	"docs/how-to/checkpoints.md":    {"mkdir project; touch project/prepare.py", nil},
	"docs/how-to/ci.md":             {"cp $TESTDATA/recipes/* .; sed -i /^kernel:/d cloister.yaml", nil},
	"docs/reference/containment.md": {"touch records.csv job.py", nil},
	"docs/how-to/identity.md": {
		aBroker + "echo 'open(\"/run/secrets/storage\")' >job.py; cloister policy init --simulate --secret storage --in job.py -- python3 job.py >policy.yaml", nil,
	},
	"docs/reference/mcp.md":  {"", []string{"cloister mcp --config", "#"}},
	"docs/how-to/network.md": {"echo token >token.txt; touch client.py", nil},
	"docs/start/pii.md": {"", []string{
		"cloister run", `cp $CLOISTER_HOME/state/runner/client.json .; RECIPIENT=$(age-keygen -y results.key); BROKER=$(sed -n 's/^ *broker: //p' policy.yaml | sort -u); cloister run`,
	}},
	"docs/reference/policies.md": {"", []string{"--evidence report.bin", "--simulate --evidence report.bin"}},
	"docs/reference/receipts.md": {"cp patients.csv data.csv; cloister serve init", []string{
		"-- COMMAND", "--label case=17 --in data.csv -- sh -c 'sort data.csv > /out/sorted'",
	}},
	"docs/how-to/runner.md": {"cp patients.csv data.csv", []string{
		"--host client.json", "--host $CLOISTER_HOME/state/runner/client.json",
		"cloister serve init --url https://a.", "export CLOISTER_HOME=$PWD/fleet; cloister serve init --url https://a.", ":7444 --simulate --shared", ":7454 --simulate --shared",
	}},
	"docs/reference/inputs.md": {"mkdir app; touch app/.env app/main.py", nil},
	"docs/start/agents.md":     {"", nil},
	"docs/start/review.md": {"", []string{
		"cloister run --simulate --simulate-fault", "exits 123 cloister run --simulate --simulate-fault",
		"cloister verify receipt.json --policy policy.yaml --out changed", "exits 1 cloister verify receipt.json --policy policy.yaml --out changed",
	}},
	"docs/how-to/sandboxes.md": {"mkdir project; echo 'open(\"/out/plot.png\", \"w\")' | tee train.py >project/train.py", nil},
	"docs/how-to/sealing.md":   {"echo 'open(\"patients.csv\")' >job.py", nil},
	"docs/reference/verifying.md": {"NONCE=c0ffee; cloister policy init --simulate --evidence report.bin >policy.yaml", []string{
		"cloister collateral fetch", "#", "--offline --collateral collateral/", "--offline --simulate", "cloister verify quote.bin --collateral signature.bin", "#",
	}},
}

// runElsewhere names the pages whose commands need more than one machine with no network.
var runElsewhere = map[string]string{
	"docs/reference/bundle.md":   "TestIntegrationRelease rebuilds a bundle from saved packages",
	"docs/contributing.md":       "it runs this suite",
	"docs/how-to/disk-space.md":  "TestPrune has a cache of its own",
	"docs/testing.md":            "it runs this suite",
	"docs/how-to/releasing.md":   "TestIntegrationRelease makes a release",
	"docs/reference/failures.md": "it needs a guest that has crashed",
	"docs/how-to/images.md":      "TestImageFromARegistry has a registry of its own",
	"docs/how-to/installing.md":  "TestIntegrationRelease makes and installs a release",
	"docs/reference/job-file.md": "its job is for hardware, and TestJobFile has one that is not",
	"docs/how-to/kubernetes.md":  "TestIntegrationKubernetes has a cluster",
	"docs/how-to/mcp-wrap.md":    "TestMCPWrap has a server and a client",
	"docs/how-to/packages.md":    "TestPipThroughTheGate and TestImageBuild have an index of their own",
	"docs/how-to/platforms.md":   "it needs SEV-SNP or TDX",
}

// readersShell leaves a server running, as a reader would in another terminal.
const readersShell = `
cloister() {
	case "$*" in
	"keys serve"* | "serve --"* | "mcp "*--listen*)
		log=$(mktemp -p .)
		command cloister "$@" 2>"$log" &
		until test -s "$log"; do sleep 0.1; done
		sleep 0.2; cat "$log"; kill -0 $! ;;
	*) command cloister "$@" ;;
	esac
}
exits() { local want=$1 got=0; shift; "$@" || got=$?; test $got = "$want"; }
cp $DEMO/* .; echo salt >salt.txt
`

// TestIntegrationTheManual runs each page's commands in order, in namespaces whose
// only network is loopback. The examples have tests of their own.
func TestIntegrationTheManual(t *testing.T) {
	needVM(t)
	t.Parallel()
	repo, err := filepath.Abs("..")
	check(t, err)
	pages := []string{"../README.md"}
	for _, folder := range []string{".", "start", "how-to", "reference"} {
		found, err := filepath.Glob(filepath.Join("../docs", folder, "*.md"))
		check(t, err)
		pages = append(pages, found...)
	}
	for _, page := range pages {
		name, script := strings.TrimPrefix(page, "../"), commandsOf(t, page)
		r, known := readings[name]
		if _, elsewhere := runElsewhere[name]; (script != "") != (known || elsewhere) {
			t.Errorf("%s must be listed if and only if it shows commands", name)
		}
		if known {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				r.follow(t, repo, script)
			})
		}
	}
}

func commandsOf(t *testing.T, page string) (script string) {
	text, err := os.ReadFile(page)
	check(t, err)
	for _, block := range fencedBlock.FindAllStringSubmatch(string(text), -1) {
		if block[1] == "sh" {
			script += block[2]
		}
	}
	return script
}

func (r reading) follow(t *testing.T, repo, script string) {
	for i := 0; i < len(r.swaps); i += 2 {
		if !strings.Contains(script, r.swaps[i]) {
			t.Fatalf("the page no longer says %q", r.swaps[i])
		}
	}
	dir, home := t.TempDir(), ownHome(t, t.TempDir())
	evidence, hosts := generatedEvidence(t, filepath.Join(home, "state", "simulator")), filepath.Join(home, "hosts")
	check(t, errors.Join(
		os.WriteFile(filepath.Join(dir, "report.bin"), evidence["snp.bin"], 0o644), os.WriteFile(filepath.Join(dir, "quote.bin"), evidence["tdx.bin"], 0o644),
		os.WriteFile(hosts, []byte("127.0.0.1 localhost runner.example.com keys.example.com\n"), 0o644)))
	cmd := exec.CommandContext(t.Context(), "bwrap", "--dev-bind", "/", "/", "--ro-bind", hosts, "/etc/hosts", "--proc", "/proc",
		"--unshare-net", "--unshare-pid", "--die-with-parent", "bash", "-eu", "-o", "pipefail", "-c",
		readersShell+r.before+"\nset -v\n"+strings.NewReplacer(r.swaps...).Replace(script))
	cmd.Dir, cmd.Env = dir, []string{
		"PATH=" + binDir + string(filepath.ListSeparator) + os.Getenv("PATH"), "CLOISTER_HOME=" + home,
		"DEMO=" + filepath.Join(repo, "docs", "demo"), "TESTDATA=" + filepath.Join(repo, "test", "testdata"),
	}
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}
