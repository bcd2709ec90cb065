//go:build linux && amd64

package guest

import (
	"bytes"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cloister/cloister/guest/confine"
	"github.com/cloister/cloister/guest/wire"
)

// execute runs the workload until it and all its output have ended.
func (s *session) execute(spec confine.Spec) (wire.Exit, error) {
	keep := len(s.manifest.Recipients) > 0
	var err error
	if s.stdout, err = newStream(wire.Stdout, keep); err != nil {
		return wire.Exit{}, err
	}
	if s.stderr, err = newStream(wire.Stderr, keep); err != nil {
		return wire.Exit{}, err
	}
	p, err := confine.Start(spec, time.Duration(s.manifest.Limits.TimeoutMS)*time.Millisecond)
	if err != nil {
		return wire.Exit{}, err
	}
	if err := s.conn.Send(&wire.Started{}); err != nil {
		p.Kill()
		return wire.Exit{}, err
	}
	go func() {
		// A workload does not outlive its owner's connection, or a breach of the rules.
		_ = s.obey(p, p.Stdin)
		p.Kill()
	}()
	var relays sync.WaitGroup
	var full atomic.Bool
	for stream, from := range map[*stream]io.Reader{s.stdout: p.Stdout, s.stderr: p.Stderr} {
		relays.Go(func() {
			if stream.pump(from, s.conn) != nil {
				full.Store(true)
				p.Stop(wire.OutputLimit)
			}
		})
	}
	exit, err := p.Wait()
	if relays.Wait(); full.Load() {
		exit.Outcome, exit.Code = wire.OutputLimit, 0
	}
	s.quiet()
	return exit, err
}

// controls is what an owner may do to a running workload besides feeding it.
type controls interface {
	Signal(number uint8)
	Resize(wire.Resize)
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
		switch {
		case frame.Type == wire.Stdin && s.manifest.Interactive:
			chunks <- bytes.Clone(frame.Body)
		case s.manifest.Terminal && frame.Decode(&size) == nil:
			p.Resize(size)
		case frame.Decode(&signal) == nil:
			p.Signal(signal.Number)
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
