package policies

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/test/fuzztest"
)

// A knob is one key of a policy, with the facts that it judges.
type knob struct {
	// key is SECTION.KEY, where the section is a platform, "manifest" or "top".
	key string
	// draw gives a value and one that says no less. "" leaves the key out.
	draw func(*rapid.T) (loose, tight string)
	vary func(*rapid.T, *attest.Result, *Job)
}

// ladder draws two of its values, each of which says more than the one before.
func ladder(values ...string) func(*rapid.T) (string, string) {
	return func(t *rapid.T) (string, string) {
		i := rapid.IntRange(0, len(values)-2).Draw(t, "loose")
		return values[i], values[rapid.IntRange(i+1, len(values)-1).Draw(t, "tight")]
	}
}

// fewer is a ladder of ever shorter lists, in some order of the items. It starts with widest, if there is one.
func fewer(widest string, items ...string) func(*rapid.T) (string, string) {
	return func(t *rapid.T) (string, string) {
		values := strings.Fields(widest)
		for left := rapid.Permutation(items).Draw(t, "items"); len(left) > 0; left = left[1:] {
			values = append(values, "["+strings.Join(left, ", ")+"]")
		}
		return ladder(values...)(t)
	}
}

// within puts both values in a pattern.
func within(pattern string, draw func(*rapid.T) (string, string)) func(*rapid.T) (string, string) {
	return func(t *rapid.T) (string, string) {
		loose, tight := draw(t)
		return fmt.Sprintf(pattern, loose), fmt.Sprintf(pattern, tight)
	}
}

func oneOf[T any](t *rapid.T, values ...T) T { return rapid.SampledFrom(values).Draw(t, "fact") }

func claim(vary func(*rapid.T, *attest.Claims)) func(*rapid.T, *attest.Result, *Job) {
	return func(t *rapid.T, r *attest.Result, _ *Job) { vary(t, &r.Claims) }
}

func field(vary func(*rapid.T, *manifest.Manifest)) func(*rapid.T, *attest.Result, *Job) {
	return func(t *rapid.T, _ *attest.Result, j *Job) { vary(t, j.Manifest) }
}

func hexOf(b byte, n int) string { return fmt.Sprintf("%x", repeat(b, n)) }

