package remote

import (
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"net/http"
	"os"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/launcher/host"
)

func describeAll(t *testing.T, c *Client, spec host.Spec) launchRequest {
	request := requestFor(spec)
	for i, f := range request.files() {
		var err error
		*f, _, err = c.describe(t.Context(), *paths(&spec)[i])
		check(t, err)
	}
	return request
}

func TestTheWholeSpecArrives(t *testing.T) {
	t.Parallel()
	s, want := newSite(t), newSpec(t)
	want.Manifest[0], want.Scratch, want.Cold, want.Fault = 1, mib, true, host.FaultDebug
	want.Egress = []manifest.Egress{{Host: "example.com", Port: 443, HostVisible: true}}
	want.Pool = host.Pool{Size: 1, Idle: time.Hour}
	want.MaxUpload, want.MaxDownload = 5, 7
	for field, value := range reflect.ValueOf(want).Fields() {
		if value.IsZero() && !slices.Contains([]string{"Spare", "EgressSwitch", "Console"}, field.Name) { // which are the server's to say
			t.Errorf("Spec.%s is new: carry it in launchRequest, check it there, and set it here", field.Name)
		}
	}
	vm := launch(t, s.client(), want)
	if vm.VMM() != "echo" || vm.Accel() != "unknown" || !host.Restored(vm) {
		t.Errorf("the VM is %q, %q, %v", vm.VMM(), vm.Accel(), host.Restored(vm))
	}
	guest := <-s.runner.vms
	got := guest.spec
	for i, path := range paths(&got) {
		theirs, err := os.ReadFile(*path)
		check(t, err)
		if ours, _ := os.ReadFile(*paths(&want)[i]); string(ours) != string(theirs) || !strings.HasPrefix(*path, s.home.Dir) {
			t.Errorf("%s is not an upload of %s", *path, *paths(&want)[i])
		}
		*path = *paths(&want)[i]
	}
	s.awaitPooled(t, 1) // which is the server's work, and not its Runner's
	if want.Pool = (host.Pool{}); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
	if vm.Destroy(); !guest.mux.IsClosed() || !s.counts(`vms{tenant="default"} 0`) {
		t.Error("the VM is there after Destroy")
	}
}

