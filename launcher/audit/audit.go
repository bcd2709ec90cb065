// Package audit judges the receipt of a run. It uses no network and no cache.
//
// The run's owner may be the auditor's adversary. The chain of trust is: the
// vendor's root signs the evidence; the evidence binds the agent, the manifest
// and a key; that key signs the rest.
package audit

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/receipt"
	"github.com/cloister/cloister/attest/shared/smallfile"
	"github.com/cloister/cloister/policies"
)

// Options say what an auditor trusts and expects. The zero value accepts nothing. An
// expectation from Manifest on that is left empty is not checked.
type Options struct {
	// Policy judges the evidence and the manifest. Nil refuses.
	Policy *policies.Policy
	// Published are the guests of signed releases, of which it must be one. Bundles take their
	// place if there are none and Policy lists no measurement. With none of the three,
	// a receipt cannot be judged.
	Published, Bundles []Guest
	// SimRoots are trusted for simulated evidence, beside those of the policy.
	SimRoots []*x509.Certificate
	// Brokers are trusted for the time and for secrets' versions. One of them must
	// have released a secret to the run.
	Brokers []Broker
	// BrokersVouch takes that release in place of the evidence, which the broker judged
	// by a policy of its own. Policy, Published and Bundles are then not used.
	BrokersVouch bool
	// AnyOutcome accepts the receipt of a job that did not succeed.
	AnyOutcome bool
	// At replaces the time of the run.
	At time.Time
	// Attach may add collateral, such as a later revocation list.
	Attach func(*attest.Evidence) error
	// Source may have a later revocation list than the receipt's. Nil means that there is none.
	Source attest.Source
	// Disclosure need not be trusted.
	Disclosure *receipt.Disclosure

	// Manifest is the digest that the manifest must have.
	Manifest []byte
	// Labels must all be in the manifest.
	Labels map[string]string
	// Inputs must be all of the run's inputs, with no data that came later but Stdin.
	Inputs []Input
	// Stdin is a file that holds what the workload was sent there.
	Stdin string
	// Out is the folder that received /out. For sealed output it is the age file,
	// the folder that holds it, or the folder into which it was opened.
	Out string
	// Stdout is a file that holds what the workload wrote there.
	Stdout string
	// Archive is sealed output, as its recipient read it.
	Archive *Archive
}

// A Verdict is that on the evidence, with the receipt's checks added.
type Verdict struct {
	policies.Verdict
	// Receipt is nil if the envelope was refused. Believe it only if Accepted.
	Receipt *Summary `json:"receipt"`
}

// Verify accepts a receipt only if a program may use the result: it is true, the guest is
// a known one, the job succeeded, and all is as o expects. The error is for a file that
// cannot be read, or a receipt of a later version.
func Verify(ctx context.Context, envelope []byte, o Options) (*Verdict, error) {
	return judge(ctx, envelope, o, func(a *audit) error {
		if !a.BrokersVouch {
			a.judgeGuest()
		}
		a.judgeSources()
		a.judgeLabels()
		err := errors.Join(a.judgeInputs(), a.judgeStdin(), a.judgeOutput(), a.judgeStdout())
		a.judgeArchive()
		a.judgeLater()
		a.judgeOutcome()
		a.noteAttributes()
		a.noteLimits()
		return err
	})
}

// Authenticate is for the owner of a run, who knows what ran. It judges only the
// signatures, the disclosure and what Policy says of the evidence and the manifest.
// Anyone who is to use the result needs [Verify].
func Authenticate(ctx context.Context, envelope []byte, o Options) (*Verdict, error) {
	return judge(ctx, envelope, o, func(*audit) error { return nil })
}

