package launcher

import (
	"context"
	"errors"
	"io"

	"github.com/cloister/cloister/launcher/host"
)

// follow collects a detached run. Its guest outlives a restart of the runner and the
// connection does not, so if that ends while the workload's streams arrive, follow
// verifies the guest again and goes on from the last byte that it wrote.
func (c *Client) follow(ctx context.Context, id string, job Job, r *Result) error {
	stdout, stderr := &resumedWriter{to: job.Stdout}, &resumedWriter{to: job.Stderr}
	var lost error
	for {
		vg, err := c.reopen(ctx, id, false, job, r)
		if err != nil {
			// The first error has the cause, unless there is now a guest that is not the run's.
			if lost != nil && ctx.Err() == nil && !errors.As(err, new(*RefusedError)) {
				return lost
			}
			return err
		}
		// The other steps need the streams themselves, to ask whether one is a file or a terminal.
		vg.job.Stdout, vg.job.Stderr = stdout.fromStart(), stderr.fromStart()
		exit, err := vg.execute(ctx, r)
		vg.job.Stdout, vg.job.Stderr = job.Stdout, job.Stderr
		if err == nil {
			return vg.close(ctx, vg.account(ctx, exit, r))
		}
		if lost = vg.close(ctx, err); !errors.Is(lost, host.ErrRunnerGone) {
			return lost
		}
		job.Started = nil
	}
}

// A resumedWriter is given the same bytes several times, and passes each on once.
type resumedWriter struct {
	to           io.Writer
	given, wrote int64
}

func (w *resumedWriter) fromStart() io.Writer {
	if w.given = 0; w.to == nil {
		return nil
	}
	return w
}

func (w *resumedWriter) Write(p []byte) (n int, err error) {
	old := int(min(w.wrote-w.given, int64(len(p))))
	if old < len(p) {
		n, err = w.to.Write(p[old:])
	}
	w.given, w.wrote = w.given+int64(old+n), w.wrote+int64(n)
	return old + n, err
}
