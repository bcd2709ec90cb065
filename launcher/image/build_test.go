package image

import (
	"archive/tar"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/guest/wire"
	it "github.com/cloister/cloister/launcher/image/internal/imagetest"
)

func run(t testing.TB, program string, args ...string) string {
	t.Helper()
	out, err := exec.Command(it.Program(t, program), args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", program, args, err, out)
	}
	return string(out)
}

func build(t *testing.T, config wire.ImageConfig, layers ...[]it.Member) *Disk {
	t.Helper()
	var readers []io.Reader
	for _, l := range layers {
		readers = append(readers, bytes.NewReader(it.Tar(t, l...)))
	}
	d, err := Build(t.Context(), filepath.Join(t.TempDir(), "disk"), config, readers...)
	it.Must(t, err)
	return d
}

// extract has veritysetup and fsck.erofs judge d, and returns a folder with its contents.
func extract(t *testing.T, d *Disk) string {
	t.Helper()
	run(t, "veritysetup", "verify", "--no-superblock", "--salt=-", fmt.Sprint("--hash-offset=", d.Blocks*wire.DiskBlockSize),
		fmt.Sprint("--data-blocks=", d.Blocks), d.Path, d.Path, d.RootHash.String())
	dir := filepath.Join(t.TempDir(), "extracted")
	run(t, "fsck.erofs", "--extract="+dir, d.Path)
	return dir
}

func read(t testing.TB, path ...string) string {
	t.Helper()
	b, err := os.ReadFile(filepath.Join(path...))
	it.Must(t, err)
	return string(b)
}

// varied has one of everything, with sizes on both sides of each edge in the format.
func varied() []it.Member {
	members := []it.Member{
		it.Dir("tmp").With(func(h *tar.Header) { h.Mode = 0o1777 }),
		it.File("bin/tool", "#!/bin/sh\n").With(func(h *tar.Header) {
			h.Mode, h.Uid, h.Gid, h.ModTime = 0o4751, 70000, 80000, time.Unix(1234567890, 987654321)
		}),
		it.Link("bin/again", "bin/tool"),
		it.Special("pipe", tar.TypeFifo),
		it.File("-before the dot", "a"),
		it.File("résumé \xff", "b"),
		it.File(strings.Repeat("n", 255), "c"),
	}
	for _, size := range []int{0, 1, 4095, 4096, 4097, 256 << 10, 600_000} {
		members = append(members, it.File(fmt.Sprint("sizes/", size), it.Noise(size)))
	}
	for _, size := range []int{1, 4032, 4033, 4095} {
		members = append(members, it.Symlink(fmt.Sprint("links/", size), strings.Repeat("x", size)))
	}
	// These folders' entries take 4032, 4033, 4096 and 4097 bytes.
	for _, last := range []int{173, 174, 237, 238} {
		for i := range 20 {
			members = append(members, it.File(fmt.Sprintf("edges/%d/%0179d", last, i), ""))
		}
		members = append(members, it.File(fmt.Sprintf("edges/%d/%s", last, strings.Repeat("z", last)), ""))
	}
	for i := range 1500 {
		members = append(members, it.File(fmt.Sprintf("many/%x%s", i*7919, strings.Repeat("_", i%40)), ""))
	}
	return members
}

func TestBuildReadsBack(t *testing.T) {
	members := varied()
	d := build(t, wire.ImageConfig{Version: 99, Cmd: []string{"sh"}}, members)
	it.Must(t, d.Check(t.Context()))
	if got := binary.LittleEndian.Uint32([]byte(read(t, d.Path))[1024+36:]); uint64(got) != d.Blocks {
		t.Errorf("the superblock counts %d blocks and the Disk %d", got, d.Blocks)
	}

	dir := extract(t, d)
	if got, want := read(t, dir, wire.DiskConfig), `{"version":1,"cmd":["sh"]}`; got != want {
		t.Errorf("configuration %s, want %s", got, want)
	}
	root := filepath.Join(dir, wire.DiskRoot)
	for _, m := range members {
		path := filepath.Join(root, m.Name)
		info, err := os.Lstat(path)
		it.Must(t, err)
		switch m.Typeflag {
		case tar.TypeReg:
			if read(t, path) != m.Body || !info.ModTime().Equal(m.ModTime) {
				t.Errorf("%q differs; its time is %v", m.Name, info.ModTime())
			}
		case tar.TypeSymlink:
			if target, err := os.Readlink(path); err != nil || target != m.Linkname {
				t.Errorf("%q points to %q, %v", m.Name, target, err)
			}
		case tar.TypeFifo:
			if info.Mode().Type() != fs.ModeNamedPipe {
				t.Errorf("%q is %v", m.Name, info.Mode())
			}
		}
	}

	// Owners survive extraction only for root, so ask for the inodes themselves.
	describe := func(path string) string { return run(t, "dump.erofs", "--path=/rootfs/"+path, d.Path) }
	nid := regexp.MustCompile(`NID: \d+ `).FindString(describe("bin/tool"))
	for path, patterns := range map[string][]string{
		"bin/again": {nid + `\s*Links: 2 `, `Uid: 70000\s+Gid: 80000\s+Access: 0?4?751`},
		"edges":     {`Links: 6 `, `Uid: 0\s+Gid: 0\s+Access: 0755`},
		"edges/173": {`Size: 4032 `}, "edges/174": {`Size: 4033 `}, "edges/237": {`Size: 4096 `},
	} {
		for _, pattern := range patterns {
			if got := describe(path); !regexp.MustCompile(pattern).MatchString(got) {
				t.Errorf("%s does not match %q:\n%s", path, pattern, got)
			}
		}
	}
}

