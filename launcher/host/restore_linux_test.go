package host

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// A rig is a runner whose VMM only notes what it is asked to start.
type rig struct {
	*testing.T
	local Local
	spec  Spec
	// fail lists what goes wrong: "template", "save", "copy" or "silent copy".
	fail   string
	saving func()

	mu      sync.Mutex
	started []string
}

func newRig(t *testing.T) *rig {
	fakeQEMU(t, fails, fails)
	file := filepath.Join(t.TempDir(), "boot")
	must(t, os.WriteFile(file, make([]byte, 4096), 0o644))
	r := &rig{T: t, local: Local{Accel: vmm.TCG, CacheDir: t.TempDir()}, saving: func() {}, spec: Spec{
		Platform: attest.SimSNP, Manifest: [32]byte{1}, CPUs: 1, Memory: 1 << 20, Firmware: file, Kernel: file, Initrd: file, RootDisk: file,
	}}
	before := monitors[vmm.QEMU]
	monitors[vmm.QEMU] = r
	t.Cleanup(func() { monitors[vmm.QEMU] = before })
	return r
}

func (*rig) Check(vmm.Config) error { return nil }

func (r *rig) Start(_ context.Context, c vmm.Config) (vmm.Machine, error) {
	kind := "cold"
	if c.From != nil {
		kind = "copy"
	} else if c.Template {
		if kind = "template"; c.RootDisk != "" || c.Manifest != [32]byte{} {
			r.Errorf("a template was given %+v", c)
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.started = append(r.started, kind); r.fail == kind {
		return nil, errors.New("out of order")
	}
	near, far := net.Pipe()
	go func() { _, _ = io.Copy(io.Discard, far) }()
	if r.fail != "silent "+kind {
		go func() { _ = wire.NewConn(far).Send(&wire.Ready{Version: wire.Version}) }()
	}
	return rigged{r, near}, nil
}

type rigged struct {
	rig  *rig
	link net.Conn
}

func (m rigged) Link() (net.Conn, error)  { return m.link, nil }
func (rigged) Suspend(bool) error         { return nil }
func (rigged) Done() <-chan struct{}      { return nil }
func (rigged) Output() string             { return "" }
func (rigged) WithOutput(err error) error { return err }

func (rigged) Usage() vmm.Usage { return vmm.Usage{} }

func (m rigged) Failure() error { return nil }
func (m rigged) Kill()          { _ = m.link.Close() }

func (m rigged) Save(context.Context) (*vmm.Saved, error) {
	if m.rig.saving(); m.rig.fail == "save" {
		return nil, errors.New("no space left on device")
	}
	memory, err := vmm.MemoryFile("guest", m.rig.spec.Memory)
	if err == nil {
		_, err = memory.WriteString("booted")
	}
	return &vmm.Saved{Memory: memory, State: []byte("state")}, err
}

// want launches a VM, which must take these starts and report its files as they are.
func (r *rig) want(starts string) {
	r.Helper()
	r.started = nil
	vm, err := r.local.bootFastest(r.Context(), r.spec)
	must(r.T, err)
	defer vm.Destroy()
	if got := strings.Join(r.started, " "); got != starts || Restored(vm) != strings.HasSuffix(starts, "copy") {
		r.Errorf("started %q, want %q; restored: %v", got, starts, Restored(vm))
	}
	if r.spec.Platform.Simulated() {
		got, gotErr := vm.measure()
		want, wantErr := startMeasuring(r.local.config(r.spec))()
		if must(r.T, gotErr, wantErr); fmt.Sprint(got) != fmt.Sprint(want) {
			r.Errorf("the measurement is %x, want %x", got, want)
		}
	}
}

func (r *rig) files() []string {
	files, _ := filepath.Glob(r.local.CacheDir + "/snapshots/*")
	return slices.DeleteFunc(files, func(path string) bool { return filepath.Base(path) == "lock" })
}

// overwrite keeps the file's size and its time of modification.
func (r *rig) overwrite(path string, at int64) {
	info, err := os.Stat(path)
	must(r.T, err)
	data, err := os.ReadFile(path)
	data[(at+info.Size())%info.Size()]++
	must(r.T, err, os.Chmod(path, 0o644), os.WriteFile(path, data, 0), os.Chtimes(path, info.ModTime(), info.ModTime()))
}

func TestASilentCopyIsGivenUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.fail = "silent copy"
		began := time.Now()
		if r.want("template copy cold"); time.Since(began) != restoreLimit {
			t.Errorf("it was given %v", time.Since(began))
		}
	})
}

