package debian

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Import copies packages in from a folder of saved ones, under any names. It
// takes only those that are known or that a signed index in the same folder lists,
// because whoever wrote the list of packages may also have filled the folder. It
// returns the names of those that it found and left for that reason.
func (a *Archive) Import(dir string, packages, known []Package) (unsigned []string, err error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	listed := map[Package]bool{}
	for _, p := range packages {
		listed[p] = slices.Contains(known, p)
	}
	for _, e := range entries {
		if strings.HasSuffix(e.Name(), "InRelease") {
			if err := a.importIndex(dir, e.Name(), listed); err != nil {
				return nil, err
			}
		}
	}
	for _, p := range packages {
		if from, ok := p.Find(dir); ok && !listed[p] {
			unsigned = append(unsigned, p.Name)
		} else if ok {
			if err := copyBlob(from, a.Path(p), p.Blob); err != nil {
				return nil, err
			}
		}
	}
	return unsigned, nil
}

// importIndex marks the packages that one saved InRelease file vouches for.
func (a *Archive) importIndex(dir, name string, listed map[Package]bool) error {
	file := filepath.Join(dir, name)
	if info, err := os.Stat(file); err != nil {
		return err
	} else if !info.Mode().IsRegular() || info.Size() > maxReleaseSize {
		return fmt.Errorf("refusing %s: it is not an InRelease file", file)
	}
	data, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	r, err := verifyRelease(data, a.Keys)
	if err != nil {
		return fmt.Errorf("refusing %s: %w", file, err)
	}
	from, ok := r.index.Find(dir)
	if !ok {
		return nil
	}
	index := a.indexFile(r.Suite, r.index, indexName)
	if err := errors.Join(copyBlob(from, index, r.index), copyBlob(file, a.indexFile(r.Suite, Sum(data), "InRelease"), Sum(data))); err != nil {
		return err
	}
	return readIndex(index, r.Suite, func(e *entry) {
		if _, wanted := listed[e.Package]; wanted {
			listed[e.Package] = true
		}
	})
}

// Export saves fetched packages, and the signed indexes at hand, in dir.
func (a *Archive) Export(dir string, packages []Package) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	for _, file := range a.files(packages, nil) {
		b, err := SumFile(file)
		if err != nil {
			return err
		}
		if _, ok := b.Find(dir); !ok {
			if err := copyBlob(file, filepath.Join(dir, filepath.Base(file)), b); err != nil {
				return err
			}
		}
	}
	return nil
}

// Prune removes every file but the packages and the index files. If those are
// nil, all indexes stay.
func (a *Archive) Prune(packages []Package, indexes []string) {
	keep := a.files(packages, indexes)
	entries, _ := os.ReadDir(a.Dir)
	for _, e := range entries {
		if file := filepath.Join(a.Dir, e.Name()); !slices.Contains(keep, file) {
			_ = os.Remove(file) // the next Prune tries again
		}
	}
}

func (a *Archive) files(packages []Package, indexes []string) []string {
	var files []string
	for _, p := range packages {
		files = append(files, a.Path(p))
	}
	if indexes != nil {
		return append(files, indexes...)
	}
	entries, _ := os.ReadDir(a.Dir)
	for _, e := range entries {
		if strings.HasSuffix(e.Name(), "_InRelease") || strings.HasSuffix(e.Name(), "_"+indexName) {
			files = append(files, filepath.Join(a.Dir, e.Name()))
		}
	}
	return files
}

func copyBlob(from, to string, b Blob) error {
	if b.Check(to) == nil {
		return nil
	}
	src, err := os.Open(from)
	if err != nil {
		return err
	}
	defer func() { _ = src.Close() }()
	return install(filepath.Dir(to), func(f *os.File) (string, error) {
		if _, err := io.CopyN(f, src, b.Size); err != nil {
			return "", err
		}
		return to, b.Check(f.Name())
	})
}
