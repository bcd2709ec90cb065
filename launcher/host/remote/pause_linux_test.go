package remote

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/cloister/cloister/launcher/host"
)

func (v *echoVM) Pause(context.Context) error                { v.paused.Store(true); return nil }
func (v *echoVM) Resume(context.Context) error               { v.paused.Store(false); return nil }
func (*echoVM) StandBy(context.Context, time.Duration) error { return nil }

func (v *echoVM) State(context.Context) (host.State, error) {
	if v.paused.Load() {
		return host.Paused, nil
	}
	return "\x1b[2J", nil
}

func TestOnlyItsTenantPausesAVM(t *testing.T) {
	t.Parallel()
	s, ctx := newSite(t), t.Context()
	vm := launch(t, s.client(), newSpec(t)).(*remoteVM)
	if err := s.tenant("other").newVM(vm.id).Pause(ctx); !errors.Is(err, host.ErrNotFound) {
		t.Errorf("another tenant's pause gives %v", err)
	}
	if state, err := vm.State(ctx); err != nil || state != host.Running {
		t.Errorf("the state is %q, %v", state, err)
	}
	wantRefusal(t, vm.StandBy(ctx, time.Millisecond), codeInvalid, "at least 1s")

	check(t, vm.Pause(ctx))
	if _, err := vm.Dial(); !errors.Is(err, host.ErrPaused) {
		t.Errorf("a paused VM gives %v", err)
	}
	check(t, vm.Resume(ctx))
	check(t, echo(dial(t, vm), "hello"))
}
