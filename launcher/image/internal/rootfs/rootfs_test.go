package rootfs

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cloister/cloister/launcher/image/internal/erofs"
	it "github.com/cloister/cloister/launcher/image/internal/imagetest"
)

type layer = []it.Member

type memory struct{ bytes.Buffer }

func (m *memory) ReadAt(p []byte, off int64) (int, error) {
	return bytes.NewReader(m.Bytes()).ReadAt(p, off)
}

func stack(t *testing.T, tree *Tree, layers ...layer) error {
	t.Helper()
	for _, l := range layers {
		if err := tree.Apply(bytes.NewReader(it.Tar(t, l...))); err != nil {
			return err
		}
	}
	return nil
}

// leaves lists what is under dir: "file=contents", "link->target", "empty/" and "fifo|".
func leaves(dir *erofs.Node, prefix string, contents []byte) (list []string) {
	for _, name := range slices.Sorted(maps.Keys(dir.Children)) {
		switch n := dir.Children[name]; {
		case len(n.Children) > 0:
			list = append(list, leaves(n, prefix+name+"/", contents)...)
		case n.Type() == erofs.TypeDir:
			list = append(list, prefix+name+"/")
		case n.Type() == erofs.TypeSymlink:
			list = append(list, prefix+name+"->"+n.Target)
		case n.Type() == erofs.TypeFile:
			list = append(list, prefix+name+"="+string(contents[n.Offset:][:n.Size]))
		default:
			list = append(list, prefix+name+"|")
		}
	}
	return list
}

func TestLayers(t *testing.T) {
	base := layer{it.File("d/a", "1"), it.File("d/sub/b", "2"), it.File("keep", "3")}
	merged := layer{it.File("usr/lib/x", "1"), it.Symlink("lib", "usr/lib")}
	opaque := func(dir string) it.Member { return it.File(dir+"/.wh..wh..opq", "") }
	for name, c := range map[string]struct {
		lower, upper layer
		want         string
	}{
		"folders merge":           {base, layer{it.Dir("d"), it.File("d/a", "new")}, "d/a=new d/sub/b=2 keep=3"},
		"file over folder":        {base, layer{it.File("d", "f")}, "d=f keep=3"},
		"folder over file":        {base, layer{it.Dir("keep")}, "d/a=1 d/sub/b=2 keep/"},
		"whiteout of file":        {base, layer{it.File("d/.wh.a", "")}, "d/sub/b=2 keep=3"},
		"whiteout of folder":      {base, layer{it.File(".wh.d", "")}, "keep=3"},
		"whiteout of nothing":     {base, layer{it.File("no/.wh.x", ""), it.File("keep/.wh.x", ""), opaque("keep")}, "d/a=1 d/sub/b=2 keep=3"},
		"whiteout spares its own": {base, layer{it.File("d/n", "4"), it.File(".wh.d", "")}, "d/n=4 keep=3"},
		"opaque first":            {base, layer{opaque("d"), it.File("d/sub/n", "4")}, "d/sub/n=4 keep=3"},
		"opaque last":             {base, layer{it.File("d/sub/n", "4"), opaque("d")}, "d/sub/n=4 keep=3"},
		"opaque root":             {base, layer{it.File("n", "4"), opaque(".")}, "n=4"},
		"aufs bookkeeping":        {nil, layer{it.File(".wh..wh.aufs", ""), it.File(".wh..wh.plnk/1.2", "x")}, ""},

		"write through link":      {merged, layer{it.File("lib/y", "2")}, "lib->usr/lib usr/lib/x=1 usr/lib/y=2"},
		"whiteout through link":   {merged, layer{it.File("lib/.wh.x", "")}, "lib->usr/lib usr/lib/"},
		"whiteout of link":        {merged, layer{it.File("lib/.wh.x", ""), it.File(".wh.lib", "")}, "usr/lib/x=1"},
		"opaque folder over link": {merged, layer{opaque("lib"), it.Dir("lib")}, "lib/ usr/lib/x=1"},
		"link stated again":       {merged, layer{it.File("lib/y", "2"), it.File("lib/.wh.x", ""), it.Symlink("lib", "usr/lib")}, "lib->usr/lib usr/lib/y=2"},
		"file over link":          {layer{it.File("a", "1"), it.Symlink("l", "a")}, layer{it.File("l", "2")}, "a=1 l=2"},
		"absolute link":           {layer{it.Symlink("a/l", "/etc")}, layer{it.File("a/l/x", "1")}, "a/l->/etc etc/x=1"},
		"link above the root":     {layer{it.Symlink("l", "../../..")}, layer{it.File("l/x", "1")}, "l->../../.. x=1"},
		"dots after a link":       {append(layer{it.Symlink("l", "lib/../bin")}, merged...), layer{it.File("l/y", "2")}, "l->lib/../bin lib->usr/lib usr/bin/y=2 usr/lib/x=1"},
		"spellings":               {nil, layer{it.Dir("."), it.File("/a", "1"), it.File("./b//c/../d", "2")}, "a=1 b/d=2"},

		"hard link through link":    {merged, layer{it.Link("h", "lib/x")}, "h=1 lib->usr/lib usr/lib/x=1"},
		"hard link to a link":       {merged, layer{it.Link("h", "lib")}, "h->usr/lib lib->usr/lib usr/lib/x=1"},
		"hard link keeps old bytes": {layer{it.File("a", "1"), it.Link("h", "a")}, layer{it.File("a", "2")}, "a=2 h=1"},
		"hard link outlives target": {layer{it.File("a", "1"), it.Link("h", "a")}, layer{it.File(".wh.a", "")}, "h=1"},
		"devices go, pipes stay": {
			layer{it.File("c", "1")},
			layer{it.Special("c", tar.TypeChar), it.Link("h", "c"), it.Special("dev/b", tar.TypeBlock), it.Special("p", tar.TypeFifo)},
			"dev/ p|",
		},
	} {
		t.Run(name, func(t *testing.T) {
			var contents memory
			tree := New(&contents, MaxSize)
			it.Must(t, stack(t, tree, c.lower, c.upper))
			root, err := tree.Finish()
			it.Must(t, err)
			if got := strings.Join(leaves(root, "", contents.Bytes()), " "); got != c.want {
				t.Errorf("got  %s\nwant %s", got, c.want)
			}
		})
	}
}

