package audit

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/receipt"
	"github.com/cloister/cloister/guest/wire"
)

// An Archive is what a recipient finds in sealed output. Anyone can encrypt to a
// recipient, so believe it only once [Verify] has accepted it as Options.Archive.
type Archive struct {
	// Receipt is nil if an earlier agent wrote the archive.
	Receipt []byte
	Account wire.ExactAccount
	// File is the SHA-256 of the age file, which the caller sets. A receipt that did
	// not come inside is compared with it.
	File manifest.Bytes32

	digests receipt.Sealed
}

// ErrNotOutput is wrapped by ReadArchive for a stream that no agent would have written.
var ErrNotOutput = errors.New("it is not the output of a run")

// ReadArchive reads decrypted output to its end, and keeps none of its files.
func ReadArchive(plain io.Reader) (*Archive, error) {
	in, hash := &failing{Reader: plain}, sha256.New()
	a, err := readArchive(tar.NewReader(io.TeeReader(in, hash)), func() manifest.Bytes32 { return manifest.Bytes32(hash.Sum(nil)) })
	if err == nil {
		// "tar -i" would unpack whatever followed.
		_, err = io.Copy(onlyZeros{}, in)
	}
	if in.err != nil {
		return nil, in.err
	} else if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNotOutput, err)
	}
	return a, nil
}

func readArchive(archive *tar.Reader, digestSoFar func() manifest.Bytes32) (*Archive, error) {
	for name := ""; name != wire.ArchiveAccount; {
		h, err := archive.Next()
		if err != nil {
			return nil, errors.New("it is no archive with an " + wire.ArchiveAccount)
		}
		name = h.Name
	}
	a := new(Archive)
	account, err := io.ReadAll(io.LimitReader(archive, receipt.MaxSize))
	if err != nil || json.Unmarshal(account, &a.Account) != nil {
		return nil, errors.New("its " + wire.ArchiveAccount + " is malformed")
	}
	a.digests = receipt.Sealed{Account: sha256.Sum256(account), Archive: digestSoFar()}
	h, err := archive.Next()
	if err == nil && h.Name == wire.ArchiveReceipt && h.Typeflag == tar.TypeReg && h.Mode == 0o600 && h.Size <= receipt.MaxSize {
		if a.Receipt, err = io.ReadAll(archive); err == nil {
			_, err = archive.Next()
		}
	}
	if !errors.Is(err, io.EOF) {
		return nil, errTrailing
	}
	return a, nil
}

var errTrailing = errors.New("something follows what its receipt covers")

type onlyZeros struct{}

func (onlyZeros) Write(p []byte) (int, error) {
	if bytes.Count(p, []byte{0}) != len(p) {
		return 0, errTrailing
	}
	return len(p), nil
}

// failing keeps a reader's own error apart from a fault in what it gave.
type failing struct {
	io.Reader
	err error
}

func (f *failing) Read(p []byte) (int, error) {
	n, err := f.Reader.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		f.err = err
	}
	return n, err
}

// Failures lists, by the archive's own account, why it is not all of a successful job's output.
func (a *Archive) Failures() []string {
	return append(endedBadly(a.Account.Exit), leftOut(a.Account)...)
}

func leftOut(account wire.ExactAccount) (faults []string) {
	for _, entry := range account.LeftOut {
		faults = append(faults, fmt.Sprintf("the guest left out %.300s", entry))
	}
	return faults
}

// signedFor reports whether the receipt covers every byte of Archive.
func (a *audit) signedFor() bool {
	signed, got := a.receipt.Sealed, a.Archive.digests
	return signed.Account == got.Account && (signed.Archive == got.Archive || signed.File != manifest.Bytes32{} && signed.File == a.Archive.File)
}

func (a *audit) judgeArchive() {
	if a.Archive == nil {
		return
	}
	var faults []string
	if !a.signedFor() {
		faults = []string{"it is changed, or is another run's"}
	}
	a.check("output", "the run's output, and nothing else", "the archive is the same", faults, "the output is not that of the run", "")
}
