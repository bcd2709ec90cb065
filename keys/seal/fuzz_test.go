//go:build unix

package seal

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"filippo.io/age"

	"github.com/cloister/cloister/test/fuzztest"
)

// A header is the start of its file, and its label and a public key read back as they are written.
func FuzzHeader(f *testing.F) {
	var file bytes.Buffer
	check(f, sealer.Stream(&file, strings.NewReader("x")))
	f.Add(file.Bytes())
	f.Add(must(os.ReadFile("testdata/v1/folder.age"))[:512])
	f.Add([]byte(sealer.Key.String()))
	f.Fuzz(func(t *testing.T, data []byte) {
		if key, err := ParseKey(string(data)); err == nil {
			if again, err := ParseKey(key.String()); err != nil || again.String() != key.String() || again.KeyID != key.KeyID {
				t.Fatalf("%v reads back as %v, %v", key, again, err)
			}
		}
		h, err := ParseHeader(data)
		if err != nil {
			return
		}
		stanza := must(labeller(h.Label).Wrap(nil))[0]
		again, err := parseLabel(append([]string{stanza.Type}, stanza.Args...))
		if err != nil || again != h.Label || !bytes.HasPrefix(data, []byte(h.Text)) || h.PlainSize(int64(len(data))) < 0 {
			t.Fatalf("%+v reads back as %+v, %v", h, again, err)
		}
	})
}

// A sealed file opens only if no byte of it has changed.
func FuzzOpen(f *testing.F) {
	var sound bytes.Buffer
	check(f, sealer.Stream(&sound, strings.NewReader("plain")))
	for _, script := range fuzztest.Scripts() {
		f.Add(script)
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		data := fuzztest.Edit(sound.Bytes(), script)
		got, err := unseal(data, identity)
		if same := bytes.Equal(data, sound.Bytes()); same != (err == nil) || !strings.HasPrefix("plain", string(got)) {
			t.Fatalf("unchanged: %v, and it gives %q, %v", same, got, err)
		}
	})
}

func unseal(data []byte, key age.Identity) ([]byte, error) {
	file, err := Read(bytes.NewReader(data))
	if err != nil {
		return nil, err
	}
	plain, err := file.Open(key)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(plain)
}

// An archive leaves a private folder from which no link leads out, or nothing at all.
func FuzzSave(f *testing.F) {
	f.Add(fuzztest.TarScript, []byte(nil))
	f.Add("d a/\nd a/b/\ns a/b/c ../..\ns d a/b/c/..\ns a/e b/c/a\nx f", []byte(nil))
	// Deep in a folder of the test's own, so that even an entry that climbs stays in that.
	top := must(filepath.EvalSymlinks(f.TempDir()))
	const depth = 8
	parent := filepath.Join(top, strings.Repeat("p/", depth))
	check(f, os.MkdirAll(parent, 0o700))
	out := filepath.Join(parent, "out")
	f.Fuzz(func(t *testing.T, entries string, script []byte) {
		archive := fuzztest.Edit(fuzztest.Tar(entries), script)
		defer func() { check(t, os.RemoveAll(out)) }()
		err := (&Plain{bytes.NewReader(archive), true}).Save(out, func(string) {})
		saved := err == nil || errors.Is(err, ErrIncomplete)
		check(t, filepath.WalkDir(top, func(path string, d fs.DirEntry, err error) error {
			switch {
			case err != nil && len(path) > 2048: // too long to name from here
				return fs.SkipDir
			case err != nil || strings.HasPrefix(parent+"/", path+"/"):
				return err
			case !saved || !strings.HasPrefix(path+"/", out+"/"):
				t.Errorf("%q was written", path)
			case d.Type() == fs.ModeSymlink:
				if target, err := filepath.EvalSymlinks(path); err == nil && !strings.HasPrefix(target+"/", out+"/") {
					t.Errorf("%q leads to %q", path, target)
				}
			default:
				if info, err := d.Info(); err == nil && (info.Mode()&^(fs.ModeDir|fs.ModePerm) != 0 || path == out && info.Mode().Perm() != 0o700) {
					t.Errorf("%q has the mode %v", path, info.Mode())
				}
				_ = os.Chmod(path, 0o700) // so that it can be read and removed
			}
			return nil
		}))
	})
}
