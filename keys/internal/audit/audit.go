// Package audit is the mathematics of a broker's log: a Merkle tree as in RFC 6962,
// and checkpoints of it as signed notes (c2sp.org/tlog-checkpoint).
package audit

import (
	"crypto/ed25519"
	"encoding/base64"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/transparency-dev/merkle/compact"
	"github.com/transparency-dev/merkle/rfc6962"
	"golang.org/x/mod/sumdb/note"

	"github.com/cloister/cloister/attest/manifest"
)

// A Tree is as much of a log as is needed to extend it. The zero value is empty.
type Tree struct {
	Size uint64 `json:"size"`
	// Peaks are the roots of its complete subtrees, from the left.
	Peaks [][]byte `json:"peaks"`
}

func (t *Tree) compact() (*compact.Range, error) {
	return (&compact.RangeFactory{Hash: rfc6962.DefaultHasher.HashChildren}).NewRange(0, t.Size, t.Peaks)
}

// Leaf returns the hash by which an entry stands in a tree.
func Leaf(entry []byte) manifest.Bytes32 {
	return manifest.Bytes32(rfc6962.DefaultHasher.HashLeaf(entry))
}

// Append adds one entry.
func (t *Tree) Append(entry []byte) error {
	r, err := t.compact()
	if err != nil {
		return err
	}
	leaf := Leaf(entry)
	if err := r.Append(leaf[:], nil); err != nil {
		return err
	}
	t.Size, t.Peaks = r.End(), r.Hashes()
	return nil
}

func (t *Tree) root() (manifest.Bytes32, error) {
	if t.Size == 0 {
		return manifest.Bytes32(rfc6962.DefaultHasher.EmptyRoot()), nil
	}
	r, err := t.compact()
	if err != nil {
		return manifest.Bytes32{}, err
	}
	root, err := r.GetRootHash(nil)
	if err != nil {
		return manifest.Bytes32{}, err
	}
	return manifest.Bytes32(root), nil
}

// A Checkpoint is a broker's word for what one tenant's log held at one time.
type Checkpoint struct {
	Tenant string
	Size   uint64
	Root   manifest.Bytes32
}

// signerName is the same for all of a broker's logs. With a tenant it makes an origin.
func signerName(broker manifest.Bytes32) string { return "cloister/" + broker.String() }

func verifier(broker manifest.Bytes32) (note.Verifier, error) {
	key, err := note.NewEd25519VerifierKey(signerName(broker), broker[:])
	if err != nil {
		return nil, err
	}
	return note.NewVerifier(key)
}

type signer struct {
	note.Verifier
	key ed25519.PrivateKey
}

func (s signer) Sign(text []byte) ([]byte, error) { return ed25519.Sign(s.key, text), nil }

// Sign returns the checkpoint of t.
func (t *Tree) Sign(key ed25519.PrivateKey, tenant string) ([]byte, error) {
	v, err := verifier(manifest.Bytes32(key.Public().(ed25519.PublicKey)))
	if err != nil {
		return nil, err
	}
	root, err := t.root()
	if err != nil {
		return nil, err
	}
	text := fmt.Sprintf("%s/%s\n%d\n%s\n", v.Name(), tenant, t.Size, base64.StdEncoding.EncodeToString(root[:]))
	return note.Sign(&note.Note{Text: text}, signer{v, key})
}

// Open reads a checkpoint that broker signed.
func Open(text []byte, broker manifest.Bytes32) (Checkpoint, error) {
	v, err := verifier(broker)
	if err != nil {
		return Checkpoint{}, err
	}
	// Editors and shells change line ends.
	plain := strings.TrimSpace(strings.ReplaceAll(string(text), "\r\n", "\n")) + "\n"
	n, err := note.Open([]byte(plain), note.VerifierList(v))
	if err != nil {
		return Checkpoint{}, fmt.Errorf("is not signed by the broker %s", broker)
	}
	if lines := strings.Split(n.Text, "\n"); len(lines) > 3 {
		tenant, ours := strings.CutPrefix(lines[0], v.Name()+"/")
		size, sizeErr := strconv.ParseUint(lines[1], 10, 64)
		root, rootErr := base64.StdEncoding.DecodeString(lines[2])
		if ours && sizeErr == nil && rootErr == nil && len(root) == len(manifest.Bytes32{}) {
			return Checkpoint{tenant, size, manifest.Bytes32(root)}, nil
		}
	}
	return Checkpoint{}, errors.New("is not a checkpoint")
}
