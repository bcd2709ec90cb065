package remote

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/launcher/host"
)

const holdArgument = "hold"

// TestMain lets this program be a holder, of a guest that echoes.
func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == holdArgument {
		if err := Hold(context.Background(), new(echoRunner), os.Args[2], nil); err != nil {
			os.Exit(1)
		}
		return
	}
	m.Run()
}

func withHolders(s *site) {
	s.options.Holder = func() *exec.Cmd { return exec.Command("/proc/self/exe", holdArgument) }
	check(s, s.home.holders().prepare())
	s.Cleanup(func() {
		_, err := s.home.EndKept()
		check(s, err)
		for began := time.Now(); s.processes() > 0; time.Sleep(5 * time.Millisecond) {
			if time.Since(began) > time.Minute {
				s.Fatal("a holder is left")
			}
		}
	})
}

// processes counts those that have the site's folder among their arguments.
func (s *site) processes() (n int) {
	names, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, name := range names {
		if text, _ := os.ReadFile(name); strings.Contains(string(text), string(s.home.holders())) {
			n++
		}
	}
	return n
}

func (s *site) halt() { s.stop(); <-s.stopped }

func (s *site) again() *site {
	return serveHome(s.TB, s.home, withHolders, func(next *site) { next.address = s.address })
}

func keepNew(t *testing.T, c *Client, ttl time.Duration) string {
	vm := launch(t, c, newSpec(t))
	id, err := c.Keep(t.Context(), vm, ttl)
	check(t, err)
	vm.Destroy()
	return id
}

