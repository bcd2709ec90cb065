package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/cloister/cloister/launcher/host"
)

// holderPatience bounds a request that a holder answers at once.
const holderPatience = 10 * time.Second

var (
	errHolderLost    = &ending{"lost", "the process that held the VM was killed, or the runner's machine failed"}
	errHolderStopped = &ending{errStopped.word, "the runner's operator ended the VM, or shut its machine down"}
)

// A heldVM is a server's handle of a VM that a holder has.
type heldVM struct {
	path   holderPath
	booted bootFacts
	// attached is the connection that tells the holder that it has a server.
	attached net.Conn
	// last is set before done is closed.
	done, gone chan struct{}
	last       heldEnd

	mu   sync.Mutex // guards used
	used host.Usage
}

var (
	_ host.Pauser = (*heldVM)(nil)
	_ host.Meter  = (*heldVM)(nil)
)

func newHeldVM(path holderPath, booted bootFacts) *heldVM {
	return &heldVM{path: path, booted: booted, done: make(chan struct{}), gone: make(chan struct{})}
}

// launchHeld starts cmd as the holder at path, and has it launch spec.
func launchHeld(ctx context.Context, cmd *exec.Cmd, path holderPath, spec host.Spec, log *slog.Logger) (host.VM, error) {
	var said strings.Builder // a holder speaks only as it fails
	cmd.Stderr, cmd.WaitDelay = &said, farewell
	conn, err := startHolder(cmd, path, spec)
	if err != nil {
		_ = os.Remove(path.socket())
		return nil, fmt.Errorf("start the VM's holder: %w", err)
	}
	exited := make(chan struct{})
	go func() {
		defer close(exited)
		if err := cmd.Wait(); err != nil {
			log.Error("holder failed", "pid", cmd.Process.Pid, "error", err.Error(), "said", fmt.Sprintf("%.4000s", &said))
		}
	}()
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	out, err := receiveAnswer(conn)
	if stop() && err == nil {
		v := newHeldVM(path, out.Booted)
		v.attached = conn
		go v.watch()
		return v, nil
	}
	_ = conn.Close()
	<-exited
	_ = os.Remove(path.socket()) // if it was killed
	if ctx.Err() == nil && out.Refusal == nil {
		err = fmt.Errorf("the VM's holder ended during the boot (%v): the runner's log may say why", cmd.ProcessState)
	}
	return nil, cmp.Or(context.Cause(ctx), err)
}

// startHolder makes the socket and the first connection itself, so that nothing has to
// wait for the holder, and the holder cannot miss the end of this process.
func startHolder(cmd *exec.Cmd, path holderPath, spec host.Spec) (net.Conn, error) {
	if err := detach(cmd); err != nil {
		return nil, err
	}
	listener, err := listenUnix(path.socket())
	if err != nil {
		return nil, err
	}
	defer func() { _ = listener.Close() }()
	inherited, err := listener.File()
	if err != nil {
		return nil, err
	}
	defer func() { _ = inherited.Close() }()
	conn, err := dialUnix(path.socket())
	if err != nil {
		return nil, err
	}
	cmd.Args, cmd.ExtraFiles[0] = append(cmd.Args, string(path)), inherited
	if err := cmd.Start(); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	// A long request waits for the holder to read it. If it fails, so does its answer.
	go func() {
		if path.send(conn, holderRequest{Operation: opLaunch, Spec: &spec}) != nil {
			_ = conn.Close()
		}
	}()
	return conn, nil
}

func dialUnix(path string) (net.Conn, error) {
	return atSocket(path, func(name string) (net.Conn, error) { return net.Dial("unix", name) })
}

// listenUnix leaves it to the caller to remove the socket, whose short name has lapsed.
func listenUnix(path string) (*net.UnixListener, error) {
	listener, err := atSocket(path, func(name string) (*net.UnixListener, error) {
		return net.ListenUnix("unix", &net.UnixAddr{Name: name})
	})
	if err == nil {
		listener.SetUnlinkOnClose(false)
	}
	return listener, err
}

func (p holderPath) send(conn net.Conn, in holderRequest) (err error) {
	if in.Secret, err = p.secret(); err != nil {
		return err
	}
	return sendMessage(conn, in)
}

func receiveAnswer(conn net.Conn) (holderAnswer, error) {
	out, err := receiveMessage[holderAnswer](conn)
	if err == nil && out.Refusal != nil {
		err = out.Refusal
	}
	return out, err
}

// open makes a request, and returns its connection after the answer.
func (p holderPath) open(patience time.Duration, in holderRequest) (_ net.Conn, out holderAnswer, _ error) {
	conn, err := dialUnix(p.socket())
	if err != nil {
		return nil, out, err
	}
	_ = conn.SetDeadline(time.Now().Add(patience))
	if err = p.send(conn, in); err == nil {
		out, err = receiveAnswer(conn)
	}
	if err != nil {
		_ = conn.Close()
		return nil, out, err
	}
	_ = conn.SetDeadline(time.Time{})
	return conn, out, nil
}

func (p holderPath) ask(patience time.Duration, in holderRequest) (holderAnswer, error) {
	conn, out, err := p.open(patience, in)
	if err == nil {
		_ = conn.Close()
	}
	return out, err
}

