package remote

import (
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"sync"
	"time"

	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/launcher/host/internal/jail"
)

// expiryLead lets a server end a VM before its holder does, and so tell its clients why.
const expiryLead = time.Second

// A holder has one VM, with its link, its simulator and its gateway, so that none of
// them ends with the server.
type holder struct {
	path   holderPath
	revive func(context.Context) error
	guest  host.VM
	egress host.EgressSwitch
	// ctx ends with an *ending. last is set before ended is closed, and freed is closed
	// when the host has the VM's memory back.
	ctx          context.Context
	end          context.CancelCauseFunc
	ended, freed chan struct{}
	last         heldEnd
	reviving     sync.Mutex

	mu      sync.Mutex // guards the rest
	servers int
	record  *keptRecord // nil until the VM is kept
	expiry  *time.Timer
}

// Hold is the work of a process that [Options.Holder] describes, and path is its last
// argument. It launches one VM with runner, and returns when that is gone. The VM ends
// with ctx, and with its server unless it is kept. revive is nil unless that server is
// a [Private] runner, and then calls [Private.Revive].
func Hold(ctx context.Context, runner host.Runner, path string, revive func(context.Context) error) error {
	inherited := os.NewFile(3, "listener")
	listener, err := net.FileListener(inherited)
	if err != nil {
		return fmt.Errorf("only a runner can start this, as it passes a socket: %w", err)
	}
	if err := inherited.Close(); err != nil {
		return err
	}
	// The short name stays true if the runner's folder is moved.
	_, err = atSocket(path, func(short string) (none, error) {
		h := &holder{path: holderPath(short), revive: revive, ended: make(chan struct{}), freed: make(chan struct{})}
		h.ctx, h.end = context.WithCancelCause(context.WithoutCancel(ctx))
		defer context.AfterFunc(ctx, func() { h.end(errStopped) })()
		defer func() { _ = os.Remove(h.path.socket()) }() // or else the next server does
		return none{}, h.run(runner, listener)
	})
	return err
}

func (h *holder) run(runner host.Runner, listener net.Listener) error {
	first, err := listener.Accept()
	if err != nil {
		return err
	}
	in, err := h.receive(first)
	if err != nil {
		return err
	} else if in.Operation != opLaunch || in.Spec == nil {
		return errors.New("the first request is not a launch")
	}
	h.servers, in.Spec.EgressSwitch = 1, &h.egress
	go h.awaitServer(first)
	if h.guest, err = runner.Launch(h.ctx, *in.Spec); err != nil {
		return sendMessage(first, holderAnswer{Refusal: asRefusal(err)})
	}
	// A server that is gone is noticed by awaitServer.
	_ = sendMessage(first, holderAnswer{Booted: bootFacts{h.guest.VMM(), h.guest.Accel(), host.Restored(h.guest)}})

	// What the guest has said is delivered before this process exits.
	var calls sync.WaitGroup
	defer calls.Wait()
	calls.Go(func() { h.accept(listener, &calls) })
	defer func() { _ = listener.Close() }()
	h.awaitEnd()
	err = h.destroy()
	_ = sendMessage(first, holderAnswer{End: &h.last}) // the record tells a later server
	<-host.Gone(h.guest)
	close(h.freed)
	_ = first.Close()
	return err
}

func (h *holder) receive(conn net.Conn) (holderRequest, error) {
	_ = conn.SetReadDeadline(time.Now().Add(requestTimeout))
	in, err := receiveMessage[holderRequest](conn)
	if err != nil {
		return in, err
	}
	secret, err := h.path.secret()
	if err != nil || subtle.ConstantTimeCompare([]byte(secret), []byte(in.Secret)) != 1 {
		return in, errors.Join(refuse(codeUnauthenticated, "the VM's holder does not accept the secret"), err)
	}
	return in, conn.SetReadDeadline(time.Time{})
}

// awaitServer returns when a server has hung up, as it does however it ends.
func (h *holder) awaitServer(conn net.Conn) {
	_, _ = io.Copy(io.Discard, conn)
	h.countServers(-1)
}

func (h *holder) countServers(change int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.servers += change
	h.egress.Set(h.servers > 0)
	// A VM is not to be lost over its cgroup. The next launch tries again, and reports a failure.
	switch {
	case h.record == nil:
		h.end(errStopped)
	case h.servers > 0:
		_ = jail.RestoreLimits()
	case h.revive == nil && h.ctx.Err() == nil:
		_ = jail.SuspendLimits()
	}
}

func (h *holder) awaitEnd() {
	for tick := time.Tick(time.Second); h.ctx.Err() == nil; {
		select {
		case <-h.ctx.Done():
		case <-halted(h.guest):
			h.end(errHalted)
		case <-tick:
			// Nobody could reach the VM again.
			if _, err := os.Stat(h.path.socket()); errors.Is(err, fs.ErrNotExist) {
				h.end(errStopped)
			}
		}
	}
}

