package remote

import (
	"context"
	"os"
	"strings"
	"testing"

	"github.com/cloister/cloister/launcher/host"
)

var echoUsage = host.Usage{CPUMillis: 1500, WallMillis: 4000, PeakMemory: 77, BytesIn: 10, BytesOut: 20}

func (*echoVM) Usage(context.Context) (host.Usage, error) { return echoUsage, nil }

func TestUsageIsByTenantAndOutlastsTheServer(t *testing.T) {
	home := Home{Dir: t.TempDir()}
	earlier, err := os.ReadFile("testdata/usage-v1.json")
	check(t, err)
	check(t, home.Init(t.Context(), ""))
	check(t, os.WriteFile(home.path(usageFile), earlier, 0o600))

	first := serveHome(t, home)
	vm := launch(t, first.client(), newSpec(t))
	if used, err := vm.(host.Meter).Usage(t.Context()); err != nil || used != echoUsage {
		t.Errorf("the client hears %+v, %v", used, err)
	}
	vm.Destroy()
	launch(t, first.tenant("other"), newSpec(t)) // which is still there at the stop
	first.stop()
	<-first.stopped

	second := serveHome(t, home)
	launch(t, second.client(), newSpec(t)).Destroy()
	eventually(t, "both runs are counted", func() bool { return second.counts(`used_cpu_seconds_total{tenant="default"} 3`) })
	all, err := home.Usage()
	check(t, err)
	for i, want := range []TenantUsage{
		{Tenant: "gone", VMs: 1, Usage: host.Usage{CPUMillis: 2, WallMillis: 3, PeakMemory: 4, BytesIn: 5, BytesOut: 6}},
		{Tenant: "default", VMs: 2, Usage: host.Usage{CPUMillis: 3000, WallMillis: 8000, PeakMemory: 77, BytesIn: 20, BytesOut: 40}},
		{Tenant: "other", VMs: 1, Usage: echoUsage},
	} {
		if want.ID, want.Since = all[i].ID, all[i].Since; all[i] != want {
			t.Errorf("got %+v, want %+v", all[i], want)
		}
	}

	second.stop()
	<-second.stopped
	check(t, os.WriteFile(home.path(usageFile), earlier[:40], 0o600))
	if _, err := home.Open(t.Context(), second.options); err == nil || !strings.Contains(err.Error(), "usage.json is damaged") {
		t.Errorf("with damaged books: %v", err)
	}
}