var machineKnobs = []knob{
	{"top.expires", ladder("", "2030-06-02", "2030-06-01T00:00:01Z", "2030-06-01", "1969-01-01"), func(*rapid.T, *attest.Result, *Job) {}},
	{"snp.measurements", fewer("any", hexOf(1, 48), hexOf(2, 48)), claim(func(t *rapid.T, c *attest.Claims) { c.Measurement = repeat(oneOf[byte](t, 1, 2, 3), 48) })},
	{"snp.products", ladder("any", "{Genoa: {min_tcb: any}, Milan: {min_tcb: any}}", "{Genoa: {min_tcb: any}}"),
		claim(func(t *rapid.T, c *attest.Claims) { c.Product = oneOf(t, "Genoa", "Milan", "Turin", "") })},
	{"snp.products", func(t *rapid.T) (string, string) {
		pattern := "{Genoa: {min_tcb: any, " + oneOf(t, "min_committed_tcb", "min_launch_tcb") + ": %s}}"
		floors := ladder("any", "{bootloader: 0, tee: 0, snp: 0, microcode: 1}", "{bootloader: 0, tee: 0, snp: 1, microcode: 1}", "{bootloader: 1, tee: 1, snp: 2, microcode: 1}")
		return within(oneOf(t, "{Genoa: {min_tcb: %s}}", pattern), floors)(t)
	}, claim(func(t *rapid.T, c *attest.Claims) {
		*oneOf(t, &c.SNP.LaunchTCB, &c.SNP.CommittedTCB, &c.SNP.ReportedTCB, &c.SNP.CurrentTCB) = attest.TCB{Bootloader: 1, TEE: 1, SNP: oneOf[uint8](t, 0, 1, 2), Microcode: oneOf[uint8](t, 1, 0)}
	})},
	{"snp.vmpl", fewer("", "0", "1", "3"), claim(func(t *rapid.T, c *attest.Claims) { c.SNP.VMPL = oneOf[uint32](t, 0, 1, 2, 3) })},
	{"snp.chips", fewer("any", hexOf(1, 64), hexOf(2, 64)), claim(func(t *rapid.T, c *attest.Claims) { c.SNP.ChipID = repeat(oneOf[byte](t, 1, 2, 0), 64) })},
	{"snp.allow", fewer("", "debug", "migration", "missing_crl"), func(t *rapid.T, r *attest.Result, _ *Job) {
		*oneOf(t, &r.Claims.Debug, &r.Claims.SNP.MigrationAgent, &r.Checks[2].Undecided) = true
		r.Checks[2].OK = !r.Checks[2].Undecided
	}},
	{"snp.rules", ladder("", "[{says: a, cel: claims.snp.ecc_enabled}]", "[{says: a, cel: claims.snp.ecc_enabled}, {says: b, cel: '!claims.snp.smt_enabled'}]"),
		claim(func(t *rapid.T, c *attest.Claims) {
			c.SNP.ECCEnabled, c.SNP.SMTEnabled = oneOf(t, true, false), oneOf(t, true, false)
		})},
	{"tdx.measurements", within("{mrtd: "+hexOf(0xb0, 48)+", rtmr1: "+hexOf(0x11, 48)+", rtmr2: "+hexOf(0x12, 48)+", rtmr0: %s}", ladder("any", hexOf(0x10, 48), hexOf(0x10, 48)+", rtmr3: "+hexOf(0x13, 48))),
		claim(func(t *rapid.T, c *attest.Claims) {
			c.RTMRs[oneOf(t, 0, 3, 1)] = repeat(oneOf[byte](t, 0x10, 0x13), 48)
		})},
	{"tdx.products", fewer("any", "Emerald Rapids", "Granite Rapids"), claim(func(t *rapid.T, c *attest.Claims) { c.Product = oneOf(t, "Emerald Rapids", "Granite Rapids", "") })},
	{"tdx.tcb_statuses", fewer("", "UpToDate", "OutOfDate", "SWHardeningNeeded"),
		claim(func(t *rapid.T, c *attest.Claims) {
			c.TCBStatus = oneOf(t, attest.UpToDate, attest.OutOfDate, attest.SWHardeningNeeded, "Revoked")
		})},
	{"tdx.advisories", ladder("[INTEL-SA-1, INTEL-SA-2]", "[INTEL-SA-1]", "[]"),
		claim(func(t *rapid.T, c *attest.Claims) {
			c.Advisories = oneOf(t, nil, []string{"INTEL-SA-1"}, []string{"INTEL-SA-1", "INTEL-SA-2"}, []string{"INTEL-SA-3"})
		})},
	{"tdx.min_evaluation_number", ladder("", "0", "18", "19"), claim(func(t *rapid.T, c *attest.Claims) { c.TDX.TCBEvaluationDataNumber = oneOf(t, 17, 18, 19) })},
	{"tdx.allow", fewer("", "debug", "sept_ve", "service_td"), claim(func(t *rapid.T, c *attest.Claims) {
		oneOf(t, func() { c.Debug = true }, func() { c.TDX.SEPTVEDisable = false }, func() { c.TDX.MRServiceTD = repeat(1, 48) })()
	})},
}

