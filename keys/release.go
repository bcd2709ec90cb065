package keys

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/policies"
)

const (
	actionRelease = "release"

	// These bound what one manifest may want of one broker.
	maxWanted       = 256
	maxReleaseBytes = 4 << 20

	maxCollateralFiles = 16
	maxCollateralBytes = 1 << 20
)

// errChanged means that a secret got another version or policy while it was judged.
var errChanged = fail(Conflict, "a secret keeps changing; try again")

// A held secret has been read from the store, and not yet judged.
type held struct {
	wire.Released
	// value is a sealed file's key, and never the sealing key.
	value manifest.Opening
	// input is the delivery of such a key, and empty for any other secret.
	input    wire.Delivery
	identity IdentityTerms
	judge    *judge
}

// A want is a secret that a manifest names, the key of one of its inputs, or one
// that its checkpoint descends from.
type want struct {
	name   string
	input  wire.Delivery
	sealed manifest.Sealing
	// inherited is the version, of the last kind.
	inherited int
}

func wants(m *manifest.Manifest, broker manifest.Bytes32) []want {
	var all []want
	for _, s := range m.Secrets {
		if s.Broker == broker {
			all = append(all, want{name: s.Name})
		}
	}
	for i, in := range m.Inputs {
		if in.Sealed.Broker == broker {
			all = append(all, want{name: in.Sealed.Key, input: wire.AsInputKey(i), sealed: in.Sealed})
		}
	}
	for _, r := range m.Restore.Checkpoint.From(broker) {
		all = append(all, want{name: r.Name, inherited: r.Version})
	}
	return all
}

// Needs implements Releaser.
func (b *Broker) Needs(ctx context.Context, job policies.Job) ([]manifest.Commitment, error) {
	var entry Entry
	secrets, err := b.hold(ctx, job, &entry)
	if refusal, ok := errors.AsType[*Error](err); ok {
		return nil, b.logRefusal(ctx, actionRelease, entry, refusal)
	}
	var needs []manifest.Commitment
	seen := make(map[manifest.Commitment]bool)
	for _, s := range secrets {
		for _, c := range s.judge.policy.Needs(job) {
			if !seen[c] {
				needs, seen[c] = append(needs, c), true
			}
		}
	}
	return needs, err
}

// Release implements Releaser.
func (b *Broker) Release(ctx context.Context, r Request) (release *wire.Release, err error) {
	for range 3 {
		if release, err = b.release(ctx, r); !errors.Is(err, errChanged) {
			break
		}
	}
	return release, err
}

// release judges outside any transaction, so that releases run side by side. Then
// one transaction spends the nonce, counts the release and logs the answer.
func (b *Broker) release(ctx context.Context, r Request) (*wire.Release, error) {
	var draft Entry
	secrets, release, err := b.decide(ctx, r, &draft)
	verdict, refused := errors.AsType[*Error](err)
	if err != nil && (!refused || verdict.Code == VendorOutage) {
		return nil, err
	}
	// A caller who hangs up does not escape the log.
	done, err := b.change(context.WithoutCancel(ctx), actionRelease, func(w writer, e *Entry) error {
		switch good, err := b.spend(w, r.Nonce); {
		case err != nil:
			return err
		case !good:
			verdict = staleNonce()
		case verdict == nil:
			if verdict, err = b.count(w, secrets, r.Job.Manifest, &draft); err != nil {
				return err
			}
		}
		e.describe(draft, verdict)
		return nil
	})
	if err != nil {
		return nil, err
	} else if verdict != nil {
		return nil, b.explain(verdict, done.Index)
	}
	release.Record, err = wire.SignRecord(b.key, wire.Record{
		Tenant: done.Tenant, Time: done.Time, Manifest: done.Manifest, Nonce: r.Nonce, Guest: r.Guest.Signing,
		Platform: string(done.Platform), Simulated: done.Simulated, Secrets: done.Secrets, LogIndex: done.Index, LogLeaf: done.leaf,
		FixedAttributes: slices.ContainsFunc(secrets, func(s held) bool { return !s.judge.given && s.judge.policy.Restricts() }),
		PinnedCommand:   slices.ContainsFunc(secrets, func(s held) bool { return !s.judge.given && s.judge.policy.PinsCommand() }),
		VariedInput:     slices.ContainsFunc(secrets, func(s held) bool { return !s.judge.given && s.judge.policy.VariesInput() }),
	})
	if err != nil {
		return nil, err
	}
	return release, nil
}

