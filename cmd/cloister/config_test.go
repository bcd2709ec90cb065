package main

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher"
)

const (
	hardwarePolicy  = "version: 1\nplatforms: {snp: {measurements: any, products: any}}\nmanifest: any\n"
	simulatedPolicy = "version: 1\nplatforms: {sim-snp: {measurements: any, products: any}}\nmanifest: any\n"
)

// inProject moves to a new folder that has job/cloister.yaml and what that may name.
func inProject(t *testing.T, jobFile string) {
	t.Chdir(t.TempDir())
	for _, name := range []string{"CLOISTER_HOST", "CLOISTER_HOST_TOKEN", "CLOISTER_BROKER", "CLOISTER_BROKER_TOKEN", "CLOISTER_KERNEL", "HTTPS_PROXY", "https_proxy"} {
		t.Setenv(name, "")
	}
	for name, text := range map[string]string{
		"job/cloister.yaml": jobFile, "job/prod.yaml": hardwarePolicy, "job/ci.yaml": simulatedPolicy,
		"job/a.csv": "", "job/salt": "pepper", "job/oci/index.json": "", "job/x.tar": "", "job/base.env": "A=base\nC=base\n",
		"b.csv": "", "mine.env": "A=mine\n", "stray/index.json": "",
	} {
		if err := cmp.Or(os.MkdirAll(filepath.Dir(name), 0o700), os.WriteFile(name, []byte(text), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
}

// configured is "cloister run --config job/cloister.yaml ARGS" up to its Job.
func configured(t *testing.T, args ...string) (*runFlags, launcher.Job, error) {
	t.Helper()
	f, cmd := new(runFlags), new(cobra.Command)
	cmd.Flags().BoolVar(&f.lasting, "detach", false, "")
	f.add(cmd)
	if err := cmd.ParseFlags(append([]string{"--config", "job/cloister.yaml"}, args...)); err != nil {
		t.Fatal(err)
	}
	job, err := f.runJob(cmd.Flags().Args())
	return f, job, err
}

func flagText(flags *pflag.FlagSet, name string) string {
	if list, ok := flags.Lookup(name).Value.(pflag.SliceValue); ok {
		return strings.Join(list.GetSlice(), " ")
	}
	return flags.Lookup(name).Value.String()
}

func TestAJobFileSetsFlags(t *testing.T) {
	for _, c := range []struct{ name, file, args, env, flag, want string }{
		{"a value", "timeout: 90s", "", "", "timeout", "1m30s"},
		{"a switch", "cold: true", "", "", "cold", "true"},
		{"a switch turned off by its flag", "cold: true", "--cold=false", "", "cold", "false"},
		{"a flag beats the file", "cpus: 2", "--cpus 1", "", "cpus", "1"},
		{"a number is decimal", "pids: 010", "", "", "pids", "10"},
		{"text stays as typed", "env: {A: 010, B: no, C: 1.10, D: ~, E: 1e3, F: 12:30, G: ''}", "", "", "env", "A=010 B=no C=1.10 D=~ E=1e3 F=12:30 G="},
		{"a list of one", "allow: a.example", "", "", "allow", "a.example"},

		{"the environment beats the file", "kernel: slim", "", "CLOISTER_KERNEL=stock", "kernel", ""},
		{"a flag beats both", "broker: https://file", "--broker https://flag", "CLOISTER_BROKER=https://env", "broker", "https://flag"},
		{"the runner of the environment", "host: https://file", "", "CLOISTER_HOST=https://env", "host", ""},
		{"the broker of the environment", "broker: https://file", "", "CLOISTER_BROKER=https://env", "broker", ""},
		{"the proxy of the environment", "upstream-proxy: http://file", "", "HTTPS_PROXY=http://env", "upstream-proxy", ""},
		{"a runner's token in the environment", "host-token-file: t", "", "CLOISTER_HOST_TOKEN=x", "host-token-file", ""},
		{"a broker's token in the environment", "broker-token-file: t", "", "CLOISTER_BROKER_TOKEN=x", "broker-token-file", ""},
		{"a token goes with its server", "host: https://a\nhost-token-file: t", "--host https://a", "", "host-token-file", "job/t"},
		{"and with no other", "host: https://a\nhost-token-file: t", "", "CLOISTER_HOST=https://b", "host-token-file", ""},

		{"a list is replaced", "allow: [a.example, b.example]", "--allow c.example", "", "allow", "c.example"},
		{"variables merge by name", "env: [A=1, B=2]", "-e B=3 -e C=4", "", "env", "A=1 B=3 C=4"},
		{"a flag's env file beats the file's variable", "env: [A=1, B=2]", "--env-file mine.env", "", "env", "B=2"},
		{"env files add up", "env-file: base.env", "--env-file mine.env", "", "env-file", "job/base.env mine.env"},
		{"no flag lifts a denial", "packages: pip\ndeny-package: a", "--deny-package b", "", "deny-package", "a b"},
		{"inputs merge by name", "in: [a.csv, salt]", "--in b.csv:a.csv", "", "in", "job/salt b.csv:a.csv"},
		{"a sealed input that is elsewhere", "in: [real.csv.age]", "--in b.csv:real.csv", "", "in", "b.csv:real.csv"},
		{"secrets merge by name", "secret: [salt, key=@salt]", "--secret salt=@b.csv", "", "secret", "key=@job/salt salt=@b.csv"},

		{"a file", "receipt: r.json", "", "", "receipt", "job/r.json"},
		{"a folder", "out: result", "", "", "out", "job/result"},
		{"an absolute path", "out: /result", "", "", "out", "/result"},
		{"an input with a name", "in: a.csv:x.csv:ro", "", "", "in", "job/a.csv:x.csv:ro"},
		{"a runner's config", "host: runner.json", "", "", "host", "job/runner.json"},
		{"an image's folder", "image: oci", "", "", "image", "job/oci"},
		{"an image's archive", "image: x.tar:v1", "", "", "image", "job/x.tar:v1"},
		{"a registry's image", "image: oci:v1", "", "", "image", "oci:v1"},
		{"folders of the guest", "workdir: src", "", "", "workdir", "src"},

		{"a time to live is for a detached run", "ttl: 1h", "", "", "ttl", "0s"},
		{"which the file may ask for", "ttl: 1h\ndetach: yes", "", "", "ttl", "1h0m0s"},
		{"a key of sandboxes", "standby: 1m\ncpus: 2", "", "", "cpus", "2"},

		{"hardware keeps its runner", "platform: snp\nhost: https://a", "", "", "host", "https://a"},
		{"a simulated run does not go to a runner meant for hardware", "platform: snp\nhost: https://a", "--simulate", "", "host", ""},
		{"nor if only the policy says so", "policy: prod.yaml\nhost: https://a", "--simulate", "", "host", ""},
		{"but to one meant for it", "policy: ci.yaml\nhost: https://a", "--simulate", "", "host", "https://a"},
	} {
		t.Run(c.name, func(t *testing.T) {
			inProject(t, "version: 1\ncommand: id\n"+c.file)
			if name, value, ok := strings.Cut(c.env, "="); ok {
				t.Setenv(name, value)
			}
			f, _, err := configured(t, strings.Fields(c.args)...)
			if got := flagText(f.cmd.Flags(), c.flag); err != nil || got != c.want {
				t.Errorf("--%s is %q, want %q; error: %v", c.flag, got, c.want, err)
			}
		})
	}
}

func TestTheCommandOfAJobFile(t *testing.T) {
	inProject(t, "version: 1\ncommand: [echo, 007, true, '', a b]\n")
	for args, want := range map[string][]string{"": {"echo", "007", "true", "", "a b"}, "-- id -u": {"id", "-u"}} {
		if _, job, err := configured(t, strings.Fields(args)...); err != nil || !slices.Equal(job.Command, want) {
			t.Errorf("with %q the command is %q, want %q; error: %v", args, job.Command, want, err)
		}
	}
}

func TestOnlyACommandLineConsentsToSimulation(t *testing.T) {
	for _, c := range []struct {
		file, args string
		platform   attest.Platform
		policy     bool
	}{
		{"policy: ci.yaml", "", "", true},
		{"policy: ci.yaml", "--simulate", attest.SimSNP, true},
		{"platform: snp\npolicy: prod.yaml", "", attest.SNP, true},
		{"platform: snp\npolicy: prod.yaml", "--simulate=false", attest.SNP, true},
		{"platform: snp\npolicy: prod.yaml", "--platform tdx", attest.TDX, true},
		{"platform: snp\npolicy: prod.yaml", "--simulate", attest.SimSNP, false},
		{"platform: snp\npolicy: prod.yaml", "--platform tpm", attest.TPM, false},
		{"platform: snp\npolicy: prod.yaml", "--simulate --policy job/prod.yaml", attest.SimSNP, true},
		{"platform: tdx", "--simulate", attest.SimTDX, false},
		{"platform: tdx", "--simulate --platform sim-snp", attest.SimSNP, false},
	} {
		inProject(t, "version: 1\ncommand: id\n"+c.file)
		_, job, err := configured(t, strings.Fields(c.args)...)
		if err != nil || job.Platform != c.platform || (job.Policy != nil) != c.policy {
			t.Errorf("%q with %q: platform %q, a policy: %t, error: %v", c.file, c.args, job.Platform, job.Policy != nil, err)
		}
	}
}

func TestASimulatedJobForHardwareIsNotSentToTheEnvironmentsRunner(t *testing.T) {
	for _, c := range []struct{ file, args, want string }{
		{"platform: snp", "--simulate", ""},
		{"policy: prod.yaml\nhost: https://file", "--platform tpm", ""},
		{"platform: snp", "", "https://env"},
		{"policy: ci.yaml", "--simulate", "https://env"},
		{"platform: snp", "--simulate --host https://flag", "https://flag"},
	} {
		inProject(t, "version: 1\ncommand: id\n"+c.file)
		t.Setenv("CLOISTER_HOST", "https://env")
		if f, _, err := configured(t, strings.Fields(c.args)...); err != nil || f.host.address() != c.want {
			t.Errorf("%q with %q goes to %q, want %q; error: %v", c.file, c.args, f.host.address(), c.want, err)
		}
	}
}

func TestFaultsOfAJobFile(t *testing.T) {
	hex := strings.Repeat("5e", 32)
	for file, want := range map[string]string{
		"simulate: true":        "simulate: only a command line can agree",
		"simulate: false":       "simulate: only a command line can agree",
		"platform: sim-snp":     "platform: only a command line can agree",
		"platform: 'SIM-TDX'":   "platform: only a command line can agree",
		"platform: tpm":         "platform: only a command line can agree",
		"from: 0123":            "from: a checkpoint brings settings of its own",
		"simulate-fault: debug": "simulate-fault: a fault is injected from the command line",
		"config: other.yaml":    "config: one job file cannot name another",

		"secret: salt=hunter2":               "secret: a job file holds no secret's value",
		"secret: {salt: hunter2}":            "secret: want a list of NAME=@FILE",
		"upstream-proxy: http://u:hunter2@p": "upstream-proxy: whoever reads a job file would have the password",
		"host-token-file: RUNNER":            "host-token-file: whoever reads a job file would have this token",
		"env: {T: Bearer BROKER}":            "env.T: whoever reads a job file would have this token",

		"memroy: 1G":            `unknown key "memroy"; did you mean "memory"?`,
		"max_output: 1M":        `unknown key "max_output"; did you mean "max-output"?`,
		"--cpus: 1":             `unknown key "--cpus"; did you mean "cpus"?`,
		"kernel: slin":          `kernel: unknown value "slin"; did you mean "slim"?`,
		"cpus: two":             "cpus: want a whole number",
		"memory: lots":          `memory: want a size such as 512M or 2G, got "lots"`,
		"timeout: 30":           `timeout: want a time such as 90s, 5m or 2h, got "30"`,
		"tty: maybe":            "tty: want true or false",
		"policy:":               "policy: want text, got nothing",
		"policy: ''":            "policy: is empty",
		"policy: [a, b]":        "policy: want text, got a list",
		"policy: ~/p.yaml":      "policy: no shell reads this file",
		"image: stray":          "image: a file of this name is in the working folder",
		"in: 'a.csv:'":          "in: want PATH or PATH:NAME",
		"allow: a.example:x":    `allow: --allow "a.example:x"`,
		"env: [A B=1]":          "env: want NAME=VALUE",
		"label: {a=b: c}":       `label.a=b: a name cannot hold "="`,
		"standby: soon":         "standby: want a time",
		"command: python3 a.py": "command: no shell splits this",
	} {
		tokens := strings.NewReplacer("RUNNER", "cloisterhost1."+hex+"."+hex[:16]+"."+hex, "BROKER", "cloister1."+hex+".default."+hex[:16]+"."+hex)
		inProject(t, "version: 1\n"+tokens.Replace(file))
		_, _, err := configured(t, "--simulate", "id")
		if err == nil || !strings.HasPrefix(err.Error(), "job/cloister.yaml:2: "+want) {
			t.Errorf("%s: got %v, want %s", file, err, want)
		} else if strings.Contains(err.Error(), "hunter2") || strings.Contains(err.Error(), hex) {
			t.Errorf("the fault shows the secret: %v", err)
		}
	}
}

func TestAJobFileOverwritesOnlyItsOwnFolder(t *testing.T) {
	for args, want := range map[string]bool{"": true, "--out job/result": true, "--out stray": false, "--out stray --overwrite": true} {
		inProject(t, "version: 1\ncommand: id\nout: result\noverwrite: true")
		if _, job, err := configured(t, strings.Fields(args)...); err != nil || job.Overwrite != want {
			t.Errorf("with %q, Overwrite is %t; error: %v", args, job.Overwrite, err)
		}
	}
}
