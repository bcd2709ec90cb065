package remote

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher/host"
)

func TestARunSurvivesLostConnections(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	wire := newCable(t, s.address)
	s.runner.boot = func(context.Context) error { wire.pull(false); return nil }
	c := connectTo(t, wire.address, s.client().token)
	var warned lockedBuffer
	c.Warn = func(message string) { _, _ = io.WriteString(&warned, message) }
	c.Progress = func(what string, done, _ int64) {
		if strings.HasPrefix(what, "uploading") && done > mib && !strings.Contains(warned.String(), "cut") {
			c.Warn("cut")
			wire.pull(false)
		}
	}
	spec := newSpec(t)
	spec.RootDisk = writeFile(t, strings.Repeat("d", 2*mib))
	conn := dial(t, launch(t, c, spec))
	sent := make([]byte, 8*mib)
	_, _ = rand.Read(sent)
	go func() { _, _ = conn.Write(sent) }()
	got := make([]byte, len(sent))
	for at := 0; at < len(got); at += mib {
		wire.pull(false)
		_, err := io.ReadFull(conn, got[at:at+mib])
		check(t, err)
	}
	if string(got) != string(sent) || len(s.runner.vms) != 1 || !strings.Contains(warned.String(), "lost the connection") {
		t.Errorf("the bytes differ, or there were %d VMs, or the warnings are %q", len(s.runner.vms), warned.String())
	}
}

func TestAVMIsReapedAfterTheGraceTime(t *testing.T) {
	t.Parallel()
	s, spec := newSite(t, func(s *site) { s.options.Grace = 2 * time.Second }), newSpec(t)
	wire := newCable(t, s.address)
	c := connectTo(t, wire.address, s.client().token)
	attended := dial(t, launch(t, s.client(), spec))
	id, err := c.Keep(t.Context(), launch(t, c, spec), time.Hour)
	check(t, err)
	conn := dial(t, launch(t, c, spec))
	// One whose client never comes for it.
	_, err = call[status](t.Context(), c, 0, http.MethodPut, "vms/"+newID(), describeAll(t, c, spec))
	check(t, err)

	wire.pull(true)
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, host.ErrRunnerGone) || !strings.Contains(err.Error(), "lost for more than 2s") {
		t.Errorf("got %v", err)
	}
	eventually(t, "two VMs are reaped", func() bool {
		return s.counts(`vms_ended_total{reason="abandoned"} 2`) && s.counts(`streams{tenant="default"} 2`)
	})
	wire.pull(false)
	check(t, echo(attended, "still here"))
	check(t, s.client().Remove(t.Context(), id))
}

func TestAKeptVMOutlivesItsClient(t *testing.T) {
	t.Parallel()
	s, spec := newSite(t), newSpec(t)
	first, second := s.client(), s.client()
	vm, guest := launch(t, first, spec), <-s.runner.vms
	if _, err := second.Find(t.Context(), vm.(*remoteVM).id); !errors.Is(err, host.ErrNotFound) {
		t.Errorf("found a VM that is not kept: %v", err)
	}
	_, err := first.Keep(t.Context(), vm, 169*time.Hour)
	wantRefusal(t, err, codeTooLarge, "may keep a VM for 168h")
	if limit, ok := errors.AsType[*host.KeepLimitError](err); !ok || limit.Longest != 168*time.Hour {
		t.Errorf("the refusal gives the limit %v", limit)
	}
	id, err := first.Keep(t.Context(), vm, time.Hour)
	check(t, err)
	found, err := second.Find(t.Context(), id)
	check(t, err)
	ours, theirs := dial(t, vm), dial(t, found)
	check(t, errors.Join(echo(ours, "one"), echo(theirs, "two")))
	vm.Destroy()
	if err := echo(ours, "one"); !errors.Is(err, net.ErrClosed) {
		t.Errorf("after Destroy: %v", err)
	}
	eventually(t, "the guest has one connection", func() bool { return guest.guest.NumStreams() == 1 })
	check(t, echo(theirs, "two"))

	_, err = second.Keep(t.Context(), found, time.Millisecond)
	check(t, err)
	if _, err := theirs.Read(make([]byte, 1)); !errors.Is(err, host.ErrRunnerGone) || !strings.Contains(err.Error(), "time ran out") {
		t.Errorf("got %v", err)
	}
	<-guest.Done()
	if _, err := second.Find(t.Context(), id); !errors.Is(err, host.ErrNotFound) {
		t.Errorf("got %v", err)
	}
}

func TestAGuestThatStopsIsHeardToTheEndAndFreed(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	c := s.client()
	vm, guest := launch(t, c, newSpec(t)), <-s.runner.vms
	_, err := c.Keep(t.Context(), vm, time.Hour)
	check(t, err)
	conn := dial(t, vm)
	_, err = io.WriteString(conn, "last words")
	check(t, err)
	eventually(t, "the guest has answered", func() bool { return s.metrics.fromGuests.Load() == 10 })
	check(t, guest.guest.Close())
	eventually(t, "the VM is freed", func() bool { return s.counts(`vms_ended_total{reason="halted"} 1`) })
	got, err := io.ReadAll(conn)
	if stop, ok := errors.AsType[*host.StopError](err); !ok || stop.Reason != "the VMM crashed" || string(got) != "last words" {
		t.Errorf("got %q and %v", got, err)
	}
	launch(t, c, newSpec(t)).Destroy()
	if log := s.said.String(); strings.Count(log, "the VMM crashed") != 1 {
		t.Errorf("the log should blame the VMM of the first guest only:\n%s", log)
	}
}

