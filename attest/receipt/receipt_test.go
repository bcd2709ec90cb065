package receipt

import (
	"bytes"
	"crypto/ed25519"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"testing"

	intoto "github.com/in-toto/attestation/go/v1"
	"github.com/secure-systems-lab/go-securesystemslib/dsse"
	"github.com/secure-systems-lab/go-securesystemslib/signerverifier"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/cloister/cloister/attest/manifest"
)

var key = ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func sample() *Receipt {
	return &Receipt{Platform: "snp", Manifest: []byte(`{"command":["a<b&c","é\u2028"]}`), Evidence: []byte{1}, Output: manifest.Commitment{2}}
}

func peer() *signerverifier.ED25519SignerVerifier {
	public := hex.EncodeToString(key.Public().(ed25519.PublicKey))
	return must(signerverifier.NewED25519SignerVerifierFromSSLibKey(&signerverifier.SSLibKey{
		KeyID: public, KeyVal: signerverifier.KeyVal{Public: public, Private: hex.EncodeToString(key)},
	}))
}

func TestOtherLibrariesReadIt(t *testing.T) {
	r := sample()
	r.Sealed.File = manifest.Bytes32{3}
	var e dsse.Envelope
	if err := json.Unmarshal(must(r.Sign(key)), &e); err != nil {
		t.Fatal(err)
	}
	_, payload, err := must(dsse.NewEnvelopeVerifier(peer())).VerifyAndDecode(t.Context(), &e)
	if err != nil {
		t.Fatal(err)
	}
	var s intoto.Statement
	if err := errors.Join(protojson.Unmarshal(payload, &s), s.Validate()); err != nil {
		t.Fatal(err)
	}
	if s.Subject[0].Digest["sha256"] != manifest.Digest(r.Manifest).String() || s.Subject[1].Digest["sha256"] != r.Sealed.File.String() {
		t.Errorf("subjects: %v", s.Subject)
	}
}

// resigned is the sample with its statement changed, and signed by another library.
func resigned(t *testing.T, old, with string) []byte {
	var e envelope
	if err := json.Unmarshal(must(sample().Sign(key)), &e); err != nil {
		t.Fatal(err)
	}
	theirs := must(must(dsse.NewEnvelopeSigner(peer())).SignPayload(t.Context(), payloadType, bytes.Replace(e.Payload, []byte(old), []byte(with), 1)))
	return must(json.MarshalIndent(theirs, "", " "))
}

func TestOpen(t *testing.T) {
	got, signer, err := Open(resigned(t, "", ""))
	if err != nil || !reflect.DeepEqual(got, sample()) || !bytes.Equal(signer[:], key.Public().(ed25519.PublicKey)) {
		t.Errorf("Open = %+v, %v, %v", got, signer, err)
	}
	if _, _, err := Open(resigned(t, "receipt/v1", "receipt/v2")); !errors.Is(err, ErrOtherType) {
		t.Errorf("a later version: %v", err)
	}
	if _, _, err := Open(resigned(t, `"name":"out"`, `"name":"in"`)); err == nil || !strings.Contains(err.Error(), "subjects") {
		t.Errorf("other subjects: %v", err)
	}
}

func TestAnyEditIsRefused(t *testing.T) {
	good := string(must(sample().Sign(key)))
	_, signatures, _ := strings.Cut(good, "[")
	edits := []string{
		good + "{}", good[:len(good)-1],
		strings.Replace(good, "{", `{"approved":true,`, 1),
		strings.Replace(good, "{", `{"payload":"e30=",`, 1),
		strings.Replace(good, "[", "["+strings.TrimSuffix(signatures, "]}")+",", 1),
		strings.TrimSuffix(good, signatures) + "]}",
	}
	for i := range good {
		for _, bit := range []byte{1, 0x20} {
			edited := []byte(good)
			edited[i] ^= bit
			edits = append(edits, string(edited))
		}
	}
	for _, edited := range edits {
		if _, _, err := Open([]byte(edited)); err == nil {
			t.Fatalf("accepted %s", edited)
		}
	}
}

func TestALongListingKeepsOnlyItsDigest(t *testing.T) {
	var list Listing
	var tree manifest.Tree
	for i := range 1000 {
		name := fmt.Sprintf("%03000d", i)
		list.Add(manifest.Folder, name, nil)
		if tree.Add(manifest.Folder, name, nil); i == 9 && len(list.Files()) != 10 {
			t.Errorf("listed %d of 10", len(list.Files()))
		}
	}
	if list.Files() != nil || list.Sum() != tree.Sum() {
		t.Errorf("listed %d, with the digest %s", len(list.Files()), list.Sum())
	}
}
