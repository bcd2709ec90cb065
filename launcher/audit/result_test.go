package audit

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"filippo.io/age"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/attest/receipt"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/policies"
)

// A change spoils an honest run. Each line of want starts a failure, and there is no other.
type change struct {
	apply func(*run)
	want  string
}

func tryChanges(t *testing.T, shape func(*manifest.Manifest), changes map[string]change) {
	for name, c := range changes {
		t.Run(name, func(t *testing.T) {
			r := newRun(t, attest.SimSNP, shape)
			r.Stdout = ""
			c.apply(r)
			v := r.verify(t)
			if got := failures(v); v.Accepted != (c.want == "") || !slices.EqualFunc(strings.Split(got, "\n"), strings.Split(c.want, "\n"), strings.HasPrefix) {
				t.Errorf("accepted: %v, with the failures %q; want %q", v.Accepted, got, c.want)
			}
		})
	}
}

func plain(*manifest.Manifest) {}

func interactive(m *manifest.Manifest) { m.Interactive = true }

// step adds one whose detail is disclosed. DATA stands for the digest of the run's input.
func (r *run) step(kind, detail string) {
	detail = strings.ReplaceAll(detail, "DATA", fmt.Sprintf("sha256:%x", sha256.Sum256([]byte("data"))))
	r.Later = append(r.Later, receipt.Step{Kind: kind, Detail: r.Disclosure.Openings.Commit(detail)})
}

const ranWell = `{"outcome":"exited"}`

// sandbox makes it the receipt of a sandbox that ran these commands.
func (r *run) sandbox(exit wire.Exit, commands ...string) {
	exit.Outcome = wire.Finished
	r.Command.Outcome, r.Command.Log = string(wire.Finished), r.Disclosure.Openings.Commit(string(must(json.Marshal(exit))))
	for _, detail := range commands {
		r.step("exec", detail)
	}
}

func TestTheGuestMustBeAKnownOne(t *testing.T) {
	pinning := func(r *run, first string) {
		text := "version: 1\nmanifest: any\nplatforms: {sim-snp: {products: any, measurements: ['" + first + strings.Repeat("0", 94) + "']}}"
		r.Policy = must(policies.Parse("policy", []byte(text)))
	}
	absent := func(string, int) (measure.Measurement, error) { return measure.Measurement{}, errors.New("none") }
	tryChanges(t, plain, map[string]change{
		"the local bundle":          {func(*run) {}, ""},
		"nothing":                   {func(r *run) { r.Bundles = nil }, "measurement?"},
		"no bundle in the cache":    {func(r *run) { r.Bundles = []Guest{absent} }, "measurement?"},
		"another bundle":            {func(r *run) { r.Bundles = []Guest{guestOf(1), absent} }, "measurement: "},
		"one bundle of two":         {func(r *run) { r.Bundles = []Guest{guestOf(0), guestOf(1)} }, ""},
		"measurements: any":         {func(r *run) { r.policy("manifest: any"); r.Bundles = nil }, "measurement?"},
		"a policy, over the bundle": {func(r *run) { pinning(r, "00"); r.Bundles = []Guest{guestOf(1)} }, ""},
		"a release":                 {func(r *run) { r.Published, r.Bundles = []Guest{guestOf(0)}, nil }, ""},
		"another release":           {func(r *run) { pinning(r, "00"); r.Published = []Guest{guestOf(1)} }, "measurement: "},

		"a broker's word":        {func(r *run) { r.BrokersVouch, r.SimRoots, r.record.Platform = true, nil, "sim-snp"; r.release() }, ""},
		"for another platform":   {func(r *run) { r.BrokersVouch, r.record.Platform = true, "snp"; r.release() }, "platform: "},
		"the word of no broker":  {func(r *run) { r.BrokersVouch, r.Brokers = true, nil }, "broker: "},
		"another tenant's word":  {func(r *run) { r.BrokersVouch, r.Brokers[0].Tenant = true, "other" }, "broker: "},
		"its word for other key": {func(r *run) { r.BrokersVouch = true; _, r.key = newKey() }, "releases: \nbroker: "},
	})
}