func TestRefusals(t *testing.T) {
	deep := strings.Repeat("d/", maxDepth/2+1)
	for reason, l := range map[string]layer{
		`"../x": the path leads out`:           {it.File("../x", "")},
		`"/a/../../x": the path leads out`:     {it.File("/a/../../x", "")},
		`link to "../x": the path leads out`:   {it.Link("h", "../x")},
		`"etc/passwd", which is not in the`:    {it.Link("h", "/etc/passwd")},
		`hard link to the folder "a"`:          {it.Dir("a"), it.Link("a/h", "a")},
		`hard link to "."`:                     {it.Link("h", "/")},
		"the root must be a folder":            {it.Symlink(".", "/x")},
		"the whiteout names no file":           {it.File("a/.wh...", "")},
		"not a folder":                         {it.File("a", ""), it.File("a/b", "")},
		"more than 40 symbolic links":          {it.Symlink("l", "l"), it.File("l/x", "")},
		"must have 1 to 4095 bytes":            {it.Symlink("l", "")},
		"link must have 1 to":                  {it.Symlink("l", strings.Repeat("x", maxPath+1))},
		"name is longer than 255":              {it.File(strings.Repeat("x", maxName+1), "")},
		`"l/x": a name is longer`:              {it.Symlink("l", strings.Repeat("x", maxName+1)), it.File("l/x", "")},
		"path is longer than 4095":             {it.File(strings.Repeat("x/", 2048)+"x", "")},
		"more than 256 folders deep":           {it.Symlink("l", deep), it.File("l/"+deep+"x", "")},
		"owner 4294967296 is out of range":     {it.File("a", "").With(func(h *tar.Header) { h.Gid = 1 << 32 })},
		"unknown tar type":                     {it.Special("a", 'Z')},
		"limit of 34359738368 bytes unpacked":  {it.File("a", "").With(func(h *tar.Header) { h.Size = 1 << 40 })},
		`entry "cut": unexpected EOF`:          {it.File("cut", "x").With(func(h *tar.Header) { h.Size = 2 })},
		`entry "\x1b[2J/../..": the path lead`: {it.File("\x1b[2J/../..", "")},
	} {
		t.Run(reason, func(t *testing.T) { it.Refused(t, stack(t, New(&memory{}, MaxSize), l), reason) })
	}
}

// Each quota admits exactly what two layers use, and refuses them with one unit less.
func TestQuotas(t *testing.T) {
	l := layer{it.Symlink("l", "a/b"), it.File("l/c", "1")}
	for unit, pick := range map[string]func(*Tree) *quota{
		"bytes unpacked": func(t *Tree) *quota { return &t.size },
		"entries":        func(t *Tree) *quota { return &t.entries },
		"bytes of names": func(t *Tree) *quota { return &t.names },
		"steps":          func(t *Tree) *quota { return &t.steps },
	} {
		free, enough, short := New(&memory{}, MaxSize), New(&memory{}, MaxSize), New(&memory{}, MaxSize)
		it.Must(t, stack(t, free, l, l))
		used := pick(free).used
		pick(enough).limit, pick(short).limit = used, used-1
		it.Must(t, stack(t, enough, l, l))
		it.Refused(t, stack(t, short, l, l), fmt.Sprint("limit of ", used-1, " ", unit))
	}
	padded := append(it.Tar(t), make([]byte, maxTrailer+1)...)
	it.Refused(t, New(&memory{}, MaxSize).Apply(bytes.NewReader(padded)), "after the end of a layer")
}

