package remote

import (
	"context"
	"net/http"
	"time"

	"github.com/cloister/cloister/launcher/host"
)

// A stateRequest has one of its fields set.
type stateRequest struct {
	State   host.State `json:"state,omitempty"`
	Standby Duration   `json:"standby,omitempty"`
}

var errPaused = refuse(codePaused, "%v", host.ErrPaused)

// ready returns the VM's guest, or why it has none.
func (v *vm) ready() (host.VM, error) {
	select {
	case <-v.booted:
		return v.guest, v.failure
	default:
		return nil, refuse(codeInvalid, "the VM has not booted yet")
	}
}

func stateOf(ctx context.Context, guest host.VM) host.State {
	if p, ok := guest.(host.Pauser); ok {
		if state, err := p.State(ctx); err == nil {
			return state
		}
	}
	return host.Running
}

// guestOf returns the guest that r names. It may be in another process, so it is not
// to be asked anything under the lock.
func (s *Server) guestOf(r *http.Request, c caller) (host.VM, error) {
	s.mu.Lock()
	v, err := c.find(r)
	s.mu.Unlock()
	if err != nil {
		return nil, err
	}
	return v.ready()
}

func (s *Server) isPaused(r *http.Request, c caller) bool {
	guest, err := s.guestOf(r, c)
	return err == nil && stateOf(r.Context(), guest) == host.Paused
}

func (s *Server) setState(r *http.Request, c caller, in stateRequest) (none, error) {
	guest, err := s.guestOf(r, c)
	if err != nil {
		return none{}, err
	}
	return none{}, in.apply(r.Context(), guest)
}

func (in stateRequest) apply(ctx context.Context, guest host.VM) error {
	switch p, ok := guest.(host.Pauser); {
	case !ok:
		return refuse(codeForbidden, "the runner cannot pause its VMs")
	case in == stateRequest{State: host.Paused}:
		return p.Pause(ctx)
	case in == stateRequest{State: host.Running}:
		return p.Resume(ctx)
	case in.State == "" && time.Duration(in.Standby) >= host.MinStandby:
		return p.StandBy(ctx, time.Duration(in.Standby))
	}
	return refuse(codeInvalid, "a VM can be paused, running, or given a time until standby of at least %v", host.MinStandby)
}

var _ host.Pauser = (*remoteVM)(nil)

func (v *remoteVM) setState(ctx context.Context, to stateRequest) error {
	_, err := call[none](ctx, v.client, 0, http.MethodPut, v.path+"/state", to)
	return err
}

func (v *remoteVM) Pause(ctx context.Context) error {
	return v.setState(ctx, stateRequest{State: host.Paused})
}

func (v *remoteVM) Resume(ctx context.Context) error {
	return v.setState(ctx, stateRequest{State: host.Running})
}

func (v *remoteVM) StandBy(ctx context.Context, after time.Duration) error {
	return v.setState(ctx, stateRequest{Standby: Duration(after)})
}

// State keeps a runner's own text out of the owner's lists.
func (v *remoteVM) State(ctx context.Context) (host.State, error) {
	now, err := call[status](ctx, v.client, 0, http.MethodGet, v.path, none{})
	if err != nil {
		return "", err
	} else if now.State == host.Paused || now.State == host.Standby || now.State == host.Finished {
		return now.State, nil
	}
	return host.Running, nil
}