// decide notes in e what it learns, as far as it gets.
func (b *Broker) decide(ctx context.Context, r Request, e *Entry) ([]held, *wire.Release, error) {
	e.Nonce = r.Nonce
	secrets, err := b.hold(ctx, r.Job, e)
	if err != nil {
		return nil, nil, err
	}
	if !b.fresh(r.Nonce) {
		return nil, nil, staleNonce()
	}
	evidence, err := attest.Decode(r.Evidence)
	if err != nil {
		return nil, nil, fail(Refused, "refused: the guest's evidence is unreadable: %v", err)
	}
	if len(r.Collateral) > maxCollateralFiles || len(bytes.Join(r.Collateral, nil)) > maxCollateralBytes {
		return nil, nil, fail(TooLarge, "the request has more collateral than %d files or %dM", maxCollateralFiles, maxCollateralBytes>>20)
	} else if err := evidence.AttachRelayed(r.Collateral); err != nil {
		return nil, nil, fail(Invalid, "the request's collateral is unreadable: %.200v", err)
	}
	reportData := r.Guest.BindRelease(wire.Challenge{Broker: b.Key(), Nonce: r.Nonce})
	expect := policies.Expect{ReportData: reportData[:], Job: &r.Job, Time: b.now()}

	var grants []wire.Grant
	accepted := make(map[*judge]*attest.Result)
	for _, s := range secrets {
		if accepted[s.judge] == nil {
			result, err := s.judge.appraise(ctx, s.Name, evidence, expect)
			if result != nil {
				e.Platform, e.Simulated, e.Measurement = result.Platform, result.Simulated, result.Claims.Measurement
			}
			if err != nil {
				return nil, nil, err
			}
			accepted[s.judge] = result
		}
		if s.Inherited {
			continue
		}
		grant, err := b.grant(s, accepted[s.judge], r, e.Manifest)
		if err != nil {
			return nil, nil, err
		}
		grants = append(grants, grant)
	}
	shares, err := b.shares(r.Job.Manifest, e.Manifest, r.Guest, secrets)
	if err != nil {
		return nil, nil, err
	}
	release, err := wire.SealRelease(b.key, e.Manifest, r.Nonce, r.Guest, append(grants, shares...))
	if err != nil {
		return nil, nil, fail(Invalid, "%v", err)
	}
	return secrets, release, nil
}

// grant is what a guest gets of a secret whose policy has accepted it.
func (b *Broker) grant(s held, guest *attest.Result, r Request, digest manifest.Bytes32) (g wire.Grant, err error) {
	if s.input != "" {
		return wire.Grant{Name: s.Name, Delivery: s.input, Secret: s.value}, nil
	}
	g = wire.Grant{Name: s.Name, Secret: s.value}
	if g.Delivery, err = s.judge.deliver(s.Name, r.Job.Manifest); err == nil && Kind(s.Kind) == Identity {
		g.Secret = manifest.Opening{}
		g.Secret.Value, err = b.mint(s, guest, r, digest)
	}
	return g, err
}

// hold reads the secrets that job wants of b, and names them and the manifest in e.
func (b *Broker) hold(ctx context.Context, job policies.Job, e *Entry) ([]held, error) {
	if job.Manifest == nil {
		return nil, fail(Invalid, "the request has no manifest")
	}
	encoded, err := job.Manifest.Encode()
	if err != nil {
		return nil, fail(Invalid, "%v", err)
	}
	e.Manifest = manifest.Digest(encoded)
	e.Checkpoint = checkpointEntry(job.Manifest.Restore.Checkpoint)
	e.Checkpoint.Older = job.Manifest.Restore.Older
	wanted := wants(job.Manifest, b.Key())
	// Only an appraised guest gets a signature, even over nothing.
	if len(wanted) == 0 {
		return nil, fail(Invalid, "the manifest wants no secret of this broker")
	} else if len(wanted) > maxWanted {
		return nil, fail(TooLarge, "the manifest wants %d secrets and sealed inputs of one broker, and the limit is %d", len(wanted), maxWanted)
	}
	for _, w := range wanted {
		e.Secrets = append(e.Secrets, wire.Released{Name: w.name})
	}
	var secrets []held
	err = b.view(ctx, func(r reader) error {
		total := 0
		for i, w := range wanted {
			h, err := b.holdOne(r, w)
			if h.Name != "" {
				e.Secrets[i] = h.Released
			}
			if err != nil {
				return err
			}
			if total += len(h.value.Value); total > maxReleaseBytes {
				return fail(TooLarge, "secret %q takes the release past %dM", h.Name, maxReleaseBytes>>20)
			}
			secrets = append(secrets, h)
		}
		return b.judgeAge(r, job.Manifest)
	})
	return secrets, err
}