func TestTheNextServerAdoptsKeptVMs(t *testing.T) {
	t.Parallel()
	first := newSite(t, withHolders)
	first.quota(func(q *Quota) { q.VMs, q.Storage = 3, 4*mib })
	c, other := first.client(), first.tenant("other")
	running, paused := keepNew(t, c, time.Hour), keepNew(t, c, time.Hour)
	check(t, c.newVM(paused).Pause(t.Context()))
	attached := dial(t, launch(t, c, newSpec(t)))
	found, err := c.Find(t.Context(), running)
	check(t, err)
	defer found.Destroy()
	cut := dial(t, found)
	first.halt()
	if _, err := attached.Read(make([]byte, 1)); !errors.Is(err, host.ErrRunnerGone) {
		t.Errorf("a VM that is not kept gives %v", err)
	}
	eventually(t, "only the kept VMs are left", func() bool { return first.processes() == 2 })

	second := first.again()
	if _, err := cut.Read(make([]byte, 1)); !errors.Is(err, host.ErrRunnerGone) || !strings.Contains(err.Error(), "the VM runs on") {
		t.Errorf("a connection from before gives %v", err)
	}
	vm, err := c.Find(t.Context(), running)
	check(t, err)
	check(t, echo(dial(t, vm), "still here"))
	vm.Destroy()
	if state, err := c.newVM(paused).State(t.Context()); state != host.Paused {
		t.Errorf("the paused VM is %q, %v", state, err)
	}
	if _, err := other.Find(t.Context(), running); !errors.Is(err, host.ErrNotFound) {
		t.Errorf("another tenant gets %v", err)
	}
	spec := newSpec(t)
	spec.RootDisk = writeFile(t, "another disk")
	_, err = c.Launch(t.Context(), spec)
	wantRefusal(t, err, codeBusy, "is using leave no room")
	second.quota(func(q *Quota) { q.VMs = 2 })
	_, err = c.Launch(t.Context(), newSpec(t))
	wantRefusal(t, err, codeBusy, "uses 2 of its quota of 2")

	check(t, errors.Join(c.Remove(t.Context(), running), c.Remove(t.Context(), paused)))
	launch(t, c, spec).Destroy()
	second.halt()
	second.again().halt()
	all, err := second.home.Usage()
	if check(t, err); all[0].VMs != 4 || all[0].CPUMillis != 4*echoUsage.CPUMillis || all[0].BytesOut != 4*echoUsage.BytesOut {
		t.Errorf("four VMs are charged as %+v", all[0])
	}
	if left, _ := second.home.holders().list(); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestKeptVMsEndWithNoServer(t *testing.T) {
	t.Parallel()
	first := newSite(t, withHolders)
	c := first.client()
	lasting, _ := keepNew(t, c, 100*time.Hour), keepNew(t, first.tenant("leaving"), time.Hour)
	brief := keepNew(t, c, 3*time.Second)
	first.halt()
	eventually(t, "the time of one has run out", func() bool { return first.processes() == 2 })
	check(t, first.home.RemoveTenant(t.Context(), "leaving"))

	second := first.again()
	if _, err := c.Find(t.Context(), brief); !errors.Is(err, host.ErrNotFound) {
		t.Errorf("the VM whose time ran out gives %v", err)
	}
	eventually(t, "each has its cause", func() bool {
		return second.counts(`vms_ended_total{reason="expired"} 1`) && second.counts(`vms_ended_total{reason="revoked"} 1`) && second.processes() == 1
	})
	vm, err := c.Find(t.Context(), lasting)
	check(t, err)
	defer vm.Destroy()
	conn := dial(t, vm)
	if ended, err := second.home.EndKept(); ended != 1 || err != nil {
		t.Errorf("ended %d, %v", ended, err)
	}
	if _, err := conn.Read(make([]byte, 1)); err == nil || !strings.Contains(err.Error(), "operator ended the VM") {
		t.Errorf("its client hears %v", err)
	}
}

// A record stays for as long as a full disk keeps its usage from being saved.
func TestTheRecordOfAnEndedVMHidesNoOtherWithItsID(t *testing.T) {
	t.Parallel()
	first := newSite(t, withHolders)
	c := first.client()
	id := keepNew(t, c, time.Hour)
	first.halt()
	all, err := first.home.holders().list()
	check(t, err)
	r, err := all[0].read()
	check(t, err)
	r.End = &heldEnd{Reason: errExpired.word}
	for _, digit := range []string{"0", "f"} { // one is adopted before it, and one after
		check(t, writeJSON(first.home.holders().path(strings.Repeat(digit, 16)).record(), r))
	}
	second := first.again()
	eventually(t, "both have ended", func() bool { return second.counts(`vms_ended_total{reason="expired"} 2`) })
	if err := c.Remove(t.Context(), id); err != nil {
		t.Errorf("the VM that runs gives %v", err)
	}
	if left, _ := second.holders.list(); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestAHolderEndsWithItsFolder(t *testing.T) {
	t.Parallel()
	s := newSite(t, withHolders)
	keepNew(t, s.client(), time.Hour)
	if s.halt(); s.processes() != 1 {
		t.Fatal("the VM has not outlived its server")
	}
	check(t, os.RemoveAll(string(s.home.holders())))
	eventually(t, "the holder is gone", func() bool { return s.processes() == 0 })
}

func TestAHolderNeedsTheSecret(t *testing.T) {
	t.Parallel()
	s := newSite(t, withHolders)
	keepNew(t, s.client(), time.Hour)
	all, err := s.home.holders().list()
	check(t, err)
	secret, err := all[0].secret()
	check(t, err)
	// The requests are spelled out, since later servers must send them to this release's holders.
	ask := func(secret, request string) (net.Conn, error) {
		conn, err := dialUnix(all[0].socket())
		check(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		text := fmt.Sprintf(`{"secret":%q,"later":1,%s}`, secret, request)
		_, err = io.WriteString(conn, string([]byte{0, 0, 0, byte(len(text))})+text)
		check(t, err)
		_, err = receiveAnswer(conn)
		return conn, err
	}
	for _, wrong := range []string{"", secret[1:]} {
		_, err := ask(wrong, `"operation":"end"`)
		wantRefusal(t, err, codeUnauthenticated, "secret")
	}
	_, err = ask(secret, `"operation":"move"`)
	wantRefusal(t, err, codeInvalid, "earlier release")
	conn, err := ask(secret, `"operation":"dial"`)
	check(t, err)
	check(t, echo(conn, "still here"))
	for _, request := range []string{`"operation":"status"`, `"operation":"output"`, `"operation":"state","state":{"state":"paused"}`, `"operation":"end"`} {
		_, err := ask(secret, request)
		check(t, err)
	}
}

func TestRecordsOfKeptVMs(t *testing.T) {
	t.Parallel()
	home := Home{Dir: t.TempDir()}
	check(t, errors.Join(home.Init(t.Context(), ""), os.Mkdir(string(home.holders()), 0o700)))
	register, err := home.register()
	check(t, err)
	write := func(fixture, name string, changes ...string) string {
		data, err := os.ReadFile(filepath.Join("testdata", fixture))
		text := strings.NewReplacer(append(changes, "00112233445566ff", register.Tenants[0].ID)...).Replace(string(data))
		check(t, errors.Join(err, os.WriteFile(home.path(name), []byte(text), 0o600)))
		return home.path(name)
	}
	write("usage-open-v1.json", usageFile)
	write("kept-v1.json", "vms/aabbccddeeff0011.json")
	// This one has no end, as after a power cut.
	write("kept-v1.json", "vms/aabbccddeeff0022.json", `"end"`, `"other"`, "0123456789abcdef", "0123456789abcdee")
	newer := write("kept-v1.json", "vms/aabbccddeeff0033.json", `"version": 1`, `"version": 2`)

	s := serveHome(t, home)
	eventually(t, "both have their causes", func() bool {
		return s.counts(`vms_ended_total{reason="expired"} 1`) && s.counts(`vms_ended_total{reason="lost"} 1`)
	})
	s.halt()
	all, err := home.Usage()
	if want := (host.Usage{CPUMillis: 20, WallMillis: 3600000, PeakMemory: 40, BytesIn: 50, BytesOut: 60}); err != nil || all[0].Usage != want || all[0].VMs != 2 {
		t.Errorf("the usage is %+v, %v", all, err)
	}
	if left, _ := home.holders().list(); len(left) != 1 || left[0].record() != newer || !strings.Contains(s.said.String(), "has version 2") {
		t.Errorf("a newer record should stay, and be reported: %v\n%s", left, &s.said)
	}
}

func TestADrainWaitsOnlyForWhatWouldBeLost(t *testing.T) {
	t.Parallel()
	patient := func(s *site) { s.options.Drain = time.Hour }
	for why, s := range map[string]*site{"cannot outlive this runner": newSite(t, patient), "a client is connected": newSite(t, patient, withHolders)} {
		c := s.client()
		id := keepNew(t, c, time.Hour)
		vm, err := c.Find(t.Context(), id)
		check(t, err)
		conn := dial(t, vm)
		s.stop()
		eventually(t, "the log says: "+why, func() bool {
			_, waiting, _ := strings.Cut(s.said.String(), `"waiting_for":[{"tenant":"default","vm":"`+id)
			return strings.Contains(waiting, why)
		})
		check(t, echo(conn, "still here"))
		if vm.Destroy(); s.options.Holder == nil {
			check(t, c.Remove(t.Context(), id))
		}
		<-s.stopped
	}
}

func TestAHolderThatIsKilledIsNamed(t *testing.T) {
	t.Parallel()
	var holder *exec.Cmd
	s := newSite(t, withHolders, func(s *site) {
		holder = s.options.Holder()
		s.options.Holder = func() *exec.Cmd { return holder }
	})
	c := s.client()
	vm, err := c.Find(t.Context(), keepNew(t, c, time.Hour))
	check(t, err)
	defer vm.Destroy()
	conn := dial(t, vm)
	check(t, echo(conn, "still here"))
	check(t, holder.Process.Kill())
	if _, err := conn.Read(make([]byte, 1)); err == nil || !strings.Contains(err.Error(), errHolderLost.sentence) {
		t.Errorf("its client hears %v", err)
	}
	eventually(t, "the VM is freed", func() bool {
		left, _ := s.holders.list()
		return len(left) == 0 && s.counts(`vms_ended_total{reason="lost"} 1`) && strings.Contains(s.said.String(), "signal: killed")
	})
}

func TestADrainNamesWhatItGivesUp(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	id := keepNew(t, s.client(), time.Hour)
	if s.halt(); !strings.Contains(s.said.String(), `"drain cut short","tenant":"default","vm":"`+id) {
		t.Errorf("the log is\n%s", &s.said)
	}
}