func TestTheJobMustHaveSucceeded(t *testing.T) {
	tryChanges(t, plain, map[string]change{
		"status 3":        {func(r *run) { r.Command.Code = 3 }, "outcome: the workload exited with status 3"},
		"any outcome":     {func(r *run) { r.Command.Code, r.AnyOutcome = 3, true }, ""},
		"a limit":         {func(r *run) { r.Command.Outcome, r.Out = "out_of_memory", "" }, "outcome: the workload ended with out of memory"},
		"an unknown word": {func(r *run) { r.Command.Outcome, r.Out = "fine", "" }, "outcome: "},
		"a caught signal": {func(r *run) { r.Command.Signals = 1 }, "outcome: the owner signalled"},
		"output left out": {func(r *run) { r.Command.LeftOut = true }, "outcome: the guest left out"},
		"sealed success":  {func(r *run) { r.Command.Outcome, r.Out = "sealed", "" }, ""},
		"sealed failure":  {func(r *run) { r.Command.Outcome, r.Command.Code, r.Out = "sealed", 1, "" }, "outcome: the workload failed"},
		"a sealed ending": {func(r *run) { r.Command.Outcome, r.Out = "withheld", "" }, "outcome?"},

		"a sandbox":          {func(r *run) { r.sandbox(wire.Exit{}, ranWell, ranWell) }, ""},
		"one command failed": {func(r *run) { r.sandbox(wire.Exit{}, `{"outcome":"exited","code":2}`, ranWell) }, "outcome: command 1 of the sandbox exited with status 2"},
		"one never ended":    {func(r *run) { r.sandbox(wire.Exit{}, ranWell); r.step("main", "{}") }, "outcome: command 2 of the sandbox did not"},
		"one is withheld":    {func(r *run) { r.sandbox(wire.Exit{}, ranWell); delete(r.Disclosure.Openings, r.Later[0].Detail) }, "outcome?"},
		"before a pool's":    {func(r *run) { r.step("exec", `{"outcome":"timed_out"}`); r.step("exec", ranWell) }, "outcome: command 1"},
	})
	r := newRun(t, attest.SimSNP)
	r.Command.Code, r.Bundles = 3, nil
	if v := must(Authenticate(t.Context(), must(r.Sign(r.key)), r.Options)); !v.Accepted || v.Receipt.Succeeded {
		t.Errorf("its owner cannot keep the receipt of a failed job: %s", failures(v))
	}
}

func TestAReleaseMustBeByThePolicysTenant(t *testing.T) {
	naming := func(r *run, tenant string) {
		r.policy("manifest: {image: any, command: any, limits: any, inputs: any, labels: any, secrets: {salt: " + r.Brokers[0].Key.String() + tenant + "}}")
	}
	tryChanges(t, plain, map[string]change{
		"the default":                 {func(r *run) { naming(r, ""); r.Brokers, r.record.Tenant = nil, "default"; r.release() }, ""},
		"another than the default":    {func(r *run) { naming(r, ""); r.Brokers = nil }, `tenant: "salt" came from the tenant "clinic"`},
		"one that the auditor pins":   {func(r *run) { naming(r, "") }, ""},
		"one that the policy names":   {func(r *run) { naming(r, "/clinic"); r.Brokers = nil }, ""},
		"a pin against the policy":    {func(r *run) { naming(r, "/default") }, "tenant: "},
		"the default, and not theirs": {func(r *run) { naming(r, "/clinic"); r.Brokers, r.record.Tenant = nil, "default"; r.release() }, "tenant: "},
	})
	r := newRun(t, attest.SimSNP)
	naming(r, "")
	for applied, want := range map[string]bool{r.verify(t).Policy: false, "sha256:00": true} {
		r.record.Secrets[0].Policy = applied
		r.release()
		if v := r.verify(t); !v.Accepted || strings.Contains(fmt.Sprint(v.Notes), "the broker applied another policy") != want {
			t.Errorf("under %s: %q %s", applied, v.Notes, failures(v))
		}
	}
}

