//go:build linux && amd64

package guest

import (
	"archive/tar"
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"filippo.io/age"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// encrypted returns an age file and its file key.
func encrypted(t *testing.T, plain []byte) (file, key []byte) {
	identity, err := age.GenerateX25519Identity()
	check(t, err)
	var out bytes.Buffer
	w, err := age.Encrypt(&out, identity.Recipient())
	check(t, err)
	_, err = w.Write(plain)
	check(t, errors.Join(err, w.Close()))
	key, err = age.DecryptHeader(out.Bytes(), identity)
	check(t, err)
	return out.Bytes(), key
}

func archived(t *testing.T, headers ...tar.Header) []byte {
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for _, h := range headers {
		check(t, w.WriteHeader(&h))
		_, err := w.Write(make([]byte, h.Size))
		check(t, err)
	}
	check(t, w.Close())
	return out.Bytes()
}

func TestSealedInputs(t *testing.T) {
	const chunk = 64<<10 + 16
	long := make([]byte, 3*64<<10)
	other, _ := encrypted(t, long)
	// With this after it, an archive ends a chunk before its file does.
	padded := func(archive []byte) []byte { return append(archive, long...) }
	good := archived(t, tar.Header{Name: "private/", Typeflag: tar.TypeDir, Mode: 0o700}, tar.Header{Name: "private/scan", Size: 9, Mode: 0o600})
	escaping := archived(t, tar.Header{Name: "../private"})
	cut := func(file []byte) []byte { return file[:len(file)-chunk] }
	for name, c := range map[string]struct {
		plain  []byte
		folder bool
		// committed changes the file before the manifest is written, and sent afterwards.
		committed, sent func([]byte) []byte
		want            string
	}{
		"a file":                     {plain: long},
		"a folder":                   {plain: good, folder: true},
		"cut at a chunk":             {plain: long, committed: cut, want: "not whole"},
		"cut after the archive":      {plain: padded(good), folder: true, committed: cut, want: "not whole"},
		"added to":                   {plain: long, committed: func(f []byte) []byte { return append(f, 0) }, want: "not whole"},
		"another file":               {plain: long, committed: func([]byte) []byte { return other }, want: "not whole"},
		"plaintext":                  {plain: long, committed: func([]byte) []byte { return long }, want: "not whole"},
		"another file's body":        {plain: long, committed: func(f []byte) []byte { return append(f[:len(f)-3*chunk], other[len(other)-3*chunk:]...) }, want: "not whole"},
		"not the one committed to":   {plain: long, sent: cut, want: "content is not"},
		"an escaping path":           {plain: escaping, folder: true, want: "cannot be unpacked"},
		"a fault probed by a cut":    {plain: padded(escaping), folder: true, committed: cut, want: "not whole"},
		"a link that leaves":         {plain: archived(t, tar.Header{Name: "private", Typeflag: tar.TypeSymlink, Linkname: "/run/secrets/private"}), folder: true, want: "link that leads outside"},
		"a device":                   {plain: archived(t, tar.Header{Name: "private", Typeflag: tar.TypeChar}), folder: true, want: "cannot be unpacked"},
		"more than the disk":         {plain: archived(t, tar.Header{Name: "private", Size: 1<<20 + 1}), folder: true, want: "cannot be unpacked"},
		"a file that follows a link": {plain: archived(t, tar.Header{Name: "private", Typeflag: tar.TypeSymlink, Linkname: ".."}, tar.Header{Name: "private/code.py"}), folder: true, want: "cannot be unpacked"},
	} {
		t.Run(name, func(t *testing.T) {
			file, key := encrypted(t, c.plain)
			var paths []string
			for i, change := range []func([]byte) []byte{c.committed, c.sent} {
				if change != nil {
					file = change(file)
				}
				paths = append(paths, filepath.Join(t.TempDir(), "file"))
				check(t, os.WriteFile(paths[i], file, 0o644))
			}
			s, owner := newSession(t, new(manifest.Manifest))
			addInput(t, s, owner, "data", paths[0], paths[1])
			s.manifest.Inputs[0].Sealed, s.released.inputKeys = manifest.Sealing{Key: "k", Folder: c.folder}, map[int][]byte{0: key}
			dir := t.TempDir()
			err := s.receiveInputs(dir, os.Getuid(), os.Getgid())
			if c.want != "" {
				if err == nil || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), "private") {
					t.Errorf("got %v, want %q and no name from inside", err, c.want)
				}
				return
			}
			path, want := "data", c.plain
			if c.folder {
				path, want = "data/private/scan", make([]byte, 9)
			}
			if got, readErr := os.ReadFile(filepath.Join(dir, path)); err != nil || !bytes.Equal(got, want) {
				t.Errorf("got %d bytes, %v, %v", len(got), err, readErr)
			}
		})
	}
}

func TestAFileKeyReachesOnlyItsInput(t *testing.T) {
	broker := manifest.Bytes32{1}
	key := wire.Grant{Name: "k", Delivery: wire.AsInputKey(1), Secret: manifest.Opening{Value: []byte("key")}}
	sealed := manifest.Input{Sealed: manifest.Sealing{Broker: broker, Key: "k"}}
	for want, m := range map[string]*manifest.Manifest{
		"":             {Inputs: []manifest.Input{{}, sealed}},
		`as "input:0"`: {Inputs: []manifest.Input{sealed, {}}},
		`as "file"`:    {Secrets: []manifest.Secret{{Name: "k", Broker: broker}}},
	} {
		r := released{files: map[string][]byte{}, headers: map[string][]byte{}, inputKeys: map[int][]byte{}}
		wantRefusal(t, r.keep(m, broker, []wire.Grant{key}), want)
		if len(r.files["k"])+len(r.headers["k"]) > 0 || slices.Equal(r.inputKeys[1], key.Secret.Value) != (want == "") {
			t.Errorf("%s: kept %+v", want, r)
		}
	}
}
