//go:build linux && amd64

package guest

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"io"
	"slices"
	"strings"
	"sync/atomic"

	"filippo.io/age"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/receipt"
	"github.com/cloister/cloister/guest/wire"
)

// books hold what the account needs from before the workload ran.
type books struct {
	recipients []age.Recipient
	evidence   []byte
	fromOwner  receipt.FromOwner
	// signals counts those that the owner has sent to the workload.
	signals atomic.Int64
	// later is what the owner did beyond the manifest, in order.
	later     []laterStep
	laterSize int
}

// A laterStep becomes a receipt.Step. detail is JSON.
type laterStep struct{ kind, detail string }

// room refuses a further step once the account might not fit its frame.
func (b *books) room() error {
	if b.laterSize > 8<<20 {
		return refuse("the receipt of this sandbox is full: start another")
	}
	return nil
}

// note adds a step, for which there was room before it was taken.
func (b *books) note(kind, detail string) {
	const perStep = 320
	b.later = append(b.later, laterStep{kind, detail})
	b.laterSize += perStep + len(detail)/3*4
}

// checkRecipients refuses before anything is released. It also takes the
// receipt's evidence, while the owner's collateral is fresh for it.
func (s *session) checkRecipients() (err error) {
	if s.books.recipients, err = wire.OutputRecipients(s.manifest); err != nil {
		return refuse(err.Error())
	}
	if s.job.Receipt != nil {
		s.books.fromOwner = *s.job.Receipt
		s.books.evidence, _, err = s.attester(receipt.ReportData(s.public.Signing))
	}
	return err
}

// account sends how the run ended and what it left in /out, and signs for both.
// No process of the workload is alive to change /out meanwhile.
func (s *session) account(exit wire.Exit) error { return s.discreet(s.accountFor(exit, outDir)) }

func (s *session) accountFor(exit wire.Exit, dir string) error {
	if exit.Activity, exit.HasOutput = s.activity.Log(), !isEmpty(dir); exit.Withheld {
		exit.Activity.Denials = countOnly(exit.Activity.Denials)
	}
	log, err := json.Marshal(exit)
	if err != nil {
		return err
	}
	told, sealed := s.told(exit), s.sealed()
	if s.approved() && !sealed {
		if err := s.sendStreams(context.Background()); err != nil {
			return err
		}
	}
	if err := s.conn.Send(&told); err != nil {
		return err
	}

	openings, command := make(manifest.Disclosure), told.Public()
	command.Stdout, command.Stderr = openings.Commit(s.stdout.digest()), openings.Commit(s.stderr.digest())
	command.Log, command.Signals = openings.Commit(string(log)), s.books.signals.Load()
	r := &receipt.Receipt{
		Platform: s.platform, Simulated: strings.HasPrefix(s.platform, "sim-"), Manifest: s.job.Manifest,
		Evidence: s.books.evidence, Command: command, FromOwner: s.books.fromOwner,
	}
	for _, record := range s.released.records {
		r.Releases = append(r.Releases, receipt.Release(record))
	}
	for _, step := range s.books.later {
		r.Later = append(r.Later, receipt.Step{Kind: step.kind, Detail: openings.Commit(step.detail)})
	}
	var account wire.Account
	if sealed {
		err = s.sendSealed(r, openings, exit, dir)
	} else if account.Openings = openings; s.job.WantOutput {
		var out manifest.Tree
		err = s.conn.SendTree(func(send wire.Visitor) error { return s.walkOut(dir, wire.Digesting(&out, send)) })
		r.Output = openings.Commit(out.Sum())
	}
	if err != nil {
		return err
	}
	if account.Receipt, err = r.Sign(s.signing); err != nil {
		return err
	}
	return s.conn.Send(&account)
}

// sendSealed sends all output as one age stream, and completes r.
func (s *session) sendSealed(r *receipt.Receipt, openings manifest.Disclosure, exit wire.Exit, dir string) error {
	hash, frames := sha256.New(), bufio.NewWriterSize(framer{s.conn}, wire.ChunkSize)
	archive, err := wire.NewArchive(io.MultiWriter(hash, frames), s.books.recipients)
	if err != nil {
		return err
	}
	var out receipt.Listing
	leftOut, err := archive.AddOut(func(add wire.Visitor) error { return s.walkOut(dir, add) }, s.manifest.Limits.Disk, &out)
	if err != nil {
		return err
	}
	r.Output = openings.Commit(out.Sum())
	disclosure := receipt.Disclosure{Version: receipt.DisclosureVersion, Manifest: s.digest, Openings: openings, Files: out.Files()}
	exact, err := json.Marshal(wire.ExactAccount{Disclosure: disclosure, Exit: exit, LeftOut: leftOut})
	if err != nil {
		return err
	}
	stdout, stderr := s.stdout.content(), s.stderr.content()
	err = errors.Join(
		archive.AddFile(wire.ArchiveStdout, stdout.Size(), stdout),
		archive.AddFile(wire.ArchiveStderr, stderr.Size(), stderr),
		archive.AddFile(wire.ArchiveAccount, int64(len(exact)), bytes.NewReader(exact)))
	if err != nil {
		return err
	}
	r.Sealed = receipt.Sealed{Account: sha256.Sum256(exact), Archive: archive.Sum()}
	inner, err := r.Sign(s.signing)
	if err != nil {
		return err
	}
	err = errors.Join(archive.AddFile(wire.ArchiveReceipt, int64(len(inner)), bytes.NewReader(inner)), archive.Close(), frames.Flush())
	r.Sealed.File = manifest.Bytes32(hash.Sum(nil))
	return err
}

// A framer sends what it is given as Stdout frames.
type framer struct{ conn *wire.Conn }

func (f framer) Write(p []byte) (int, error) {
	for chunk := range slices.Chunk(p, wire.ChunkSize) {
		if err := f.conn.SendBytes(wire.Stdout, chunk); err != nil {
			return 0, err
		}
	}
	return len(p), nil
}
