//go:build linux && amd64

package guest

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/cloister/cloister/attest/activity"
	"github.com/cloister/cloister/guest/internal/confine"
	"github.com/cloister/cloister/guest/wire"
)

// command returns a session for one command, whose manifest is the sandbox's as
// that command narrows it.
func (b *sandbox) command(conn *wire.Conn, e wire.Exec) (*session, confine.Spec) {
	m, spec := *b.first.manifest, b.spec
	m.Interactive, m.Terminal = e.Stdin || e.Terminal, e.Terminal
	if most := m.Limits.TimeoutMS; e.TimeoutMS > 0 {
		m.Limits.TimeoutMS = min(e.TimeoutMS, cmp.Or(most, e.TimeoutMS))
	}
	spec.Args, spec.Stdin, spec.Terminal, spec.Size = e.Args, m.Interactive, e.Terminal, e.Size
	if spec.Dir = e.Dir; !path.IsAbs(e.Dir) {
		spec.Dir = path.Join(b.spec.Dir, e.Dir)
	}
	spec.Env = slices.Clone(spec.Env)
	if e.Terminal && !slices.ContainsFunc(spec.Env, func(pair []byte) bool { return bytes.HasPrefix(pair, []byte("TERM=")) }) {
		spec.Env = append(spec.Env, []byte("TERM=xterm"))
	}
	for _, pair := range e.Env {
		name := pair[:bytes.IndexByte(pair, '=')+1]
		spec.Env = append(slices.DeleteFunc(spec.Env, func(old []byte) bool { return bytes.HasPrefix(old, name) }), pair)
	}
	return &session{agent: b.first.agent, conn: conn, manifest: &m, whole: b.first}, spec
}

func (b *sandbox) exec(conn *wire.Conn, e wire.Exec) error {
	if len(e.Args) == 0 {
		return errors.New("no command was given")
	}
	if e.Entrypoint = e.Entrypoint && !b.first.manifest.HasCommand(); e.Entrypoint {
		e.Args = slices.Concat(b.spec.Args[:len(b.spec.Args)-1], e.Args) // the last stands for no command
	}
	done := commandStep(e)
	amend, err := b.record("exec", done)
	if err != nil {
		return err
	}
	defer amend()
	before := b.first.activity.Log()
	s, spec := b.command(conn, e)
	s.alone = e.Entrypoint
	exit, err := s.execute(spec, func(spec confine.Spec, timeout time.Duration) (*confine.Process, error) {
		defer b.takeStill(e.Entrypoint)() // so that a copy which the receipt lists before it is whole
		return b.box.Start(spec, timeout)
	})
	b.first.books.signals.Add(s.books.signals.Load())
	if b.expired.Load() && exit.Outcome == wire.Signaled {
		exit.Outcome, exit.Code = wire.Expired, 0
	} else if exit.Outcome == wire.Signaled && b.finished.Load() {
		exit.Detail = "its sandbox was ended, to collect the results"
	}
	if s.manifest.Interactive {
		done.Stdin = s.stdin.digest()
	}
	if err := errors.Join(err, b.gather(s, exit, done)); err != nil {
		return err
	}
	if e.Entrypoint {
		b.ran.Store(new(exit))
	}
	if s.sealed() {
		return conn.Send(new(b.first.told(exit)))
	}
	exit.Activity.Denials = slices.DeleteFunc(b.first.activity.Log().Denials, func(d activity.Denial) bool { return slices.Contains(before.Denials, d) })
	return conn.Send(&exit)
}

// startMain starts the manifest's own command, for whose end nobody waits.
func (b *sandbox) startMain() error {
	done := commandStep(wire.Exec{Args: b.spec.Args})
	amend, err := b.record("main", done)
	if err != nil {
		return err
	}
	s, spec := b.command(wire.NewConn(struct {
		io.Reader
		io.Writer
	}{strings.NewReader(""), io.Discard}), wire.Exec{Args: b.spec.Args})
	launch := b.first.orFail(b.box.Start)
	if s.manifest.Restores() {
		launch = b.box.Start // its files must stay within reach
	}
	p, err := s.start(spec, launch)
	if err != nil {
		return err
	}
	var stderr lastBytes
	p.Stderr = io.TeeReader(p.Stderr, &stderr)
	young, grown := context.WithTimeout(context.Background(), firstMoment)
	b.mainYoung = young.Done()
	b.running.Go(func() {
		defer grown()
		exit, err := s.drain(p, s.conn)
		if err == nil && (exit.Outcome != wire.Exited || exit.Code != 0) && !b.finished.Load() && !b.first.hidesOutcome() {
			failed := wire.Exit{Outcome: exit.Outcome, Code: exit.Code, Detail: cmp.Or(exit.Detail, string(stderr))}
			b.mainFailed.Store(new(b.first.told(failed)))
		}
		_ = b.gather(s, exit, done)
		amend()
	})
	return nil
}

// firstMoment is how long a sandbox's command is watched before the sandbox is kept, so
// that whoever started it hears of one that fails at once.
const firstMoment = 250 * time.Millisecond

// lastBytes keeps the end of what is written to it.
type lastBytes []byte

func (l *lastBytes) Write(p []byte) (int, error) {
	const most = 500
	*l = append(*l, p[max(0, len(p)-most):]...)
	*l = (*l)[max(0, len(*l)-most):]
	return len(p), nil
}

// gather notes how a command ended, and adds its output to what will be sealed.
func (b *sandbox) gather(s *session, exit wire.Exit, done *step) error {
	if s.stdout == nil || s.stderr == nil {
		return nil
	}
	done.Outcome, done.Code, done.CPUMicros = exit.Outcome, exit.Code, exit.CPUMicros
	done.Stdout, done.Stderr = s.stdout.digest(), s.stderr.digest()
	if s.stdout.kept == nil {
		return nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return errors.Join(
		b.first.stdout.pump(s.stdout.content(), nil), s.stdout.kept.Close(),
		b.first.stderr.pump(s.stderr.content(), nil), s.stderr.kept.Close())
}
