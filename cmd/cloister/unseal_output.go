package main

import (
	"archive/tar"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"os"
	"strings"

	"filippo.io/age"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/cloister/cloister/attest/collateral"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/keys/seal"
	"github.com/cloister/cloister/launcher/audit"
	"github.com/cloister/cloister/policies"
)

// outputFlags say whom to trust for a run's sealed output.
type outputFlags struct {
	policy, receipt, disclosure string
	release                     releaseFlags
	unchecked                   bool
}

var outputFlagNames = []string{"policy", "receipt", "disclosure", "release"}

func (f *outputFlags) add(cmd *cobra.Command, flags *pflag.FlagSet) {
	flags.StringVar(&f.policy, "policy", "", "require a run's output to come from a guest and a job that the policy in `FILE` allows")
	f.release.add(flags, "require a run's output to come from the guest of")
	flags.StringVar(&f.receipt, "receipt", "", "check a run's output by the receipt in `FILE` (default: the one inside it)")
	addDisclosureFlag(flags, &f.disclosure)
	flags.BoolVar(&f.unchecked, "unchecked", false, "open an age file without asking which run made it, although anyone can encrypt to a recipient")
	for _, name := range outputFlagNames {
		cmd.MarkFlagsMutuallyExclusive("unchecked", name)
	}
}

const uncheckedHint = "--unchecked opens it all the same, though anyone could have made it"

// openOutput reads the file twice, so that nothing is written before all of it is checked.
func (f *unsealFlags) openOutput(ctx context.Context, cmd *cobra.Command, in io.ReadSeeker, identities []age.Identity, out string) error {
	hash := sha256.New()
	plain, err := decrypt(ctx, in, hash, identities)
	if err != nil {
		return err
	}
	archive, err := audit.ReadArchive(plain)
	checked := manifest.Bytes32(hash.Sum(nil))
	var failures []string
	switch foreign := errors.Is(err, audit.ErrNotOutput); {
	case foreign && f.output.unchecked:
		archive = new(audit.Archive)
	case foreign:
		return withHint(err, uncheckedHint)
	case err != nil:
		return err
	case f.output.unchecked:
		failures = archive.Failures()
		say("nothing was checked; by its own account, the workload " + audit.Ending(archive.Account.Exit))
	default:
		archive.File = checked
		if failures, err = f.checkOutput(ctx, cmd, archive); err != nil {
			return err
		}
	}

	hash.Reset()
	if plain, err = decrypt(ctx, in, hash, identities); err != nil {
		return err
	}
	if !f.output.unchecked {
		// Whoever delivered the file may still be able to write to it.
		plain.Reader = io.MultiReader(plain.Reader, sameDigest{hash, checked})
	}
	if outcome := archive.Account.Outcome; plain.Folder && outcome != "" && outcome.CutShort() {
		marked := markPartial(plain.Reader)
		defer func() { _ = marked.Close() }()
		plain.Reader, failures = marked, append(failures, `its files in out end in ".partial"`)
	}
	if err = f.save(ctx, cmd, plain, out); len(failures) == 0 || err != nil && !errors.Is(err, seal.ErrIncomplete) {
		return err
	}
	failed := errors.New(printable.Line("this is not the result of a job that succeeded: " + strings.Join(failures, "; ")))
	return &exitError{statusNo, errors.Join(err, failed)}
}

// sameDigest is an empty stream, or a broken one if hash does not give want.
type sameDigest struct {
	hash hash.Hash
	want manifest.Bytes32
}

func (s sameDigest) Read([]byte) (int, error) {
	if manifest.Bytes32(s.hash.Sum(nil)) != s.want {
		return 0, errors.New("it was changed after its receipt was checked")
	}
	return 0, io.EOF
}

// decrypt opens an age file from its start, and copies what it reads of it to seen.
func decrypt(ctx context.Context, in io.ReadSeeker, seen io.Writer, identities []age.Identity) (*seal.Plain, error) {
	if _, err := in.Seek(0, io.SeekStart); err != nil {
		return nil, err
	}
	file, err := seal.Read(io.TeeReader(stoppable{ctx: ctx, r: in}, seen))
	if err != nil {
		return nil, err
	}
	return file.Open(identities...)
}

// checkOutput returns why the job did not succeed, if the archive is a trusted guest's.
func (f *unsealFlags) checkOutput(ctx context.Context, cmd *cobra.Command, archive *audit.Archive) (failures []string, err error) {
	envelope := archive.Receipt
	if f.output.receipt != "" {
		if envelope, _, err = readEither(cmd, f.output.receipt); err != nil {
			return nil, fmt.Errorf("--receipt: %w", err)
		}
	} else if envelope == nil {
		return nil, withHint(errors.New("it holds no receipt, so nothing shows that a run made it"),
			"for the output of an earlier version, give the run's receipt with --receipt FILE; "+uncheckedHint)
	}
	o := audit.Options{Archive: archive, AnyOutcome: true}
	if o.Disclosure, err = findDisclosure(f.output.disclosure, cmp.Or(f.output.receipt, "-")); err != nil {
		return nil, err
	}
	verdict, maker, err := f.judgeOutput(ctx, envelope, o)
	if err != nil {
		return nil, err
	} else if !verdict.Accepted {
		return nil, refusedOutput(verdict)
	}
	if verdict.Simulated {
		say("SIMULATED run: its guest hid nothing from the host")
	}
	say(fmt.Sprintf("the receipt shows that %s ran the manifest %.16s, and that the workload %s", maker, verdict.Receipt.ManifestDigest, audit.Ending(verdict.Receipt.Exit)))
	return verdict.Receipt.Failures, nil
}

