package policies

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
)

func judgeJob(t *testing.T, p *Policy, change func(*Job, *manifest.Manifest)) Verdict {
	t.Helper()
	j, r := reviewedJob(), authentic(attest.SNP)
	change(j, j.Manifest)
	return p.Appraise(r, launch(t, r, j))
}

func TestManifestConditions(t *testing.T) {
	type mf = manifest.Manifest
	input := func(name, digest string) func(*Job, *mf) { return func(j *Job, _ *mf) { j.addInput(name, digest) } }
	env := func(name, value string) func(*Job, *mf) { return func(j *Job, _ *mf) { j.setEnv(name, value) } }
	egress := func(e manifest.Egress) func(*Job, *mf) { return func(_ *Job, m *mf) { m.Egress = append(m.Egress, e) } }
	p := mustParse(t, fixture(t))
	for _, c := range []struct {
		name        string
		change      func(*Job, *mf)
		key, reason string
	}{
		{"as reviewed", func(*Job, *mf) {}, "", ""},
		{"other image", func(_ *Job, m *mf) { m.Image.RootHash[0]++ }, "image", "image is not in the policy"},
		{"other image under the right name", func(_ *Job, m *mf) {
			m.Image.Name, m.Image.Digest, m.Image.RootHash = digest32(0xe1).String(), fileDigest(0xe1), digest32(2)
		}, "image", "image"},
		{"right image under another name", func(_ *Job, m *mf) { m.Image.Name = "anything" }, "", ""},

		{"second command", func(_ *Job, m *mf) { m.Command = append(m.Command, "--dry-run") }, "", ""},
		{"one more argument", func(_ *Job, m *mf) { m.Command = append(m.Command, "--raw") }, "command", "command is not in the policy"},
		{"words joined", func(_ *Job, m *mf) { m.Command = []string{"python3 redact.py"} }, "command", "command"},
		{"the image's command", func(_ *Job, m *mf) { m.Command = nil }, "command", "command"},
		{"entrypoint skipped", func(_ *Job, m *mf) { m.SkipEntrypoint = true }, "skip_entrypoint", "skip_entrypoint"},
		{"listed workdir", func(_ *Job, m *mf) { m.WorkDir = "/sandbox" }, "", ""},
		{"workdir in the data", func(_ *Job, m *mf) { m.WorkDir = "/sandbox/scans" }, "workdir", "workdir"},

		{"free variable", env("BATCH", "7"), "", ""},
		{"optional variable", env("LANG", "C.UTF-8"), "", ""},
		{"keyword as a value", env("LANG", "unset"), "env", `"LANG" is not as the policy allows`},
		{"PYTHONPATH", env("PYTHONPATH", "/sandbox/scans"), "env", `"PYTHONPATH" is not in the policy`},
		{"other value", env("MODE", "lax"), "env", `"MODE" is not as the policy allows`},
		{"variable left out", func(_ *Job, m *mf) { m.Env = nil }, "env", `"MODE" is missing`},
		{"value withheld", func(j *Job, m *mf) { delete(j.Disclosure, m.Env[0].Value) }, "env", `"MODE" is withheld`},
		{"free value withheld", func(j *Job, m *mf) { j.setEnv("BATCH", "7"); delete(j.Disclosure, m.Env[0].Value) }, "", ""},
		{"false opening", func(j *Job, m *mf) {
			j.setEnv("MODE", "lax")
			j.Disclosure[m.Env[0].Value] = manifest.NewOpening([]byte("strict"))
		}, "env", "withheld"},

		{"more data", input("März 2030.csv", fileDigest(3)), "", ""},
		{"optional code", input("lib", treeDigest(0xf2)), "", ""},
		{"allowed folder", input("scans", treeDigest(3)), "", ""},
		{"changed code", func(j *Job, m *mf) { m.Inputs[0].Content = j.Disclosure.Commit(fileDigest(3)) }, "inputs", `"redact.py" has digest`},
		{"folder with a file's digest", func(j *Job, m *mf) { m.Inputs[0].Content = j.Disclosure.Commit(treeDigest(0xf1)) }, "inputs", "has digest"},
		{"code left out", func(_ *Job, m *mf) { m.Inputs = m.Inputs[1:] }, "inputs", `"redact.py" is missing`},
		{"data left out", func(_ *Job, m *mf) { m.Inputs = m.Inputs[:1] }, "inputs", `"*.csv" is missing`},
		{"sitecustomize.py", input("sitecustomize.py", fileDigest(3)), "inputs", `"sitecustomize.py" is not in the policy`},
		{"code that starts like data", input("a.csv.py", fileDigest(3)), "inputs", "not in the policy"},
		{"line break after the ending", input("a.csv\n", fileDigest(3)), "inputs", "not in the policy"},
		{"data in another folder", input("re/a.csv", fileDigest(3)), "inputs", "not in the policy"},
		{"hidden data", input(".a.csv", fileDigest(3)), "inputs", "not in the policy"},
		{"data named like an option", input("-a.csv", fileDigest(3)), "inputs", "not in the policy"},
		{"folder or link as data", input("a.csv", treeDigest(3)), "inputs", "is a folder or a link"},
		{"data inside pinned code", func(j *Job, _ *mf) {
			j.addInput("lib/a.csv", fileDigest(3))
			j.addInput("lib", treeDigest(0xf2))
		}, "inputs", `"lib/a.csv" repeats another input, or lies inside one`},
		{"name repeated", input("patients.csv", fileDigest(3)), "inputs", "repeats"},
		{"read-only data", func(_ *Job, m *mf) { m.Inputs[1].ReadOnly = true }, "inputs", "is read-only"},
		{"executable data", func(_ *Job, m *mf) { m.Inputs[1].Executable = true }, "inputs", "is executable"},
		{"executable code", func(_ *Job, m *mf) { m.Inputs[0].Executable = true }, "inputs", "is executable"},
		{"tool", func(j *Job, _ *mf) { j.addInput("tool", fileDigest(0xf4)).Executable = true }, "", ""},
		{"tool disabled", input("tool", fileDigest(0xf4)), "inputs", "is not executable"},
		{"code's digest withheld", func(j *Job, m *mf) { delete(j.Disclosure, m.Inputs[0].Content) }, "inputs", "digest withheld"},
		{"data's digest withheld", func(j *Job, m *mf) { delete(j.Disclosure, m.Inputs[1].Content) }, "inputs", "digest withheld"},
		{"folder's digest withheld", func(j *Job, _ *mf) { delete(j.Disclosure, j.addInput("scans", treeDigest(3)).Content) }, "", ""},
		{"name withheld", func(j *Job, _ *mf) { delete(j.Disclosure, j.addInput("a.csv", fileDigest(3)).Name) }, "inputs manifest_rule", "number 3 has its name withheld"},

		{"local secret", func(_ *Job, m *mf) {
			m.Secrets = append(m.Secrets, manifest.Secret{Name: "token", Broker: digest32(4), Value: digest32(4)})
		}, "", ""},
		{"other secret", func(_ *Job, m *mf) { m.Secrets = append(m.Secrets, manifest.Secret{Name: "z", Broker: digest32(0x5a)}) }, "secrets", `"z" is not in the policy`},
		{"other broker", func(_ *Job, m *mf) { m.Secrets[0].Broker[0]++ }, "secrets", `"salt" is not as the policy allows`},
		{"owner's own salt", func(_ *Job, m *mf) { m.Secrets[0].Value = digest32(4) }, "secrets", `"salt" is not as the policy allows`},
		{"secret left out", func(_ *Job, m *mf) { m.Secrets = nil }, "secrets", `"salt" is missing`},

		{"listed egress", egress(manifest.Egress{Host: "api.example.com", Port: 443}), "", ""},
		{"other port", egress(manifest.Egress{Host: "api.example.com", Port: 80}), "egress", "not in the policy"},
		{"subdomain", egress(manifest.Egress{Host: "x.api.example.com", Port: 443}), "egress", "not in the policy"},
		{"host-visible unasked", egress(manifest.Egress{Host: "api.example.com", Port: 443, HostVisible: true}), "egress", "visible to the host"},
		{"host-visible by name", egress(manifest.Egress{Host: "mirror.example.com", Port: 80, HostVisible: true}), "", ""},

		{"both recipients", func(_ *Job, m *mf) { m.Recipients = []string{"age1beta", "age1alpha"} }, "", ""},
		{"one more recipient", func(_ *Job, m *mf) { m.Recipients = append(m.Recipients, "age1gamma") }, "recipients", `sealed to "age1gamma"`},
		{"no recipient", func(_ *Job, m *mf) { m.Recipients = nil }, "recipients", "output is not sealed"},
		{"interactive", func(_ *Job, m *mf) { m.Interactive = true }, "interactive", "is interactive"},
		{"terminal", func(_ *Job, m *mf) { m.Interactive, m.Terminal = true, true }, "interactive manifest_terminal", "has a terminal"},

		{"limits at their bounds", func(_ *Job, m *mf) { m.Limits.Memory, m.Limits.Disk, m.Limits.TimeoutMS = 2<<30, 1, 600_000 }, "", ""},
		{"more CPUs", func(_ *Job, m *mf) { m.Limits.CPUs = 2 }, "limits", "cpus is 2, and the policy has 1"},
		{"more memory", func(_ *Job, m *mf) { m.Limits.Memory = 3 << 30 }, "limits", "memory is 3G, and the policy has 512M to 2G"},
		{"more processes", func(_ *Job, m *mf) { m.Limits.PIDs++ }, "limits", "at most 1024"},
		{"stopped half way", func(_ *Job, m *mf) { m.Limits.TimeoutMS = 5 }, "limits", "timeout is 5ms, and the policy has at least 10m0s"},
		{"listed label", func(_ *Job, m *mf) { m.Labels = map[string]string{"ticket": "7"} }, "", ""},
		{"other label", func(_ *Job, m *mf) { m.Labels = map[string]string{"approved": "yes"} }, "labels", `"approved" is not in the policy`},
		{"other owner", func(_ *Job, m *mf) { m.Owner[0]++ }, "owner", "owner is not in the policy"},
		{"rule", func(j *Job, _ *mf) {
			for i := range 3 {
				j.addInput(fmt.Sprint(i, ".csv"), fileDigest(3))
			}
		}, "rule", "at most four inputs"},
	} {
		t.Run(c.name, func(t *testing.T) {
			if c.key != "" {
				c.key = "manifest_" + c.key
			}
			wantVerdict(t, judgeJob(t, p, c.change), c.key, c.reason)
		})
	}
}

