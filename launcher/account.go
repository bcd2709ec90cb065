package launcher

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"hash"
	"io"
	"maps"
	"path/filepath"
	"reflect"
	"time"

	"golang.org/x/term"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/receipt"
	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/audit"
)

func (p *plan) describeRecipients() error {
	p.manifest.Recipients = p.job.Recipients
	_, err := wire.OutputRecipients(p.manifest)
	return err
}

// receiptRequest hands the agent what an auditor will need and cannot fetch later.
func (vg *verifiedGuest) receiptRequest(context.Context) (*wire.ReceiptRequest, error) {
	// Sealed output always carries its receipt.
	if !vg.job.Receipt && len(vg.manifest.Recipients) == 0 {
		return nil, nil
	}
	request := &wire.ReceiptRequest{Time: time.Now().UTC()}
	if !vg.verified.Platform.PolicyNamesRoot() {
		for _, file := range vg.verified.Collateral {
			request.Collateral = append(request.Collateral, file.Data)
		}
	}
	return request, nil
}

// account is the last step. It receives the output, and checks that the attested key
// has signed for this manifest, this exit and these very bytes.
func (vg *verifiedGuest) account(ctx context.Context, exit wire.Exit, r *Result) error {
	r.begin(&r.Phases.Account)
	if err := r.recordExit(exit, vg.manifest.Limits); err != nil || vg.overdue {
		return err
	}
	// A pooled run's end has an outcome of its own only if /out passed its limit.
	if c := vg.command; c != nil && c.Outcome != Exited && c.Outcome != Signaled && c.Outcome != Incomplete {
		r.Outcome, r.ExitStatus, r.Detail = c.Outcome, c.ExitStatus, c.Detail
	}
	receive, to := vg.accountPlain, vg.destination()
	if len(vg.manifest.Recipients) > 0 {
		receive = vg.accountSealed
	}
	done := to.takeTurn(ctx)
	defer done()
	err := receive(ctx, exit, to, r)
	shortfall := r.shortfall(vg.undelivered)
	if err := errors.Join(err, to.close(err == nil, shortfall == nil, r)); err != nil {
		return fmt.Errorf("account: %w", err)
	}
	// What the VM used would tell of a workload whose own figures are sealed.
	if !r.Sealed {
		r.meter(ctx, vg.vm)
	}
	return shortfall
}

func (vg *verifiedGuest) accountPlain(ctx context.Context, exit wire.Exit, to *destination, r *Result) error {
	var tree receipt.Listing
	var unsaved error
	r.Uncollected = exit.HasOutput && vg.job.OutDir == ""
	if vg.job.wantsOutput() {
		out := &outputs{name: ".", from: "/out", partial: wire.Outcome(r.Outcome).CutShort(), warn: vg.Warn}
		write := func(wire.Entry, io.Reader) error { return nil }
		if exit.HasOutput || vg.job.OutDir != "" {
			dir, err := to.open()
			if err == nil {
				err = out.open(dir, cmp.Or(vg.job.OutDir, dir))
			}
			if err != nil {
				return err
			}
			write = out.write
		}
		meter := meter{ctx: ctx, what: "receiving /out", report: vg.Progress}
		err := vg.conn.ReceiveTree(vg.manifest.Limits.Disk, meter.visitor(wire.Listing(&tree, write)))
		unsaved = out.finish()
		if r.Usage.OutputBytes, r.LeftOut = meter.done, out.leftOut; err != nil {
			return err
		}
	}
	var account wire.Account
	if err := vg.conn.Receive(&account); err != nil {
		return err
	}
	signed, err := vg.openAccount(account, exit)
	if err != nil {
		return err
	}
	opens := func(c manifest.Commitment, want string) bool {
		got, _ := account.Openings.Open(c)
		return got == want
	}
	log, err := json.Marshal(exit)
	if c := signed.Command; err != nil || !opens(c.Log, string(log)) ||
		!opens(c.Stdout, digest(vg.stdout)) || !opens(c.Stderr, digest(vg.stderr)) || !opens(signed.Output, tree.Sum()) {
		return errOtherAccount
	}
	r.Output = tree.Sum()
	return errors.Join(unsaved, vg.keepReceipt(ctx, account, signed, tree.Files(), r))
}

