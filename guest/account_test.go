//go:build linux && amd64

package guest

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"filippo.io/age"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/receipt"
	"github.com/cloister/cloister/guest/wire"
)

// ended returns a session whose workload wrote text to both streams, and what
// its owner hears.
func ended(t *testing.T, text string, recipients ...string) (*session, *bytes.Buffer) {
	heard := new(bytes.Buffer)
	m := &manifest.Manifest{Recipients: recipients, Limits: manifest.Limits{Disk: 1 << 20}}
	s := &session{agent: launchedFor(t, manifest.Bytes32{7}), conn: wire.NewConn(heard), manifest: m}
	s.job = wire.Job{Manifest: []byte("{}"), WantOutput: true, Receipt: new(wire.ReceiptRequest)}
	check(t, s.checkRecipients())
	for _, to := range []**stream{&s.stdout, &s.stderr} {
		f, err := os.CreateTemp(t.TempDir(), "")
		check(t, err)
		t.Cleanup(func() { _ = f.Close() })
		*to = &stream{kept: f, hash: sha256.New(), size: int64(len(text))}
		_, err = io.WriteString(io.MultiWriter(f, (*to).hash), text)
		check(t, err)
	}
	return s, heard
}

func newIdentity(t *testing.T) *age.X25519Identity {
	id, err := age.GenerateX25519Identity()
	check(t, err)
	return id
}

// hearSealed returns the three things that an owner gets.
func hearSealed(t *testing.T, heard io.ReadWriter) (exit wire.Exit, sealed []byte, account wire.Account) {
	conn := wire.NewConn(heard)
	check(t, conn.Receive(&exit))
	for {
		frame, err := conn.Next()
		if check(t, err); frame.Type != wire.Stdout {
			check(t, frame.Decode(&account))
			return exit, sealed, account
		}
		sealed = append(sealed, frame.Body...)
	}
}

func openSealed(t *testing.T, sealed []byte, id age.Identity) (names []string, files map[string]string) {
	plain, err := age.Decrypt(bytes.NewReader(sealed), id)
	check(t, err)
	files = make(map[string]string)
	for archive := tar.NewReader(plain); ; {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			_, err = io.Copy(io.Discard, plain)
			check(t, err)
			return names, files
		}
		check(t, err)
		content, err := io.ReadAll(archive)
		check(t, err)
		names, files[h.Name] = append(names, h.Name), string(content)+h.Linkname
	}
}

func TestSealedOutputTellsItsOwnerOneBit(t *testing.T) {
	id := newIdentity(t)
	var sizes []int
	for _, c := range []struct {
		text string
		exit wire.Exit
	}{
		{"canary", wire.Exit{Outcome: wire.Exited, Code: 42, CPUMicros: 7}},
		{strings.Repeat("canary", 30), wire.Exit{Outcome: wire.NotFound, Detail: "canary", PeakMemory: 1 << 30}},
	} {
		s, heard := ended(t, c.text, id.Recipient().String())
		s.activity.Deny(c.text, "rule", "")
		dir := t.TempDir()
		check(t, os.WriteFile(filepath.Join(dir, c.text+"\xff"), []byte(c.text), 0o600))
		check(t, os.Symlink("/etc/passwd", filepath.Join(dir, "link")))
		check(t, s.accountFor(c.exit, dir))
		if sizes = append(sizes, heard.Len()); bytes.Contains(heard.Bytes(), []byte("canary")) {
			t.Error("the owner heard the workload's text")
		}

		exit, sealed, account := hearSealed(t, heard)
		r, _, err := receipt.Open(account.Receipt)
		check(t, err)
		coarse := receipt.Command{Outcome: "sealed", Code: 1, Stdout: r.Command.Stdout, Stderr: r.Command.Stderr, Log: r.Command.Log}
		if !reflect.DeepEqual(exit, wire.Exit{Outcome: "sealed", Code: 1}) || !reflect.DeepEqual(r.Command, coarse) || account.Openings != nil {
			t.Errorf("the owner was told %+v, %+v and %v", exit, r.Command, account.Openings)
		}

		names, files := openSealed(t, sealed, id)
		if want := []string{"out/", "out/" + c.text + "\xff", "out/link", "stdout", "stderr", "account.json", "receipt.json"}; !slices.Equal(names, want) {
			t.Fatalf("the archive has %q", names)
		}
		var exact wire.ExactAccount
		check(t, json.Unmarshal([]byte(files["account.json"]), &exact))
		stdout, _ := exact.Openings.Open(r.Command.Stdout)
		if files[names[1]] != c.text || files["stdout"] != c.text || stdout != fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(c.text))) ||
			exact.Outcome != c.exit.Outcome || exact.Code != c.exit.Code || exact.Activity.Denials[0].Tried != c.text {
			t.Errorf("the recipient got %q", files)
		}
		inner, _, err := receipt.Open([]byte(files["receipt.json"]))
		check(t, err)
		if r.Sealed != (receipt.Sealed{File: sha256.Sum256(sealed), Account: sha256.Sum256([]byte(files["account.json"])), Archive: inner.Sealed.Archive}) {
			t.Error("the receipt is not that of the sealed file")
		}
	}
	if sizes[0] != sizes[1] {
		t.Errorf("the owner heard %d bytes of one run and %d of the other", sizes[0], sizes[1])
	}
}

