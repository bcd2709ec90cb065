package console

import (
	"context"
	"os"
	"os/signal"
	"sync/atomic"
	"syscall"
	"time"
)

// An Interrupt is the cause of a run that a signal cut short.
type Interrupt struct{ Signal syscall.Signal }

func (i Interrupt) Error() string { return "stopped by a signal (" + i.Signal.String() + ")" }

func (Interrupt) Unwrap() error { return context.Canceled }

// ExitStatus is the one that a shell gives a process killed by the signal.
func (i Interrupt) ExitStatus() int { return 128 + int(i.Signal) }

// Signals decides whom this process's signals are for.
type Signals struct {
	// Workload has the signals that are to be forwarded.
	Workload chan syscall.Signal
	running  atomic.Bool
}

// CatchSignals returns a context that a signal cancels, with an Interrupt as its
// cause. After Forward, signals go to the workload instead, but for a second
// request to stop: the workload may be ignoring them. If the program has not
// ended soon after the context has, say because stdout is full, abort is called.
func CatchSignals(ctx context.Context, abort func(Interrupt)) (context.Context, *Signals) {
	ctx, cancel := context.WithCancelCause(ctx)
	s := &Signals{Workload: make(chan syscall.Signal, 16)}
	caught := make(chan os.Signal, 16)
	for local := range linuxNumbers {
		// nohup asks that a hang-up be ignored, by the workload too.
		if local != syscall.SIGHUP || !signal.Ignored(local) {
			signal.Notify(caught, local)
		}
	}
	go func() {
		interrupt := s.route(caught)
		cancel(interrupt)
		time.Sleep(3 * time.Second)
		abort(interrupt)
	}()
	return ctx, s
}

// Forward says that the workload has started.
func (s *Signals) Forward() { s.running.Store(true) }

// Reclaim says that the workload has ended.
func (s *Signals) Reclaim() { s.running.Store(false) }

// route returns the first signal that is to end the run.
func (s *Signals) route(caught <-chan os.Signal) Interrupt {
	var askedToStop time.Time
	for {
		local, _ := (<-caught).(syscall.Signal)
		if !s.running.Load() {
			return Interrupt{local}
		}
		if local == syscall.SIGINT || local == syscall.SIGTERM {
			// timeout(1) signals both a process and its group, which is one request.
			if askedToStop.IsZero() {
				askedToStop = time.Now()
			} else if time.Since(askedToStop) > 50*time.Millisecond {
				return Interrupt{local}
			}
		}
		select {
		case s.Workload <- linuxNumbers[local]:
		default:
		}
	}
}