func TestABadRequestStartsNothing(t *testing.T) {
	t.Parallel()
	s, spec := newSite(t), newSpec(t)
	c := s.client()
	launch(t, c, spec)
	<-s.runner.vms
	for want, spoil := range map[string]func(*launchRequest){
		"does not offer":           func(r *launchRequest) { r.Platform = attest.SimTDX },
		"1 to 255 CPUs":            func(r *launchRequest) { r.CPUs = -1 },
		"64M to 64T":               func(r *launchRequest) { r.Memory = -mib },
		"whole number of MiB":      func(r *launchRequest) { r.Memory++ },
		"scratch disk has":         func(r *launchRequest) { r.Scratch = -1 },
		"starts with a letter":     func(r *launchRequest) { r.Cmdline = "-monitor stdio" },
		"a kernel's command line":  func(r *launchRequest) { r.Cmdline = "quiet\n" },
		"up to 2047":               func(r *launchRequest) { r.Cmdline = strings.Repeat("a", 2048) },
		"unknown fault":            func(r *launchRequest) { r.Fault = "\x1b" },
		"egress:":                  func(r *launchRequest) { r.Egress = []manifest.Egress{{Host: "a\r\nb", Port: 1}} },
		"egress rules":             func(r *launchRequest) { r.Egress = make([]manifest.Egress, manifest.MaxEgress+1) },
		"not by a path":            func(r *launchRequest) { r.RootDisk.Path = spec.RootDisk },
		"the firmware has":         func(r *launchRequest) { r.Firmware.Size = 16*mib + 1 },
		"has 6 bytes, and not 1":   func(r *launchRequest) { r.Initrd.Size = 1 },
		"is not a bzImage":         func(r *launchRequest) { r.Kernel = r.Initrd },
		"request body too large":   func(r *launchRequest) { r.Cmdline = strings.Repeat("a", maxMessage) },
		"lacks some of the VM's f": func(r *launchRequest) { r.RootDisk.SHA256[0]++ },
	} {
		request := describeAll(t, c, spec)
		spoil(&request)
		if _, err := call[status](t.Context(), c, 0, http.MethodPut, "vms/"+newID(), request); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	_, err := call[status](t.Context(), c, 0, http.MethodPut, "vms/x\ny", describeAll(t, c, spec))
	wantRefusal(t, err, codeInvalid, "16 hex digits")
	_, err = call[status](t.Context(), c, 0, http.MethodPut, "vms/"+newID(), map[string]string{"qemu_args": "-S"})
	wantRefusal(t, err, codeInvalid, "unknown field")
	if len(s.runner.vms) > 0 {
		t.Error("a VM was started")
	}
}

func TestAdmission(t *testing.T) {
	t.Parallel()
	free := func(n int64) func(string) (int64, error) { return func(string) (int64, error) { return n, nil } }
	// Each limit has room for one VM and not for two.
	for want, limit := range map[string]func(*site){
		"1 of its quota of 1 for VMs":           func(s *site) { s.quota(func(q *Quota) { q.VMs = 1 }) },
		"2 of its quota of 3 for CPUs":          func(s *site) { s.quota(func(q *Quota) { q.CPUs = 3 }) },
		"256M of its quota of 300M for memory":  func(s *site) { s.quota(func(q *Quota) { q.Memory = 300 * mib }) },
		"1G of its quota of 1G for scratch":     func(s *site) { s.quota(func(q *Quota) { q.Scratch = 1 << 30 }) },
		"lacks free CPUs":                       func(s *site) { s.options.CPUs = 3 },
		"lacks free memory":                     func(s *site) { s.options.Memory = 511 * mib },
		"lacks free scratch disk for now: the ": func(s *site) { s.machine.freeDisk = free(2 << 30) },
	} {
		s, spec := newSite(t, limit), newSpec(t)
		spec.CPUs, spec.Scratch = 2, 1<<30
		c := s.client()
		first := launch(t, c, spec)
		_, err := c.Launch(t.Context(), spec)
		wantRefusal(t, err, codeBusy, want)
		if _, err := s.tenant("other").Launch(t.Context(), spec); errors.Is(err, ErrBusy) == strings.Contains(want, "quota") {
			t.Errorf("%s: another tenant gets %v", want, err)
		}
		first.Destroy()
		launch(t, c, spec)
	}
}

func TestWhatCannotFitIsRefusedBeforeAnyUpload(t *testing.T) {
	t.Parallel()
	s := newSite(t, func(s *site) {
		s.options.CPUs, s.machine.memory = 8, func() (int64, int64, error) { return 128 << 30, 1 << 30, nil }
	})
	c, spec := s.fleet(s.address), newSpec(t)
	spec.Memory = 2 << 30
	_, err := c.Launch(t.Context(), spec)
	wantRefusal(t, err, codeBusy, "lacks free memory")
	c.Wait, spec.Memory, spec.CPUs = time.Hour, 256*mib, 17
	_, err = c.Launch(t.Context(), spec)
	wantRefusal(t, err, codeTooLarge, "quota of 16 for CPUs")
	spec.CPUs = 9
	_, err = c.Launch(t.Context(), spec)
	wantRefusal(t, err, codeTooLarge, "limit of 8 for CPUs")
	spec.CPUs = 1
	s.quota(func(q *Quota) { q.Storage = 3 * mib })
	_, err = c.Launch(t.Context(), spec)
	wantRefusal(t, err, codeTooLarge, "quota of 3M for storage")
	if !s.counts("uploaded_bytes_total 0") {
		t.Error("something was uploaded")
	}
}

func TestALaunchCanWaitForRoom(t *testing.T) {
	t.Parallel()
	s, spec := newSite(t, func(s *site) { s.options.CPUs = 1 }), newSpec(t)
	first, c := launch(t, s.client(), spec), s.fleet(s.address)
	c.Wait, c.Progress = time.Minute, func(what string, _, _ int64) {
		if strings.HasPrefix(what, "waiting") {
			first.Destroy()
		}
	}
	launch(t, c, spec)
}

func TestFilesAreUploadedOnce(t *testing.T) {
	t.Parallel()
	s, spec := newSite(t), newSpec(t)
	spec.RootDisk = writeFile(t, strings.Repeat("d", 4*mib))
	var launches sync.WaitGroup
	for range 4 {
		c := s.client()
		launches.Go(func() {
			if vm, err := c.Launch(t.Context(), spec); err != nil {
				t.Error(err)
			} else {
				vm.Destroy()
			}
		})
	}
	launches.Wait()
	if got, want := s.metrics.uploaded.Load(), int64(4*mib+len(bzImage+"firmware"+"initrd")); got != want {
		t.Errorf("uploaded %d bytes, want %d", got, want)
	}

	// A restart keeps them, but for one that was damaged meanwhile.
	s.stop()
	<-s.stopped
	damaged := (<-s.runner.vms).spec.Initrd
	check(t, errors.Join(os.Chmod(damaged, 0o600), os.WriteFile(damaged, []byte("INITRD"), 0o600)))
	s = serveHome(t, s.home)
	eventually(t, "the damaged file is gone", func() bool { return len(s.files()) == 3 })
	launch(t, s.client(), spec)
	check(t, os.Remove((<-s.runner.vms).spec.Firmware))
	if launch(t, s.client(), spec); s.metrics.uploaded.Load() != int64(len("initrd"+"firmware")) {
		t.Errorf("uploaded %d bytes", s.metrics.uploaded.Load())
	}
}

func TestAnUploadIsHeldToItsDigestAndTheDisk(t *testing.T) {
	t.Parallel()
	s := newSite(t, func(s *site) { s.store.freeDisk = func(string) (int64, error) { return diskReserve + 10, nil } })
	c := s.client()
	put := func(name, content string, length int64) error {
		request := c.request(t.Context(), http.MethodPut, "files/"+name, io.NopCloser(strings.NewReader(content)), length)
		response, err := c.send(request, http.StatusOK)
		if err != nil {
			return err
		}
		return response.Body.Close()
	}
	name := manifest.Bytes32(sha256.Sum256([]byte("good"))).String()
	wantRefusal(t, put(name, "evil", 4), codeInvalid, "the upload's SHA-256 is")
	wantRefusal(t, put(name, "good", -1), codeInvalid, "a length")
	wantRefusal(t, put(tenantsFile, "good", 4), codeInvalid, "needs a SHA-256")
	wantRefusal(t, put(name, "much too long", 13), codeBusy, "lacks free storage")
	if len(s.files()) > 0 || !s.counts(`storage_bytes{tenant="default"} 0`) {
		t.Errorf("left %v", s.files())
	}
	check(t, put(name, "good", 4))
}

func TestEvictionTakesTheTenantsOldestIdleFile(t *testing.T) {
	t.Parallel()
	s, spec := newSite(t), newSpec(t)
	launch(t, s.tenant("other"), spec).Destroy()
	s.quota(func(q *Quota) { q.Storage = 5 * mib })
	c := s.client()
	with := func(disk string) host.Spec { spec.RootDisk = writeFile(t, disk); return spec }
	for _, disk := range []string{"a", "bb", "a", "cccc"} {
		launch(t, c, with(disk)).Destroy()
	}
	before := s.metrics.uploaded.Load()
	launch(t, c, with("a"))
	launch(t, c, with("bb"))
	if got := s.metrics.uploaded.Load() - before; got != 2 || len(s.files()) != 4+5 {
		t.Errorf("uploaded %d bytes, and there are %d files", got, len(s.files()))
	}
	_, err := c.Launch(t.Context(), with("cccc"))
	wantRefusal(t, err, codeBusy, "leave no room")
}

func TestAWrongRememberedDigestIsForgotten(t *testing.T) {
	t.Parallel()
	c, spec := newSite(t).client(), newSpec(t)
	c.Cache = t.TempDir()
	old := time.Now().Add(-time.Hour)
	check(t, os.Chtimes(spec.RootDisk, old, old))
	describeAll(t, c, spec)
	check(t, errors.Join(os.WriteFile(spec.RootDisk, []byte("DISK"), 0o600), os.Chtimes(spec.RootDisk, old, old)))
	_, err := c.Launch(t.Context(), spec)
	wantRefusal(t, err, codeInvalid, "the upload's SHA-256 is")
	launch(t, c, spec)
}

func TestAFailedOrCancelledBootLeavesNothing(t *testing.T) {
	t.Parallel()
	outcomes, booting := make(chan error, 1), make(chan struct{}, 2)
	s := newSite(t, func(s *site) {
		s.runner.boot = func(ctx context.Context) error {
			booting <- struct{}{}
			select {
			case err := <-outcomes:
				return err
			case <-ctx.Done():
				return ctx.Err()
			}
		}
	})
	outcomes <- host.ErrDiedBooting
	if _, err := s.client().Launch(t.Context(), newSpec(t)); !errors.Is(err, host.ErrDiedBooting) {
		t.Errorf("got %v", err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	go func() { <-booting; <-booting; cancel() }()
	if _, err := s.client().Launch(ctx, newSpec(t)); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	if !s.counts(`vms{tenant="default"} 0`) {
		t.Error("a VM is left")
	}
}