func judge(ctx context.Context, envelope []byte, o Options, more func(*audit) error) (*Verdict, error) {
	const name, expected = "receipt", "an unchanged receipt"
	a, err := open(envelope)
	if errors.Is(err, receipt.ErrOtherType) {
		return nil, err
	} else if err != nil {
		v := new(Verdict)
		v.Add(attest.Check{Name: name, Expected: expected, Actual: err.Error(), Hint: `get the file again, as "cloister run" wrote it`},
			"the receipt was edited or damaged")
		return v, nil //nolint:nilerr // a refusal is a verdict
	}
	if a.Options = o; o.Policy == nil || o.BrokersVouch {
		a.Policy = new(policies.Policy)
	}
	// What recipients hold opens commitments too, so it comes before all that needs them.
	if err := a.readExactAccount(); err != nil {
		return nil, err
	}
	a.disclose(o.Disclosure)
	a.readRecords()
	a.readSteps()
	if o.BrokersVouch {
		a.takeBrokersWord()
	} else if err := a.judgeEvidence(ctx); err != nil {
		return nil, err
	}
	a.check(name, expected, "signed by the key "+a.key.String(), nil, "", "")
	a.judgeRecords()
	a.judgeDisclosure()
	if err := more(a); err != nil {
		return nil, err
	}
	return &Verdict{a.verdict, a.summary()}, nil
}

// An audit is one receipt whose signature holds.
type audit struct {
	Options
	receipt  *receipt.Receipt
	key      manifest.Bytes32
	manifest *manifest.Manifest
	digest   manifest.Bytes32
	evidence *attest.Evidence

	openings manifest.Disclosure
	listings [][]receipt.File // each claims to be of /out
	opened   bool             // Out holds the account of sealed output that was signed for
	leftOut  []string         // what of /out was not delivered
	records  records
	steps    []step
	verdict  policies.Verdict
}

func open(envelope []byte) (a *audit, err error) {
	if len(envelope) > receipt.MaxSize {
		return nil, fmt.Errorf("it is larger than the limit of %d MiB", receipt.MaxSize>>20)
	}
	a = &audit{openings: make(manifest.Disclosure)}
	if a.receipt, a.key, err = receipt.Open(smallfile.Text(envelope)); err != nil {
		return nil, err
	}
	if a.manifest, err = manifest.Parse(a.receipt.Manifest); err != nil {
		return nil, err
	}
	a.digest = manifest.Digest(a.receipt.Manifest)
	if a.evidence, err = attest.Decode(a.receipt.Evidence); err != nil {
		return nil, fmt.Errorf("its evidence: %w", err)
	}
	const maxCollateral = 64
	if len(a.receipt.FromOwner.Collateral) > maxCollateral {
		return nil, fmt.Errorf("it has more than %d files of collateral", maxCollateral)
	}
	for _, file := range a.receipt.FromOwner.Collateral {
		if err := a.evidence.Attach(file); err != nil {
			return nil, fmt.Errorf("its collateral: %w", err)
		}
	}
	if p := a.evidence.Platform(); a.receipt.Platform != string(p) || a.receipt.Simulated != p.Simulated() {
		return nil, fmt.Errorf("it is labelled %.20q, and its evidence is from %s", a.receipt.Platform, p)
	}
	return a, nil
}

func (a *audit) judgeEvidence(ctx context.Context) error {
	if a.Attach != nil {
		if err := a.Attach(a.evidence); err != nil {
			return err
		}
	}
	// The owner's word must do for the collateral, or nothing old could be judged.
	// It must not revive a policy that has expired.
	collateralAt, policyAt := a.receipt.FromOwner.Time, time.Now()
	if !a.At.IsZero() {
		collateralAt, policyAt = a.At, a.At
	} else if r := a.records.pinned; r != nil {
		collateralAt, policyAt = r.Time, r.Time
	}
	verifier := a.Policy.Verifier(a.SimRoots)
	verifier.Source, verifier.Now = a.Source, func() time.Time { return collateralAt }
	result, err := verifier.Verify(ctx, a.evidence)
	if err != nil {
		return err
	}
	reportData := receipt.ReportData(a.key)
	a.verdict = a.Policy.Appraise(result, policies.Expect{ReportData: reportData[:], HostData: a.Manifest, Job: new(a.job()), Time: policyAt, Started: a.receipt.FromOwner.Time})
	for i, c := range a.verdict.Checks {
		if c.Name == attest.CheckChain && !c.OK && result.Simulated {
			a.verdict.Checks[i].Hint = `to trust the runner's simulator, put what "cloister serve roots" prints there under "simulator_roots" in a policy`
		} else if c.Undecided && policies.IsCondition(c) {
			a.verdict.Checks[i].Hint = askForDisclosure
		}
	}
	return nil
}