func TestAWithheldValueIsNoViolation(t *testing.T) {
	type mf = manifest.Manifest
	for name, c := range map[string]struct {
		change    func(*Job, *mf)
		undecided bool
	}{
		"nothing else":  {func(*Job, *mf) {}, true},
		"one more name": {func(j *Job, _ *mf) { j.setEnv("PYTHONPATH", "x") }, false},
		"other image":   {func(_ *Job, m *mf) { m.Image.RootHash[0]++ }, false},
		"too few files": {func(_ *Job, m *mf) { m.Inputs = m.Inputs[:1] }, false},
	} {
		v := judgeJob(t, mustParse(t, fixture(t)), func(j *Job, m *mf) {
			c.change(j, m)
			m.Command, m.Arguments = nil, j.Disclosure.Commit("python3")
			clear(j.Disclosure)
		})
		if refusal, ok := errors.AsType[*Refusal](v.Err()); !ok || refusal.Undecided() != c.undecided {
			t.Errorf("with %s wrong: %v", name, v.Err())
		}
	}
}

func TestABrokersKeyMayNameItsTenant(t *testing.T) {
	key := digest32(0x5a)
	for written, want := range map[string][]string{"KEY": {""}, "KEY/clinic": {"clinic"}, "[KEY/a, KEY/default]": {"a", "default"}} {
		p := mustParse(t, withConditions(t, "env: any, inputs: any, recipients: any, secrets: {salt: "+strings.ReplaceAll(written, "KEY", key.String())+"}"))
		wantVerdict(t, judgeJob(t, p, func(*Job, *manifest.Manifest) {}), "", "")
		if got := p.Sources(reviewedJob().Manifest); len(got) != 1 || got[0].Broker != key || !slices.Equal(got[0].Tenants, want) {
			t.Errorf("%s: got %v", written, got)
		}
	}
	if _, err := Parse("p", []byte(withConditions(t, "secrets: {salt: "+key.String()+"/}"))); !strings.Contains(fmt.Sprint(err), "not the name of a tenant") {
		t.Errorf("with an empty tenant: %v", err)
	}
}

