package host

import (
	"context"
	"errors"
	"net"

	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// A StopError ends the connections to a guest that has stopped by itself, or whose VMM has.
// Its Reason is only the host's word.
type StopError struct{ Reason string }

func (e *StopError) Error() string { return e.Reason }

// Stopped returns nil unless vm has stopped by a failure. A VM says so
// with the methods Done and Failure.
func Stopped(vm VM) *StopError {
	watched, ok := vm.(interface {
		Done() <-chan struct{}
		Failure() error
	})
	if !ok {
		return nil
	}
	select {
	case <-watched.Done():
		if err := watched.Failure(); err != nil {
			return &StopError{err.Error()}
		}
	default:
	}
	return nil
}

// Output returns the last that vm's VMM has printed, without registers. A VM gives
// that with a method of the same name.
func Output(ctx context.Context, vm VM) string {
	if v, ok := vm.(interface{ Output(context.Context) string }); ok {
		return v.Output(ctx)
	}
	return ""
}

// Gone is closed, after Destroy, when the host has got back all that vm held. That can
// take minutes. A VM says so with a method of the same name.
func Gone(vm VM) <-chan struct{} {
	if v, ok := vm.(interface{ Gone() <-chan struct{} }); ok {
		return v.Gone()
	}
	already := make(chan struct{})
	close(already)
	return already
}

// whyStopped explains a link that has ended, and is never nil.
func whyStopped(machine vmm.Machine) error {
	if err := machine.Failure(); err != nil {
		return err
	}
	select {
	case <-machine.Done():
		return machine.WithOutput(vmm.GuestStop("the guest restarted, as it does when its kernel or its agent fails"))
	default:
		return machine.WithOutput(vmm.GuestStop("the link to the guest ended, and its VMM ran on"))
	}
}

// Done is closed when the guest has stopped.
func (v *localVM) Done() <-chan struct{} { return v.mux.CloseChan() }

// Failure tells, after Done, why the guest stopped. It is nil if the agent meant to
// stop, or Destroy came first.
func (v *localVM) Failure() error {
	v.explained.Do(func() {
		_ = v.mux.Close() // it returns when the link is no longer used
		switch {
		case v.guard.leaving.Load():
		case v.link.diskFailed.Load():
			v.failure = errors.New("the guest stopped because its scratch disk failed: the host's disk is full, or did not keep what was written")
		case v.guard.ended.Load():
			v.failure = whyStopped(v.machine)
		default: // the agent's end, which follows, would hide this
			v.failure = errors.New("the guest sent what its link does not allow, so the host closed that")
		}
	})
	return v.failure
}

func (v *localVM) Output(context.Context) string { return v.machine.Output() }

func (v *localVM) Gone() <-chan struct{} { return v.machine.Done() }

func (v *localVM) explain(err error) error {
	if err == nil {
		return nil
	} else if stop := Stopped(v); stop != nil {
		return stop
	}
	return err
}

// An explainedConn says why its guest has stopped, in place of io.EOF.
type explainedConn struct {
	net.Conn
	vm *localVM
}

func (c explainedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	return n, c.vm.explain(err)
}

func (c explainedConn) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	return n, c.vm.explain(err)
}