func (a *audit) job() policies.Job { return policies.Job{Manifest: a.manifest, Disclosure: a.openings} }

// check passes with the text ok, unless there are faults.
func (a *audit) check(name, expected, ok string, faults []string, reason, hint string) {
	c := attest.Check{Name: name, OK: len(faults) == 0, Expected: expected, Actual: ok, Hint: hint}
	if !c.OK {
		c.Actual = few(faults)
	}
	a.verdict.Add(c, reason)
}

func few(faults []string) string {
	const most = 10
	if len(faults) > most {
		faults = append(faults[:most:most], fmt.Sprintf("and %d more", len(faults)-most))
	}
	return strings.Join(faults, "; ")
}

const askForDisclosure = "ask the run's owner for the disclosure file, and give it with --disclosure"

// whereOpened says where to find the openings of the agent's own commitments.
func (a *audit) whereOpened() string {
	if a.sealed() {
		return "only a recipient of the output can tell: open it, and give that folder with --out"
	}
	return askForDisclosure
}

// withheld records a check that needs an opening which was not given.
func (a *audit) withheld(name, what, hint string) {
	a.verdict.Add(attest.Check{Name: name, Undecided: true, Expected: what, Actual: "withheld", Hint: hint}, "no disclosure shows "+what)
}

func (a *audit) note(text string) { a.verdict.Notes = append(a.verdict.Notes, text) }

func (a *audit) disclose(d *receipt.Disclosure) {
	if d == nil {
		return
	}
	for c, opening := range d.Openings {
		if opening.Commitment() == c {
			a.openings[c] = opening
		}
	}
	a.listings = append(a.listings, d.Files)
}

// judgeDisclosure tells one that was changed from one that holds back.
func (a *audit) judgeDisclosure() {
	d := a.Disclosure
	if d == nil {
		return
	}
	var faults []string
	if d.Manifest != a.digest {
		faults = append(faults, "it is that of the manifest "+d.Manifest.String())
	}
	for c, opening := range d.Openings {
		if opening.Commitment() != c {
			faults = append(faults, fmt.Sprintf("the opening of %.12s was changed", c))
		}
	}
	if out, ok := a.openings.Open(a.receipt.Output); ok && d.Files != nil && sum(d.Files) != out {
		faults = append(faults, "its list of /out was changed")
	}
	slices.Sort(faults)
	a.check("disclosure", "the unchanged disclosure of this run", fmt.Sprintf("%d values", len(d.Openings)), faults,
		"the disclosure was edited, or is another run's", "get the file that was written with this receipt")
}

func (a *audit) judgeLabels() {
	for _, key := range slices.Sorted(maps.Keys(a.Labels)) {
		var faults []string
		if value, ok := a.manifest.Labels[key]; !ok {
			faults = []string{fmt.Sprintf("no label %q", key)}
		} else if value != a.Labels[key] {
			faults = []string{key + "=" + value}
		}
		want := key + "=" + a.Labels[key]
		a.check("label", want, want, faults, "this is the receipt of another job", "")
	}
}

func (a *audit) noteLimits() {
	switch {
	case !a.At.IsZero():
		a.note("judged as of " + stamp(a.At) + ", and not the time of the run")
	case a.records.pinned == nil:
		a.note("the time is unvouched: collateral was judged as of the owner's claim, and a policy's expiry as of now; --broker-key pins a broker's clock")
	}
	if a.manifest.Interactive {
		a.note("the run was interactive: what its owner sent later is not in the manifest, and is vouched for by the agent alone")
	}
	if len(a.manifest.Network.Roots) > 0 {
		a.note("the run trusted TLS roots of its owner's choosing: whoever holds their keys could, with the host, read and forge its traffic")
	}
	if len(a.Labels) == 0 && len(a.Inputs) == 0 && a.Out == "" && a.Stdout == "" && a.Stdin == "" && a.Manifest == nil {
		a.note("no label or file was checked: this may be the receipt of another job")
	}
}

func stamp(t time.Time) string { return t.UTC().Format(time.RFC3339) }
