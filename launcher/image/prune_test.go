package image

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	it "github.com/cloister/cloister/launcher/image/internal/imagetest"
	"github.com/cloister/cloister/launcher/internal/cache"
	"github.com/cloister/cloister/launcher/prune"
)

func built(t *testing.T, s *Store, name, text string) *Disk {
	d, err := s.Extend(t.Context(), diskOf(t, oddBase()), Extension{Name: name, Install: installing(t, it.File("v", text))})
	it.Must(t, err)
	return d
}

func TestPruneRemovesOnlyWhatCanBeMadeAgain(t *testing.T) {
	s, reg := newStore(t), newRegistry(t)
	pulled := func(word, tag string) *Disk { return get(t, s, reg.push(t, simple(t, word), tag)) }
	gone, changed := simple(t, "gone"), simple(t, "before")
	disks := map[string]*Disk{
		"moved": pulled("old", "app:1"), "tagged": pulled("new", "app:1"), "held": pulled("held", "held:1"), "needed": pulled("needed", "needed:1"),
		"local": get(t, s, simple(t, "local")), "gone": get(t, s, gone), "changed": get(t, s, changed),
		"rebuilt": built(t, s, "mine", "1"), "built": built(t, s, "mine", "2"), "unnamed": built(t, s, "", "3"),
	}
	it.Must(t, os.RemoveAll(gone))
	it.Must(t, os.RemoveAll(changed))
	it.Must(t, os.Rename(simple(t, "after"), changed))
	held, err := cache.Hold(disks["held"].Path)
	it.Must(t, err)

	removes := func(p prune.Pass, want ...string) {
		t.Helper()
		s.Prune(t.Context(), &p)
		if it.Must(t, p.Err()); len(p.Items) != len(disks) {
			t.Errorf("listed %+v", p.Items)
		}
		for name, d := range disks {
			if removed := d.checkSize() != nil; removed != slices.Contains(want, name) {
				t.Errorf("%s was removed: %v", name, removed)
			} else if removed {
				delete(disks, name)
			}
		}
	}
	removes(prune.Pass{All: true, DryRun: true})
	removes(prune.Pass{Needed: map[string]string{disks["needed"].RootHash.String(): "a checkpoint"}}, "moved", "tagged", "local")
	it.Must(t, held.Close())
	removes(prune.Pass{All: true}, "held", "needed")
	it.Must(t, pulled("new", "app:1").Check(t.Context()))

	write(t, filepath.Join(s.root(), indexName), []byte("{"))
	s.Prune(t.Context(), &prune.Pass{All: true})
	it.Must(t, disks["built"].checkSize())
}

func TestPruneRemovesTheLayersOfAPullThatHasStopped(t *testing.T) {
	s := newStore(t)
	dir, unlock, err := s.workshop(t.Context(), "0")
	it.Must(t, err)
	layer := filepath.Join(dir, "layers", "digest")
	it.Must(t, os.Mkdir(filepath.Dir(layer), 0o700))
	write(t, layer, []byte("the start"))
	s.Prune(t.Context(), &prune.Pass{})
	if _, err := os.Stat(layer); err != nil {
		t.Errorf("during the pull: %v", err)
	}
	unlock()
	s.Prune(t.Context(), &prune.Pass{})
	if _, err := os.Stat(layer); err == nil {
		t.Error("the layer is still there")
	}
}

func TestATagNamesOneImage(t *testing.T) {
	s, reg := newStore(t), newRegistry(t)
	ref := reg.host + "/app:1"
	for name, give := range map[string]func(text string) *Disk{
		"mine": func(text string) *Disk { return built(t, s, "mine", text) },
		ref:    func(text string) *Disk { return get(t, s, reg.push(t, simple(t, text), "app:1")) },
	} {
		earlier, later := give("1"), give("2")
		listed, err := s.List()
		if it.Must(t, err); listed[0].Disk != *later || listed[1].RootHash != earlier.RootHash || listed[1].Name != "" || listed[1].FormerName != name {
			t.Errorf("%s: the store has %+v", name, listed)
		}
		_, err = s.Remove(t.Context(), name)
		if it.Must(t, err); later.checkSize() == nil || earlier.checkSize() != nil {
			t.Errorf("%s: Remove took another image than the one that it names", name)
		}
		_, err = s.Remove(t.Context(), earlier.RootHash.String()[:12])
		it.Must(t, err)
	}
}
