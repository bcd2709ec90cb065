package audit

import (
	"bytes"
	"crypto/ed25519"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/attest/receipt"
	"github.com/cloister/cloister/attest/sim"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/policies"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(errs ...error) {
	if err := errors.Join(errs...); err != nil {
		panic(err)
	}
}

func newKey() (manifest.Bytes32, ed25519.PrivateKey) {
	public, private, _ := ed25519.GenerateKey(nil)
	return manifest.Bytes32(public), private
}

// A run is an honest receipt before it is signed, and an auditor's options.
type run struct {
	receipt.Receipt
	Options
	key, brokerKey ed25519.PrivateKey
	record         wire.Record
	authority      *sim.Authority
	dir            string
}

// newRun's time is in the life of the simulator's stored certificates.
func newRun(t *testing.T, platform attest.Platform, changes ...func(*manifest.Manifest)) *run {
	r, simulator := &run{dir: t.TempDir()}, t.TempDir()
	check(os.CopyFS(simulator, os.DirFS("../../attest/sim/testdata/v1")))
	r.authority = must(sim.Open(simulator))
	at := r.authority.Roots()[0].NotBefore.AddDate(0, 6, 0)
	guest, key := newKey()
	broker, brokerKey := newKey()
	r.key, r.brokerKey = key, brokerKey

	r.Out = r.path("out")
	check(os.MkdirAll(r.path("out/sub"), 0o700), r.write("out/sub/a", "a"), r.write("in", "data"), r.write("stdout", "yes"),
		os.Symlink("sub/a", r.path("out/near")), os.Symlink("/etc/passwd", r.path("out/far")))
	var list receipt.Listing
	check(wire.Walk(r.Out, wire.Listing(&list, func(wire.Entry, io.Reader) error { return nil })))
	digestOf := func(name string) string {
		var found reading
		check(wire.Walk(r.path(name), found.visitor()))
		return found.tree.Sum()
	}

	d := make(manifest.Disclosure)
	m := &manifest.Manifest{
		Version: manifest.Version, Image: manifest.Image{RootHash: manifest.Bytes32{1}, Blocks: 1}, Command: []string{"true"},
		Inputs:  []manifest.Input{{Name: d.Commit("data.csv"), Content: d.Commit(digestOf("in"))}},
		Secrets: []manifest.Secret{{Name: "salt", Broker: broker}}, Labels: map[string]string{"case": "17"},
		Limits: manifest.Limits{CPUs: 1, Memory: 1, Disk: 1, PIDs: 1}, Owner: guest, Nonce: guest,
	}
	for _, change := range changes {
		change(m)
	}
	encoded := must(m.Encode())
	digest := manifest.Digest(encoded)
	r.Receipt = receipt.Receipt{
		Platform: string(platform), Simulated: true, Manifest: encoded, Output: d.Commit(list.Sum()),
		Command: receipt.Command{Outcome: "exited", Stdout: d.Commit(digestOf("stdout"))}, FromOwner: receipt.FromOwner{Time: at.Add(time.Hour)},
	}
	// As from hardware: the evidence comes bare, and the owner brings the collateral.
	evidence := must(attest.Parse(must(r.authority.Attest(sim.Guest{Platform: platform, Measurement: make([]byte, 48), HostData: digest[:]}, receipt.ReportData(guest)))))
	r.Evidence, r.SimRoots = evidence.Bytes(), r.authority.Roots()
	for _, f := range must((&attest.Verifier{SimRoots: r.SimRoots, Now: func() time.Time { return at }}).Verify(t.Context(), evidence)).Collateral {
		r.FromOwner.Collateral = append(r.FromOwner.Collateral, f.Data)
	}
	r.record = wire.Record{Tenant: "clinic", Time: at, Manifest: digest, Guest: guest, Secrets: []wire.Released{{Name: "salt", Version: 3}}}
	r.release()

	r.Policy, r.Brokers, r.Labels = policies.Baseline(true), []Broker{{broker, "clinic"}}, map[string]string{"case": "17"}
	r.Bundles = []Guest{guestOf(0)}
	r.Disclosure = &receipt.Disclosure{Version: 1, Manifest: digest, Openings: d, Files: list.Files()}
	r.Inputs, r.Stdout = []Input{{r.path("in"), "data.csv"}}, r.path("stdout")
	return r
}