// withConditions returns the fixture with other conditions, besides the required ones.
func withConditions(tb testing.TB, conditions string) string {
	tb.Helper()
	text, _, _ := strings.Cut(fixture(tb), "\nmanifest:")
	return text + "\nmanifest: {image: any, command: any, limits: any, " + conditions + "}\n"
}

const openConditions = "env: any, inputs: any, secrets: any, recipients: any, "

func TestWhatIsNotMentionedIsRefused(t *testing.T) {
	everything := func(_ *Job, m *manifest.Manifest) {
		m.SkipEntrypoint, m.WorkDir, m.Interactive, m.Terminal = true, "/tmp", true, true
		m.Labels = map[string]string{"a": "b"}
	}
	v := judgeJob(t, mustParse(t, withConditions(t, "")), func(j *Job, m *manifest.Manifest) {
		everything(j, m)
		m.Egress = []manifest.Egress{{Host: "example.com", Port: 443}}
	})
	var want []string
	for key := range strings.FieldsSeq("skip_entrypoint workdir env inputs secrets egress recipients interactive terminal labels") {
		want = append(want, "manifest_"+key)
	}
	wantVerdict(t, v, strings.Join(want, " "), "and 7 more")

	open := withConditions(t, openConditions+"skip_entrypoint: any, workdir: any, labels: any, interactive: true, terminal: true")
	wantVerdict(t, judgeJob(t, mustParse(t, open), everything), "", "")

	untimed := mustParse(t, fixture(t, "    timeout: {min: 10m}\n", ""))
	wantVerdict(t, judgeJob(t, untimed, func(_ *Job, m *manifest.Manifest) { m.Limits.TimeoutMS = 1e9 }), "manifest_limits", "the policy has unset")
	bounded := mustParse(t, fixture(t, "{min: 10m}", "{max: 10m}"))
	wantVerdict(t, judgeJob(t, bounded, func(*Job, *manifest.Manifest) {}), "manifest_limits", "timeout is unset")
}

