package keys

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"filippo.io/age"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys/seal"
)

func sealUnder(t *testing.T, c *Client, name, text string) []byte {
	var file bytes.Buffer
	check(t, seal.Sealer{Key: must(c.PublicKey(t.Context(), name))}.Stream(&file, strings.NewReader(text)))
	return file.Bytes()
}

// bringing returns a guest whose inputs are files, named "a", "b" and so on.
func bringing(files ...[]byte) *guest {
	g := newGuest(manifest.Bytes32{})
	for i, file := range files {
		h, d := must(seal.ParseHeader(file)), g.job.Disclosure
		g.job.Manifest.Inputs = append(g.job.Manifest.Inputs, manifest.Input{
			Name: d.Commit(string(rune('a' + i))), Content: d.Commit(fmt.Sprintf("sha256:%x", sha256.Sum256(file))),
			Sealed: manifest.Sealing{Broker: h.Key.Broker, Key: h.Key.Name, Header: h.Text},
		})
	}
	return g
}

func opens(file, key []byte) string {
	r, err := age.Decrypt(bytes.NewReader(file), age.NewInjectedFileKeyIdentity(key))
	if err != nil {
		return ""
	}
	return string(must(io.ReadAll(r)))
}

func TestOnlyAFilesOwnKeyIsReleased(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), serve(t, newHome(t, ""), Options{})
	analyst := s.client(t, "", ScopeRelease)
	must(s.operator.CreateSealingKey(ctx, "k", nil, policyText(goodMeasurement, "manifest: any\nrelease: {max: 2}")))
	files := [][]byte{sealUnder(t, s.operator, "k", "0"), sealUnder(t, s.operator, "k", "1")}
	must(s.operator.Rotate(ctx, "k", nil))
	files = append(files, sealUnder(t, s.operator, "k", "2"))

	g, c := bringing(files...), must(analyst.Challenge(ctx))
	release := must(analyst.Release(ctx, g.answer(c)))
	grants, record := must(release.Open(g.digest(), c, g.key)), must(release.Record.Open(s.Key()))
	for i, file := range files {
		key, logged := grants[i].Secret.Value, record.Secrets[i]
		if grants[i].Delivery != wire.AsInputKey(i) || opens(file, key) != fmt.Sprint(i) || opens(files[(i+1)%3], key) != "" {
			t.Errorf("file %d: its grant is for %q, and does not open it alone", i, grants[i].Delivery)
		}
		if logged.Version != 1+i/2 || logged.Header != sha256.Sum256([]byte(g.job.Manifest.Inputs[i].Sealed.Header)) {
			t.Errorf("file %d is recorded as %+v", i, logged)
		}
	}
	if v := must(s.operator.Secrets(ctx))[0].Versions; v[0].Releases != 1 || v[1].Releases != 1 {
		t.Errorf("one run is counted as %+v", v)
	}
	must(analyst.Release(ctx, g.request(analyst)))
	if _, _, err := bringing(files[0]).fetch(analyst); !failed(err, checkReleases) {
		t.Errorf("past the cap: %v", err)
	}

	check(t, s.operator.SetPolicy(ctx, "k", anyJob()))
	check(t, s.operator.RemoveVersion(ctx, "k", 1))
	wantError(t, only(Disclose(ctx, analyst, bringing(files[0]).job)), NotFound, "no version 1")
	must(analyst.Release(ctx, bringing(files[2]).request(analyst)))
}