// judgeOutput trusts what the flags name. With none, it trusts this installation's
// broker, or else its bundle.
func (f *unsealFlags) judgeOutput(ctx context.Context, envelope []byte, o audit.Options) (v *audit.Verdict, maker string, err error) {
	const vouched = "a guest that the broker accepted"
	if text := f.admin.server.key; text != "" {
		broker, err := parseBroker(text, f.admin.tenant)
		if err != nil {
			return nil, "", err
		}
		o.Brokers = []audit.Broker{broker}
	}
	if o.Published, err = f.output.release.guests(); err != nil {
		return nil, "", err
	}
	if o.Source, err = cachedSource(collateral.Options{}); err != nil {
		return nil, "", err
	}
	o.SimRoots, _ = localSimRoots() // without them, simulated evidence is refused
	switch {
	case f.output.policy != "":
		maker = "a guest that the policy allows"
		o.Policy, err = loadPolicy(f.output.policy)
	case o.Published != nil:
		o.Policy, maker = policies.Baseline(true), "that release's guest, which takes any job,"
	case o.Brokers != nil:
		o.BrokersVouch, maker = true, vouched
	default:
		if own, ok := f.ownBroker(); ok {
			byBroker := o
			byBroker.Brokers, byBroker.BrokersVouch = []audit.Broker{own}, true
			if v, err := audit.Verify(ctx, envelope, byBroker); err != nil || v.Accepted {
				return v, vouched, err
			}
		}
		o.Bundles, maker = localGuests(true), "this installation's guest, which takes any job,"
		o.Policy = localPolicy(envelope, o.Bundles)
	}
	if err == nil {
		v, err = audit.Verify(ctx, envelope, o)
	}
	return v, maker, err
}

func (f *unsealFlags) ownBroker() (audit.Broker, bool) {
	home, err := f.admin.local.home()
	if err != nil {
		return audit.Broker{}, false
	}
	key, err := home.Key()
	return audit.Broker{Key: key, Tenant: cmp.Or(f.admin.tenant, keys.DefaultTenant)}, err == nil
}

// localPolicy is the baseline, unless a TPM made the receipt: only a policy can name its root.
func localPolicy(envelope []byte, bundles []audit.Guest) *policies.Policy {
	if s, e, err := audit.Inspect(envelope, nil); err == nil && e.Platform().PolicyNamesRoot() {
		for _, guest := range bundles {
			if m, err := guest(string(e.Platform()), s.Manifest.Limits.CPUs); err == nil && audit.Reports(e.Claims(), m) {
				if root, err := newClient().TPMRoot(); err == nil {
					policy, _ := policies.Pin(e.Platform(), m, root) // nil refuses
					return policy
				}
			}
		}
	}
	return policies.Baseline(true)
}

func refusedOutput(v *audit.Verdict) error {
	text := printable.Line("nothing shows that a run which you trust made it: " + v.Err().Error())
	hint := "say whom you trust, with --broker-key KEY[/TENANT], --policy FILE or --release DIR"
	for _, c := range v.Checks {
		if !c.OK {
			text += "\n" + printable.Line(fmt.Sprintf("%s: %.200s", c.Name, c.Actual))
		}
		if c.Undecided && policies.IsCondition(c) {
			hint = c.Hint
		}
	}
	return withHint(errors.New(text), hint+"; "+uncheckedHint)
}

// markPartial gives the archive with each file of /out named as a run names those of a
// workload that was killed.
func markPartial(archive io.Reader) io.ReadCloser {
	r, w := io.Pipe()
	go func() {
		from, to := tar.NewReader(archive), tar.NewWriter(w)
		h, err := from.Next()
		for ; err == nil; h, err = from.Next() {
			if h.Typeflag != tar.TypeDir && strings.HasPrefix(h.Name, wire.ArchiveOut+"/") {
				h.Name, h.Format = wire.PartialName(h.Name), tar.FormatPAX
			}
			if err = to.WriteHeader(h); err == nil {
				_, err = io.Copy(to, from)
			}
			if err != nil {
				break
			}
		}
		if errors.Is(err, io.EOF) {
			// Only its end shows that the file is whole.
			_, err = io.Copy(io.Discard, archive)
			err = cmp.Or(err, to.Close())
		}
		w.CloseWithError(err)
	}()
	return r
}

// rereadable returns the file at path, or else a copy of what in gives. That is ciphertext.
func rereadable(ctx context.Context, path string, in io.Reader) (_ *os.File, remove func(), err error) {
	if info, err := os.Stat(path); path != "-" && err == nil && info.Mode().IsRegular() {
		f, err := os.Open(path)
		return f, func() { _ = f.Close() }, err
	}
	f, err := os.CreateTemp("", "cloister-sealed-")
	if err != nil {
		return nil, nil, err
	}
	remove = func() { _, _ = f.Close(), os.Remove(f.Name()) }
	if _, err := io.Copy(f, stoppable{ctx: ctx, r: in}); err != nil {
		remove()
		return nil, nil, err
	}
	return f, remove, nil
}
