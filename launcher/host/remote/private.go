package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

// privateIdle is how long a private runner stays with no VM and no request.
const privateIdle = 3 * time.Second

// A Private runner keeps one user's VMs on that user's machine, in a background
// process which exits once it has none. It listens on a Unix socket, reads files in
// place, and has no quotas. Its client needs a token and pins its key, as any does.
// If it has holders and is killed, the next request starts it again.
type Private struct {
	// Home may hold several, one for each Name, which is 16 hex digits.
	Home Home
	Name string
}

func (p Private) path(extension string) string { return p.Home.path(p.Name + extension) }

func (p Private) holders() holderDir { return holderDir(p.path(".vms")) }

func (p Private) check() error {
	if !idPattern().MatchString(p.Name) {
		return fmt.Errorf("%q is not the name of a private runner", p.Name)
	}
	return nil
}

func (s *Server) private() bool { return s.store == nil }

// Serve returns when ctx ends, or the runner has had nothing to do for a moment.
func (p Private) Serve(ctx context.Context, options Options) error {
	if err := p.check(); err != nil {
		return err
	}
	s, err := p.Home.newServer(options)
	if err != nil {
		return err
	}
	// The one before may be on its way out. If it stays, it serves the client.
	unlock, err := tryLock(ctx, p.path(".lock"), 3*farewell)
	if err != nil {
		return fmt.Errorf("another process is this runner: %w", err)
	}
	defer unlock()
	s.holders = p.holders()
	if err := s.holders.prepare(); err != nil {
		return err
	}
	defer func() {
		if left, err := s.holders.list(); err == nil && len(left) == 0 {
			_ = os.RemoveAll(string(s.holders))
		}
	}()
	_ = os.Remove(p.path(".sock")) // left by one that was killed
	listener, err := listenUnix(p.path(".sock"))
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(p.path(".sock")) }()
	return s.Serve(ctx, listener, nil)
}

// Connect returns a client. Whenever that has a VM to launch and nothing answers, it
// starts what command returns, which must call Serve. command may be nil.
func (p Private) Connect(ctx context.Context, command func() *exec.Cmd) (*Client, error) {
	if err := p.check(); err != nil {
		return nil, err
	}
	if err := p.Home.Init(ctx, ""); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	config, err := ReadConfig(p.Home.ConfigPath())
	if err != nil {
		return nil, err
	}
	config.URL = "private-runner"
	c, err := Connect(config)
	if err != nil {
		return nil, err
	}
	c.transport.Proxy = nil
	c.transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) { return p.reach(ctx) }
	c.name, c.private, c.losses = "the private runner", true, p.Home.losses()
	if command != nil {
		c.start = func(ctx context.Context) error { return p.start(ctx, command(), os.O_TRUNC) }
	}
	return c, nil
}

// errAbsent is final, since a private runner that has a VM is started again.
var errAbsent = refuse(codeNotFound, "the private runner has exited, and its VMs have ended")

func (p Private) dial(ctx context.Context) (net.Conn, error) {
	conn, err := atSocket(p.path(".sock"), func(name string) (net.Conn, error) { return new(net.Dialer).DialContext(ctx, "unix", name) })
	if nobodyListens(err) {
		return nil, errAbsent
	}
	return conn, err
}

// reach is dial, but has a runner that is absent started by one of its holders. They
// have its settings and its program, which the client may not.
func (p Private) reach(ctx context.Context) (net.Conn, error) {
	conn, absent := p.dial(ctx)
	if !errors.Is(absent, errAbsent) {
		return conn, absent
	}
	all, failed := p.holders().list()
	for _, path := range all {
		if _, err := os.Stat(path.record()); err != nil {
			continue // it was not kept
		}
		switch _, err := path.ask(requestTimeout, holderRequest{Operation: opRevive}); {
		case err == nil:
			return p.dial(ctx)
		case nobodyListens(err):
			p.forget(path)
		default:
			failed = fmt.Errorf("start it again: %w", err)
		}
	}
	return nil, cmp.Or(failed, absent)
}

// forget removes the files of a holder that has ended. A private runner keeps no books, so
// only the cause is still needed.
func (p Private) forget(path holderPath) {
	if r, err := path.read(); err == nil {
		guest := newHeldVM(path, r.Booted)
		guest.ended(r.End)
		_ = p.Home.losses().note(r.VM, guest, guest.ending()) // or else its owner hears only that it has ended
	}
	_, _ = os.Remove(path.socket()), os.Remove(path.record())
}

// Revive starts cmd, which must call Serve, unless the runner answers.
func (p Private) Revive(ctx context.Context, cmd *exec.Cmd) error {
	if conn, err := p.dial(ctx); err == nil {
		return conn.Close()
	}
	return p.start(ctx, cmd, 0) // the log may say why the one before ended
}

func (p Private) start(ctx context.Context, cmd *exec.Cmd, logFlag int) error {
	if err := detach(cmd); err != nil {
		return err
	}
	log, err := os.OpenFile(p.path(".log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND|logFlag, 0o600)
	if err != nil {
		return err
	}
	cmd.Dir, cmd.Stderr = string(filepath.Separator), log
	if err := errors.Join(cmd.Start(), log.Close()); err != nil {
		return fmt.Errorf("start the private runner: %w", err)
	}
	exited := make(chan error, 1)
	go func() { exited <- cmd.Wait() }()
	ctx, cancel := context.WithTimeoutCause(ctx, requestTimeout, fmt.Errorf("the private runner does not answer: see %s", log.Name()))
	defer cancel()
	for {
		if conn, err := p.dial(ctx); err == nil {
			return conn.Close()
		}
		select {
		case <-exited:
			said, _ := os.ReadFile(log.Name())
			return fmt.Errorf("the private runner did not start: %.2000s", strings.TrimSpace(string(said)))
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(5 * time.Millisecond):
		}
	}
}
