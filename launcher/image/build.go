package image

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"path/filepath"

	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/image/internal/erofs"
	"github.com/cloister/cloister/launcher/image/internal/rootfs"
	"github.com/cloister/cloister/launcher/image/internal/verity"
)

// conversion is the version of the mapping from images to disks. Policies pin
// root hashes, so any change to the bytes of any disk needs a new version.
const conversion = 1

// Build makes a disk at path from uncompressed tar layers, lowest first, as
// Store.Get would from an image. It sets config.Version itself. The file appears
// whole or not at all, in a folder that must exist.
func Build(ctx context.Context, path string, config wire.ImageConfig, layers ...io.Reader) (*Disk, error) {
	b, err := newBuilder(filepath.Dir(path), rootfs.MaxSize)
	if err != nil {
		return nil, err
	}
	defer b.discard()
	for i, layer := range layers {
		if err := b.apply(ctx, layer); err != nil {
			return nil, fmt.Errorf("layer %d: %w", i+1, err)
		}
	}
	d, err := b.write(config, &meter{ctx: ctx})
	if err != nil {
		return nil, err
	}
	if err := b.disk.Commit(path); err != nil {
		return nil, err
	}
	d.Path = path
	return d, nil
}

// builder is one conversion. Files wait in scratch until the last layer has shown
// which of them remain, so that nothing an image deleted reaches its disk.
type builder struct {
	tree          *rootfs.Tree
	scratch, disk *atomicfile.File
}

func newBuilder(dir string, maxSize int64) (*builder, error) {
	scratch, err := atomicfile.Create(dir, 0o600)
	if err != nil {
		return nil, err
	}
	disk, err := atomicfile.Create(dir, 0o644)
	if err != nil {
		scratch.Discard()
		return nil, err
	}
	return &builder{rootfs.New(scratch, maxSize), scratch, disk}, nil
}

func (b *builder) discard() {
	b.scratch.Discard()
	b.disk.Discard()
}

func (b *builder) apply(ctx context.Context, layer io.Reader) error {
	return b.tree.Apply(bufio.NewReaderSize(io.TeeReader(layer, &meter{ctx: ctx}), 64<<10))
}

// write fills b.disk, which the caller then commits.
func (b *builder) write(config wire.ImageConfig, m *meter) (*Disk, error) {
	config.Version = conversion
	text, err := json.Marshal(config)
	if err != nil {
		return nil, err
	}
	top := rootfs.Folder()
	if top.Children[wire.DiskConfig], err = b.tree.Store(bytes.NewReader(text), int64(len(text))); err != nil {
		return nil, err
	}
	if top.Children[wire.DiskRoot], err = b.tree.Finish(); err != nil {
		return nil, err
	}
	layout, err := erofs.Plan(top)
	if err != nil {
		return nil, err
	}

	m.total = layout.Blocks * wire.DiskBlockSize
	tree := verity.New(layout.Blocks, func(block []byte, offset int64) error {
		_, err := b.disk.WriteAt(block, offset)
		return err
	})
	out := bufio.NewWriterSize(io.MultiWriter(io.NewOffsetWriter(b.disk, 0), tree, m), 256<<10)
	if err := layout.Write(out, b.scratch); err != nil {
		return nil, err
	}
	if err := out.Flush(); err != nil {
		return nil, err
	}
	root, err := tree.Root()
	if err != nil {
		return nil, err
	}
	return &Disk{RootHash: root, Blocks: uint64(layout.Blocks)}, nil
}

// meter is a writer that counts the bytes of a long copy, and ends it with ctx.
type meter struct {
	ctx         context.Context
	report      func(what string, done, total int64) // may be nil
	what        string
	done, total int64
}

func (m *meter) Write(p []byte) (int, error) {
	m.done += int64(len(p))
	if m.report != nil {
		m.report(m.what, m.done, m.total)
	}
	return len(p), m.ctx.Err()
}
