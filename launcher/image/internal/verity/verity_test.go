package verity

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	it "github.com/cloister/cloister/launcher/image/internal/imagetest"
)

// The sizes are those at which the tree gains a level.
func TestSameAsVeritysetup(t *testing.T) {
	sizes := []int{1, 2, fanOut, fanOut + 1}
	if !testing.Short() {
		sizes = append(sizes, fanOut*fanOut, fanOut*fanOut+1)
	}
	for _, blocks := range sizes {
		data := []byte(it.Noise(blocks * BlockSize))
		got := make([]byte, DiskSize(int64(blocks))-int64(len(data)))
		tree := New(int64(blocks), func(block []byte, offset int64) error {
			copy(got[offset-int64(len(data)):], block)
			return nil
		})
		for chunk := range slices.Chunk(data, 5000) {
			_, err := tree.Write(chunk)
			it.Must(t, err)
		}
		root, err := tree.Root()
		it.Must(t, err)

		dir := t.TempDir()
		dataPath, treePath := filepath.Join(dir, "data"), filepath.Join(dir, "tree")
		it.Must(t, os.WriteFile(dataPath, data, 0o600))
		out, err := exec.Command(it.Program(t, "veritysetup"), "format", "--no-superblock", "--salt=-", dataPath, treePath).CombinedOutput()
		if err != nil || !bytes.Contains(out, fmt.Appendf(nil, "%x", root)) {
			t.Fatalf("%d blocks: our root is %x; veritysetup: %v\n%s", blocks, root, err, out)
		}
		want, err := os.ReadFile(treePath)
		it.Must(t, err)
		if blocks > 1 && !bytes.Equal(got, want) {
			t.Errorf("%d blocks: the trees differ", blocks)
		}
	}
}

func TestWrongAmountOfData(t *testing.T) {
	tree := New(2, nil)
	_, err := tree.Root()
	it.Refused(t, err, "less data")
	_, err = tree.Write(make([]byte, 2*BlockSize+1))
	it.Refused(t, err, "more data")
}
