package main

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"filippo.io/age"
	"github.com/spf13/cobra"

	"github.com/cloister/cloister/keys/seal"
)

// A rewritten file has its next content each time that it is rewound.
type rewritten struct {
	bytes.Reader
	contents [][]byte
}

func (r *rewritten) Seek(int64, int) (int64, error) {
	r.Reset(r.contents[0])
	r.contents = r.contents[1:]
	return 0, nil
}

func TestOutputThatChangesAfterItsCheckIsNotOpened(t *testing.T) {
	const fixture = "../../test/testdata/receipts/with-receipt/"
	t.Setenv("CLOISTER_HOME", t.TempDir())
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	identities, err := seal.ReadIdentities(fixture + "key.txt")
	check(err)
	honest, err := os.ReadFile(fixture + "output.tar.age")
	check(err)
	opened, err := age.Decrypt(bytes.NewReader(honest), identities...)
	check(err)
	archive, err := io.ReadAll(opened)
	check(err)
	var forged bytes.Buffer
	w, err := age.Encrypt(&forged, identities[0].(*age.X25519Identity).Recipient())
	check(err)
	_, err = w.Write(bytes.Replace(archive, []byte("half\n"), []byte("full\n"), 1))
	check(err)
	check(w.Close())

	for want, second := range map[string][]byte{"timed out": honest, "changed after its receipt was checked": forged.Bytes()} {
		f, out := unsealFlags{output: outputFlags{policy: fixture + "policy.yaml"}}, filepath.Join(t.TempDir(), "opened")
		cmd := new(cobra.Command)
		f.output.release.add(cmd.Flags(), "")
		err := f.openOutput(t.Context(), cmd, &rewritten{contents: [][]byte{honest, second}}, identities, out)
		if _, absent := os.Stat(out); err == nil || !strings.Contains(err.Error(), want) || (absent == nil) != bytes.Equal(second, honest) {
			t.Errorf("got %v, want %q; the folder: %v", err, want, absent)
		}
	}
}