// attach makes this process the server of a VM that it did not launch. It waits for
// no answer, so a holder that is slow delays no other VM. After an error the VM may still run.
func (v *heldVM) attach() error {
	conn, err := dialUnix(v.path.socket())
	if nobodyListens(err) {
		v.ended(nil)
		return nil
	} else if err != nil {
		return err
	}
	if v.attached = conn; v.path.send(conn, holderRequest{Operation: opAttach}) != nil {
		_ = conn.Close()
	}
	go v.watch()
	return nil
}

func (v *heldVM) watch() {
	out, _ := receiveAnswer(v.attached) // with no End, the holder is gone
	v.ended(out.End)
	_, _ = io.Copy(io.Discard, v.attached)
	v.leave()
	close(v.gone)
}

func (v *heldVM) ended(last *heldEnd) {
	if last == nil {
		record, _ := v.path.read() // a VM that was not kept has none
		last = cmp.Or(record.End, &heldEnd{Reason: errHolderLost.word})
	}
	v.last = *last
	v.note(last.Usage)
	close(v.done)
}

// ending is valid once Done is closed.
func (v *heldVM) ending() *ending {
	for _, why := range []*ending{errExpired, errHolderStopped, errHolderLost} {
		if why.word == v.last.Reason {
			return why
		}
	}
	return errHalted
}

// note returns the latest usage that is known, which never falls.
func (v *heldVM) note(now host.Usage) host.Usage {
	v.mu.Lock()
	defer v.mu.Unlock()
	if now != (host.Usage{}) && now.WallMillis >= v.used.WallMillis {
		v.used = now
	}
	return v.used
}

func (v *heldVM) Usage(context.Context) (host.Usage, error) {
	select {
	case <-v.done:
		return v.note(host.Usage{}), nil
	default:
		out, _ := v.path.ask(holderPatience, holderRequest{Operation: opStatus}) // a later answer has it all
		return v.note(out.Usage), nil
	}
}

func (v *heldVM) Dial() (net.Conn, error) {
	conn, _, err := v.path.open(holderPatience, holderRequest{Operation: opDial})
	if err != nil {
		return nil, v.explain(err)
	}
	return heldConn{conn, v}, nil
}

// A heldConn says why its guest has stopped, in place of io.EOF.
type heldConn struct {
	net.Conn
	vm *heldVM
}

func (c heldConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if errors.Is(err, syscall.ECONNRESET) {
		err = io.EOF // the guest left something unread
	}
	if errors.Is(err, io.EOF) {
		err = c.vm.explain(err)
	}
	return n, err
}

// explain returns why the VM has ended if it has, and otherwise err.
func (v *heldVM) explain(err error) error {
	if now, failed := v.path.ask(holderPatience, holderRequest{Operation: opStatus}); failed == nil && !now.Ending {
		return err
	}
	select {
	case <-v.done:
	case <-time.After(holderPatience):
	}
	if stop := host.Stopped(v); stop != nil {
		return stop
	}
	return err
}

func (v *heldVM) Output(context.Context) string {
	out, _ := v.path.ask(holderPatience, holderRequest{Operation: opOutput}) // Failure has the last words
	return out.Output
}

func (v *heldVM) State(context.Context) (host.State, error) {
	out, err := v.path.ask(holderPatience, holderRequest{Operation: opStatus})
	return out.State, err
}

func (v *heldVM) setState(to stateRequest) error {
	_, err := v.path.ask(holderPatience, holderRequest{Operation: opState, State: to})
	return err
}

func (v *heldVM) Pause(context.Context) error { return v.setState(stateRequest{State: host.Paused}) }

func (v *heldVM) Resume(context.Context) error { return v.setState(stateRequest{State: host.Running}) }

func (v *heldVM) StandBy(_ context.Context, after time.Duration) error {
	return v.setState(stateRequest{Standby: Duration(after)})
}

func (v *heldVM) keep(r keptRecord) error {
	r.Booted = v.booted
	_, err := v.path.ask(requestTimeout/2, holderRequest{Operation: opKeep, Record: &r})
	return err
}

func (v *heldVM) VMM() string { return v.booted.VMM }

func (v *heldVM) Accel() string { return v.booted.Accel }

func (v *heldVM) Restored() bool { return v.booted.Restored }

func (v *heldVM) Done() <-chan struct{} { return v.done }

func (v *heldVM) Failure() error {
	if <-v.done; v.last.Failure != "" {
		return errors.New(v.last.Failure)
	} else if why := v.ending(); why != errHalted {
		return why
	}
	return nil
}

func (v *heldVM) Gone() <-chan struct{} {
	if v.attached == nil {
		return v.done
	}
	return v.gone
}

// leave lets go of the VM, which ends unless it is kept.
func (v *heldVM) leave() {
	if v.attached != nil {
		_ = v.attached.Close()
	}
}

func (v *heldVM) Destroy() {
	// A holder that does not answer ends its VM once it finds its socket gone.
	if _, err := v.path.ask(requestTimeout, holderRequest{Operation: opEnd}); err != nil {
		v.leave()
	}
	_ = os.Remove(v.path.socket())
}
