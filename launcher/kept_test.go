package launcher

import (
	"context"
	"testing"
	"time"

	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/host"
)

type limitedKeeper struct {
	host.Keeper
	longest time.Duration
}

func (k limitedKeeper) Keep(_ context.Context, _ host.VM, ttl time.Duration) (string, error) {
	if k.longest > 0 && ttl > k.longest {
		return "", &host.KeepLimitError{Longest: k.longest}
	}
	return "it", nil
}

func TestAWorkloadEndsBeforeItsRunnerDropsIt(t *testing.T) {
	const hour = time.Hour
	for name, c := range map[string]struct {
		mode           wire.Mode
		asked, longest time.Duration
		ttl, kept      time.Duration
	}{
		"a detached run":        {wire.Detach, 0, 0, 0, forever + CollectionTime},
		"one under a quota":     {wire.Detach, 0, 100 * hour, 95 * hour, 100 * hour},
		"a sandbox":             {wire.Sandbox, 0, 100 * hour, 24 * hour, 48 * hour},
		"one under a low quota": {wire.Sandbox, 0, 20 * hour, 19 * hour, 20 * hour},
		"a ttl within a quota":  {wire.Sandbox, hour, 20 * hour, hour, 20 * hour},
		"a ttl past a quota":    {wire.Detach, 21 * hour, 20 * hour, 0, 0},
	} {
		vg := &verifiedGuest{heldVM: heldVM{plan: &plan{mode: c.mode, job: Job{TTL: c.asked}}}}
		_, ttl, kept, err := vg.reserve(t.Context(), limitedKeeper{longest: c.longest})
		if refused := c.kept == 0; (err != nil) != refused || !refused && (ttl != c.ttl || kept != c.kept) {
			t.Errorf("%s: ended after %v and kept for %v, %v", name, ttl, kept, err)
		}
	}
}
