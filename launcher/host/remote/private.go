package remote

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

// privateIdle is how long a private runner stays with no VM and no request.
const privateIdle = 3 * time.Second

// A Private runner keeps one user's VMs on that user's machine, in a background
// process which exits once it has none. It listens on a Unix socket, reads files in
// place, and has no quotas. Its client needs a token and pins its key, as any does.
type Private struct {
	// Home may hold several, one for each Name, which is 16 hex digits.
	Home Home
	Name string
}

func (p Private) path(extension string) string { return p.Home.path(p.Name + extension) }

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
	_ = os.Remove(p.path(".sock")) // left by one that was killed
	listener, err := atSocket(p.path(".sock"), func(name string) (*net.UnixListener, error) {
		return net.ListenUnix("unix", &net.UnixAddr{Name: name})
	})
	if err != nil {
		return err
	}
	listener.SetUnlinkOnClose(false) // its short name has lapsed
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
	c.transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) { return p.dial(ctx) }
	c.name, c.private = "the private runner", true
	if command != nil {
		c.start = func(ctx context.Context) error { return p.start(ctx, command()) }
	}
	return c, nil
}

// errAbsent is final, since a private runner's VMs end with it.
var errAbsent = refuse(codeNotFound, "the private runner has exited, and its VMs have ended")

func (p Private) dial(ctx context.Context) (net.Conn, error) {
	conn, err := atSocket(p.path(".sock"), func(name string) (net.Conn, error) { return new(net.Dialer).DialContext(ctx, "unix", name) })
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED) {
		return nil, errAbsent
	}
	return conn, err
}

func (p Private) start(ctx context.Context, cmd *exec.Cmd) error {
	if err := detach(cmd); err != nil {
		return err
	}
	log, err := os.OpenFile(p.path(".log"), os.O_WRONLY|os.O_CREATE|os.O_TRUNC|os.O_APPEND, 0o600)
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