// The analyst holds the ciphertext, and writes the manifest.
func TestSealedInputsFromAHostileOwner(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), serve(t, newHome(t, ""), Options{})
	analyst, shared := s.client(t, "", ScopeRelease), []byte(must(age.GenerateX25519Identity()).String())
	// At worst, a lax key has the same value as a strict one.
	must(s.operator.CreateSealingKey(ctx, "strict", shared, policyText(bytes.Repeat([]byte{2}, 48), "manifest: any")))
	must(s.operator.CreateSealingKey(ctx, "lax", shared, anyJob()))
	putSecret(t, s.operator, "value", string(shared), anyJob())
	strict, lax := sealUnder(t, s.operator, "strict", "x"), sealUnder(t, s.operator, "lax", "x")
	relabelled := func(file []byte, from, to string) *guest {
		return bringing(bytes.Replace(file, []byte(from), []byte(to), 1))
	}
	claiming := func(file []byte, change func(*manifest.Sealing)) *guest {
		g := bringing(file)
		change(&g.job.Manifest.Inputs[0].Sealed)
		return g
	}
	lines := func(file []byte) [][]byte { return bytes.SplitAfter(file, []byte("\n")) }
	for name, c := range map[string]struct {
		guest *guest
		code  Code
		want  string
	}{
		"as it is":                {bringing(strict), Refused, "measurement"},
		"beside an allowed file":  {bringing(lax, strict), Refused, "measurement"},
		"claimed for another key": {claiming(strict, func(s *manifest.Sealing) { s.Key = "lax" }), Refused, "as its header does"},
		"claimed as a folder":     {claiming(lax, func(s *manifest.Sealing) { s.Folder = true }), Refused, "as its header does"},
		"with a header of junk":   {claiming(lax, func(s *manifest.Sealing) { s.Header = "junk" }), Invalid, "not written by"},
		"relabelled":              {relabelled(strict, " strict ", " lax "), Refused, "header was changed"},
		"in another's header":     {bringing(slices.Concat(slices.Concat(lines(strict)[:3], lines(lax)[3:])...)), Refused, "header was changed"},
		"under a plain secret":    {relabelled(strict, " strict ", " value "), Invalid, "not a sealing key"},
		"its key as a file":       {newGuest(s.Key(), "lax"), Refused, "never leaves the broker"},
	} {
		t.Run(name, func(t *testing.T) {
			_, _, err := c.guest.fetch(analyst)
			wantError(t, err, c.code, c.want)
			if e := lastEntry(t, s.operator); e.Outcome != string(c.code) || e.Manifest != c.guest.digest() {
				t.Errorf("the log ends with %+v", e)
			}
		})
	}

	check(t, s.operator.CreateTenant(ctx, "other"))
	must(in(s.operator, "other").CreateSealingKey(ctx, "lax", nil, anyJob()))
	_, _, err := bringing(lax).fetch(s.client(t, "other", ScopeRelease))
	wantError(t, err, Refused, "not sealed under")
	narrow := connect(t, s.url, issue(t, s.operator, Token{Scopes: []Scope{ScopeRelease}, Secrets: []string{"value"}}))
	_, _, err = bringing(lax).fetch(narrow)
	wantError(t, err, Forbidden, "not for the secret")
}

func TestOnlyAnAdministratorCanGetAtSealedFiles(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), serve(t, newHome(t, ""), Options{})
	must(s.operator.CreateSealingKey(ctx, "k", nil, nil))
	file, writer := sealUnder(t, s.operator, "k", "x"), s.client(t, "", ScopeRelease, ScopeRead, ScopeWrite, ScopeLog)
	header := must(seal.ParseHeader(file))
	_, _, err := bringing(file).fetch(writer)
	wantError(t, err, Refused, "no policy yet")
	wantError(t, only(writer.Unseal(ctx, header)), Forbidden, "admin")
	wantError(t, only(writer.CreateSealingKey(ctx, "new", nil, anyJob())), Forbidden, "admin")
	wantError(t, only(writer.Rotate(ctx, "k", []byte(must(age.GenerateX25519Identity()).String()))), Forbidden, "admin")
	must(writer.Rotate(ctx, "k", nil))
	must(age.Decrypt(bytes.NewReader(file), must(s.operator.Unseal(ctx, header))))
	if e := lastEntry(t, s.operator); e.Action != "unseal" || e.Secrets[0].Version != 1 {
		t.Errorf("the log ends with %+v", e)
	}
	// A name that is used again keeps nothing of its kind.
	check(t, writer.Remove(ctx, "k"))
	putSecret(t, writer, "k", "plain", anyJob())
	wantError(t, only(writer.PublicKey(ctx, "k")), Invalid, "not a sealing key")
}
