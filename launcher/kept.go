package launcher

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/policies"
)

const (
	// DefaultTTL is how long a sandbox lasts, on top of its job's timeout.
	DefaultTTL = 24 * time.Hour
	// CollectionTime is how long a VM that has output stays after its TTL, as far as
	// its runner allows.
	CollectionTime = 24 * time.Hour

	forever = 100 * 365 * 24 * time.Hour
)

const (
	ticketVersion = 1
	idBytes       = 6
)

// Kept describes a VM that outlives the process which started it.
type Kept struct {
	ID string `json:"id"`
	// Sandbox is false for a detached run.
	Sandbox   bool              `json:"sandbox"`
	Platform  attest.Platform   `json:"platform"`
	Simulated bool              `json:"simulated"`
	Command   []string          `json:"command,omitempty"`
	Labels    map[string]string `json:"labels,omitempty"`
	Created   time.Time         `json:"created"`
	// Expires is when its workload is ended, and KeptUntil when the VM is, with any
	// output that it still has. Both are zero if there is no such time.
	Expires   time.Time `json:"expires,omitzero"`
	KeptUntil time.Time `json:"kept_until,omitzero"`
	// Protected has the paths of its inputs and of Job.Protected.
	Protected []string `json:"protected,omitempty"`
	// Runner is the Client.RunnerName of whoever started it.
	Runner string `json:"runner,omitempty"`
	// State is empty, unless the caller fills in what [Client.State] says.
	State host.State `json:"state,omitempty"`
}

// HasExpired reports whether, by this machine's clock, k's workload has been ended.
func (k Kept) HasExpired() bool { return !k.Expires.IsZero() && time.Until(k.Expires) <= 0 }

// blameTTL adds to the loss of a VM that its TTL has passed, if it has.
func blameTTL(expires time.Time, err error) error {
	switch {
	case !(Kept{Expires: expires}).HasExpired():
		return err
	case errors.Is(err, errGuestGone):
		err = errors.New("its VM has ended") // as one does that has no output
	case !errors.Is(err, host.ErrNotFound) && !errors.Is(err, host.ErrRunnerGone):
		return err
	}
	return fmt.Errorf("its --ttl expired at %s, and %w", expires.Local().Format(time.DateTime), err)
}

func (k Kept) isOver() bool { return k.HasExpired() && time.Until(k.KeptUntil) <= 0 }

// A ticket is all that an owner needs to return to a guest. Whoever has it is the owner.
type ticket struct {
	Version int `json:"version"`
	Kept
	VM         string              `json:"vm"`
	Manifest   []byte              `json:"manifest"`
	Disclosure manifest.Disclosure `json:"disclosure"`
	OwnerSeed  manifest.Bytes32    `json:"owner_seed"`
	// Guest holds the keys of the first attestation. A host can boot a twin with
	// the same manifest, but not with these.
	Guest   wire.Keys        `json:"guest"`
	Policy  *policies.Policy `json:"policy"`
	Choices choices          `json:"choices,omitzero"`
	// SecretFiles are the Client's, as absolute paths, so that no later copy sends one.
	SecretFiles []string `json:"secret_files,omitempty"`
	// Result is as it stood when the workload started.
	Result *Result `json:"result"`
}

// ErrUnknownID means that nothing with that id was started from this state
// folder, or that it has been collected or removed since.
var ErrUnknownID = errors.New("nothing that was started here has this id")

func (t ticket) isWhole(id string) bool { return t.ID == id && t.Policy != nil && t.Result != nil }

func (d Dirs) tickets() records[ticket] {
	return records[ticket]{filepath.Join(d.State, "kept"), 2 * idBytes, ticketVersion, ErrUnknownID}
}

// Kept lists what was started from c's state folder and whose time is not up,
// oldest first. It asks no runner.
func (c *Client) Kept() ([]Kept, error) {
	c, err := c.withDefaults()
	if err != nil {
		return nil, err
	}
	tickets, err := c.Dirs.tickets().readAll(c.Warn)
	if err != nil {
		return nil, err
	}
	all := []Kept{}
	for _, t := range tickets {
		if !t.isOver() {
			all = append(all, t.Kept)
		}
	}
	slices.SortFunc(all, func(a, b Kept) int { return a.Created.Compare(b.Created) })
	return all, nil
}

// Find describes one kept VM, so that the caller can give c the right Runner.
func (c *Client) Find(id string) (Kept, error) {
	c, err := c.withDefaults()
	if err != nil {
		return Kept{}, err
	}
	t, err := c.Dirs.tickets().read(id)
	return t.Kept, err
}

// Remove ends a kept VM, and discards all that it holds.
func (c *Client) Remove(ctx context.Context, id string) error {
	c, t, keeper, err := c.findKept(id)
	if err != nil {
		return err
	}
	if err := keeper.Remove(ctx, t.VM); err != nil && (!errors.Is(err, host.ErrNotFound) || c.RunnerName != t.Runner) {
		return err
	}
	return os.Remove(c.Dirs.tickets().path(id))
}

// findKept also returns c with its defaults.
func (c *Client) findKept(id string) (_ *Client, t ticket, keeper host.Keeper, err error) {
	if c, err = c.withDefaults(); err != nil {
		return nil, t, nil, err
	}
	if t, err = c.Dirs.tickets().read(id); err == nil {
		keeper, err = c.keeper()
	}
	return c, t, keeper, err
}