// If this fails, users' policies break. Change the hash only with the version of the conversion.
func TestGoldenRootHash(t *testing.T) {
	config := wire.ImageConfig{
		Env: []string{"A=<é\b\u2028&>"}, Entrypoint: []string{"e"}, Cmd: []string{"c"}, WorkingDir: "/w", UID: 1, GID: 2,
	}
	upper := []it.Member{it.File("sizes/.wh.1", ""), it.Symlink("sbin", "bin"), it.File("sbin/new", "n"), it.Special("null", tar.TypeChar)}
	const want = "0dba57a497809cdde3e816743a51a3827359d81e625a633423ec2370b90b55c9"
	if got := build(t, config, varied(), upper).RootHash.String(); conversion != 1 || got != want {
		t.Errorf("conversion %d gives %s, want %s", conversion, got, want)
	}
}

func TestOnlyTheFinalTreeCounts(t *testing.T) {
	a, b := it.File("a", "1"), it.File("d/b", "2")
	want := build(t, wire.ImageConfig{}, []it.Member{a, b}).RootHash
	opaque := func(h *tar.Header) { h.PAXRecords = map[string]string{"SCHILY.xattr.trusted.overlay.opaque": "y"} }
	for name, layers := range map[string][][]it.Member{
		"order":        {{b, a}},
		"deleted file": {{it.File("key", "secret"), a}, {b, it.File(".wh.key", "")}},
		"xattr":        {{a.With(opaque), b}},
		"device":       {{a, b, it.Special("whiteout", tar.TypeChar)}},
		"root's mode":  {{it.Dir(".").With(func(h *tar.Header) { h.Mode = 0o700 }), a, b}},
	} {
		if build(t, wire.ImageConfig{}, layers...).RootHash != want {
			t.Errorf("%s changes the disk", name)
		}
	}
	if build(t, wire.ImageConfig{Env: []string{"A=1"}}, []it.Member{a, b}).RootHash == want {
		t.Error("the root hash does not cover the configuration")
	}
	if build(t, wire.ImageConfig{}, []it.Member{a.With(func(h *tar.Header) { h.Mode |= 0o1000 }), b}).RootHash == want {
		t.Error("the root hash does not cover the high bits of a mode")
	}
}

func TestCheck(t *testing.T) {
	d := build(t, wire.ImageConfig{}, []it.Member{it.File("a", it.Noise(1<<20))})
	good := []byte(read(t, d.Path))
	flip := func(i int) []byte {
		b := slices.Clone(good)
		b[i] ^= 1
		return b
	}
	tree := int(d.Blocks) * wire.DiskBlockSize
	for _, c := range []struct {
		part string
		disk []byte
	}{
		{"root hash", flip(0)}, {"root hash", flip(tree - 1)},
		{"stored hash tree", flip(tree)}, {"stored hash tree", flip(len(good) - 1)},
		{"size", good[:len(good)-1]},
	} {
		it.Must(t, os.WriteFile(d.Path, c.disk, 0o600))
		err := d.Check(t.Context())
		e, ok := errors.AsType[*CorruptError](err)
		if !ok || e.Part != c.part || e.Expected == e.Actual || c.part == "root hash" && e.Expected != d.RootHash.String() {
			t.Errorf("got %v, want a difference in the %s", err, c.part)
		}
	}
}

func TestFailedBuildKeepsTheOldDisk(t *testing.T) {
	d := build(t, wire.ImageConfig{})
	_, err := Build(t.Context(), d.Path, wire.ImageConfig{}, strings.NewReader(strings.Repeat("not a tar ", 100)))
	it.Refused(t, err, "layer 1", "invalid tar header")

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := Build(ctx, d.Path, wire.ImageConfig{UID: 1}); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v from a cancelled build", err)
	}
	it.Must(t, d.Check(t.Context()))
	if left := contents(t, filepath.Dir(d.Path)); len(left) != 1 {
		t.Errorf("the folder holds %q", left)
	}
}

// BenchmarkBuild converts 256 MB in 4096 files. The floor copies the same tar to a file and flushes it.
func BenchmarkBuild(b *testing.B) {
	var members []it.Member
	body := it.Noise(62_500)
	for i := range 4096 {
		members = append(members, it.File(fmt.Sprintf("d%d/f%d", i/64, i), body))
	}
	layer, path := it.Tar(b, members...), filepath.Join(b.TempDir(), "disk")
	b.Run("build", func(b *testing.B) {
		b.SetBytes(int64(len(layer)))
		for b.Loop() {
			_, err := Build(b.Context(), path, wire.ImageConfig{}, bytes.NewReader(layer))
			it.Must(b, err)
		}
	})
	b.Run("floor", func(b *testing.B) {
		b.SetBytes(int64(len(layer)))
		for b.Loop() {
			it.Must(b, atomicfile.WriteFile(path, layer, 0o600))
		}
	})
}
