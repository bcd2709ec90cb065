package debian

import (
	"bytes"
	"crypto"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ProtonMail/go-crypto/openpgp"
	"github.com/ProtonMail/go-crypto/openpgp/armor"
	"github.com/ProtonMail/go-crypto/openpgp/packet"

	"github.com/cloister/cloister/launcher/bundle/internal/debiantest"
)

var must, wantError = debiantest.Must, debiantest.WantError

func TestKeysAreDebians(t *testing.T) {
	keys, err := Keys()
	must(t, err)
	var got []string
	for _, k := range keys {
		got = append(got, fmt.Sprintf("%X", k.PrimaryKey.Fingerprint))
	}
	want := []string{
		"04B54C3CDCA79751B16BC6B5225629DF75B188BD", // archive
		"5E04A1E3223A19A20706E20F9904613D4CCE68C6", // security archive
		"41587F7DB8C774BCCF131416762F67A0B2C39DE4", // stable release
	}
	if !slices.Equal(got, want) {
		t.Errorf("fingerprints = %v, want %v", got, want)
	}

	// The first of this file's two signatures is by a key that is not embedded.
	data, err := os.ReadFile("testdata/trixie-security.InRelease")
	must(t, err)
	r, err := verifyRelease(data, keys)
	must(t, err)
	date := time.Date(2026, 12, 22, 18, 33, 19, 0, time.UTC)
	if want := (signedRelease{Release{"trixie-security", date, date.AddDate(0, 0, 7)}, true,
		Blob{322724, "9c266446326480a8ae27bf5fce7f2bc3f709d002d78a4e77d568c3c20b2ca4e2"}}); r != want {
		t.Errorf("release = %+v, want %+v", r, want)
	}
	_, err = verifyRelease(bytes.Replace(data, []byte("9c2664"), []byte("9c2665"), 1), keys)
	wantError(t, err, "signature is not Debian's")
}

// signWeakly works by hand, because the library's signer picks a better hash.
func signWeakly(t *testing.T, key *openpgp.Entity, text string) string {
	signature := &packet.Signature{Version: 4, SigType: packet.SigTypeText, PubKeyAlgo: key.PrimaryKey.PubKeyAlgo,
		Hash: crypto.SHA224, CreationTime: time.Now(), IssuerKeyId: &key.PrimaryKey.KeyId}
	h := crypto.SHA224.New()
	h.Write([]byte(text))
	must(t, signature.Sign(h, key.PrivateKey, nil))
	file := bytes.NewBufferString("-----BEGIN PGP SIGNED MESSAGE-----\n\n" + text + "\n")
	w, err := armor.Encode(file, openpgp.SignatureType, nil)
	must(t, err)
	must(t, signature.Serialize(w))
	must(t, w.Close())
	return file.String()
}

func TestVerifyRelease(t *testing.T) {
	key, err := openpgp.NewEntity("archive", "", "", nil) // RSA, which can sign a weak hash
	must(t, err)
	line := func(digit string) string {
		return " " + strings.Repeat(digit, 64) + " 10 main/binary-amd64/Packages.xz\n"
	}
	head := "Codename: trixie\nDate: Sat, 21 Nov 2026 09:15:44 UTC\n"
	text := head + "MD5Sum:\n" + line("1") + "SHA256:\n" + line("2") + "SHA512:\n" + line("3")
	sign := func(text string) string { return string(debiantest.Sign(t, key, text)) }
	forged := "Codename: sid\nSHA256:\n" + line("4")

	for name, c := range map[string]struct{ file, refusal string }{
		"sound":                 {sign(text), ""},
		"text before":           {forged + sign(text), ""},
		"text after":            {sign(text) + forged, ""},
		"unsigned":              {text, "not signed"},
		"empty":                 {"", "not signed"},
		"cut short":             {sign(text)[:len(text)], "not signed"},
		"text among the header": {strings.Replace(sign(text), "Hash:", "Codename: sid\nHash:", 1), "not signed"},
		"changed":               {strings.Replace(sign(text), "222", "444", 1), "signature is not Debian's"},
		"another key":           {string(debiantest.Sign(t, debiantest.NewKey(t), text)), "unknown entity"},
		"weak hash":             {signWeakly(t, key, strings.ReplaceAll(text, "\n", "\r\n")), "weak hash"},
		"MD5 only":              {sign(head + "MD5Sum:\n" + line("1")), "no SHA-256"},
		"no date":               {sign("Codename: trixie\nSHA256:\n" + line("2")), "date is unreadable"},
		"bad expiry":            {sign(text + "Valid-Until: soon\n"), "expiry is unreadable"},
	} {
		t.Run(name, func(t *testing.T) {
			r, err := verifyRelease([]byte(c.file), openpgp.EntityList{key})
			if c.refusal != "" {
				wantError(t, err, c.refusal)
			} else if err != nil || r.Suite != "trixie" || r.index != (Blob{10, strings.Repeat("2", 64)}) {
				t.Errorf("release = %+v, %v", r, err)
			}
		})
	}
}
