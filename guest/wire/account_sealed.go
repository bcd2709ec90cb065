package wire

import (
	"archive/tar"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"math/bits"
	"path"
	"strings"
	"time"

	"filippo.io/age"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/receipt"
)

// Sealed output is one age stream. It holds a tar archive of these, in this
// order, and then zeros.
const (
	ArchiveOut     = "out"
	ArchiveStdout  = "stdout"
	ArchiveStderr  = "stderr"
	ArchiveAccount = "account.json"
	// ArchiveReceipt signs for all that precedes it, since anyone can encrypt to a recipient.
	ArchiveReceipt = "receipt.json"
)

// An ExactAccount is the content of ArchiveAccount.
type ExactAccount struct {
	receipt.Disclosure
	Exit
	// LeftOut names the first few entries of /out that could not be carried, and why.
	LeftOut []string `json:"left_out,omitempty"`
}

const maxRecipients = 64

// OutputRecipients returns m's recipients, if output can be sealed to them.
func OutputRecipients(m *manifest.Manifest) ([]age.Recipient, error) {
	switch {
	case len(m.Recipients) == 0:
		return nil, nil
	case m.Terminal:
		return nil, errors.New("sealed output cannot be shown on a terminal: leave out -t")
	case len(m.Recipients) > maxRecipients:
		return nil, fmt.Errorf("sealed output can have up to %d recipients", maxRecipients)
	}
	recipients := make([]age.Recipient, len(m.Recipients))
	for i, text := range m.Recipients {
		var err error
		if strings.HasPrefix(text, "age1pq1") {
			recipients[i], err = age.ParseHybridRecipient(text)
		} else {
			recipients[i], err = age.ParseX25519Recipient(text)
		}
		if err != nil {
			// age's own message quotes the text, which may be a private key.
			return nil, fmt.Errorf(`recipient %d is not a public key for sealed output: want "age1...", as "age-keygen -y" prints it`, i+1)
		}
	}
	// age refuses a weak point, and a post-quantum key beside a classical one.
	if _, err := age.Encrypt(io.Discard, recipients...); err != nil {
		return nil, fmt.Errorf("sealed output: %w", err)
	}
	return recipients, nil
}

// padded rounds a size up to a power of two, and above 64M to an eighth of one.
func padded(size int64) int64 {
	const least, coarseUpTo = 64 << 10, 64 << 20
	step := int64(1) << bits.Len64(uint64(max(size, least)-1))
	if size <= coarseUpTo {
		return step
	}
	step /= 16
	return (size + step - 1) / step * step
}

// treeRoom bounds the archive of /out, which holes and hard links can make far
// larger than the disk.
func treeRoom(disk int64) int64 { return 2*disk + 16<<20 }

// MaxSealedOutput bounds the age stream of a guest with such a disk.
func MaxSealedOutput(disk int64) int64 { return 2 * (treeRoom(disk) + disk + 2*receipt.MaxSize) }

// An Archive writes sealed output.
type Archive struct {
	age   io.WriteCloser
	plain counter
	hash  hash.Hash
	tar   *tar.Writer
	buf   []byte
	now   time.Time
}

type counter struct {
	io.Writer
	n int64
}

func (c *counter) Write(p []byte) (int, error) {
	c.n += int64(len(p))
	return c.Writer.Write(p)
}

// NewArchive starts an age stream on w. The sizes of its writes depend only on
// the recipients and the padded size.
func NewArchive(w io.Writer, recipients []age.Recipient) (*Archive, error) {
	sealed, err := age.Encrypt(w, recipients...)
	if err != nil {
		return nil, err
	}
	a := &Archive{age: sealed, hash: sha256.New(), buf: make([]byte, ChunkSize), now: time.Now().Truncate(time.Second)}
	a.plain.Writer = io.MultiWriter(a.hash, sealed)
	a.tar = tar.NewWriter(&a.plain)
	return a, nil
}

// AddOut adds the tree that walk visits as ArchiveOut, and list gets what it holds.
// What does not fit is left out, since to fail would tell the owner of it.
func (a *Archive) AddOut(walk func(Visitor) error, disk int64, list *receipt.Listing) (leftOut []string, err error) {
	const headers, maxLeftOut = 2560, 100
	add := Listing(list, func(e Entry, content io.Reader) error {
		e.Path = path.Join(ArchiveOut, e.Path)
		return a.add(e, content)
	})
	err = walk(func(e Entry, content io.Reader) error {
		// A folder that does not fit leaves no room for its entries, whose paths are longer.
		if e.Size > treeRoom(disk)-a.plain.n-int64(headers+len(e.Path)+len(e.Target)) {
			e.Kind, e.Target = Skipped, "it takes the output past twice the disk limit"
		}
		if e.Kind != Skipped {
			return add(e, content)
		}
		if len(leftOut) < maxLeftOut {
			leftOut = append(leftOut, fmt.Sprintf("%.200q: %s", e.Path, e.Target))
		}
		return nil
	})
	return leftOut, err
}

// AddFile adds a plain file.
func (a *Archive) AddFile(name string, size int64, content io.Reader) error {
	return a.add(Entry{Kind: manifest.File, Path: name, Size: size, Mode: 0o600, ModTime: a.now}, content)
}

func (a *Archive) add(e Entry, content io.Reader) error {
	h := TarHeader(e)
	if e.Path == ArchiveOut {
		h.Mode = 0o700 // so that what "tar x" makes is private
		h.PAXRecords = map[string]string{"comment": "cloister output v1"}
	}
	if err := a.tar.WriteHeader(h); err != nil || content == nil {
		return err
	}
	_, err := io.CopyBuffer(a.tar, content, a.buf)
	return err
}

// Sum is the digest of the archive up to the last byte of the latest file.
func (a *Archive) Sum() manifest.Bytes32 { return manifest.Bytes32(a.hash.Sum(nil)) }

// Close pads the archive and ends the stream.
func (a *Archive) Close() error {
	if err := a.tar.Close(); err != nil {
		return err
	}
	clear(a.buf)
	for left := padded(a.plain.n) - a.plain.n; left > 0; left -= ChunkSize {
		if _, err := a.age.Write(a.buf[:min(left, ChunkSize)]); err != nil {
			return err
		}
	}
	return a.age.Close()
}