// guestOf predicts a measurement that starts with first. A run's is all zeros.
func guestOf(first byte) Guest {
	return func(string, int) (measure.Measurement, error) {
		return measure.Measurement{Digest: append([]byte{first}, make([]byte, 47)...)}, nil
	}
}

func (r *run) path(name string) string { return filepath.Join(r.dir, name) }

func (r *run) write(name, text string) error { return os.WriteFile(r.path(name), []byte(text), 0o600) }

func (r *run) release() {
	r.Releases = []receipt.Release{receipt.Release(must(wire.SignRecord(r.brokerKey, r.record)))}
}

// inSandbox makes it the receipt of a sandbox whose commands each wrote the run's stdout.
func (r *run) inSandbox(kinds ...string) {
	d := r.Disclosure.Openings
	for _, kind := range kinds {
		r.Later = append(r.Later, receipt.Step{Kind: kind, Detail: d.Commit(fmt.Sprintf(`{"outcome":"exited","stdout":%q}`, d[r.Command.Stdout].Value))})
	}
	r.Command.Stdout = d.Commit(fmt.Sprintf("sha256:%x", sha256.Sum256(nil)))
}

func (r *run) policy(rest string) {
	r.Policy = must(policies.Parse("policy", fmt.Appendf(nil, "version: 1\nplatforms: {sim-snp: {measurements: any, products: any}}\n%s\n", rest)))
}

func (r *run) verify(t *testing.T) *Verdict {
	return must(Verify(t.Context(), must(r.Sign(r.key)), r.Options))
}

// failures has "name: actual" for each check that failed, and "name?" for each undecided.
func failures(v *Verdict) string {
	var all []string
	for _, c := range v.Checks {
		if c.Undecided {
			all = append(all, c.Name+"?")
		} else if !c.OK {
			all = append(all, c.Name+": "+c.Actual)
		}
	}
	return strings.Join(all, "\n")
}

