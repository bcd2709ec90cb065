package image

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/image/internal/erofs"
	"github.com/cloister/cloister/launcher/image/internal/oci"
	"github.com/cloister/cloister/launcher/image/internal/rootfs"
)

// An Extension is what to add to an image. The files that it adds are root's,
// and have the time 0 and the mode 0644 or 0755.
type Extension struct {
	// Name, if set, finds the new image in Get, as its root hash always does.
	Name string
	// Install, unless nil, writes a tar of files, folders and whiteouts, which may be hostile.
	Install func(tar io.Writer) error
	// Copies come after that, in order.
	Copies []Copy
	// SecretFiles are left out of the folders among Copies.
	SecretFiles []string
}

var (
	builtName = regexp.MustCompile(`^[a-z0-9][a-z0-9_.-]{0,99}(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,99})?$`)
	rootHash  = regexp.MustCompile(`^[0-9a-f]{64}$`)
)

// builtSource cannot be mistaken for a registry reference, which has no space.
func builtSource(name string) string { return "built " + strings.TrimSuffix(name, ":latest") }

// Check finds the mistakes that it takes no time to find.
func (x Extension) Check() error {
	// With a tag, only the form of a name can make it a path.
	if x.Name != "" && (!builtName.MatchString(x.Name) || rootHash.MatchString(x.Name) || oci.IsLocal(x.Name+":tag")) {
		return fmt.Errorf("%q cannot name a built image: want a name in lower case such as redactor or redactor:v2, which looks like no path or hash", x.Name)
	}
	var errs []error
	for _, c := range x.Copies {
		_, err := c.resolve()
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// Extend stores the disk that is base with x added. It starts as base does.
func (s *Store) Extend(ctx context.Context, base *Disk, x Extension) (*Disk, error) {
	if s.Dir == "" {
		return nil, errNoDir
	}
	if err := x.Check(); err != nil {
		return nil, err
	}
	dir, unlock, err := s.workshop(ctx, fmt.Sprint("build", rand.IntN(16)))
	if err != nil {
		return nil, err
	}
	defer unlock()
	b, err := newBuilder(dir, rootfs.MaxSize)
	if err != nil {
		return nil, err
	}
	defer b.discard()

	config, err := b.adopt(ctx, base)
	if err != nil {
		return nil, err
	}
	if x.Install != nil {
		if err := b.add(ctx, "the installed files", x.Install, false); err != nil {
			return nil, err
		}
	}
	for _, c := range x.Copies {
		pack := func(w io.Writer) error { return c.pack(w, x.SecretFiles, s.Warn) }
		if err := b.add(ctx, "copy "+c.Path, pack, true); err != nil {
			return nil, err
		}
	}
	d, err := b.write(config, s.meter(ctx, "writing", record{Name: "the image"}, 0))
	if err != nil {
		return nil, err
	}
	if err := b.disk.Sync(); err != nil {
		return nil, err
	}
	name := cmp.Or(x.Name, d.RootHash.String())
	built := record{Source: builtSource(name), Name: x.Name, ID: builtSource(d.RootHash.String()), RootHash: d.RootHash, Blocks: d.Blocks, Added: time.Now().UTC()}
	if err := s.update(ctx, func(records []record) ([]record, error) {
		return insert(records, built), b.disk.Commit(s.disk(built).Path)
	}); err != nil {
		return nil, err
	}
	return s.disk(built), nil
}

// adopt starts from the files of base, and returns its configuration.
func (b *builder) adopt(ctx context.Context, base *Disk) (config wire.ImageConfig, err error) {
	// Or damage would get a root hash of its own.
	if err := base.Check(ctx); err != nil {
		return config, err
	}
	f, err := os.Open(base.Path)
	if err != nil {
		return config, err
	}
	defer func() { _ = f.Close() }()
	top, err := erofs.Read(f)
	if err != nil {
		return config, fmt.Errorf("read %s: %w", base.Path, err)
	}
	root, text := top.Children[wire.DiskRoot], top.Children[wire.DiskConfig]
	if root == nil || text == nil {
		return config, fmt.Errorf("%s is not a root disk", base.Path)
	}
	if err := json.NewDecoder(io.NewSectionReader(f, text.Offset, text.Size)).Decode(&config); err != nil {
		return config, fmt.Errorf("read %s: %w", base.Path, err)
	}
	return config, b.tree.Adopt(root, f)
}

// add puts into the tree the tar that write writes. It reports whichever of the
// two failed first, since each then fails the other.
func (b *builder) add(ctx context.Context, what string, write func(io.Writer) error, links bool) error {
	r, w := io.Pipe()
	failures, done := make(chan error, 2), make(chan struct{})
	go func() {
		defer close(done)
		if err := b.tree.Add(io.TeeReader(r, &meter{ctx: ctx}), links); err != nil {
			failures <- plainError{fmt.Errorf("%s: %w", what, err)}
		}
		_ = r.Close()
	}()
	if err := write(w); err != nil {
		failures <- err
	}
	_ = w.Close()
	<-done
	close(failures)
	return <-failures
}

// getBuilt answers for a root hash, and for the name of a built image, so that
// neither is ever sent to a registry.
func (s *Store) getBuilt(ref string) (r record, ours bool, err error) {
	match := func(r record) bool {
		return r.RootHash.String() == ref || r.Source == builtSource(ref) && !r.Superseded
	}
	if r, ok := s.find(match); ok {
		return r, true, nil
	}
	if records, _ := s.records(); rootHash.MatchString(ref) || slices.ContainsFunc(records, match) {
		return r, true, errors.New(`its disk is not in this machine's store, or is cut short: "cloister image build" makes it again`)
	}
	return r, false, nil
}
