package launcher

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"filippo.io/age"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/keys/seal"
)

// A cannedBroker answers every request with one record.
type cannedBroker struct {
	keys.Releaser
	challenge wire.Challenge
	record    wire.SignedRecord
}

func (b cannedBroker) Key() manifest.Bytes32 { return b.challenge.Broker }

func (b cannedBroker) Challenge(context.Context) (wire.Challenge, error) { return b.challenge, nil }

func (b cannedBroker) Release(context.Context, keys.Request) (*wire.Release, error) {
	return &wire.Release{Record: b.record}, nil
}

func TestARecordMustBeThatOfTheRelease(t *testing.T) {
	key, forger := ed25519.NewKeyFromSeed(make([]byte, 32)), ed25519.NewKeyFromSeed(bytes.Repeat([]byte{1}, 32))
	digest, nonce, guest, other := manifest.Bytes32{1}, manifest.Bytes32{2}, manifest.Bytes32{3}, manifest.Bytes32{4}
	challenge := wire.Challenge{Broker: manifest.Bytes32(key.Public().(ed25519.PublicKey)), Nonce: nonce}
	for name, c := range map[string]struct {
		signer ed25519.PrivateKey
		record wire.Record
		want   string
	}{
		"its own":          {key, wire.Record{Manifest: digest, Nonce: nonce, Guest: guest}, ""},
		"another manifest": {key, wire.Record{Manifest: other, Nonce: nonce, Guest: guest}, "another release"},
		"another nonce":    {key, wire.Record{Manifest: digest, Nonce: other, Guest: guest}, "another release"},
		"another guest":    {key, wire.Record{Manifest: digest, Nonce: nonce, Guest: other}, "another release"},
		"another signer":   {forger, wire.Record{Manifest: digest, Nonce: nonce, Guest: guest}, "not signed by"},
	} {
		var said, heard bytes.Buffer
		record, err := wire.SignRecord(c.signer, c.record)
		if err := errors.Join(err, wire.NewConn(&said).Send(&wire.Evidence{})); err != nil {
			t.Fatal(err)
		}
		conn := wire.NewConn(struct {
			io.Reader
			io.Writer
		}{&said, &heard})
		vg := &verifiedGuest{heldVM: heldVM{plan: &plan{digest: digest}}, conn: conn, keys: wire.Keys{Signing: guest}, verified: new(attest.Result)}
		_, err = vg.carry(t.Context(), &broker{Releaser: cannedBroker{challenge: challenge, record: record}})
		if passedOn := strings.Contains(heard.String(), `"record"`); passedOn != (c.want == "") || (err == nil) != passedOn || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want %q; passed on: %v", name, err, c.want, passedOn)
		}
	}
}

func TestSealedInputsAreSizedAsPlain(t *testing.T) {
	t.Chdir(t.TempDir())
	identity, err := age.GenerateX25519Identity()
	sealer := seal.Sealer{Key: seal.Key{KeyID: seal.KeyID{Broker: manifest.Bytes32{1}, Name: "k", Version: 1}, Recipient: identity.Recipient()}}
	// The folder is larger unpacked than sealed, and the file just fits once opened.
	err = errors.Join(err, os.Mkdir("many", 0o755), os.WriteFile("fits", make([]byte, mib-pageSize), 0o644), os.WriteFile("over", make([]byte, mib-pageSize+1), 0o644))
	for i := range 300 {
		err = errors.Join(err, os.WriteFile(filepath.Join("many", string(rune(0x100+i))), []byte("x"), 0o644))
	}
	for name, fits := range map[string]bool{"fits": true, "over": false, "many": false} {
		if err := errors.Join(err, seal.ToFile(name+".age", func(w io.Writer) error { return sealer.Path(w, name) })); err != nil {
			t.Fatal(err)
		}
		p := &plan{
			Client: &Client{Progress: func(string, int64, int64) {}}, job: Job{Inputs: []Input{{Path: name + ".age", Broker: cannedBroker{}}}},
			manifest: &manifest.Manifest{Limits: manifest.Limits{Disk: mib}}, disclosure: make(manifest.Disclosure),
		}
		if err := p.describeInputs(t.Context()); (err == nil) != fits || err != nil && !strings.Contains(err.Error(), "raise --disk") {
			t.Errorf("%s: got %v", name, err)
		}
		if err := p.addInputBrokers(); err == nil || !strings.Contains(err.Error(), "is sealed for the broker") {
			t.Errorf("%s with another broker: got %v", name, err)
		}
	}
}