func TestVerify(t *testing.T) {
	expiring := func(r *run) {
		r.policy("manifest: any\nexpires: " + r.record.Time.AddDate(0, 0, 2).Format(time.DateOnly))
	}
	for name, c := range map[string]struct {
		change func(*run)
		want   string
	}{
		"honest":                    {func(*run) {}, ""},
		"signed again by the owner": {func(r *run) { _, r.key = newKey() }, "report_data: "},
		"another manifest":          {func(r *run) { r.Receipt.Manifest = bytes.Replace(r.Receipt.Manifest, []byte("true"), []byte("sh"), 1) }, "manifest: "},
		"another run's evidence":    {func(r *run) { r.Evidence = newRun(t, attest.SimSNP).Evidence }, "report_data: "},
		"no evidence":               {func(r *run) { r.Evidence = nil }, "receipt: its evidence"},
		"no collateral":             {func(r *run) { r.FromOwner.Collateral = nil }, "signature?"},
		"labelled as hardware":      {func(r *run) { r.Platform, r.Simulated = "snp", false }, "receipt: it is labelled"},
		"simulation not allowed":    {func(r *run) { r.Policy = policies.Baseline(false) }, "platform: sim-snp"},
		"an unknown simulator":      {func(r *run) { r.SimRoots = nil }, "chain"},
		"no policy":                 {func(r *run) { r.Policy = nil }, "platform: "},
		"a command not allowed":     {func(r *run) { r.policy("manifest: {image: any, limits: any, command: [ls]}") }, "manifest_command: "},
		"another digest":            {func(r *run) { r.Options.Manifest = []byte{1} }, "manifest: "},

		"a record dropped":           {func(r *run) { r.Releases, r.Brokers = nil, nil }, "releases: 0 records for 1"},
		"a record added":             {func(r *run) { r.Releases = slices.Repeat(r.Releases, 2) }, "releases: 2 records for 1"},
		"another guest's record":     {func(r *run) { r.record.Guest[0]++; r.release() }, "releases: none by"},
		"another manifest's record":  {func(r *run) { r.record.Manifest[0]++; r.release() }, "releases: none by"},
		"a forged record":            {func(r *run) { _, r.brokerKey = newKey(); r.release() }, "releases: none by"},
		"the owner's own broker":     {func(r *run) { r.Brokers[0].Key[0]++ }, "broker: none of them"},
		"another tenant's record":    {func(r *run) { r.record.Tenant = "analyst"; r.release() }, "broker: "},
		"collateral stale by broker": {func(r *run) { r.record.Time = r.record.Time.AddDate(40, 0, 0); r.release() }, "cert_validity: "},
		"collateral stale by --at":   {func(r *run) { r.At = r.record.Time.AddDate(40, 0, 0) }, "cert_validity: "},
		"a policy that held then":    {expiring, ""},
		"a policy, backdated into":   {func(r *run) { expiring(r); r.Brokers = nil }, "policy_expiry: "},

		"another label":  {func(r *run) { r.Labels["case"] = "18" }, "label: case=17"},
		"a label absent": {func(r *run) { r.Labels["team"] = "" }, `label: no label "team"`},
		"input changed":  {func(r *run) { check(r.write("in", "date")) }, `inputs: "data.csv" is changed`},
		"input renamed":  {func(r *run) { r.Inputs[0].Name = "x" }, `inputs: "x" is extra; "data.csv" is missing`},
		"input's mode":   {func(r *run) { check(os.Chmod(r.path("in"), 0o700)) }, `inputs: "data.csv" has another execute bit`},
		"stdout changed": {func(r *run) { check(r.write("stdout", "no")) }, `stdout: "stdout" is changed`},

		"a pooled run's stdout":      {func(r *run) { r.inSandbox("put", "exec"); r.Inputs = nil }, ""},
		"a sandbox, said to be mute": {func(r *run) { r.inSandbox("main"); check(r.write("stdout", "")) }, `stdout: "stdout" is changed`},
		"one command of two":         {func(r *run) { r.inSandbox("exec", "exec") }, "stdout: the sandbox has no one stdout"},
		"a command withheld":         {func(r *run) { r.inSandbox("exec"); delete(r.Disclosure.Openings, r.Later[0].Detail) }, "stdout?"},

		"output changed":      {func(r *run) { check(r.write("out/sub/a", "b")) }, `output: "sub/a" is changed`},
		"output extra":        {func(r *run) { check(r.write("out/b", "")) }, `output: "b" is extra`},
		"output missing":      {func(r *run) { check(os.Remove(r.path("out/near"))) }, `output: "near" is missing`},
		"output's mode":       {func(r *run) { check(os.Chmod(r.path("out/sub/a"), 0o700)) }, `output: "sub/a" has another execute bit`},
		"a wild link unsaved": {func(r *run) { check(os.Remove(r.path("out/far"))) }, `outcome: "/out/far" was left out`},
		"and that allowed":    {func(r *run) { check(os.Remove(r.path("out/far"))); r.AnyOutcome = true }, ""},
		"output discarded":    {func(r *run) { r.Output = manifest.Commitment{} }, "output: the run did not keep"},
		"output unlisted":     {func(r *run) { r.Disclosure.Files = nil }, ""},
		"unlisted and extra":  {func(r *run) { r.Disclosure.Files = nil; check(r.write("out/b", "")) }, "output: a file is changed, missing or extra"},
		"a killed run's files": {func(r *run) {
			r.Command.Outcome, r.AnyOutcome = "timed_out", true
			for _, name := range []string{"out/sub/a", "out/near", "out/far"} {
				check(os.Rename(r.path(name), r.path(name+".partial")))
			}
		}, ""},

		"a killed run, unlisted": {func(r *run) { r.Command.Outcome, r.AnyOutcome, r.Disclosure.Files = "timed_out", true, nil }, "output?"},

		"disclosure withheld": {func(r *run) { r.Disclosure = nil }, "inputs?\noutput?\nstdout?"},
		"another disclosure":  {func(r *run) { r.Disclosure = newRun(t, attest.SimSNP).Disclosure }, "disclosure: it is that of"},
		"an opening changed":  {func(r *run) { r.Disclosure.Openings[r.Output].Value[0]++ }, "disclosure: the opening"},
		"a file and its listing dropped": {func(r *run) {
			r.Disclosure.Files = r.Disclosure.Files[:len(r.Disclosure.Files)-1]
			check(os.Remove(r.path("out/sub/a")))
		}, "disclosure: its list of /out was changed\noutput: "},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRun(t, attest.SimSNP)
			c.change(r)
			if v := r.verify(t); v.Accepted != (c.want == "") || !strings.Contains(failures(v), c.want) {
				t.Errorf("accepted: %v, with the failures %q; want %q", v.Accepted, failures(v), c.want)
			}
		})
	}
}