func TestAVMsConnectionsAreBounded(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	spec := newSpec(t)
	vm := launch(t, s.client(), spec)
	var last net.Conn
	for range host.MaxClients(spec.Memory) + host.SpareConnections {
		last = dial(t, vm)
		check(t, echo(last, "x"))
	}
	_, err := vm.Dial()
	wantRefusal(t, err, codeCrowded, "at once: 256")
	check(t, last.Close())
	eventually(t, "there is room again", func() bool { _, err := vm.Dial(); return err == nil })
}

func TestAStopLetsRunsFinish(t *testing.T) {
	t.Parallel()
	s := newSite(t, func(s *site) { s.options.Drain = time.Hour })
	c := s.client()
	vm := launch(t, c, newSpec(t))
	if status, _ := s.get("/healthz"); status != http.StatusOK {
		t.Errorf("health is %d", status)
	}
	s.stop()
	eventually(t, "health fails", func() bool { status, _ := s.get("/healthz"); return status == http.StatusServiceUnavailable })
	_, err := c.Launch(t.Context(), newSpec(t))
	wantRefusal(t, err, codeStopping, "stopping")
	check(t, echo(dial(t, vm), "still here"))
	vm.Destroy()
	<-s.stopped
}

func TestAStopEndsWhatOutlastsIt(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	conn := dial(t, launch(t, s.client(), newSpec(t)))
	s.stop()
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, host.ErrRunnerGone) || !strings.Contains(err.Error(), "runner was stopped") {
		t.Errorf("got %v", err)
	}
	if <-s.stopped; !(<-s.runner.vms).mux.IsClosed() {
		t.Error("the VM is left")
	}
}

func TestAPrivateRunnerStaysWhileItHasAVM(t *testing.T) {
	if testing.Short() {
		t.Skip("waits for the runner to exit")
	}
	t.Parallel()
	// Deeper than a socket's address allows.
	p := Private{Home: Home{Dir: filepath.Join(t.TempDir(), strings.Repeat("deep", 40))}, Name: newID()}
	c, err := p.Connect(t.Context(), nil)
	check(t, err)
	runner, stopped, spec := &echoRunner{vms: make(chan *echoVM, 1)}, make(chan error, 1), newSpec(t)
	go func() {
		stopped <- p.Serve(t.Context(), Options{Runner: runner, Platforms: []attest.Platform{attest.SimSNP}})
	}()
	eventually(t, "it listens", func() bool { _, err := os.Stat(p.path(".sock")); return err == nil })
	vm := launch(t, c, spec)
	if got := (<-runner.vms).spec; got.RootDisk != spec.RootDisk {
		t.Errorf("the disk was copied to %s", got.RootDisk)
	}
	id, err := c.Keep(t.Context(), vm, 1000*time.Hour)
	check(t, err)
	vm.Destroy()
	time.Sleep(privateIdle + time.Second)
	check(t, c.Remove(t.Context(), id))
	check(t, <-stopped)
	if _, err := c.Find(t.Context(), id); !errors.Is(err, host.ErrNotFound) {
		t.Errorf("got %v", err)
	}
}

// BenchmarkRelay sends to a guest that echoes: straight over its link, through a server,
// and through a holder as well.
func BenchmarkRelay(b *testing.B) {
	s, chunk := newSite(b), strings.Repeat("x", 16*mib)
	relayed := launch(b, s.client(), newSpec(b))
	for _, c := range []struct {
		name string
		vm   host.VM
	}{{"direct", <-s.runner.vms}, {"runner", relayed}, {"holder", launch(b, newSite(b, withHolders).client(), newSpec(b))}} {
		b.Run(c.name, func(b *testing.B) {
			conn := dial(b, c.vm)
			for b.SetBytes(int64(len(chunk))); b.Loop(); {
				check(b, echo(conn, chunk))
			}
		})
	}
}

// BenchmarkLaunch is what a runner adds to a run whose files it has. Its floor is
// one request on a new connection.
func BenchmarkLaunch(b *testing.B) {
	s, spec := newSite(b), newSpec(b)
	c := s.client()
	launch(b, c, spec)
	s.mu.Lock()
	for _, a := range s.accounts {
		a.rate.SetLimit(1e9)
	}
	s.mu.Unlock()
	b.Run("request", func(b *testing.B) {
		for b.Loop() {
			c.Close()
			_, err := c.Hardware(b.Context())
			check(b, err)
		}
	})
	b.Run("launch-dial-destroy", func(b *testing.B) {
		for b.Loop() {
			c.Close()
			vm := launch(b, c, spec)
			check(b, echo(dial(b, vm), "x"))
			vm.Destroy()
		}
	})
}
