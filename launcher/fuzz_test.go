//go:build unix

package launcher

import (
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/test/fuzztest"
)

// Two runs into one folder, which holds a link of the user's own, write nothing
// outside it and add no link that leads out.
func FuzzOutputs(f *testing.F) {
	f.Add("d a/\nf a/b\ns a/c ../a\ns d ..\ns e mine/x", "d d/\nf d/x\nd mine/\nf mine/x", false)
	f.Add("s a .\nd a.partial/\nf a.partial/b", "s b a/..\nx mine", true)
	// With few lines, few ".." and no absolute target, an entry could not climb out of
	// top even if every guard failed.
	const maxLines, maxClimbs = 12, 3
	top, err := filepath.EvalSymlinks(f.TempDir())
	fuzztest.Must(f, err)
	parent := filepath.Join(top, strings.Repeat("p/", maxLines+maxClimbs))
	out := filepath.Join(parent, "out")
	f.Fuzz(func(t *testing.T, first, second string, partial bool) {
		both := first + "\n" + second
		if strings.Count(both, "\n") >= maxLines || strings.Count(both, "..") > maxClimbs || strings.Contains(" "+strings.Join(strings.Fields(both), " "), " /") {
			return
		}
		check(t, os.RemoveAll(out))
		check(t, os.MkdirAll(out, 0o700))
		check(t, os.Symlink(parent, filepath.Join(out, "mine")))
		for _, entries := range []string{first, second} {
			o := &outputs{name: ".", merge: true, partial: partial, warn: func(string) {}}
			check(t, o.open(out, out))
			_ = wire.ReadTar(bytes.NewReader(fuzztest.Tar(entries)), 1<<20, o.write)
			_ = o.finish()
		}
		check(t, filepath.WalkDir(top, func(name string, d fs.DirEntry, err error) error {
			if !strings.HasPrefix(parent+"/", name+"/") && !strings.HasPrefix(name+"/", out+"/") {
				t.Errorf("%q was written", name)
			}
			if own, _ := os.Readlink(name); d.Type() == fs.ModeSymlink && own != parent {
				if target, err := filepath.EvalSymlinks(name); err == nil && !strings.HasPrefix(target+"/", out+"/") {
					t.Errorf("%q leads to %q", name, target)
				}
			}
			return err
		}))
	})
}
