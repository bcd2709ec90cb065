package launcher

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/policies"
)

const stubVersion = 1

// A Checkpoint is a sandbox's files as they once were, encrypted, on a host.
type Checkpoint struct {
	// ID is the start of the ciphertext's SHA-256.
	ID string `json:"id"`
	// Sandbox is the id of the one that it was made of, if that was kept.
	Sandbox string `json:"sandbox,omitempty"`
	// Version counts that sandbox's checkpoints.
	Version   uint64          `json:"version"`
	Created   time.Time       `json:"created"`
	Size      int64           `json:"size"`
	Platform  attest.Platform `json:"platform"`
	Simulated bool            `json:"simulated"`
	// Lineage lists the secrets whose policies a restore must pass.
	Lineage []manifest.Received `json:"lineage,omitempty"`
	// Runner is the Client.RunnerName of the host that stores it, and empty for the state folder.
	Runner string `json:"runner,omitempty"`
}

// A stub is what an owner keeps of a checkpoint. Without it, the ciphertext is of no use to anyone.
type stub struct {
	Version    int                 `json:"version"`
	Checkpoint Checkpoint          `json:"checkpoint"`
	Described  manifest.Checkpoint `json:"described"`
	Share      manifest.Bytes32    `json:"share"`
	// The rest is how the sandbox was set up.
	Manifest   []byte              `json:"manifest"`
	Disclosure manifest.Disclosure `json:"disclosure"`
	Choices    choices             `json:"choices"`
	// Policy is nil if the job named none.
	Policy *policies.Policy `json:"policy,omitempty"`
}

// choices are those of a job that its manifest and policy do not show.
type choices struct {
	Kernel string `json:"kernel,omitempty"`
	// Image and Policy say that the job named one.
	Image  bool `json:"image,omitempty"`
	Policy bool `json:"policy,omitempty"`
	// Disk is where the image was found.
	Disk string `json:"disk,omitempty"`
}

// ErrUnknownCheckpoint means that no checkpoint with that id, or of a sandbox with that
// id, was made from this state folder, or that it has been removed.
var ErrUnknownCheckpoint = errors.New("no checkpoint that was made here has this id")

func (s stub) isWhole(id string) bool { return s.Checkpoint.ID == id && s.Described.Version != 0 }

func (d Dirs) stubs() records[stub] {
	return records[stub]{filepath.Join(d.State, "checkpoints"), checkpointIDLength, stubVersion, ErrUnknownCheckpoint}
}

// Checkpoints lists those made from c's state folder, oldest first. It asks no runner.
func (c *Client) Checkpoints() ([]Checkpoint, error) {
	c, err := c.withDefaults()
	if err != nil {
		return nil, err
	}
	stubs, err := c.readStubs()
	all := []Checkpoint{}
	for _, s := range stubs {
		all = append(all, s.Checkpoint)
	}
	return all, err
}

// FindCheckpoint describes one, so that the caller can give c the right Runner. A
// sandbox's id stands for its latest.
func (c *Client) FindCheckpoint(id string) (Checkpoint, error) {
	c, err := c.withDefaults()
	if err != nil {
		return Checkpoint{}, err
	}
	s, err := c.findStub(id)
	return s.Checkpoint, err
}

// RemoveCheckpoint deletes a checkpoint from its host, which must be c's Runner if it
// is one, and the owner's share of its key.
func (c *Client) RemoveCheckpoint(ctx context.Context, id string) error {
	c, err := c.withDefaults()
	if err != nil {
		return err
	}
	s, err := c.Dirs.stubs().read(id)
	if err != nil {
		return err
	}
	shelf, err := c.shelfOf(s.Checkpoint, c.Runner)
	if err == nil {
		err = shelf.Delete(ctx, s.Described.SHA256)
	}
	if err != nil {
		return err
	}
	defer c.dropImages()
	return os.Remove(c.Dirs.stubs().path(id))
}

// ForgetCheckpoint deletes only the owner's share of a checkpoint's key, for when its host is gone.
func (c *Client) ForgetCheckpoint(id string) error {
	c, err := c.withDefaults()
	if err != nil {
		return err
	}
	s, err := c.Dirs.stubs().read(id)
	if errors.Is(err, ErrUnknownCheckpoint) {
		return err
	}
	defer c.dropImages()
	return errors.Join(c.Dirs.shelf().Delete(context.Background(), s.Described.SHA256), os.Remove(c.Dirs.stubs().path(id)))
}

func (d Dirs) shelf() host.Folder { return host.Folder(filepath.Join(d.stubs().dir, "sealed")) }

func runnerShelf(runner host.Runner) host.Shelf {
	if shelver, ok := runner.(host.Shelver); ok {
		return shelver.Shelf()
	}
	return nil
}

func (c *Client) shelfOf(k Checkpoint, runner host.Runner) (host.Shelf, error) {
	if k.Runner == "" {
		return c.Dirs.shelf(), nil
	} else if shelf := runnerShelf(runner); shelf != nil {
		return shelf, nil
	}
	return nil, fmt.Errorf("checkpoint %s is stored on the runner %q, which was not given", k.ID, k.Runner)
}

func (c *Client) readStubs() ([]stub, error) {
	all, err := c.Dirs.stubs().readAll(c.Warn)
	slices.SortFunc(all, func(a, b stub) int {
		return cmp.Or(a.Checkpoint.Created.Compare(b.Checkpoint.Created), cmp.Compare(a.Described.Version, b.Described.Version))
	})
	return all, err
}

func (c *Client) findStub(id string) (stub, error) {
	s, err := c.Dirs.stubs().read(id)
	if !errors.Is(err, ErrUnknownCheckpoint) || id == "" {
		return s, err
	}
	strict, unreadable := *c, ""
	strict.Warn = func(message string) { unreadable = message }
	latest, found := strict.latestStub(func(s stub) bool { return s.Checkpoint.Sandbox == id })
	if unreadable != "" {
		return s, fmt.Errorf("%s, and may be that sandbox's latest checkpoint: name a checkpoint by its own id", unreadable)
	} else if found {
		return latest, nil
	}
	return s, err
}

func (c *Client) latestStub(match func(stub) bool) (latest stub, found bool) {
	all, _ := c.readStubs() // what cannot be listed cannot be restored either
	for _, s := range all {
		if match(s) && s.Described.Version > latest.Described.Version {
			latest, found = s, true
		}
	}
	return latest, found
}

func (c *Client) writeStub(s stub) error {
	err := c.Dirs.stubs().write(s.Checkpoint.ID, s)
	if err != nil {
		return err
	}
	if err = host.Folder(c.Dirs.stubs().dir).Sync(); err != nil {
		_ = os.Remove(c.Dirs.stubs().path(s.Checkpoint.ID)) // or it would pass for the latest
	}
	return err
}
