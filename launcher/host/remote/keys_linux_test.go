package remote

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/launcher/host/internal/capacity"
)

// withKeys gives a site TDX, with two keys. foreign has those that other programs hold.
func withKeys(foreign *atomic.Int64) func(*site) {
	return func(s *site) {
		s.options.Platforms = append(s.options.Platforms, attest.TDX)
		s.machine.keys = func(p attest.Platform) (int64, int64) {
			if p != attest.TDX {
				return capacity.Unlimited, capacity.Unlimited
			}
			return 2, 2 - foreign.Load()
		}
	}
}

func tdxSpec(t *testing.T) host.Spec {
	spec := newSpec(t)
	spec.Platform = attest.TDX
	return spec
}

func TestEachEncryptedGuestTakesAKey(t *testing.T) {
	t.Parallel()
	var foreign atomic.Int64
	s, spec := newSite(t, withKeys(&foreign)), tdxSpec(t)
	c := s.client()
	first, second := launch(t, c, spec), launch(t, s.tenant("other"), spec)
	_, err := c.Launch(t.Context(), spec)
	wantRefusal(t, err, codeBusy, "lacks free keys for tdx guests")
	if !s.counts(`capacity_keys{platform="tdx"} 2`) || !s.counts(`free_keys{platform="tdx"} 0`) {
		t.Error("the metrics do not count the keys")
	}
	launch(t, c, newSpec(t))
	first.Destroy()
	launch(t, c, spec).Destroy()
	second.Destroy()

	foreign.Store(2)
	_, err = c.Launch(t.Context(), spec)
	wantRefusal(t, err, codeBusy, "lacks free keys")
}

func TestASpareGivesItsKeyToAJob(t *testing.T) {
	t.Parallel()
	s, spec := newSite(t, withKeys(new(atomic.Int64))), tdxSpec(t)
	c, pooled := s.client(), pooledSpec(t, 3)
	pooled.Platform, pooled.Manifest[0] = attest.TDX, 1
	launch(t, c, pooled).Destroy()
	s.awaitPooled(t, 2)
	if settled(); !s.pooled(2) {
		t.Error("the pool has more guests than there are keys")
	}
	if !host.Warm(launch(t, c, pooled)) {
		t.Error("a job that could take a spare did not")
	}
	launch(t, c, spec)
	if !s.pooled(0) || !s.counts(`vms_ended_total{reason="evicted"} 1`) {
		t.Error("the spare was not ended for the job")
	}
}

// A slowRunner's VMs keep their memory until gone is closed.
type slowRunner struct {
	host.Runner
	gone chan struct{}
}

type slowVM struct {
	host.VM
	gone chan struct{}
}

func (r slowRunner) Launch(ctx context.Context, spec host.Spec) (host.VM, error) {
	vm, err := r.Runner.Launch(ctx, spec)
	return slowVM{vm, r.gone}, err
}

func (v slowVM) Gone() <-chan struct{} { return v.gone }

func (slowVM) Output(context.Context) string { return "no quote service" }

func TestAGuestThatIsBeingReclaimedHoldsUpOnlyItsRoom(t *testing.T) {
	t.Parallel()
	for want, memory := range map[string]int64{"lacks free memory": 512 * mib, "lacks free keys": 1 << 30} {
		gone := make(chan struct{})
		s, spec := newSite(t, withKeys(new(atomic.Int64)), func(s *site) {
			s.options.Runner, s.options.Memory = slowRunner{s.runner, gone}, memory
			s.quota(func(q *Quota) { q.VMs = 1 })
		}), tdxSpec(t)
		c := s.client()
		launch(t, c, spec).Destroy()
		launch(t, c, spec).Destroy()
		_, err := c.Launch(t.Context(), spec)
		wantRefusal(t, err, codeBusy, want)
		close(gone)
		eventually(t, "the keys are back", func() bool { return s.counts(`free_keys{platform="tdx"} 2`) })
		launch(t, c, spec)
	}
}

func TestAnOwnerHearsWhatItsVMMSaid(t *testing.T) {
	t.Parallel()
	s := newSite(t, func(s *site) { s.options.Runner = slowRunner{Runner: s.runner} })
	if got := host.Output(t.Context(), launch(t, s.client(), newSpec(t))); got != "no quote service" {
		t.Errorf("got %q", got)
	}
}

func TestAGuestLargerThanTheMachineIsNotWaitedFor(t *testing.T) {
	t.Parallel()
	s := newSite(t, func(s *site) { s.machine.memory = func() (int64, int64, error) { return 200 * mib, 100 * mib, nil } })
	_, err := s.client().Launch(t.Context(), newSpec(t))
	wantRefusal(t, err, codeTooLarge, "limit of 200M for memory")
}