var jobKnobs = []knob{
	{"manifest.image", fewer("any", hexOf(1, 32), hexOf(2, 32)), field(func(t *rapid.T, m *manifest.Manifest) { m.Image.RootHash = digest32(oneOf[byte](t, 1, 2, 3)) })},
	{"manifest.owner", fewer("any", hexOf(1, 32), hexOf(2, 32)), field(func(t *rapid.T, m *manifest.Manifest) { m.Owner = digest32(oneOf[byte](t, 1, 2, 3)) })},
	{"manifest.command", fewer("any", "[a]", "[a, b]", "[]"), field(func(t *rapid.T, m *manifest.Manifest) { m.Command = strings.Fields(oneOf(t, "a", "a b", "", "b")) })},
	{"manifest.workdir", fewer("any", "/a", "/b", "unset"), field(func(t *rapid.T, m *manifest.Manifest) { m.WorkDir = oneOf(t, "/a", "/b", "", "/c") })},
	{"manifest.writable", fewer("any", "/a", "/b"), field(func(t *rapid.T, m *manifest.Manifest) {
		m.Writable = strings.Fields(oneOf(t, "/a", "/a /b", "", "/a/c"))
	})},
	{"manifest.recipients", fewer("any", "age1a", "age1b", "unset"), field(func(t *rapid.T, m *manifest.Manifest) {
		m.Recipients = strings.Fields(oneOf(t, "age1a", "age1a age1b", "", "age1c"))
	})},
	{"manifest.interactive", ladder("true\n  terminal: true", "true", "false", ""), field(func(t *rapid.T, m *manifest.Manifest) {
		m.Interactive = oneOf(t, true, false)
		m.Terminal = m.Interactive && oneOf(t, true, false)
	})},
	{"manifest.labels", ladder("any", "{a: any}", "{a: [b, unset]}", ""), field(func(t *rapid.T, m *manifest.Manifest) {
		m.Labels = oneOf(t, map[string]string{"a": "b"}, map[string]string{"a": ""}, map[string]string{"c": "b"}, nil)
	})},
	{"manifest.env", within("{MODE: %s}", fewer("any", "strict", "lax", "unset")), func(t *rapid.T, _ *attest.Result, j *Job) {
		j.setEnv("MODE", oneOf(t, "strict", "lax", ""))
		oneOf(t, func() {}, func() { j.Manifest.Env = nil }, func() { delete(j.Disclosure, j.Manifest.Env[0].Value) })()
	}},
	{"manifest.secrets", within("{salt: %s}", fewer("any", hexOf(0x5a, 32), "local", "unset")), field(func(t *rapid.T, m *manifest.Manifest) {
		oneOf(t, func() {}, func() { m.Secrets = nil }, func() { m.Secrets[0].Value[0] = 1 }, func() { m.Secrets[0].Broker[0] = 1 })()
	})},
	{"manifest.inputs", within("[{data: patients.csv}, %s]", ladder("{data: '*.py', folder: true, executable: true, optional: true}", "{data: '*.py', optional: true}",
		"{data: redact.py}", "{code: redact.py, digest: ["+hexOf(1, 32)+", "+hexOf(2, 32)+"]}", "{code: redact.py, digest: "+hexOf(1, 32)+"}")),
		func(t *rapid.T, _ *attest.Result, j *Job) {
			j.Manifest.Inputs = j.Manifest.Inputs[1:]
			if name := oneOf(t, "redact.py", "redact.py", "other.py", ""); name != "" {
				j.addInput(name, oneOf(t, fileDigest(1), fileDigest(2), treeDigest(1))).Executable = oneOf(t, false, false, true)
			}
		}},
	{"manifest.limits", within("{cpus: any, disk: any, pids: any, memory: %s}", ladder("any", "{max: 4G}", "{min: 1G, max: 4G}", "{min: 1G, max: 2G}", "2G")),
		field(func(t *rapid.T, m *manifest.Manifest) {
			m.Limits.Memory = oneOf[int64](t, 1, 1<<30, 2<<30, 4<<30, 4<<30+1)
		})},
	{"manifest.limits", within("{cpus: any, disk: any, pids: any, memory: any, max_output: %s}", ladder("any", "{max: 2K}", "{max: 1K}", "{max: 0}")),
		field(func(t *rapid.T, m *manifest.Manifest) { m.Limits.Output = oneOf[int64](t, 0, 1<<10, 2<<10) })},
	{"manifest.egress", within("[{to: '*.w.test:443'}, {to: 'a.w.test:443', %s}]", ladder("host_visible: true", "host_visible: false", "path: /v1", "path: /v1, methods: [GET, PUT]", "path: /v1/a, methods: GET")),
		field(func(t *rapid.T, m *manifest.Manifest) {
			rule, _ := manifest.ParseEgress(oneOf(t, "tcp://a.w.test:443", "a.w.test", "*.w.test", "a.w.test/v1", "PUT a.w.test/v1/a", "GET a.w.test/v1/a/b", "a.w.test/v11"))
			m.Egress = []manifest.Egress{rule}
		})},
	{"manifest.network", within("{max_upload: %s}", ladder("any", "2K", "1K", "1", "0")), field(func(t *rapid.T, m *manifest.Manifest) { m.Network.MaxUpload = oneOf[int64](t, 0, 1<<10, 2<<10) })},
	{"manifest.packages", within(npmConditions, ladder("any", "[a*, b]", "[a*]", "[ab]")), npmGate(func(t *rapid.T, x *manifest.Index) {
		x.Allow, x.Trust = strings.Fields(oneOf(t, "ab", "a*", "b", "")), strings.Fields(oneOf(t, "", "ab"))
	})},
	{"manifest.packages", within(npmConditions, ladder("any", "any, deny: c", "any, deny: c*", "any, deny: [c*, d]")),
		npmGate(func(t *rapid.T, x *manifest.Index) { x.Deny = strings.Fields(oneOf(t, "c", "c*", "", "c* d")) })},
	{"manifest.packages", within(npmConditions, ladder("any", "any, min_age: 1h", "any, min_age: 7d")),
		npmGate(func(t *rapid.T, x *manifest.Index) { x.Before = oneOf(t, 0, 1, today.Unix()-3600, today.Unix()) })},
}

