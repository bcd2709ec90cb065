//go:build linux && amd64

package guest

import (
	"errors"
	"io"
	"io/fs"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/guest/internal/confine"
	"github.com/cloister/cloister/guest/wire"
)

// outputMeter keeps count of what all commands have written to stdout and stderr.
type outputMeter struct {
	written  atomic.Int64
	hints    atomic.Int32
	diskFull atomic.Bool
}

// meter wraps one of p's streams, which may be nil.
func (s *session) meter(p *confine.Process, from io.Reader) io.Reader {
	if from == nil {
		return nil
	}
	if from == p.Stderr || p.Stderr == nil {
		from = io.TeeReader(from, &complaints{heard: s.noteComplaint})
	}
	if s.manifest.Limits.Output == 0 {
		return from
	}
	return &capped{from: from, most: s.manifest.Limits.Output, written: &s.output.written, exceeded: func() { p.Stop(wire.OutputLimit) }}
}

// capped passes on no byte beyond a limit that it shares with other streams.
type capped struct {
	from     io.Reader
	most     int64
	written  *atomic.Int64
	exceeded func()
}

func (c *capped) Read(buf []byte) (int, error) {
	n, err := c.from.Read(buf)
	if over := c.written.Add(int64(n)) - c.most; over > 0 && n > 0 {
		c.exceeded()
		n -= int(min(over, int64(n)))
	}
	return n, err
}

// settle applies the limits that can be judged only when the workload is gone.
func (s *session) settle(exit wire.Exit) (wire.Exit, error) {
	var disk unix.Statfs_t
	if err := unix.Statfs(scratchDir, &disk); err != nil {
		return exit, err
	}
	if disk.Ffree == 0 {
		s.activity.Deny("make more files", "the disk holds one file for each 4K of its size", "--disk")
	} else if disk.Bavail == 0 || s.output.diskFull.Load() {
		s.activity.Deny("write to a full disk", "inputs and written files share one limit", "--disk")
	}

	over, leftOut, err := s.measureOut()
	if err != nil {
		return exit, err
	}
	exit.LeftOut = leftOut
	limits := s.manifest.Limits
	// In a sandbox, the command that passed the limit has been told so.
	over = over || exit.Outcome != wire.Finished && limits.Output > 0 && s.output.written.Load() > limits.Output
	// Where another limit ended the workload, that is the cause to name.
	if over && (exit.Outcome == wire.Exited || exit.Outcome == wire.Signaled || exit.Outcome == wire.Finished) {
		exit.Outcome, exit.Code = wire.OutputLimit, 0
	}
	return s.withhold(exit)
}

// overLimit is the reason for skipping a file that the limits leave no room for.
const overLimit = "it does not fit: output is counted at its full size, with holes and hard links"

// walkOut visits as much of dir as the limits allow, and gives the other files as Skipped.
func (s *session) walkOut(dir string, visit wire.Visitor) error {
	limits := s.manifest.Limits
	room, entries := limits.Disk, wire.MaxEntries(limits.Disk)
	if limits.Output > 0 {
		room = max(0, min(room, limits.Output-s.output.written.Load()))
	}
	err := wire.Walk(dir, func(e wire.Entry, content io.Reader) error {
		if entries--; entries < 0 {
			return fs.SkipAll
		} else if e.Size > room || entries == 0 {
			return visit(wire.Entry{Kind: wire.Skipped, Path: e.Path, Target: overLimit}, nil)
		}
		room -= e.Size
		return visit(e, content)
	})
	if errors.Is(err, fs.SkipAll) {
		return nil
	}
	return err
}

// measureOut reports whether /out is over the limits, and whether anything in it is
// left out, for that reason or another.
func (s *session) measureOut() (over, leftOut bool, err error) {
	err = s.walkOut(outDir, func(e wire.Entry, _ io.Reader) error {
		if e.Kind == wire.Skipped {
			over, leftOut = over || e.Target == overLimit, true
		}
		return nil
	})
	return over, leftOut, err
}