// A digest leaves out what no run can be given, so a file could be added there afterwards.
func TestAnInputCannotHideAFileFromItsDigest(t *testing.T) {
	dir, d := t.TempDir(), make(manifest.Disclosure)
	deepest := filepath.Join(dir, strings.Repeat("d/", 128))
	check(os.MkdirAll(deepest, 0o700))
	var found reading
	err := wire.Walk(dir, found.visitor())
	digest := found.tree.Sum()
	judge := func() string {
		a := &audit{Options: Options{Inputs: []Input{{dir, "src"}}}, openings: d}
		a.manifest = &manifest.Manifest{Inputs: []manifest.Input{{Name: d.Commit("src"), Content: d.Commit(digest)}}}
		check(err, a.judgeInputs())
		return failures(&Verdict{Verdict: a.verdict})
	}
	t.Chdir(dir) // a socket's path is short
	socket := must(net.Listen("unix", "socket"))
	defer func() { _ = socket.Close() }()
	if got := judge(); got != "" {
		t.Errorf("with a socket: %s", got)
	}
	check(os.WriteFile(filepath.Join(deepest, "unscanned"), []byte("code"), 0o600))
	if got := judge(); !strings.Contains(got, "is extra") {
		t.Errorf("with a file below the deepest folder: %q", got)
	}
}

func TestAfterTheCollateralHasExpired(t *testing.T) {
	for _, platform := range []attest.Platform{attest.SimSNP, attest.SimTDX} {
		r := newRun(t, platform)
		synctest.Test(t, func(t *testing.T) {
			time.Sleep(time.Until(r.SimRoots[0].NotAfter.AddDate(1, 0, 0)))
			v := r.verify(t)
			if s := v.Receipt; !v.Accepted || !s.TimeVouched || !s.Time.Equal(r.record.Time) || !s.Secrets[0].Vouched || s.Secrets[0].Version != 3 {
				t.Errorf("%s, pinned: %s %+v", platform, failures(v), s)
			}
			r.Brokers = nil
			v = r.verify(t)
			if s := v.Receipt; !v.Accepted || s.TimeVouched || s.Secrets[0].Vouched || !strings.Contains(fmt.Sprint(v.Notes), "the time is unvouched") {
				t.Errorf("%s, not pinned: %s %+v", platform, failures(v), s)
			}
			if r.At = time.Now(); r.verify(t).Accepted {
				t.Errorf("%s: the collateral has not expired", platform)
			}
		})
	}
}

func TestWhatTheOwnerDidLaterIsNoted(t *testing.T) {
	r := newRun(t, attest.SimSNP)
	r.Command.Signals, r.AnyOutcome = 1, true
	r.Later = []receipt.Step{{Kind: "exec", Detail: r.Disclosure.Openings.Commit(`["ls"]`)}, {Kind: "put", Detail: manifest.Commitment{1}}}
	v := r.verify(t)
	if later := v.Receipt.Later; !strings.Contains(fmt.Sprint(v.Notes), "the owner signalled") || string(later[0].Detail) != `["ls"]` || later[1].Detail != nil {
		t.Errorf("got %q and %q", v.Notes, later)
	}
}

func TestAReceiptNeverPassesAsItsEvidence(t *testing.T) {
	r := newRun(t, attest.SimSNP)
	envelope := must(r.Sign(r.key))
	_, err := attest.Parse(base64.StdEncoding.AppendEncode(nil, envelope))
	if err == nil || !strings.Contains(err.Error(), "this is a receipt") {
		t.Errorf("got %v", err)
	}
}

func TestAsPeopleSaveIt(t *testing.T) {
	r := newRun(t, attest.SimSNP)
	text := strings.ReplaceAll(string(must(r.Sign(r.key))), ",", ",\r\n  ") + "\r\n"
	wide := []byte{0xff, 0xfe}
	for _, c := range []byte(text) {
		wide = append(wide, c, 0)
	}
	for _, data := range [][]byte{[]byte("\ufeff" + text), wide} {
		if v := must(Verify(t.Context(), data, r.Options)); !IsReceipt(data) || !v.Accepted {
			t.Errorf("%q...: %s", data[:8], failures(v))
		}
	}
}