func TestQuotedKeywordIsText(t *testing.T) {
	p := mustParse(t, fixture(t, "BATCH: any", `BATCH: "any"`))
	wantVerdict(t, judgeJob(t, p, func(j *Job, _ *manifest.Manifest) { j.setEnv("BATCH", "any") }), "", "")
	wantVerdict(t, judgeJob(t, p, func(j *Job, _ *manifest.Manifest) { j.setEnv("BATCH", "7") }), "manifest_env", "BATCH")
}

func TestJobMustBeTheOneBound(t *testing.T) {
	p := mustParse(t, fixture(t))
	for _, platform := range []attest.Platform{attest.SNP, attest.TDX} {
		r := authentic(platform)
		want := launch(t, r, reviewedJob())
		wantVerdict(t, p.Appraise(r, want), "", "")

		other := want
		other.Job = reviewedJob()
		wantVerdict(t, p.Appraise(r, other), "manifest", "launched for another manifest")
		wantVerdict(t, machinesOnly(t).Appraise(r, other), "manifest", "launched for another manifest")

		other.Job = &Job{}
		wantVerdict(t, p.Appraise(r, other), "manifest", "manifest is not valid")
		other.Job = nil
		wantVerdict(t, p.Appraise(r, other), "manifest", "could not judge: the policy has conditions on the manifest")
		other.Job, other.ReportData = want.Job, nil
		wantVerdict(t, p.Appraise(r, other), "report_data", "report data")

		r.Claims.HostData[len(r.Claims.HostData)-1]++
		wantVerdict(t, p.Appraise(r, want), "manifest", "another manifest")
	}
	r := authentic(attest.TPM)
	wantVerdict(t, p.Appraise(r, launch(t, r, reviewedJob())), "manifest tpm_starts", "another manifest")
}