func (h *holder) destroy() error {
	defer close(h.ended)
	why, _ := errors.AsType[*ending](context.Cause(h.ctx))
	h.last = heldEnd{Reason: why.word, Usage: usageOf(context.Background(), h.guest)}
	if stop := host.Stopped(h.guest); stop != nil && why == errHalted {
		h.last.Failure = stop.Reason
	}
	h.guest.Destroy()
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.record == nil {
		return nil
	}
	h.record.End = &h.last
	return writeJSON(h.path.record(), h.record)
}

func (h *holder) accept(listener net.Listener, calls *sync.WaitGroup) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(50 * time.Millisecond) // for lack of files or memory
			continue
		}
		calls.Go(func() {
			defer func() { _ = conn.Close() }()
			if err := h.answer(conn); err != nil {
				_ = sendMessage(conn, holderAnswer{Refusal: asRefusal(err)}) // unless the server is gone
			}
		})
	}
}

func (h *holder) answer(conn net.Conn) error {
	in, err := h.receive(conn)
	if err != nil {
		return err
	}
	var out holderAnswer
	switch in.Operation {
	case opAttach:
		h.countServers(+1)
		left := make(chan struct{})
		go func() { h.awaitServer(conn); close(left) }()
		select {
		case <-h.ended:
			_ = sendMessage(conn, holderAnswer{End: &h.last})
			<-h.freed
		case <-left:
		}
		return nil
	case opDial:
		return h.relay(conn)
	case opStatus:
		out.State, out.Usage = stateOf(h.ctx, h.guest), usageOf(h.ctx, h.guest)
		select {
		case <-halted(h.guest):
			out.Ending = true
		default:
			out.Ending = h.ctx.Err() != nil
		}
	case opOutput:
		out.Output = host.Output(h.ctx, h.guest)
	case opState:
		err = in.State.apply(h.ctx, h.guest)
	case opKeep:
		err = h.keep(in.Record)
	case opRevive:
		err = h.reviveOnce()
	case opEnd:
		h.end(errStopped)
		<-h.ended
		out.End = &h.last
	default:
		err = refuse(codeInvalid, "the VM's holder is of an earlier release, and cannot do %.32q", in.Operation)
	}
	if err != nil {
		return err
	}
	return sendMessage(conn, out)
}

// reviveOnce has clients that come together take turns, so that they start one runner.
func (h *holder) reviveOnce() error {
	if h.revive == nil {
		return refuse(codeInvalid, "only its operator starts this VM's runner")
	}
	h.reviving.Lock()
	defer h.reviving.Unlock()
	return h.revive(context.WithoutCancel(h.ctx))
}

func (h *holder) keep(r *keptRecord) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if r == nil || h.ctx.Err() != nil {
		return errNoVM
	}
	r.Version = holderVersion
	if err := writeJSON(h.path.record(), r); err != nil {
		return fmt.Errorf("record the VM as kept: %w", err)
	}
	if h.expiry != nil {
		h.expiry.Stop()
	}
	h.record, h.expiry = r, time.AfterFunc(time.Until(r.Expires.Add(expiryLead)), func() { h.end(errExpired) })
	return nil
}

// relay joins a connection of the server's to a new one to the agent.
func (h *holder) relay(server net.Conn) error {
	if stateOf(h.ctx, h.guest) == host.Paused {
		return host.ErrPaused
	}
	// The answer comes first, since a guest with many clients keeps Dial waiting.
	_ = sendMessage(server, holderAnswer{}) // a server that is gone is noticed below
	guest, err := h.guest.Dial()
	if err != nil {
		return nil //nolint:nilerr // the server sees the connection end, and asks why
	}
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		if _, err := io.Copy(guest, struct{ io.Reader }{server}); err != nil {
			_, _ = io.Copy(io.Discard, server)
		}
		_ = guest.Close() // yamux closes only this direction
	}()
	if _, err := io.CopyBuffer(struct{ io.Writer }{server}, guest, make([]byte, 64<<10)); err != nil {
		// If the server has hung up, a guest that takes nothing more must still see the end,
		// and be able to finish what it was writing.
		_ = guest.SetWriteDeadline(time.Now().Add(farewell))
		_, _ = io.Copy(io.Discard, guest)
	}
	_ = server.Close()
	_ = guest.SetWriteDeadline(time.Now())
	<-sent
	return nil
}

// asRefusal keeps the errors that a server tells apart.
func asRefusal(err error) *refusal {
	if refused, ok := errors.AsType[*refusal](err); ok {
		return refused
	} else if errors.Is(err, host.ErrDiedBooting) {
		return refuse(codeDied, "%v", err)
	} else if errors.Is(err, host.ErrPaused) {
		return errPaused
	}
	return refuse(codeFailed, "%v", err)
}

// halted returns a channel that is closed when guest has stopped, or nil if it cannot tell.
func halted(guest host.VM) <-chan struct{} {
	if watched, ok := guest.(interface{ Done() <-chan struct{} }); ok {
		return watched.Done()
	}
	return nil
}
