package collateral

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/shared/atomicfile"
)

// Save writes files, such as attest.Result.Collateral, into dir, which it makes
// if need be. With attest.Evidence.AttachDir, that folder serves a review that
// has no network.
//
// One folder can serve much evidence: where a name is taken by other content,
// the new file gets its digest added to the name.
func Save(dir string, files []attest.File) error {
	for _, f := range files {
		if !filepath.IsLocal(f.Name) || f.Name != filepath.Base(f.Name) {
			return fmt.Errorf("save collateral: %q is not a plain file name", f.Name)
		}
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return fmt.Errorf("save collateral: %w", err)
	}
	for _, f := range files {
		path := filepath.Join(dir, f.Name)
		if _, err := os.Lstat(path); err == nil {
			if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, f.Data) {
				continue
			}
			extension, sum := filepath.Ext(path), sha256.Sum256(f.Data)
			path = fmt.Sprintf("%s-%x%s", strings.TrimSuffix(path, extension), sum[:8], extension)
		}
		if err := atomicfile.WriteFile(path, f.Data, 0o644); err != nil {
			return fmt.Errorf("save collateral: %w", err)
		}
	}
	return nil
}