func (b *Broker) holdOne(r reader, w want) (held, error) {
	s, err := b.secret(r, w.name)
	if err != nil {
		return held{}, err
	}
	h := held{Released: s.released(), input: w.input, identity: s.Identity}
	switch {
	case w.inherited != 0:
		h.Released, err = inherited(s, w.inherited)
	case w.input != "":
		h.value.Value, h.Released, err = b.inputKey(r, s, w.sealed)
	case s.Version == 0:
		err = s.noCurrent()
	case s.Kind == "" || s.Kind == Identity:
		h.value, err = need[manifest.Opening](r, b.valueKey(s.Name, s.Version))
	default:
		err = fail(Refused, "refused: %q is a sealing key, which never leaves the broker: pass a file that is sealed under it as an input", s.Name)
	}
	if err == nil {
		h.judge, err = b.judgeOf(r, s)
	}
	return h, err
}

// count adds a release to each secret and sealed file, or to none if one has reached its cap.
func (b *Broker) count(w writer, secrets []held, m *manifest.Manifest, e *Entry) (*Error, error) {
	counted := make(map[string]Secret)
	for i, h := range secrets {
		if slices.ContainsFunc(secrets[:i], func(earlier held) bool { return earlier.Name == h.Name && earlier.Version == h.Version }) {
			continue // a further file under one key
		}
		s, again := counted[h.Name]
		if !again {
			var err error
			if s, _, err = get[Secret](w.reader, keyOf(secretPrefix, b.caller.tenant, h.Name)); err != nil {
				return nil, err
			}
		}
		// A sealed file or a checkpoint needs the version that it was made under, current or not.
		if s.Policy != h.Policy || s.find(h.Version) < 0 || h.input == "" && !h.Inherited && s.Version != h.Version {
			return nil, errChanged
		}
		v := &s.Versions[s.find(h.Version)]
		if limit := h.judge.policy.MaxReleases(); limit > 0 && v.Releases >= limit {
			return refuseBy(s.Name, "it has been released as often as its policy allows", attest.Check{
				Name: checkReleases, Expected: fmt.Sprint("at most ", limit), Actual: fmt.Sprint(v.Releases, " already"),
				Hint: `rotate the secret, or raise "max" under "release" in its policy`,
			}), nil
		}
		v.Releases++
		counted[s.Name] = s
	}
	files, refusal, err := b.nextCounts(w.reader, secrets, m)
	if refusal != nil || err != nil {
		return refusal, err
	}
	for _, s := range counted {
		if err := b.save(w, s); err != nil {
			return nil, err
		}
	}
	e.Files = files
	return nil, b.saveCounts(w, files, e.Manifest, m.Interactive)
}

// explain keeps a policy's values from a caller who may not read the policy.
func (b *Broker) explain(verdict *Error, index uint64) *Error {
	if verdict.secret == "" || b.caller.token.has(ScopeRead) {
		return verdict
	}
	names := checkNames(verdict.Checks)
	e := fail(Refused, "secret %q: refused by its policy: %s (entry %d of the broker's log)", verdict.secret, strings.Join(names, ", "), index)
	for _, name := range names {
		e.Checks = append(e.Checks, attest.Check{Name: name, Hint: `a token with the scope "read" is told what the policy expected`})
	}
	return e
}

func checkNames(checks []attest.Check) []string {
	var names []string
	for _, c := range checks {
		if !slices.Contains(names, c.Name) {
			names = append(names, c.Name)
		}
	}
	return names
}