func TestNothingLaterStandsInForAnInput(t *testing.T) {
	const copied = `{"path":"/sandbox/data.csv","tree":"DATA"}`
	listing := func(r *run) {
		r.policy("manifest: {image: any, command: any, limits: any, labels: any, secrets: any, interactive: true, inputs: [data: data.csv]}")
		r.Inputs = nil
	}
	tryChanges(t, interactive, map[string]change{
		"empty stdin":        {func(r *run) { r.step("stdin", `{"stdin":"`+noStdin+`"}`) }, ""},
		"stdin":              {func(r *run) { r.step("stdin", `{"stdin":"DATA"}`) }, "stdin: the workload was also sent"},
		"stdin, named":       {func(r *run) { r.step("stdin", `{"stdin":"DATA"}`); r.Stdin = r.path("in") }, ""},
		"other stdin":        {func(r *run) { r.step("stdin", `{"stdin":"DATA"}`); r.Stdin = r.path("stdout") }, `stdin: "stdout" is changed`},
		"stdin withheld":     {func(r *run) { r.step("stdin", "{}"); delete(r.Disclosure.Openings, r.Later[0].Detail) }, "stdin?"},
		"stdin not recorded": {func(*run) {}, "stdin?"},
		"a command's stdin":  {func(r *run) { r.sandbox(wire.Exit{}, ranWell, `{"outcome":"exited","stdin":"DATA"}`) }, "stdin: "},
		"commands alone":     {func(r *run) { r.sandbox(wire.Exit{}, ranWell, ranWell) }, ""},
		"a copy":             {func(r *run) { r.step("put", `{"path":"/tmp/x"}`); r.sandbox(wire.Exit{}, ranWell) }, `later: "/tmp/x" was copied in`},
		"a port":             {func(r *run) { r.step("forward", "{}"); r.sandbox(wire.Exit{}) }, "later: the owner connected"},
		"an earlier command": {func(r *run) { r.sandbox(wire.Exit{ChangedInputs: []int{0}}, ranWell, ranWell) }, `later: "data.csv" was changed`},
		"the only command":   {func(r *run) { r.sandbox(wire.Exit{ChangedInputs: []int{0}}, ranWell) }, ""},
		"changes withheld":   {func(r *run) { r.sandbox(wire.Exit{}, ranWell, ranWell); delete(r.Disclosure.Openings, r.Command.Log) }, "later?"},
		"a policy's input":   {func(r *run) { listing(r); r.step("put", `{"path":"/sandbox"}`); r.sandbox(wire.Exit{}) }, `later: a later copy changed "data.csv"`},
		"through a link": {func(r *run) {
			listing(r)
			r.step("put", `{"path":"/proc/self/root/sandbox/data.csv"}`)
			r.sandbox(wire.Exit{ChangedInputs: []int{0}}, ranWell)
		}, `later: "data.csv" was changed`},
		"beside the policy's": {func(r *run) { listing(r); r.step("put", `{"path":"/sandbox/data"}`); r.sandbox(wire.Exit{}) }, ""},
	})
	tryChanges(t, func(m *manifest.Manifest) { m.Interactive, m.Inputs, m.Command = true, nil, nil }, map[string]change{
		"a pooled run":     {func(r *run) { r.step("put", copied); r.step("exec", `{"entrypoint":true}`) }, ""},
		"with other data":  {func(r *run) { r.step("put", `{"path":"/sandbox/data.csv"}`); r.step("exec", `{"entrypoint":true}`) }, `inputs: "data.csv" is changed`},
		"with two copies":  {func(r *run) { r.step("put", copied); r.step("put", copied); r.step("exec", `{"entrypoint":true}`) }, `inputs: "data.csv" was not copied in once`},
		"copied afterward": {func(r *run) { r.step("exec", `{"entrypoint":true}`); r.step("put", copied) }, `inputs: "data.csv" is extra` + "\nlater: "},
		"a sandbox's cp":   {func(r *run) { r.step("put", copied); r.sandbox(wire.Exit{}, ranWell) }, `inputs: "data.csv" is extra` + "\nlater: "},
	})
}

func TestAnArchiveIsHeldToItsReceipt(t *testing.T) {
	id := must(age.GenerateX25519Identity())
	r := newRun(t, attest.SimSNP, func(m *manifest.Manifest) { m.Recipients = []string{id.Recipient().String()} })
	account := must(json.Marshal(wire.ExactAccount{Exit: wire.Exit{Outcome: wire.Exited}}))
	var sealed bytes.Buffer
	w := must(wire.NewArchive(&sealed, []age.Recipient{id.Recipient()}))
	check(w.AddFile(wire.ArchiveStdout, 6, strings.NewReader("result")), w.AddFile(wire.ArchiveAccount, int64(len(account)), bytes.NewReader(account)))
	r.Sealed = receipt.Sealed{Account: sha256.Sum256(account), Archive: w.Sum()}
	inner := must(r.Sign(r.key))
	check(w.AddFile(wire.ArchiveReceipt, int64(len(inner)), bytes.NewReader(inner)), w.Close())
	honest := string(must(io.ReadAll(must(age.Decrypt(&sealed, id)))))

	r.Out, r.Stdout = "", ""
	for want, text := range map[string]string{
		"":                  honest,
		"output: it is":     strings.Replace(honest, "result", "RESULT", 1),
		"something follows": honest + honest[:1024],
		"no archive":        honest[:1024],
	} {
		var got string
		var err error
		if r.Archive, err = ReadArchive(strings.NewReader(text)); err == nil {
			got = failures(must(Verify(t.Context(), r.Archive.Receipt, r.Options)))
		} else if errors.Is(err, ErrNotOutput) {
			got = err.Error()
		}
		if !strings.Contains(got, want) || want == "" && (got != "" || r.Archive == nil) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
