package policies

import (
	"bytes"
	"errors"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
)

var today = time.Date(2030, 6, 1, 0, 0, 0, 0, time.UTC)

func repeat(b byte, n int) []byte { return bytes.Repeat([]byte{b}, n) }

func digest32(b byte) manifest.Bytes32 { return manifest.Bytes32(repeat(b, 32)) }

// fixture returns testdata/v1.yaml with each pair of edits, old then new, applied.
func fixture(tb testing.TB, edits ...string) string {
	tb.Helper()
	data, err := os.ReadFile("testdata/v1.yaml")
	if err != nil {
		tb.Fatal(err)
	}
	text := string(data)
	for pair := range slices.Chunk(edits, 2) {
		if !strings.Contains(text, pair[0]) {
			tb.Fatalf("the fixture has no %q", pair[0])
		}
		text = strings.Replace(text, pair[0], pair[1], 1)
	}
	return text
}

func mustParse(tb testing.TB, text string) *Policy {
	tb.Helper()
	p, err := Parse("p.yaml", []byte(text))
	if err != nil {
		tb.Fatalf("%v\nin:\n%s", err, text)
	}
	return p
}

// machinesOnly is the fixture with any manifest allowed.
func machinesOnly(tb testing.TB, edits ...string) *Policy {
	tb.Helper()
	text, _, _ := strings.Cut(fixture(tb, edits...), "\nmanifest:")
	return mustParse(tb, text+"\nmanifest: any\n")
}

// authentic returns what a verifier makes of sound evidence that the fixture accepts.
func authentic(platform attest.Platform) *attest.Result {
	r := &attest.Result{
		Platform: platform, Genuine: !platform.Simulated(), Simulated: platform.Simulated(),
		Checks: []attest.Check{{Name: attest.CheckSignature, OK: true}, {Name: attest.CheckChain, OK: true}, {Name: attest.CheckCRLPresent, OK: true}},
	}
	switch platform {
	case attest.SNP, attest.SimSNP:
		tcb := attest.TCB{Bootloader: 10, TEE: 1, SNP: 23, Microcode: 84}
		r.Claims = attest.Claims{
			Product: "Genoa", Measurement: repeat(0xa1, 48), ReportData: repeat(7, 64), HostData: repeat(0, 32),
			SNP: &attest.SNPClaims{ChipID: repeat(0xc1, 64), ECCEnabled: true, AliasCheckComplete: true, ReportedTCB: tcb, CurrentTCB: tcb, CommittedTCB: tcb, LaunchTCB: tcb},
		}
	case attest.TDX, attest.SimTDX:
		r.Claims = attest.Claims{
			Product: "Emerald Rapids", Measurement: repeat(0xb0, 48), ReportData: repeat(7, 64), HostData: repeat(0, 48),
			RTMRs:     []attest.Hex{repeat(0x10, 48), repeat(0x11, 48), repeat(0x12, 48), repeat(0x13, 48)},
			TCBStatus: attest.UpToDate,
			TDX:       &attest.TDXClaims{SEPTVEDisable: true, PPID: repeat(0xc3, 16), TCBEvaluationDataNumber: 18},
		}
	default:
		r.Claims = attest.Claims{ReportData: []byte{7, 0}, TPM: &attest.TPMClaims{
			Bank: "sha256", SignatureHash: "sha256", Selection: []int{0, 4, 7},
			PCRs: map[int]attest.Hex{0: repeat(0xd0, 32), 4: repeat(0xd4, 32), 7: repeat(0xd7, 32)},
		}}
	}
	return r
}

func fileDigest(b byte) string { return "sha256:" + digest32(b).String() }

func treeDigest(b byte) string { return "tree-" + fileDigest(b) }

// reviewedJob returns a job that the fixture accepts.
func reviewedJob() *Job {
	j := &Job{Disclosure: manifest.Disclosure{}, Manifest: &manifest.Manifest{
		Version: manifest.Version, Image: manifest.Image{RootHash: digest32(0xe1), Blocks: 9},
		Command:    []string{"python3", "redact.py"},
		Limits:     manifest.Limits{CPUs: 1, Memory: 1 << 30, Disk: 1 << 29, PIDs: 1024},
		Secrets:    []manifest.Secret{{Name: "salt", Broker: digest32(0x5a)}},
		Recipients: []string{"age1alpha"}, Owner: digest32(0x0e), Nonce: digest32(1),
	}}
	j.setEnv("MODE", "strict")
	j.addInput("redact.py", fileDigest(0xf1))
	j.addInput("patients.csv", fileDigest(0x99))
	return j
}

func (j *Job) setEnv(name, value string) {
	env := slices.DeleteFunc(j.Manifest.Env, func(v manifest.Variable) bool { return v.Name == name })
	env = append(env, manifest.Variable{Name: name, Value: j.Disclosure.Commit(value)})
	slices.SortFunc(env, func(a, b manifest.Variable) int { return strings.Compare(a.Name, b.Name) })
	j.Manifest.Env = env
}

func (j *Job) addInput(name, digest string) *manifest.Input {
	m := j.Manifest
	m.Inputs = append(m.Inputs, manifest.Input{Name: j.Disclosure.Commit(name), Content: j.Disclosure.Commit(digest)})
	return &m.Inputs[len(m.Inputs)-1]
}

// launch binds j into r as hardware would, and returns what its owner expects.
func launch(tb testing.TB, r *attest.Result, j *Job) Expect {
	tb.Helper()
	encoded, err := j.Manifest.Encode()
	if err != nil {
		tb.Fatal(err)
	}
	digest := manifest.Digest(encoded)
	copy(r.Claims.HostData, digest[:])
	return Expect{ReportData: r.Claims.ReportData, Job: j, Time: today}
}

// wantVerdict requires acceptance if checks is empty. Otherwise exactly those
// checks must fail, and the refusal must give the reason.
func wantVerdict(t *testing.T, v Verdict, checks, reason string) {
	t.Helper()
	var failed []string
	for _, c := range v.Checks {
		if !slices.Contains(knownChecks, c.Name) {
			t.Errorf("the check %q is not one that a policy's tests can name", c.Name)
		}
		if !c.OK {
			failed = append(failed, c.Name)
		}
	}
	if got := strings.Join(failed, " "); got != checks || v.Accepted != (checks == "") {
		t.Fatalf("accepted %v with failed checks %q, want %q: %v", v.Accepted, got, checks, v.Err())
	}
	refusal, refused := errors.AsType[*Refusal](v.Err())
	if refused == v.Accepted {
		t.Fatalf("accepted is %v, but Err is %v", v.Accepted, v.Err())
	}
	if refused && (!strings.Contains(refusal.Error(), reason) || len(refusal.Checks) != len(failed)) {
		t.Errorf("refusal is %q with %d checks, want %q with %d", refusal, len(refusal.Checks), reason, len(failed))
	}
}
