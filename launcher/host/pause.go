package host

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// A State says whether a VM's processors run.
type State string

// The states.
const (
	Running State = "running"
	// Standby ends as soon as anything is sent to the guest.
	Standby State = "standby"
	// Paused ends only with Resume.
	Paused State = "paused"
	// Finished is Running, once the agent has said that only results are left to collect.
	Finished State = "finished"
)

// A Pauser is a VM whose processors can be stopped. Its memory stays where it is,
// and its clock goes on.
type Pauser interface {
	// Pause and Resume may be repeated. In between, Dial fails with ErrPaused, and
	// the connections that exist wait.
	Pause(ctx context.Context) error
	Resume(ctx context.Context) error
	// StandBy stops a sandbox whenever it has been idle for after, which is at least
	// MinStandby. Only its agent can call it idle.
	StandBy(ctx context.Context, after time.Duration) error
	State(ctx context.Context) (State, error)
}

// MinStandby is the shortest time that a sandbox can be idle for.
const MinStandby = time.Second

// ErrPaused means that a VM takes nothing until it is resumed.
var ErrPaused = errors.New("the sandbox is paused")

// A switchedLink is a guest's link, and the switch of its processors. Whatever is
// sent to the guest passes here, so nothing can wait for one that is on standby.
type switchedLink struct {
	net.Conn
	suspend func(stopped bool) error
	// agent delivers the stream of wire.ServiceIdle.
	agent chan net.Conn
	// These say which of its other services the agent has called.
	finished, diskFailed atomic.Bool

	mu             sync.Mutex // guards the rest
	state          State
	sent, received int64
	after          time.Duration
}

func newSwitchedLink(link net.Conn, suspend func(bool) error) *switchedLink {
	return &switchedLink{Conn: link, suspend: suspend, agent: make(chan net.Conn), state: Running}
}

func (l *switchedLink) Read(p []byte) (int, error) {
	n, err := l.Conn.Read(p)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.received += int64(n)
	return n, err
}

func (l *switchedLink) Write(p []byte) (int, error) {
	var err error
	l.mu.Lock()
	if l.sent += int64(len(p)); l.state == Standby {
		err = l.enter(Running)
	}
	if l.mu.Unlock(); err != nil {
		return 0, err
	}
	return l.Conn.Write(p)
}

// enter needs the lock.
func (l *switchedLink) enter(state State) error {
	err := l.suspend(state != Running)
	if err == nil {
		l.state = state
	}
	return err
}

func (l *switchedLink) set(state State) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.enter(state)
}

func (l *switchedLink) now() (state State, moved int64, after time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.state, l.sent + l.received, l.after
}

// questionBytes is what the link carries for one question and its answer: each is
// a byte in a yamux frame.
const questionBytes = 2 * (12 + 1)

// watch asks the agent twice in each period in which the link carries nothing else,
// and the guest stands by if the second answer is that it was idle since the first.
func (l *switchedLink) watch(gone <-chan struct{}) {
	var agent net.Conn
	select {
	case agent = <-l.agent:
	case <-gone:
		return
	}
	_, seen, after := l.now()
	for asked := false; ; {
		select {
		case <-time.After(after / 2):
		case <-gone:
			return
		}
		var state State
		var moved int64
		if state, moved, after = l.now(); state != Running || moved != seen {
			seen, asked = moved, false
			continue
		}
		idle, err := askIdle(agent)
		if err != nil {
			return
		}
		l.mu.Lock()
		if seen += questionBytes; asked && idle && l.state == Running && l.sent+l.received == seen {
			_ = l.enter(Standby) // or else it runs on
		}
		l.mu.Unlock()
		asked = true
	}
}

func askIdle(agent net.Conn) (bool, error) {
	var b [1]byte
	if _, err := agent.Write(b[:]); err != nil {
		return false, err
	}
	_, err := io.ReadFull(agent, b[:])
	return b[0] == 1, err
}

// serveIdle holds the agent's stream until ctx ends.
func (l *switchedLink) serveIdle(ctx context.Context, agent net.Conn) {
	_ = agent.SetDeadline(time.Time{})
	select {
	case l.agent <- agent:
		<-ctx.Done()
	case <-ctx.Done():
	}
}

func (v *localVM) Pause(context.Context) error { return v.link.set(Paused) }

func (v *localVM) Resume(context.Context) error { return v.link.set(Running) }

func (v *localVM) State(context.Context) (State, error) {
	state, _, _ := v.link.now()
	if state == Running && v.link.finished.Load() {
		state = Finished
	}
	return state, nil
}

func (v *localVM) StandBy(_ context.Context, after time.Duration) error {
	if after < MinStandby {
		return fmt.Errorf("the time until standby must be at least %v", MinStandby)
	}
	v.link.mu.Lock()
	defer v.link.mu.Unlock()
	if v.link.after == 0 {
		go v.link.watch(v.Done())
	}
	v.link.after = after
	return nil
}