const npmConditions = "{npm: {index: 'https://npm.test/', allow: %s}}"

func npmGate(vary func(*rapid.T, *manifest.Index)) func(*rapid.T, *attest.Result, *Job) {
	return field(func(t *rapid.T, m *manifest.Manifest) {
		m.Network.Packages.NPM.URL = "https://npm.test/"
		vary(t, &m.Network.Packages.NPM)
	})
}

// widest allows all that authentic and reviewedJob give.
var widest = map[string]string{
	"top.version": "1", "snp.measurements": "any", "snp.products": "any", "tdx.measurements": "any", "tdx.products": "any",
	"manifest.image": "any", "manifest.command": "any", "manifest.limits": "any", "manifest.env": "any",
	"manifest.inputs": "any", "manifest.secrets": "any", "manifest.recipients": "any",
}

func policyText(values map[string]string) string {
	sections := map[string]string{}
	for _, key := range slices.Sorted(maps.Keys(values)) {
		if section, name, _ := strings.Cut(key, "."); values[key] != "" {
			sections[section] += cmp.Or(map[string]string{"top": "\n"}[section], "\n  ") + name + ": " + values[key]
		}
	}
	return sections["top"] + "\nplatforms:\n snp:" + sections["snp"] + "\n tdx:" + sections["tdx"] + "\nmanifest:" + sections["manifest"] + "\n"
}

// Each knob is tightened, half of the time together with another, against facts
// near the edge of both. Each must be seen to accept, and to refuse what it accepted.
func TestTighteningNeverAcceptsMore(t *testing.T) {
	if testing.Short() {
		t.Skip("it reads thousands of policies")
	}
	fuzztest.Seed(t, 100)
	for _, k := range slices.Concat(machineKnobs, jobKnobs) {
		t.Run(k.key, func(t *testing.T) {
			outcomes := map[[2]bool]int{}
			rapid.Check(t, func(rt *rapid.T) {
				r, job := authentic(attest.SNP), reviewedJob()
				if strings.HasPrefix(k.key, "tdx.") {
					r = authentic(attest.TDX)
				}
				turned := []knob{k}
				if other := jobKnobs[rapid.IntRange(0, len(jobKnobs)-1).Draw(rt, "other")]; other.key != k.key && rapid.Bool().Draw(rt, "both") {
					turned = append(turned, other)
				}
				loose, tight := maps.Clone(widest), maps.Clone(widest)
				for _, k := range turned {
					loose[k.key], tight[k.key] = k.draw(rt)
					k.vary(rt, r, job)
				}
				want := launch(t, r, job)
				var accepted [2]bool
				for i, values := range []map[string]string{loose, tight} {
					// A policy that does not load accepts nothing, but only a cap of nothing is expected not to.
					p, err := Parse("p.yaml", []byte(policyText(values)))
					if err != nil && !strings.Contains(err.Error(), "max_upload") {
						rt.Fatal(err)
					}
					accepted[i] = p.Appraise(r, want).Accepted
				}
				if accepted[1] && !accepted[0] {
					rt.Fatalf("%+v\n%+v\nis refused by%s\nand accepted by%s", r.Claims, job.Manifest, policyText(loose), policyText(tight))
				}
				if len(turned) == 1 {
					outcomes[accepted]++
				}
			})
			both, narrowed, neither := outcomes[[2]bool{true, true}], outcomes[[2]bool{true, false}], outcomes[[2]bool{}]
			if t.Logf("alone: both accept %d, only the looser %d, neither %d", both, narrowed, neither); both == 0 || narrowed == 0 {
				t.Error("the facts do not reach this key's edge")
			}
		})
	}
}