func TestSealedOutputLeavesOutAVastHole(t *testing.T) {
	id, dir := newIdentity(t), t.TempDir()
	s, heard := ended(t, "", id.Recipient().String())
	for _, name := range []string{"hole", "kept"} {
		check(t, os.WriteFile(filepath.Join(dir, name), []byte(name), 0o600))
	}
	check(t, os.Truncate(filepath.Join(dir, "hole"), 64<<20))
	check(t, s.accountFor(wire.Exit{Outcome: wire.Exited}, dir))
	exit, sealed, _ := hearSealed(t, heard)
	if names, files := openSealed(t, sealed, id); exit.Code != 0 || len(names) != 6 || files["out/kept"] != "kept" || !strings.Contains(files["account.json"], "does not fit") {
		t.Errorf("got %+v and %q", exit, names)
	}
}

func TestSealedOutputHidesErrors(t *testing.T) {
	cause := &os.PathError{Op: "open", Path: "canary", Err: os.ErrInvalid}
	plain, _ := ended(t, "")
	sealed, _ := ended(t, "", newIdentity(t).Recipient().String())
	if !strings.Contains(plain.discreet(cause).Error(), "canary") || strings.Contains(sealed.discreet(cause).Error(), "canary") || sealed.discreet(nil) != nil {
		t.Errorf("got %q, and when sealed %q", plain.discreet(cause), sealed.discreet(cause))
	}
}

func TestRecipientsAreCheckedFirst(t *testing.T) {
	id := newIdentity(t)
	hybrid, err := age.GenerateHybridIdentity()
	check(t, err)
	good := id.Recipient().String()
	for want, m := range map[string]manifest.Manifest{
		"":                        {Recipients: []string{hybrid.Recipient().String()}},
		"leave out -t":            {Recipients: []string{good}, Terminal: true},
		"2 is not a public key":   {Recipients: []string{good, id.String()}},
		"1 is not a public key":   {Recipients: []string{good + "\n" + good}},
		"incompatible recipients": {Recipients: []string{good, hybrid.Recipient().String()}},
		"up to 64":                {Recipients: slices.Repeat([]string{good}, 65)},
	} {
		err := (&session{manifest: &m}).checkRecipients()
		if wantRefusal(t, err, want); strings.Contains(fmt.Sprint(err), id.String()) {
			t.Error("the refusal quotes a private key")
		}
	}
}

func TestAReceiptConfirmsNoGuess(t *testing.T) {
	s, heard := ended(t, "yes")
	s.activity.Deny("canary.example:443", "no rule allows it", "")
	s.books.note("exec", `"canary"`)
	s.books.signals.Add(2)
	var commitments []manifest.Commitment
	for range 2 {
		check(t, s.accountFor(wire.Exit{Outcome: wire.NotFound, Detail: "canary"}, t.TempDir()))
		conn := wire.NewConn(heard)
		var account wire.Account
		check(t, conn.Receive(new(wire.Exit)))
		check(t, conn.ReceiveTree(1, func(wire.Entry, io.Reader) error { return nil }))
		check(t, conn.Receive(&account))
		r, key, err := receipt.Open(account.Receipt)
		check(t, err)
		text, err := json.Marshal(r)
		if check(t, err); bytes.Contains(text, []byte("canary")) || r.Command.Denied != 1 || r.Command.Signals != 2 {
			t.Errorf("the receipt says %s", text)
		}
		if want := receipt.ReportData(key); !bytes.Equal(r.Evidence, want[:]) {
			t.Error("the evidence does not bind the key")
		}
		for _, c := range []manifest.Commitment{r.Output, r.Command.Stdout, r.Command.Stderr, r.Command.Log, r.Later[0].Detail} {
			if _, ok := account.Openings.Open(c); !ok || slices.Contains(commitments, c) {
				t.Errorf("%v is not a fresh commitment", c)
			}
			commitments = append(commitments, c)
		}
	}
}

func TestAFullAccountFitsItsFrame(t *testing.T) {
	s, _ := ended(t, "")
	for s.books.room() == nil {
		s.books.note("forward", "{}")
	}
	check(t, s.accountFor(wire.Exit{Outcome: wire.Exited}, t.TempDir()))
}
