package launcher

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/launcher/image"
)

// A checkpoint only names the files that are still its image's, and so opens with no other.
// The cache may lose that image to an update or a removal, so the state folder keeps it too.

func (d Dirs) keptImages() string { return filepath.Join(d.State, "checkpoint-images") }

func (d Dirs) keptImage(m *manifest.Manifest) string {
	return filepath.Join(d.keptImages(), m.Image.RootHash.String())
}

// image returns the root disk that o's sandbox had, or nil if it is gone. A fork keeps none.
func (o *Origin) image(d Dirs) *image.Disk {
	for _, path := range []string{d.keptImage(o.parent), o.stub.Choices.Disk} {
		if _, err := os.Stat(path); err == nil {
			was := o.parent.Image
			return &image.Disk{Path: path, RootHash: was.RootHash, Blocks: was.Blocks, Name: was.Name, Digest: was.Digest}
		}
	}
	return nil
}

// needsImage is false of a sandbox that can change no file of the default image.
func (c choices) needsImage(m *manifest.Manifest) bool { return c.Image || len(m.Writable) > 0 }

// keepImage links or copies the sandbox's root disk into the state folder.
func (p *plan) keepImage() error {
	path := p.Dirs.keptImage(p.manifest)
	if _, err := os.Stat(path); err == nil || p.choices.Disk == "" || !p.choices.needsImage(p.manifest) {
		return nil
	}
	source, err := os.Open(p.choices.Disk)
	if errors.Is(err, fs.ErrNotExist) {
		// To refuse would lose the files for certain.
		p.Warn(fmt.Sprintf("the sandbox's image has been removed, and a restore needs it again: its root hash is %s", p.manifest.Image.RootHash))
		return nil
	} else if err != nil {
		return err
	}
	defer func() { _ = source.Close() }()
	if err := os.MkdirAll(p.Dirs.keptImages(), 0o700); err != nil || os.Link(source.Name(), path) == nil {
		return err
	}
	kept, err := atomicfile.Create(p.Dirs.keptImages(), 0o600)
	if err != nil {
		return err
	}
	defer kept.Discard()
	if _, err := io.Copy(kept, source); err != nil {
		return err
	}
	return kept.Commit(path)
}

// restoredImage finds by its root hash an image that the store lacks: the default one, or
// that of the job's checkpoint. It returns nil for any other, and for a job with no checkpoint.
func (p *plan) restoredImage(ctx context.Context) *image.Disk {
	if p.job.From == nil {
		return nil
	}
	if p.openBundle(ctx) == nil && p.bundle.Image.RootHash.String() == p.job.Image {
		return p.bundle.Image
	}
	if disk := p.job.From.image(p.Dirs); disk != nil && disk.RootHash.String() == p.job.Image {
		return disk
	}
	return nil
}

// dropImages removes the kept images that no checkpoint needs, and no sandbox, which may yet
// make one. Whatever it leaves, the next call finds.
func (c *Client) dropImages() {
	entries, _ := os.ReadDir(c.Dirs.keptImages())
	if len(entries) == 0 {
		return
	}
	needed, err := c.neededImages()
	if err != nil {
		return
	}
	for _, e := range entries {
		if needed[e.Name()] == "" {
			_ = os.Remove(filepath.Join(c.Dirs.keptImages(), e.Name()))
		}
	}
}

// neededImages says, by root hash, which checkpoint or kept VM needs an image. It fails
// if any of their records cannot be read.
func (c *Client) neededImages() (map[string]string, error) {
	var errs []error
	unreadable := func(message string) { errs = append(errs, errors.New(message)) }
	stubs, stubsErr := c.Dirs.stubs().readAll(unreadable)
	tickets, ticketsErr := c.Dirs.tickets().readAll(unreadable)
	needed := map[string]string{}
	for _, t := range tickets {
		m, err := manifest.Parse(t.Manifest)
		if errs = append(errs, err); err == nil {
			needed[m.Image.RootHash.String()] = t.ID + " was started from it"
		}
	}
	for _, s := range stubs {
		m, err := manifest.Parse(s.Manifest)
		if errs = append(errs, err); err == nil && s.Choices.needsImage(m) {
			needed[m.Image.RootHash.String()] = "checkpoint " + s.Checkpoint.ID + " needs it"
		}
	}
	return needed, errors.Join(append(errs, stubsErr, ticketsErr)...)
}