func TestWhenAVMIsRestored(t *testing.T) {
	for name, test := range map[string]func(*rig){
		"one boot serves every manifest and disk": func(r *rig) {
			r.spec.Scratch = 1 << 20
			r.want("template copy")
			r.spec.Manifest, r.spec.RootDisk, r.spec.Scratch = [32]byte{2}, os.DevNull, 2<<20
			r.want("copy")
		},
		"each shape has its own": func(r *rig) {
			for _, change := range []func(){
				func() {}, func() { r.spec.CPUs++ }, func() { r.spec.Memory *= 2 }, func() { r.spec.Scratch = 1 }, func() { r.spec.Cmdline = "other" },
			} {
				change()
				r.want("template copy")
			}
		},
		"never with a root of trust": func(r *rig) {
			for _, r.spec.Platform = range []attest.Platform{attest.SNP, attest.TDX, attest.TPM} {
				r.want("cold")
			}
		},
		"either side can ask for a boot": func(r *rig) {
			r.want("template copy")
			r.local.Cold = true
			r.want("cold")
			r.local.Cold, r.spec.Cold = false, true
			r.want("cold")
		},
		"a changed file is booted and measured": func(r *rig) {
			r.want("template copy")
			r.overwrite(r.spec.Initrd, 0)
			r.want("template copy")
		},
		"a file changes during the boot": func(r *rig) {
			r.saving = func() { r.overwrite(r.spec.Initrd, 0) }
			r.want("template cold")
		},
		"damage is repaired": func(r *rig) {
			r.want("template copy")
			r.overwrite(r.files()[0], -5)
			r.want("template copy")
			r.overwrite(r.files()[0], 0)
			vm, err := r.local.bootFastest(r.Context(), r.spec)
			must(r.T, err)
			// The damaged copy may have been abandoned before it started.
			if vm.Destroy(); !strings.HasSuffix(strings.Join(r.started[2:], " "), "template copy") {
				r.Errorf("started %v", r.started)
			}
		},
		"a template cannot start": func(r *rig) {
			r.fail = "template"
			r.want("template cold")
		},
		"a failure to save is not repeated": func(r *rig) {
			r.fail = "save"
			r.want("template cold")
			r.want("cold")
		},
		"nor is a failure to restore": func(r *rig) {
			r.fail = "copy"
			r.want("template copy template copy cold")
			r.want("cold")
		},
		"the cache cannot be written": func(r *rig) {
			r.local.CacheDir = r.spec.Kernel
			r.want("cold")
		},
		"first runs at once share a boot": func(r *rig) {
			var runs sync.WaitGroup
			for range 8 {
				runs.Go(func() {
					if vm, err := r.local.bootFastest(r.Context(), r.spec); err != nil {
						r.Error(err)
					} else {
						vm.Destroy()
					}
				})
			}
			if runs.Wait(); strings.Join(r.started, " ") != "template"+strings.Repeat(" copy", 8) {
				r.Errorf("started %v", r.started)
			}
		},
		"an interruption leaves nothing": func(r *rig) {
			ctx, cancel := context.WithCancelCause(r.Context())
			r.saving = func() { cancel(errors.New("interrupted")) }
			_, err := r.local.bootFastest(ctx, r.spec)
			if wantError(r.T, err, "interrupted"); len(r.files()) > 0 {
				r.Errorf("left %v", r.files())
			}
		},
	} {
		t.Run(name, func(t *testing.T) { test(newRig(t)) })
	}
}

func TestAGuestThatFloodsItsLinkIsDropped(t *testing.T) {
	const data, windowUpdate, ping, syn = 0, 1, 2, 1
	frame := func(kind, flags byte, stream int, body ...byte) []byte {
		return append([]byte{0, kind, 0, flags, 0, 0, byte(stream >> 8), byte(stream), 0, 0, 0, byte(len(body))}, body...)
	}
	for name, test := range map[string]struct {
		frame   func(i int) []byte
		dropped bool
	}{
		"pings":   {func(int) []byte { return frame(ping, syn, 0) }, true},
		"streams": {func(i int) []byte { return frame(data, syn, 2+2*i, 0xff) }, true},
		"data that looks like pings": {func(i int) []byte {
			return slices.Concat(frame(windowUpdate, byte(1-min(i, 1)), 2), frame(data, 0, 2, frame(ping, syn, 0)...))
		}, false},
	} {
		t.Run(name, func(t *testing.T) {
			near, far := net.Pipe()
			mux, err := wire.Multiplex(&guardedLink{Conn: near}, true)
			must(t, err)
			defer func() { _ = mux.Close() }()
			go new(Local).serveGuest(mux, Spec{}, nil, nil)
			go func() { _, _ = io.Copy(io.Discard, far) }()
			for i := 0; i < map[bool]int{true: 30000, false: 3000}[test.dropped] && err == nil; i++ {
				_, err = io.Copy(far, bytes.NewReader(test.frame(i)))
			}
			if dropped := err != nil; dropped != test.dropped {
				t.Errorf("dropped: %v, with %d streams open", dropped, mux.NumStreams())
			}
		})
	}
}