func (c *Client) keeper() (host.Keeper, error) {
	keeper, ok := c.Runner.(host.Keeper)
	if !ok {
		return nil, errors.New("a VM that outlives this process needs a Client whose Runner is a host.Keeper")
	}
	return keeper, nil
}

// keep asks the runner to hold the VM, has tell give the agent its expiry, and writes
// down how to return to it.
func (vg *verifiedGuest) keep(ctx context.Context, r *Result, tell func(*wire.Expiry) error) (id string, err error) {
	keeper, err := vg.keeper()
	if err == nil {
		err = os.MkdirAll(vg.Dirs.tickets().dir, 0o700)
	}
	if err != nil {
		return "", err
	}
	raw := make([]byte, idBytes)
	_, _ = rand.Read(raw) // documented never to fail
	now := time.Now().UTC().Truncate(time.Second)
	t := ticket{
		Version: ticketVersion, Manifest: vg.encoded, Disclosure: vg.disclosure, OwnerSeed: manifest.Bytes32(vg.owner.Seed()),
		Guest: vg.keys, Policy: vg.policy, Choices: vg.choices, SecretFiles: absolute(vg.SecretFiles...), Result: r,
		Kept: Kept{
			ID: hex.EncodeToString(raw), Sandbox: vg.mode == wire.Sandbox, Platform: vg.job.Platform, Simulated: vg.job.Platform.Simulated(),
			Command: vg.job.Command, Labels: vg.job.Labels, Created: now, Protected: vg.job.protected(), Runner: vg.RunnerName,
		},
	}
	var ttl, kept time.Duration
	if t.VM, ttl, kept, err = vg.reserve(ctx, keeper); err != nil {
		return "", err
	}
	if ttl > 0 {
		t.Expires, t.KeptUntil = now.Add(ttl), now.Add(kept)
	}
	if err = tell(&wire.Expiry{AfterMS: (ttl + time.Millisecond - 1).Milliseconds()}); err == nil {
		err = vg.Dirs.tickets().write(t.ID, t)
	}
	if err != nil {
		return "", errors.Join(err, keeper.Remove(context.WithoutCancel(ctx), t.VM))
	}
	vg.forgetEnded(ctx, keeper)
	return t.ID, nil
}

// reserve has keeper hold the VM. It returns the time after which the workload is to be
// ended, or zero for never, and the longer time after which the runner ends the VM.
func (vg *verifiedGuest) reserve(ctx context.Context, keeper host.Keeper) (id string, ttl, kept time.Duration, err error) {
	if ttl = vg.job.TTL; ttl == 0 && vg.mode == wire.Sandbox {
		ttl = DefaultTTL + min(vg.job.Limits.Timeout, forever)
	}
	kept = min(cmp.Or(ttl, forever), forever) + CollectionTime
	id, err = keeper.Keep(ctx, vg.vm, kept)
	limit, limited := errors.AsType[*host.KeepLimitError](err)
	if !limited {
		return id, ttl, kept, err
	}
	// What the job asks for outright is refused, and not cut short.
	kept = max(limit.Longest, vg.job.TTL, vg.job.Limits.Timeout)
	id, err = keeper.Keep(ctx, vg.vm, kept)
	// A twentieth stays for collecting the output.
	return id, min(cmp.Or(ttl, kept), kept-kept/20), kept, err
}

// forgetEnded removes the tickets of keeper's VMs that ended by themselves. A ticket is
// an owner's only key, so both this machine's clock and the runner must say so.
func (c *Client) forgetEnded(ctx context.Context, keeper host.Keeper) {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second) // the rest can go next time
	defer cancel()
	tickets := c.Dirs.tickets()
	for _, id := range tickets.olderThan(DefaultTTL) {
		t, err := tickets.read(id)
		if err != nil || t.Runner != c.RunnerName || !t.HasExpired() {
			continue
		}
		if vm, err := keeper.Find(ctx, t.VM); err == nil {
			vm.Destroy()
		} else if errors.Is(err, host.ErrNotFound) {
			_ = os.Remove(tickets.path(id))
		}
	}
}

// checkKeeping finds out before a launch that its VM could not be kept.
func (c *Client) checkKeeping(job Job) error {
	c, err := c.withDefaults()
	if err != nil {
		return err
	}
	if job.TTL < 0 || job.TTL > 0 && job.TTL <= job.Limits.Timeout {
		return errors.New("--ttl must be longer than --timeout, and leave time to collect the results")
	}
	if _, err := c.keeper(); err != nil {
		return err
	}
	return os.MkdirAll(c.Dirs.tickets().dir, 0o700)
}

// plan restores what describe had worked out. job says where results are to go.
func (t *ticket) plan(c *Client, job Job) (*plan, error) {
	m, err := manifest.Parse(t.Manifest)
	if err != nil {
		return nil, err
	}
	job.Platform, job.Policy, job.Recipients, job.Protected = t.Platform, t.Policy, m.Recipients, t.Protected
	job.Limits.Timeout = time.Duration(m.Limits.TimeoutMS) * time.Millisecond
	c = new(*c)
	c.SecretFiles = slices.Concat(c.SecretFiles, t.SecretFiles)
	p := &plan{
		Client: c, job: job, mode: wire.Resume, policy: t.Policy, pinned: &t.Guest, choices: t.Choices, expires: t.Expires,
		manifest: m, encoded: t.Manifest, digest: manifest.Digest(t.Manifest), disclosure: t.Disclosure,
		owner: ed25519.NewKeyFromSeed(t.OwnerSeed[:]),
	}
	return p, p.openCollateral()
}
