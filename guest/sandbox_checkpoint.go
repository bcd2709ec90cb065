//go:build linux && amd64

package guest

import (
	"bufio"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"slices"

	"filippo.io/age"
	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/internal/state"
	"github.com/cloister/cloister/guest/wire"
)

// A heritage is what this guest's checkpoints must carry on.
type heritage struct {
	lineage []manifest.Received
	// own and restored hold the brokers' shares: for the checkpoints that this guest
	// makes, and for the one that it starts from.
	own, restored map[manifest.Bytes32][]byte
	// readOnly has the paths that were read-only in the checkpoint that this guest starts from.
	readOnly map[string]bool
}

// keep notes one release. Only a broker that gave nothing but the owner's own secrets,
// and asks for no say, stays out of the lineage.
func (h *heritage) keep(m *manifest.Manifest, broker manifest.Bytes32, released []wire.Released, grants []wire.Grant) {
	if h.own == nil {
		h.own, h.restored = map[manifest.Bytes32][]byte{}, map[manifest.Bytes32][]byte{}
	}
	for _, g := range grants {
		switch g.Delivery {
		case wire.AsCheckpointShare:
			h.own[broker] = g.Secret.Value
		case wire.AsRestoreShare:
			h.restored[broker] = g.Secret.Value
		}
	}
	if h.own[broker] == nil && !slices.Contains(m.Custodians(), broker) {
		return
	}
	h.lineage = append(h.lineage, m.Restore.Checkpoint.From(broker)...)
	for _, s := range released {
		h.lineage = append(h.lineage, manifest.Received{Broker: broker, Name: s.Name, Version: s.Version})
	}
	h.lineage = manifest.Lineage(h.lineage)
}

func (b *sandbox) files(readOnly map[string]bool) state.Files {
	return state.Files{Folders: b.spec.Writable, UID: b.spec.UID, Image: b.first.manifest.Image.RootHash.String(), OpenImage: openInImage, ReadOnly: readOnly}
}

// openInImage is called as the workload, which does not see the image by itself.
func openInImage(name string) *os.File {
	if slices.ContainsFunc(ownFolders, func(dir string) bool { return isBelow(name, dir) }) {
		return nil
	}
	opened := make(chan *os.File, 1)
	go func() {
		defer close(opened)
		name := path.Join(imageDir, wire.DiskRoot, name)
		if info, err := os.Lstat(name); err != nil || !info.Mode().IsRegular() {
			return
		}
		if fd, err := unix.Openat2(unix.AT_FDCWD, name, &unix.OpenHow{Flags: unix.O_RDONLY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}); err == nil {
			opened <- os.NewFile(uintptr(fd), name)
		}
	}()
	return <-opened
}

// checkpoint sends the workload's files, encrypted, as they are at one moment.
func (b *sandbox) checkpoint(conn *wire.Conn, ownerShare manifest.Bytes32) error {
	s, h := b.first, b.first.released.heritage
	sealed := len(s.manifest.Recipients) > 0
	if sealed && len(h.lineage) == 0 {
		return refuse("this sandbox's output is sealed, and with no broker's secret in it its owner alone could open a checkpoint")
	}
	readOnly, err := s.inputPaths()
	if err != nil {
		return err
	}
	maps.Copy(readOnly, h.readOnly)
	conn.Pulse() // a copy may have to end first, and files are compared with the image
	defer b.takeStill(true)()
	b.checkpoints++
	c := manifest.Checkpoint{Sandbox: s.public.Signing, Manifest: s.digest, Version: b.checkpoints, Lineage: h.lineage, Recipients: s.manifest.Recipients}
	key, err := wire.NewCheckpointKey(c, ownerShare, h.own)
	if err != nil {
		return err
	}
	done := step{Version: c.Version}
	amend, err := b.record("checkpoint", &done)
	if err != nil {
		return err
	}
	defer amend()

	var size wire.Tally
	hash, frames := sha256.New(), bufio.NewWriterSize(framer{conn}, wire.ChunkSize)
	err = b.frozen(func() error {
		return key.Seal(io.MultiWriter(hash, &size, frames), sealed, func(w io.Writer) error {
			return b.box.As(func() error { return b.files(readOnly).Save(w, wire.CheckpointRoom(s.manifest.Limits.Disk)) })
		})
	})
	if err == nil {
		err = frames.Flush()
	}
	if err != nil {
		return s.discreet(err)
	}
	c.SHA256, c.Size = manifest.Bytes32(hash.Sum(nil)), int64(size)
	done.SHA256 = c.SHA256
	made := wire.Checkpointed{Checkpoint: c, Proofs: map[manifest.Bytes32]manifest.Bytes32{}}
	for _, broker := range c.Brokers() {
		made.Proofs[broker] = wire.CheckpointProof(h.own[broker], c)
	}
	return conn.Send(&made)
}

// frozen calls f while no process of the workload runs.
func (b *sandbox) frozen(f func() error) error {
	err := b.box.Freeze(true)
	if err == nil {
		err = f()
	}
	return errors.Join(err, b.box.Freeze(false))
}

// restore loads the manifest's checkpoint, before anything runs. After an error nothing ever does.
func (b *sandbox) restore() error {
	s, c := b.first, b.first.manifest.Restore.Checkpoint
	key, err := wire.NewCheckpointKey(c, s.job.OwnerShare, s.released.heritage.restored)
	if err != nil {
		return refuse(err.Error())
	}
	inputs, err := s.inputPaths()
	if err != nil {
		return err
	}
	readOnly := map[string]bool{}
	s.released.heritage.readOnly = readOnly

	var loading error
	hash := sha256.New()
	ciphertext := io.TeeReader(io.LimitReader(&stdinFrames{conn: s.conn}, c.Size), hash)
	plain, damaged := age.Decrypt(ciphertext, key)
	if damaged == nil {
		loading = b.box.As(func() error { return b.files(readOnly).Load(plain, slices.Collect(maps.Keys(inputs))) })
		// Only its last chunk shows that a file is whole. age keeps an earlier error.
		_, damaged = io.Copy(io.Discard, plain)
	}
	_, err = io.Copy(io.Discard, ciphertext)
	switch {
	case err != nil:
		return err
	case manifest.Bytes32(hash.Sum(nil)) != c.SHA256:
		return refuse("the host's checkpoint is not the one that the manifest names: it is damaged, or another version")
	case damaged != nil:
		return refuse("the checkpoint does not open: it was made under other terms or keys than the manifest says, or in a later format")
	case errors.Is(loading, unix.ENOSPC):
		return errors.New("the checkpoint does not fit on the guest's disk: raise --disk")
	case loading != nil:
		return s.discreet(fmt.Errorf("restore the checkpoint: %w", loading))
	}
	return s.discreet(b.box.InMounts(func() error { return lockInputs("", readOnly) }))
}

// stdinFrames reads Stdin frames, up to an empty one.
type stdinFrames struct {
	conn *wire.Conn
	rest []byte
	err  error
}

func (r *stdinFrames) Read(p []byte) (int, error) {
	if len(r.rest) == 0 && r.err == nil {
		switch frame, err := r.conn.Next(); {
		case err != nil:
			r.err = err
		case frame.Type != wire.Stdin:
			r.err = refuse("the manifest does not allow this frame")
		case len(frame.Body) == 0:
			r.err = io.EOF
		default:
			r.rest = frame.Body
		}
	}
	n := copy(p, r.rest)
	r.rest = r.rest[n:]
	return n, r.err
}
