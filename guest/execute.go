//go:build linux && amd64

package guest

import (
	"bytes"
	"cmp"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cloister/cloister/guest/internal/confine"
	"github.com/cloister/cloister/guest/wire"
)

// A starter starts a confined process. A timeout of zero means none.
type starter func(confine.Spec, time.Duration) (*confine.Process, error)

// orFail is for a command that nobody waits for: if its program cannot be executed, the
// start itself fails. A sealed outcome is left for the account to tell.
func (s *session) orFail(launch starter) starter {
	return func(spec confine.Spec, timeout time.Duration) (*confine.Process, error) {
		p, err := launch(spec, timeout)
		if err != nil || s.sealed() || p.Began() {
			return p, err
		}
		exit, err := p.Wait()
		if err != nil {
			return nil, s.discreet(err)
		}
		return nil, &wire.Failure{Message: cmp.Or(exit.Detail, "the command did not start: "+string(exit.Outcome)), Outcome: exit.Outcome}
	}
}

// execute runs the workload until it and all its output have ended.
func (s *session) execute(spec confine.Spec, launch starter) (wire.Exit, error) {
	s.stdin, _ = newStream(wire.Stdin, false) // which only hashes, and cannot fail
	p, err := s.start(spec, launch)
	if err != nil {
		return wire.Exit{}, err
	}
	s.conn.Pulse()
	go func() {
		// A workload does not outlive its owner's connection, or a breach of the rules.
		_ = s.obey(p, p.Stdin)
		s.mu.Lock()
		defer s.mu.Unlock()
		if !s.ended { // else what it left in a sandbox's background stays
			p.Kill()
		}
	}()
	defer s.quiet()
	return s.drain(p, s.conn)
}

func (s *session) openStreams() (err error) {
	keep := s.sealed() || s.approved() || s.job.Mode == wire.Detach
	if s.stdout, err = newStream(wire.Stdout, keep); err == nil {
		s.stderr, err = newStream(wire.Stderr, keep)
	}
	return err
}

func (s *session) start(spec confine.Spec, launch starter) (*confine.Process, error) {
	if err := s.openStreams(); err != nil {
		return nil, err
	}
	p, err := launch(spec, time.Duration(s.manifest.Limits.TimeoutMS)*time.Millisecond)
	if err != nil {
		return nil, err
	}
	if err := s.conn.Send(&wire.Started{}); err != nil {
		p.Kill()
		return nil, err
	}
	return p, nil
}

// drain returns when p and its output have ended. conn is nil if that is all kept.
func (s *session) drain(p *confine.Process, conn *wire.Conn) (wire.Exit, error) {
	var pumps sync.WaitGroup
	var full atomic.Bool
	for stream, from := range map[*stream]io.Reader{s.stdout: p.Stdout, s.stderr: p.Stderr} {
		pumps.Go(func() {
			if stream.pump(cmp.Or(s.whole, s).meter(p, from), conn) != nil {
				full.Store(true)
				p.Stop(wire.OutputLimit)
			}
		})
	}
	exit, err := p.Wait()
	if s.alone {
		p.Kill()
	}
	if pumps.Wait(); full.Load() {
		exit.Outcome, exit.Code = wire.OutputLimit, 0
	}
	return exit, err
}

// controls is what an owner may do to a running workload besides feeding it.
type controls interface {
	Signal(number uint8)
	Resize(wire.Resize)
	CloseStream(wire.Type)
}

// obey carries out the owner's frames until one is not allowed or none comes.
func (s *session) obey(p controls, stdin io.WriteCloser) error {
	chunks := make(chan []byte, wire.StdinWindow)
	defer close(chunks)
	go s.feed(stdin, chunks)
	for {
		frame, err := s.conn.Next()
		if err != nil {
			return err
		}
		var signal wire.Signal
		var size wire.Resize
		var closed wire.CloseStream
		switch {
		case frame.Type == wire.Stdin && s.manifest.Interactive:
			s.stdin.add(frame.Body)
			chunks <- bytes.Clone(frame.Body)
		case s.manifest.Terminal && frame.Decode(&size) == nil:
			p.Resize(size)
		case frame.Decode(&signal) == nil:
			s.books.signals.Add(1)
			p.Signal(signal.Number)
		case frame.Decode(&closed) == nil:
			if s.stdout.kept == nil { // else the owner is not its reader
				s.books.signals.Add(1) // for the SIGPIPE that follows
				p.CloseStream(closed.Stream)
			}
		default:
			return refuse("the manifest does not allow this frame")
		}
	}
}

func (s *session) feed(stdin io.WriteCloser, chunks <-chan []byte) {
	for chunk := range chunks {
		// A workload need not read its input, so a failed write is no fault.
		if len(chunk) == 0 {
			_ = stdin.Close()
		} else if _, err := stdin.Write(chunk); err == nil {
			s.acknowledge()
		}
	}
}

// acknowledge sends StdinTaken, unless the run has moved on to its account.
func (s *session) acknowledge() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.ended {
		_ = s.conn.SendBytes(wire.StdinTaken, nil)
	}
}

func (s *session) quiet() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ended = true
}
