package launcher

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"time"

	"github.com/cloister/cloister/guest/wire"
)

// timeoutGrace is how long after its timeout a guest may take to say so.
const timeoutGrace = 10 * time.Second

// execute is the sixth step.
func (vg *verifiedGuest) execute(ctx context.Context, r *Result) (_ wire.Exit, err error) {
	r.begin(&r.Phases.Execute)
	defer during("execute", &err)
	return vg.attend(ctx, r)
}

// attend sends the inputs and stays with the workload until it has ended.
func (vg *verifiedGuest) attend(ctx context.Context, r *Result) (wire.Exit, error) {
	if err := vg.start(ctx); err != nil {
		return wire.Exit{}, asRefusal(err, false)
	}
	if vg.job.Started != nil {
		vg.job.Started(*r)
	}
	if vg.job.Ended != nil {
		defer vg.job.Ended()
	}
	ctx, stop := vg.listen(ctx)
	defer stop(nil)
	defer vg.link.paused.Store(false)

	window := make(chan struct{}, wire.StdinWindow)
	if vg.job.Stdin != nil {
		go func() {
			// To end the input early would pass half of it off as the whole.
			if err := vg.feed(ctx, window); err != nil {
				stop(fmt.Errorf("read stdin: %w", err))
				vg.vm.Destroy()
			}
		}()
	}
	go vg.forward(ctx)
	exit, err := vg.relay(window, &r.Usage)
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return exit, asRefusal(err, false)
}

func (vg *verifiedGuest) start(ctx context.Context) error {
	if vg.mode == wire.Resume {
		return vg.conn.Receive(&vg.started)
	}
	return vg.deliver(func() error {
		if err := vg.sendInputs(ctx); err != nil {
			return err
		}
		return vg.begin(ctx)
	})
}

// deliver listens while it sends, since the agent may refuse in mid-transfer.
func (vg *verifiedGuest) deliver(send func() error) error {
	sent, answered := make(chan error, 1), make(chan error, 1)
	go func() { sent <- send() }()
	go func() { answered <- vg.conn.Receive(new(wire.Started)) }()
	select {
	case err := <-sent:
		if err != nil {
			return err
		}
		return <-answered
	case err := <-answered:
		if err != nil {
			vg.vm.Destroy()
		}
		<-sent
		return err
	}
}

// feed sends stdin. It returns only errors of reading that: a broken connection
// is relay's to report.
func (vg *verifiedGuest) feed(ctx context.Context, window chan<- struct{}) error {
	send := func(chunk []byte) bool {
		select {
		case window <- struct{}{}:
			return vg.conn.SendBytes(wire.Stdin, chunk) == nil
		case <-ctx.Done():
			return false
		}
	}
	buf := make([]byte, wire.ChunkSize)
	for {
		n, err := vg.job.Stdin.Read(buf)
		switch {
		case ctx.Err() != nil, n > 0 && !send(buf[:n]):
			return nil //nolint:nilerr // the workload has ended, so its input no longer matters
		case err == io.EOF:
			send(nil)
			return nil
		case err != nil:
			return err
		}
	}
}

func (vg *verifiedGuest) forward(ctx context.Context) {
	var sizes <-chan TerminalSize
	if vg.job.Terminal != nil {
		sizes = vg.job.Terminal.Resized
	}
	for signals := vg.job.Signals; ; {
		select {
		case <-ctx.Done():
			return
		case signal, open := <-signals:
			if !open {
				signals = nil
				continue
			}
			_ = vg.conn.Send(&wire.Signal{Number: uint8(signal)})
		case size, open := <-sizes:
			if !open {
				sizes = nil
				continue
			}
			_ = vg.conn.Send(new(wire.Resize(size)))
		}
	}
}

// relay writes the workload's output until the agent reports its exit.
func (vg *verifiedGuest) relay(window <-chan struct{}, usage *Usage) (exit wire.Exit, err error) {
	// Only time spent waiting for the guest counts: a slow reader is not its fault.
	limited, left := vg.job.Limits.Timeout > 0, vg.job.Limits.Timeout+timeoutGrace
	stdout, stderr := vg.outlet(wire.Stdout, vg.job.Stdout), vg.outlet(wire.Stderr, vg.job.Stderr)
	for {
		began, lost := time.Now(), vg.link.outage()
		if limited {
			_ = vg.link.SetReadDeadline(began.Add(left))
		}
		frame, err := vg.conn.Next()
		if left -= time.Since(began) - (vg.link.outage() - lost); limited && left <= 0 {
			vg.overdue = true
			return wire.Exit{Outcome: wire.TimedOut}, nil
		}
		if err != nil {
			return exit, err
		}
		switch frame.Type {
		case wire.Stdout:
			vg.stdout.Write(frame.Body)
			stdout(frame.Body)
			usage.StdoutBytes += int64(len(frame.Body))
		case wire.Stderr:
			vg.stderr.Write(frame.Body)
			stderr(frame.Body)
			usage.StderrBytes += int64(len(frame.Body))
		case wire.Alive:
		case wire.StdinTaken:
			select {
			case <-window:
			default:
			}
		default:
			err = frame.Decode(&exit)
			return exit, err
		}
	}
}

// outlet returns a function that writes to w until that fails. The run then goes on, so
// that its other results are still delivered.
func (vg *verifiedGuest) outlet(stream wire.Type, w io.Writer) func([]byte) {
	return func(data []byte) {
		if w == nil {
			return
		}
		if _, err := w.Write(data); err != nil {
			w, vg.undelivered = nil, cmp.Or(vg.undelivered, err)
			// This must not wait: the agent may read no more until its output has been taken.
			go func() { _ = vg.conn.Send(&wire.CloseStream{Stream: stream}) }()
		}
	}
}
