package launcher

import (
	"context"
	"time"

	"github.com/cloister/cloister/launcher/host"
)

// meter notes what the host says that vm has used. A run does not depend on its answer.
func (r *Result) meter(ctx context.Context, vm host.VM) {
	if request, ok := vm.(requestVM); ok {
		vm = request.VM
	}
	if m, ok := vm.(host.Meter); ok {
		ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
		defer cancel()
		r.HostUsage, _ = m.Usage(ctx)
	}
}