// accountSealed saves the age stream, which gets its name only once it is signed for.
func (vg *verifiedGuest) accountSealed(ctx context.Context, exit wire.Exit, to *destination, r *Result) error {
	stream, commit := vg.job.Stdout, func() error { return nil }
	if f, ok := stream.(interface{ Fd() uintptr }); ok && term.IsTerminal(int(f.Fd())) || vg.job.OutDir != "" {
		stream = nil
	}
	r.Uncollected = stream == nil && vg.job.OutDir == ""
	write := vg.outlet(wire.Stdout, stream)
	if stream == nil && vg.job.wantsOutput() {
		dir, err := to.open()
		if err != nil {
			return err
		}
		f, err := atomicfile.Create(dir, 0o600)
		if err != nil {
			return err
		}
		defer f.Discard()
		file := bufio.NewWriter(f) // which keeps its first error for Flush
		write = func(data []byte) { _, _ = file.Write(data) }
		commit = func() error {
			if err := file.Flush(); err != nil {
				return err
			}
			return f.Commit(filepath.Join(dir, receipt.SealedName))
		}
	}
	sum := sha256.New()
	account, err := vg.receiveSealed(write, sum, &r.Usage.OutputBytes)
	if err != nil {
		return err
	}
	signed, err := vg.openAccount(account, exit)
	if err != nil {
		return err
	} else if !bytes.Equal(signed.Sealed.File[:], sum.Sum(nil)) {
		return errOtherAccount
	}
	r.Output, r.Sealed = digest(sum), true
	return errors.Join(commit(), vg.keepReceipt(ctx, account, signed, nil, r))
}

func (vg *verifiedGuest) receiveSealed(write func([]byte), sum hash.Hash, size *int64) (account wire.Account, err error) {
	for limit := wire.MaxSealedOutput(vg.manifest.Limits.Disk); ; {
		frame, err := vg.conn.Next()
		switch {
		case err != nil:
			return account, err
		case frame.Type != wire.Stdout:
			err = frame.Decode(&account)
			return account, err
		case len(frame.Body) == 0 || *size+int64(len(frame.Body)) > limit:
			return account, errors.New("the sealed output goes on past what the disk limit allows")
		}
		sum.Write(frame.Body)
		write(frame.Body)
		*size += int64(len(frame.Body))
		vg.Progress("receiving the sealed output", *size, 0)
	}
}

var errOtherAccount = &RefusedError{Err: errors.New("the signed account of the run differs from what was received")}

// openAccount checks the parts of a receipt that any reader can see.
func (vg *verifiedGuest) openAccount(account wire.Account, exit wire.Exit) (*receipt.Receipt, error) {
	signed, key, err := receipt.Open(account.Receipt)
	if err != nil {
		return nil, &RefusedError{Err: fmt.Errorf("the account of the run: %w", err)}
	} else if key != vg.keys.Signing {
		return nil, &RefusedError{Err: errors.New("the account of the run is not signed by the attested key")}
	}
	got, want := signed.Command, exit.Public()
	want.Stdout, want.Stderr, want.Log, want.Signals = got.Stdout, got.Stderr, got.Log, got.Signals
	if !bytes.Equal(signed.Manifest, vg.encoded) || !reflect.DeepEqual(got, want) {
		return nil, errOtherAccount
	}
	return signed, nil
}

// keepReceipt judges the receipt as an auditor will, so that the owner does not
// learn of a useless one years later.
func (vg *verifiedGuest) keepReceipt(ctx context.Context, account wire.Account, signed *receipt.Receipt, files []receipt.File, r *Result) error {
	if !vg.job.Receipt {
		return nil
	} else if signed.Evidence == nil {
		return errors.New("there is no receipt, since none was asked for when the run started")
	}
	disclosure := &receipt.Disclosure{Version: receipt.DisclosureVersion, Manifest: vg.digest, Openings: make(manifest.Disclosure), Files: files}
	maps.Copy(disclosure.Openings, account.Openings)
	maps.Copy(disclosure.Openings, vg.disclosure)
	verdict, err := audit.Authenticate(ctx, account.Receipt, audit.Options{
		Policy: vg.policy, SimRoots: vg.simRoots, Disclosure: disclosure, At: signed.FromOwner.Time,
	})
	if err == nil {
		err = asRefusal(verdict.Err(), false)
	}
	if err != nil {
		return fmt.Errorf("the receipt: %w", err)
	}
	r.Receipt, r.Disclosure = account.Receipt, disclosure
	return nil
}

func digest(h hash.Hash) string { return fmt.Sprintf("sha256:%x", h.Sum(nil)) }
