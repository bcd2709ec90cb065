//go:build linux && amd64

package guest

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"os"
	"sync"

	"github.com/cloister/cloister/guest/wire"
)

// A stream is the workload's stdout or stderr. One that must not reach the owner
// as it is written, since it is to be sealed or nobody is there, is kept on the
// workload's own disk.
type stream struct {
	frame wire.Type
	kept  *os.File // nil if it is sent at once

	mu     sync.Mutex
	hash   hash.Hash
	size   int64
	closed bool
	grown  chan struct{} // closed and replaced at each change
}

func newStream(frame wire.Type, keep bool) (s *stream, err error) {
	s = &stream{frame: frame, hash: sha256.New(), grown: make(chan struct{})}
	if keep {
		if s.kept, err = os.CreateTemp(scratchDir, "stream"); err == nil {
			err = os.Remove(s.kept.Name())
		}
	}
	return s, err
}

// pumpBuffers spares each of a sandbox's commands the clearing and collecting of its buffers.
var pumpBuffers = sync.Pool{New: func() any { return new([wire.ChunkSize]byte) }}

// pump ends when the last process that could write to from is gone. It returns
// an error only if there is no room to keep what was written.
func (s *stream) pump(from io.Reader, conn *wire.Conn) error {
	defer s.change(func() { s.closed = true })
	buf := pumpBuffers.Get().(*[wire.ChunkSize]byte)
	defer pumpBuffers.Put(buf)
	for from != nil {
		n, readErr := from.Read(buf[:])
		var err error
		if s.kept != nil {
			n, err = s.kept.Write(buf[:n])
		} else if n > 0 {
			_ = conn.SendBytes(s.frame, buf[:n]) // a workload is ended with its connection
		}
		s.add(buf[:n])
		if err != nil || readErr != nil {
			return err
		}
	}
	return nil
}

func (s *stream) add(p []byte) { s.change(func() { s.hash.Write(p); s.size += int64(len(p)) }) }

func (s *stream) change(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
	close(s.grown)
	s.grown = make(chan struct{})
}

// drop makes a kept stream that has ended an empty one.
func (s *stream) drop() { s.change(func() { s.hash.Reset(); s.size = 0 }) }

// content reads a kept stream that has ended.
func (s *stream) content() *io.SectionReader { return io.NewSectionReader(s.kept, 0, s.size) }

// digest is spelled as a file's.
func (s *stream) digest() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return fmt.Sprintf("sha256:%x", s.hash.Sum(nil))
}

// follow sends a kept stream from its start, as it grows, until it has ended.
func (s *stream) follow(ctx context.Context, conn *wire.Conn) error {
	buf := make([]byte, wire.ChunkSize)
	for sent := int64(0); ; {
		s.mu.Lock()
		left, closed, grown := s.size-sent, s.closed, s.grown
		s.mu.Unlock()
		switch {
		case left > 0:
			n, err := s.kept.ReadAt(buf[:min(left, wire.ChunkSize)], sent)
			if err := errors.Join(err, conn.SendBytes(s.frame, buf[:n])); err != nil {
				return err
			}
			sent += int64(n)
		case closed:
			return nil
		default:
			select {
			case <-grown:
			case <-ctx.Done():
				return ctx.Err()
			}
		}
	}
}

// sendStreams follows both kept streams.
func (s *session) sendStreams(ctx context.Context) error {
	stderr := make(chan error, 1)
	go func() { stderr <- s.stderr.follow(ctx, s.conn) }()
	return errors.Join(s.stdout.follow(ctx, s.conn), <-stderr)
}