func TestVerdictKeepsHiddenValues(t *testing.T) {
	p := mustParse(t, fixture(t, "size(manifest.input_names) <= 4", `'{"a": true}[manifest.env["MODE"]]'`))
	v := judgeJob(t, p, func(j *Job, _ *manifest.Manifest) {
		j.setEnv("MODE", "canary")
		j.setEnv("TOKEN", "canary")
		j.addInput("a.csv", treeDigest(0xcc))
	})
	wantVerdict(t, v, "manifest_env manifest_inputs manifest_rule", "MODE")
	if text := fmt.Sprint(v, v.Err()); strings.Contains(text, "canary") || strings.Contains(text, "cccc") || strings.Contains(text, "9999") {
		t.Errorf("the verdict shows a hidden value: %s", text)
	}
}

// Opening the value anew for each mention would hash 120 GB.
func TestOneLargeValueMentionedOften(t *testing.T) {
	v := judgeJob(t, mustParse(t, fixture(t)), func(j *Job, m *manifest.Manifest) {
		large := j.Disclosure.Commit(strings.Repeat("a/", 2<<20) + "a.csv")
		for i := range 10_000 {
			m.Inputs = append(m.Inputs, manifest.Input{Name: large, Content: large})
			m.Env = append(m.Env, manifest.Variable{Name: fmt.Sprintf("V%05d", i), Value: large})
		}
	})
	wantVerdict(t, v, "manifest_env manifest_inputs manifest_rule", "V00000")
	if size := len(fmt.Sprint(v.Checks)); size > 10_000 {
		t.Errorf("the checks take %d bytes of a log", size)
	}
}

func TestRules(t *testing.T) {
	withhold := func(j *Job, m *manifest.Manifest) { delete(j.Disclosure, m.Env[0].Value) }
	keep := func(*Job, *manifest.Manifest) {}
	for _, c := range []struct {
		cel     string
		change  func(*Job, *manifest.Manifest)
		outcome string
	}{
		{`manifest.command[0] == "python3" && manifest.env["MODE"].matches("^str") && manifest.limits["cpus"] == 1`, keep, "true"},
		{`manifest.inputs["redact.py"].startsWith("sha256:f1") && "salt" in manifest.secrets && size(manifest.egress) == 0`, keep, "true"},
		{`manifest.interactive`, keep, "false"},
		{`manifest.command[5] != "x"`, keep, "missing key or item"},
		{`manifest.env["MODE"] != "lax"`, withhold, "withheld"},
		{`!manifest.env.exists(k, manifest.env[k] == "lax")`, withhold, "withheld"},
		{`manifest.env != {"MODE": "lax"}`, withhold, "withheld"},
		{`manifest.env_names == ["MODE"]`, withhold, "true"},
		{`manifest.command.all(a, manifest.command.all(b, manifest.command.all(c, true))) || true`, func(_ *Job, m *manifest.Manifest) {
			m.Command = slices.Repeat([]string{"x"}, 2000)
		}, "cost limit"},
	} {
		p := mustParse(t, withConditions(t, openConditions+"rules: [{says: so be it, cel: '"+c.cel+"'}]"))
		v := judgeJob(t, p, c.change)
		if got := v.Checks[len(v.Checks)-1]; !strings.Contains(got.Actual, c.outcome) || v.Accepted != (c.outcome == "true") {
			t.Errorf("%s: accepted %v with %+v, want %q", c.cel, v.Accepted, got, c.outcome)
		}
	}
}

func TestRulesDoNotReadAnAbsentClaimAsZero(t *testing.T) {
	p := machinesOnly(t, "claims.snp.ecc_enabled", `claims.snp.cpuid.stepping < 2 && claims.snp.policy == "0x0" && claims.host_data.startsWith("00")`)
	r := authentic(attest.SNP)
	wantVerdict(t, p.Appraise(r, Expect{Time: today}), "rule", "a rule is not met")
	r.Claims.SNP.CPUID = &attest.CPUID{Stepping: 1}
	wantVerdict(t, p.Appraise(r, Expect{Time: today}), "", "")
}
