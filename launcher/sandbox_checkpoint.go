package launcher

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys"
)

// checkpointIDLength differs from that of a sandbox's id, so that neither is taken for the other.
const checkpointIDLength = 16

// Checkpoint stores the sandbox's writable folders on its host, encrypted in the guest.
// Its processes stand still meanwhile, and are not part of it. [Job.From] takes the ID.
//
// Every broker whose secrets the files descend from is told. brokers must have those that
// this process did not start the sandbox with. If only the telling fails, the Checkpoint
// is whole, and is returned with the error.
func (s *Sandbox) Checkpoint(ctx context.Context, brokers ...keys.Releaser) (Checkpoint, error) {
	t, err := s.take(ctx, brokers)
	if err != nil {
		return Checkpoint{}, err
	}
	defer t.ciphertext.Discard()
	c, shelf := s.vg.Client, runnerShelf(s.vg.Runner)
	if shelf == nil {
		shelf = c.Dirs.shelf()
	} else {
		t.Checkpoint.Runner = cmp.Or(c.RunnerName, "unnamed")
	}
	// Each step makes the next one safe, and none touches an earlier checkpoint.
	if err := s.vg.keepImage(); err != nil {
		return Checkpoint{}, fmt.Errorf("keep the checkpoint's image: %w", err)
	}
	if err := shelf.Put(ctx, t.Described.SHA256, t.Described.Size, t.content()); err != nil {
		return Checkpoint{}, fmt.Errorf("store the checkpoint: %w", err)
	}
	if err := c.writeStub(t.stub); err != nil {
		return Checkpoint{}, errors.Join(err, shelf.Delete(context.WithoutCancel(ctx), t.Described.SHA256))
	}
	if err := t.announce(ctx, false); err != nil {
		return t.Checkpoint, fmt.Errorf("checkpoint %s is stored, but a broker does not know it as the latest: %w", t.Checkpoint.ID, err)
	}
	return t.Checkpoint, nil
}

// Fork starts another sandbox, with keys of its own, on a copy of this one's files. It is
// Checkpoint and then c.Start, but no checkpoint is kept. job.From names none, and may be nil.
func (c *Client) Fork(ctx context.Context, parent *Sandbox, job Job) (*Sandbox, *Result, error) {
	from := *cmp.Or(job.From, new(Origin))
	t, err := parent.take(ctx, from.Brokers)
	if err == nil {
		defer t.ciphertext.Discard()
		err = t.announce(ctx, true)
	}
	if err != nil {
		return (*Sandbox)(nil).settle(newResult(job), err)
	}
	from.taken, from.Brokers = t, slices.Concat(from.Brokers, t.brokers)
	job.From = &from
	if !from.FilesOnly {
		for _, secret := range parent.vg.job.Secrets {
			if !slices.ContainsFunc(job.Secrets, func(s Secret) bool { return s.Name == secret.Name }) {
				job.Secrets = append(slices.Clip(job.Secrets), secret)
			}
		}
	}
	return c.Start(ctx, job)
}

// taken is a checkpoint that has left its guest, and is in a temporary file.
type taken struct {
	stub
	ciphertext *atomicfile.File
	proofs     map[manifest.Bytes32]manifest.Bytes32
	brokers    []keys.Releaser
}

func (t *taken) content() io.Reader { return io.NewSectionReader(t.ciphertext, 0, t.Described.Size) }

func (s *Sandbox) take(ctx context.Context, brokers []keys.Releaser) (_ *taken, err error) {
	vg := s.vg
	t := &taken{stub: stub{Version: stubVersion, Manifest: vg.encoded, Disclosure: vg.disclosure, Choices: vg.choices}}
	if vg.choices.Policy {
		t.Policy = vg.policy
	}
	brokers = slices.Clone(brokers)
	for _, b := range vg.brokers {
		brokers = append(brokers, b.Releaser)
	}
	for _, key := range vg.manifest.Custodians() {
		b, err := findBroker(brokers, key)
		if err == nil {
			_, err = b.Challenge(ctx) // finds one that is down, or a bad token, before the work
		}
		if err != nil {
			return nil, asRefusal(err, false)
		}
		t.brokers = append(t.brokers, b)
	}
	if err := os.MkdirAll(vg.Dirs.stubs().dir, 0o700); err != nil {
		return nil, err
	}
	if t.ciphertext, err = atomicfile.Create(vg.Dirs.stubs().dir, 0o600); err != nil {
		return nil, err
	}
	_, _ = rand.Read(t.Share[:]) // documented never to fail
	if err := s.ask(ctx, Job{}, wire.Request{Checkpoint: &t.Share}, func(call *verifiedGuest) error { return t.receive(ctx, call) }); err != nil {
		t.ciphertext.Discard()
		return nil, fmt.Errorf("checkpoint: %w", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	d := t.Described
	t.Checkpoint = Checkpoint{
		ID: d.SHA256.String()[:checkpointIDLength], Sandbox: s.id, Version: d.Version, Created: time.Now().UTC().Truncate(time.Second), Size: d.Size,
		Platform: vg.job.Platform, Simulated: vg.job.Platform.Simulated(), Lineage: d.Lineage,
	}
	return t, nil
}

func findBroker(brokers []keys.Releaser, key manifest.Bytes32) (keys.Releaser, error) {
	i := slices.IndexFunc(brokers, func(b keys.Releaser) bool { return b != nil && b.Key() == key })
	if i < 0 {
		return nil, fmt.Errorf("the sandbox's files descend from secrets of the broker %s: name it with --broker", key)
	}
	return brokers[i], nil
}

func (t *taken) receive(ctx context.Context, call *verifiedGuest) error {
	ctx, stop := call.listen(ctx)
	defer stop(nil)
	var size wire.Tally
	hash := sha256.New()
	to := io.MultiWriter(t.ciphertext, hash, &size)
	for {
		frame, err := call.conn.Next()
		switch {
		case err != nil:
			return cmp.Or(context.Cause(ctx), err)
		case frame.Type == wire.Alive:
			continue
		case int64(size) > 3*wire.CheckpointRoom(call.manifest.Limits.Disk):
			return errors.New("the guest sends more than its disk could hold")
		case frame.Type == wire.Stdout:
			if _, err := to.Write(frame.Body); err != nil {
				return err
			}
			call.Progress("taking the checkpoint", int64(size), 0)
			continue
		}
		var made wire.Checkpointed
		if err := frame.Decode(&made); err != nil {
			return err
		}
		t.Described, t.proofs = made.Checkpoint, made.Proofs
		if d := t.Described; d.Sandbox != call.keys.Signing || d.Version == 0 || d.Size != int64(size) || d.SHA256 != manifest.Bytes32(hash.Sum(nil)) {
			return errors.New("the guest describes another checkpoint than it sent")
		}
		return nil
	}
}

func (t *taken) announce(ctx context.Context, fork bool) error {
	var errs []error
	for _, b := range t.brokers {
		errs = append(errs, b.RecordCheckpoint(ctx, keys.CheckpointNotice{Checkpoint: t.Described, Proof: t.proofs[b.Key()], Fork: fork}))
	}
	return asRefusal(errors.Join(errs...), false)
}
