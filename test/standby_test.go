package test

import (
	"errors"
	"io"
	"testing"
	"time"

	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host"
)

func inState(tb testing.TB, sandbox *launcher.Sandbox, want host.State) bool {
	state, err := sandbox.State(tb.Context())
	check(tb, err)
	return state == want
}

func awaitStandby(tb testing.TB, sandbox *launcher.Sandbox) {
	tb.Helper()
	if !eventually(func() bool { return inState(tb, sandbox, host.Standby) }) {
		tb.Fatal("an idle sandbox did not stand by")
	}
}

func TestStandby(t *testing.T) {
	t.Parallel()
	sandbox := startSandbox(t, launcher.Job{Standby: time.Second, Limits: launcher.Limits{Memory: 256 << 20}})
	// Standby ends only with a use, so one look at the end is enough.
	staysAwake := func(why string) {
		if time.Sleep(3 * time.Second); !inState(t, sandbox, host.Running) {
			t.Errorf("a sandbox stood by with %s", why)
		}
	}

	shell(t, sandbox, "(while :; do :; done) & echo $! >pid")
	staysAwake("a busy background process")
	shell(t, sandbox, "kill $(cat pid); sleep 1000 & echo $! >pid")

	stdin, feed := io.Pipe()
	started, ended := make(chan struct{}), make(chan error, 1)
	go func() {
		_, err := sandbox.Exec(t.Context(), launcher.Command{Args: []string{"cat"}, Stdin: stdin, Started: func(launcher.Result) { close(started) }})
		ended <- err
	}()
	<-started
	staysAwake("a silent command")
	check(t, errors.Join(feed.Close(), <-ended))

	// The connection that was held all along wakes it, and all is as it was.
	awaitStandby(t, sandbox)
	shell(t, sandbox, "kill $(cat pid)")

	check(t, sandbox.Pause(t.Context()))
	if _, err := sandbox.Exec(t.Context(), launcher.Command{Args: []string{"true"}}); !errors.Is(err, host.ErrPaused) {
		t.Errorf("a command in a paused sandbox gives %v", err)
	}
	check(t, sandbox.Resume(t.Context()))
	shell(t, sandbox, "true")

	// The host's meter tells time that passed from time that was worked.
	result, err := sandbox.Finish(t.Context(), launcher.Collection{})
	check(t, err)
	if u := result.HostUsage; u.CPUMillis == 0 || u.CPUMillis >= u.WallMillis {
		t.Errorf("the host metered %+v", u)
	}
}
