package wire

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"io"

	"filippo.io/age"
	"golang.org/x/crypto/chacha20poly1305"

	"github.com/cloister/cloister/attest/manifest"
)

// A checkpoint is an age file with one stanza, whose body is a nonce and the file
// key under XChaCha20-Poly1305. The stanza's type is the format's version.
const checkpointStanza = "cloister-checkpoint/v1"

// The deliveries of a broker's share in the key of a checkpoint, which only the agent sees.
const (
	// AsCheckpointShare is for those that this guest makes.
	AsCheckpointShare Delivery = "checkpoint"
	// AsRestoreShare is for the one that its manifest names.
	AsRestoreShare Delivery = "restore"
)

// Checkpointed follows a checkpoint's ciphertext.
type Checkpointed struct {
	Checkpoint manifest.Checkpoint `json:"checkpoint"`
	// Proofs has the CheckpointProof for each broker of the lineage.
	Proofs map[manifest.Bytes32]manifest.Bytes32 `json:"proofs,omitempty"`
}

func (*Checkpointed) frameType() Type { return typeCheckpointed }

// CheckpointProof shows a broker that c was made by a guest which holds its share.
func CheckpointProof(share []byte, c manifest.Checkpoint) manifest.Bytes32 {
	return checkpointMAC(share, "cloister checkpoint proof v1", c)
}

func checkpointMAC(key []byte, label string, c manifest.Checkpoint) manifest.Bytes32 {
	described, _ := json.Marshal(c) // it has nothing that could fail to encode
	mac := hmac.New(sha256.New, key)
	mac.Write(labelled(label, described))
	return manifest.Bytes32(mac.Sum(nil))
}

// A CheckpointKey encrypts and opens one checkpoint.
type CheckpointKey struct{ key manifest.Bytes32 }

// NewCheckpointKey joins the owner's share with that of every broker in c's lineage.
// Nothing short of all of them says anything of the key.
func NewCheckpointKey(c manifest.Checkpoint, owner manifest.Bytes32, shares map[manifest.Bytes32][]byte) (CheckpointKey, error) {
	all := [][]byte{owner[:]}
	for _, broker := range c.Brokers() {
		if len(shares[broker]) == 0 {
			return CheckpointKey{}, errors.New("the broker " + broker.String() + " gave no share of the checkpoint's key: it may be older than this guest")
		}
		all = append(all, shares[broker])
	}
	c.SHA256, c.Size = manifest.Bytes32{}, 0
	return CheckpointKey{checkpointMAC(labelled("cloister checkpoint shares v1", all...), "cloister checkpoint key v1", c)}, nil
}

// Wrap implements age.Recipient.
func (k CheckpointKey) Wrap(fileKey []byte) ([]*age.Stanza, error) {
	aead, err := chacha20poly1305.NewX(k.key[:])
	if err != nil {
		return nil, err
	}
	nonce := make([]byte, aead.NonceSize())
	_, _ = rand.Read(nonce) // documented never to fail
	return []*age.Stanza{{Type: checkpointStanza, Body: aead.Seal(nonce, nonce, fileKey, nil)}}, nil
}

// Unwrap implements age.Identity.
func (k CheckpointKey) Unwrap(stanzas []*age.Stanza) ([]byte, error) {
	aead, err := chacha20poly1305.NewX(k.key[:])
	if err != nil {
		return nil, err
	}
	if len(stanzas) != 1 || stanzas[0].Type != checkpointStanza || len(stanzas[0].Body) < aead.NonceSize() {
		return nil, errors.New("it is not in the format " + checkpointStanza)
	}
	body := stanzas[0].Body
	return aead.Open(nil, body[:aead.NonceSize()], body[aead.NonceSize():], nil)
}

// Seal encrypts what write writes. With pad, zeros hide its size as they do that of sealed output.
func (k CheckpointKey) Seal(to io.Writer, pad bool, write func(io.Writer) error) error {
	sealed, err := age.Encrypt(to, k)
	if err != nil {
		return err
	}
	var size Tally
	// A workload can make write fail at a size of its choosing, so that is padded too.
	failure := write(io.MultiWriter(sealed, &size))
	zeros := make([]byte, ChunkSize)
	for left := padded(int64(size)) - int64(size); pad && left > 0; left -= ChunkSize {
		if _, err := sealed.Write(zeros[:min(left, ChunkSize)]); err != nil {
			return err
		}
	}
	if failure != nil {
		return failure
	}
	return sealed.Close()
}

// A Tally counts the bytes that are written to it.
type Tally int64

func (t *Tally) Write(p []byte) (int, error) {
	*t += Tally(len(p))
	return len(p), nil
}

// CheckpointRoom bounds the files in a checkpoint of a guest with such a disk, which
// holes can make far larger than the disk. Padded and encrypted, they take under three times that.
func CheckpointRoom(disk int64) int64 { return treeRoom(disk) + 48<<20 }
