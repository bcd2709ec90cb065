package bundle

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/klauspost/compress/zstd"

	"github.com/cloister/cloister/attest/shared/atomicfile"
)

// Agent returns the release's cloister-guest.
func (r *Release) Agent() ([]byte, error) {
	l, err := r.lock()
	if err != nil {
		return nil, err
	}
	var data bytes.Buffer
	if err := r.unpack(l.members()[:1], func(m member, from io.Reader) error { return m.copy(&data, from) }); err != nil {
		return nil, err
	}
	return data.Bytes(), nil
}

// Install makes the release's bundle the one that [Open] returns, with the firmware
// of every platform. It builds nothing and needs no network, so it works on any
// system. o.Agent must be the release's. o.Kernel, o.Platform and o.Lock are ignored.
func (r *Release) Install(ctx context.Context, o Options) (*Bundle, error) {
	o.Kernel, o.Lock = r.Kernel, ""
	s, err := newStore(o)
	if err != nil {
		return nil, err
	}
	return s.installRelease(ctx, r)
}

func (r *Release) lock() (lock, error) {
	data, err := r.folder.Read(r.guest.Lock)
	if err != nil {
		return lock{}, err
	}
	return parseLock(data)
}

func (s *store) installRelease(ctx context.Context, r *Release) (_ *Bundle, err error) {
	defer func() { err = s.withCure(err) }()
	want, err := r.lock()
	if err != nil {
		return nil, err
	}
	agent, err := readAgent(s.Agent)
	if err != nil {
		return nil, err
	}
	if want.Recipe != s.recipe.id() || want.Agent != agent.Blob {
		return nil, fmt.Errorf("release %s is for another Cloister, or another guest agent than %s: install the program from that release", r.Version, s.Agent)
	}
	if err := s.CheckAgent(agent.SHA256); err != nil {
		return nil, err
	}
	b, release, err := s.newBuilder(ctx)
	if err != nil {
		return nil, err
	}
	defer release()
	if err := b.adopt(ctx, r, want); err != nil {
		return nil, err
	}
	bundle, err := b.addAgent(want.debianPart(), agent, &want)
	if err != nil {
		return nil, err
	}
	if err := s.writeNote(Chosen, want); err != nil {
		return nil, err
	}
	bundle.Source = s.sourceOf(want, want)
	s.expire(bundle)
	return bundle, nil
}

// adopt puts the Debian part and the platforms' firmware in the cache.
func (b *builder) adopt(ctx context.Context, r *Release, want lock) error {
	work, err := atomicfile.MkdirTemp(b.Dir)
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(work) }()
	b.Progress("Unpacking the release", 0, 0)
	err = r.unpack(want.members(), func(m member, from io.Reader) error {
		if m.name == agentName || ctx.Err() != nil {
			return context.Cause(ctx)
		}
		f, err := atomicfile.Create(work, 0o644)
		if err != nil {
			return err
		}
		defer f.Discard()
		if err := m.copy(f, from); err != nil {
			return err
		} else if strings.HasPrefix(m.name, ovmfPrefix) {
			return f.Commit(filepath.Join(b.outer().Dir, m.name))
		}
		return f.Commit(filepath.Join(work, m.name))
	})
	if err != nil {
		return err
	}
	if _, err := put(work, recordName, want.debianPart().encode()); err != nil {
		return err
	}
	return publish(work, b.debianDir(want))
}

// unpack reads the first members of the archive. The names in it are never used.
func (r *Release) unpack(members []member, each func(member, io.Reader) error) error {
	path, err := r.folder.Path(r.guest.Archive)
	if err != nil {
		return err
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	z, err := zstd.NewReader(f, zstd.WithDecoderMaxWindow(128<<20))
	if err != nil {
		return err
	}
	defer z.Close()
	entries := tar.NewReader(z)
	for _, m := range members {
		if _, err = entries.Next(); err == nil {
			err = each(m, entries)
		}
		if err != nil {
			return fmt.Errorf("%s in %s: %w", m.name, path, err)
		}
	}
	return nil
}

// copy fails unless from held m.
func (m member) copy(to io.Writer, from io.Reader) error {
	h := sha256.New()
	if _, err := io.Copy(io.MultiWriter(to, h), io.LimitReader(from, m.Size+1)); err != nil {
		return err
	}
	if got := hex.EncodeToString(h.Sum(nil)); got != m.SHA256 {
		return fmt.Errorf("%w: it is not the file in the lock file: expected SHA-256 %.64q, actual %q", ErrReleaseRefused, m.SHA256, got)
	}
	return nil
}