func TestSparseFiles(t *testing.T) {
	pack := func(format string, size int64) io.Reader {
		path := filepath.Join(t.TempDir(), "holes")
		it.Must(t, os.WriteFile(path, []byte("head"), 0o600))
		it.Must(t, os.Truncate(path, size))
		b, err := exec.Command("tar", "-cSf-", "--format", format, "-C", filepath.Dir(path), "holes").Output()
		it.Must(t, err)
		return bytes.NewReader(b)
	}
	for _, format := range []string{"gnu", "pax"} {
		var contents memory
		tree := New(&contents, MaxSize)
		it.Must(t, tree.Apply(pack(format, 1<<20)))
		if got, err := tree.readFile("holes"); err != nil || got != "head"+strings.Repeat("\x00", 1<<20-4) {
			t.Errorf("%s: got %d bytes, %v", format, len(got), err)
		}
		it.Refused(t, tree.Apply(pack(format, maxSparse)), "bytes in sparse files")
	}
}

func TestUser(t *testing.T) {
	tree := New(&memory{}, MaxSize)
	it.Must(t, stack(t, tree, layer{
		it.File("real", "# comment\n\napp:x:1000:2000::/:/bin/sh\r\nbad:x:many:1\n"),
		it.Symlink("etc/passwd", "/real"),
		it.File("etc/group", "staff:x:50:app\nshort:x:51"),
	}))
	for spec, want := range map[string][2]uint32{
		"": {0, 0}, "root": {0, 0}, "app": {1000, 2000}, "1000": {1000, 2000}, "7": {7, 0},
		"app:staff": {1000, 50}, "app:short": {1000, 51}, "7:8": {7, 8}, ":staff": {0, 50},
	} {
		if uid, gid, err := tree.User(spec); err != nil || [2]uint32{uid, gid} != want {
			t.Errorf("%q: got %d:%d, %v, want %v", spec, uid, gid, err, want)
		}
	}
	for spec, reason := range map[string]string{
		"ghost": `user "ghost": not in its /etc/passwd`, "bad": "not in its", "4294967295": "not in its",
		"app:ghost": `group "ghost": not in its /etc/group`,
	} {
		_, _, err := tree.User(spec)
		it.Refused(t, err, reason)
	}
	it.Must(t, stack(t, tree, layer{it.File("real", strings.Repeat("\n", maxAccounts+1))}))
	_, _, err := tree.User("app")
	it.Refused(t, err, "/etc/passwd: larger than")
}

// FuzzLayers reads its input as a script of entries over a few names, so that
// they collide. Whatever is accepted must be a tree that can be written.
func FuzzLayers(f *testing.F) {
	f.Add("s a b/..\nf a/b/c\n-\nf a/.wh..wh..opq\nd a\nh b a/b/c")
	f.Add("d a\nf a/b\nh c a/b\n-\nf .wh.a\ns a /c")
	f.Fuzz(func(t *testing.T, script string) {
		var contents memory
		tree := New(&contents, 1<<20)
		for text := range strings.SplitSeq(script, "\n-\n") {
			var b bytes.Buffer
			w := tar.NewWriter(&b)
			for line := range strings.Lines(text) {
				words := append(strings.Fields(line), "", "", "")
				kind := map[string]byte{"s": tar.TypeSymlink, "h": tar.TypeLink, "d": tar.TypeDir, "c": tar.TypeChar}[words[0]]
				if w.WriteHeader(&tar.Header{Typeflag: kind, Name: words[1], Linkname: words[2]}) != nil {
					return
				}
			}
			if tree.Apply(&b) != nil {
				return
			}
		}
		root, err := tree.Finish()
		it.Must(t, err)
		checkNames(t, root, map[*erofs.Node]bool{})
		layout, err := erofs.Plan(root)
		it.Must(t, err)
		it.Must(t, layout.Write(io.Discard, &contents))
	})
}

func checkNames(t *testing.T, dir *erofs.Node, seen map[*erofs.Node]bool) {
	if seen[dir] {
		t.Fatal("a folder has two names")
	}
	seen[dir] = true
	for name, n := range dir.Children {
		if name == "" || name == "." || name == ".." || len(name) > maxName || strings.ContainsAny(name, "/\x00") {
			t.Fatalf("the tree has the name %q", name)
		}
		if n.Type() == erofs.TypeDir {
			checkNames(t, n, seen)
		}
	}
}
