package host

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// What a fake QEMU can do. Its link is file 3.
const (
	boots = `printf '\002\0\0\0\015{"version":1}' >&3; exec sleep 600`
	hangs = "exec sleep 600"
	fails = "echo out of order >&2; exit 1"
	dies  = "exit 0"
)

var noFiles = Spec{Firmware: os.DevNull, Kernel: os.DevNull, Initrd: os.DevNull, RootDisk: os.DevNull}

// fakeQEMU runs one script under KVM and another under TCG. It returns a function
// that counts those which still run.
func fakeQEMU(t *testing.T, kvm, tcg string) (running func() int) {
	path := filepath.Join(t.TempDir(), "qemu")
	script := fmt.Sprintf("#!/bin/sh\necho $$ >>\"$0.pids\"\ncase \"$*\" in *'-accel kvm'*) %s;; *) %s;; esac\n", kvm, tcg)
	if err := os.WriteFile(path, []byte(script), 0o755); err != nil {
		t.Fatal(err)
	}
	t.Setenv("CLOISTER_QEMU", path)
	t.Setenv("CLOISTER_CONFINE", "off") // it keeps notes in files
	t.Setenv("CLOISTER_VSOCK", "off")   // a fake proves nothing about this machine's KVM
	return func() (n int) {
		pids, _ := os.ReadFile(path + ".pids")
		for pid := range strings.FieldsSeq(string(pids)) {
			if _, err := os.Stat("/proc/" + pid); err == nil {
				n++
			}
		}
		return n
	}
}

func wantError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want an error with %q", err, want)
	}
}

func TestChoiceOfAccelerator(t *testing.T) {
	for name, test := range map[string]struct {
		kvm, tcg    string
		asked, seen string
		closed      bool // /dev/kvm
		race        bool // KVM outlasts its head start

		started          []string
		want, remembered string
	}{
		"KVM works":            {kvm: boots, tcg: boots, started: []string{"kvm"}, want: "kvm", remembered: "kvm"},
		"KVM hangs":            {kvm: hangs, tcg: boots, race: true, started: []string{"kvm", "tcg"}, want: "tcg", remembered: "tcg"},
		"KVM fails":            {kvm: fails, tcg: boots, started: []string{"kvm", "tcg"}, want: "tcg", remembered: "tcg"},
		"a busy machine":       {kvm: "sleep 0.3; " + boots, tcg: hangs, race: true, started: []string{"kvm", "tcg"}, want: "kvm", remembered: "kvm"},
		"nothing boots":        {kvm: hangs, tcg: fails, race: true, started: []string{"kvm", "tcg"}},
		"no access":            {tcg: boots, closed: true, seen: "kvm", started: []string{"tcg"}, want: "tcg", remembered: "kvm"},
		"seen to hang":         {tcg: boots, seen: "tcg", started: []string{"tcg"}, want: "tcg", remembered: "tcg"},
		"seen to work":         {kvm: boots, seen: "kvm", started: []string{"kvm+vsock"}, want: "kvm", remembered: "kvm"},
		"no longer works":      {kvm: fails, tcg: boots, seen: "kvm", started: []string{"kvm", "kvm+vsock", "tcg"}, want: "tcg", remembered: "tcg"},
		"QEMU has no vsock":    {kvm: `[ -e "$0.1" ] || { : >"$0.1"; exit 1; }; ` + boots, seen: "kvm", started: []string{"kvm", "kvm+vsock"}, want: "kvm", remembered: "kvm"},
		"QEMU is killed":       {kvm: "echo out of order >&2; kill -KILL $$", tcg: boots, seen: "kvm", started: []string{"kvm+vsock"}},
		"a damaged memory":     {kvm: boots, seen: "kv", started: []string{"kvm"}, want: "kvm", remembered: "kvm"},
		"TCG asked for":        {tcg: boots, asked: "tcg", started: []string{"tcg"}, want: "tcg"},
		"KVM asked for":        {kvm: boots, asked: "kvm", seen: "tcg", started: []string{"kvm"}, want: "kvm", remembered: "kvm"},
		"KVM asked for, fails": {kvm: fails, tcg: boots, asked: "kvm", started: []string{"kvm"}},
	} {
		t.Run(name, func(t *testing.T) {
			running := fakeQEMU(t, test.kvm, test.tcg)
			var mu sync.Mutex
			var started []string
			choice := accelChoice{memo: newAccelMemo(t.TempDir()), kvmOpens: !test.closed, headStart: time.Hour}
			choice.boot = func(ctx context.Context, accel string, vsock bool) (*localVM, error) {
				if mu.Lock(); ctx.Err() == nil || accel == vmm.KVM {
					started = append(started, accel+map[bool]string{true: "+vsock"}[vsock])
				}
				mu.Unlock()
				return boot(ctx, vmm.QEMU, (&Local{Accel: accel}).config(noFiles))
			}
			if test.race {
				choice.headStart = time.Millisecond
			}
			if test.seen != "" {
				choice.memo.remember(test.seen)
			}
			vm, err := choice.start(t.Context(), test.asked)
			if test.want == "" {
				wantError(t, err, "out of order")
			} else if err != nil {
				t.Fatal(err)
			} else if vm.Destroy(); vm.Accel() != test.want {
				t.Errorf("chose %s, want %s", vm.Accel(), test.want)
			}
			if slices.Sort(started); !slices.Equal(started, test.started) {
				t.Errorf("started %v, want %v", started, test.started)
			}
			if got := choice.memo.recall(); got != test.remembered {
				t.Errorf("remembered %q, want %q", got, test.remembered)
			}
			if n := running(); n > 0 {
				t.Errorf("%d of QEMU still run", n)
			}
		})
	}
}

func TestAnInterruptedProbeTeachesNothing(t *testing.T) {
	PretendKVM(t)
	running := fakeQEMU(t, hangs, boots)
	ctx, cancel := context.WithTimeoutCause(t.Context(), 50*time.Millisecond, errors.New("interrupted"))
	defer cancel()
	l := &Local{CacheDir: t.TempDir()}
	_, err := l.bootFastest(ctx, noFiles)
	wantError(t, err, "interrupted")
	if seen := newAccelMemo(l.CacheDir).recall(); seen != "" || running() > 0 {
		t.Errorf("remembered %q, and %d of QEMU still run", seen, running())
	}
}

func TestAnotherQEMUIsProbedAgain(t *testing.T) {
	dir := t.TempDir()
	fakeQEMU(t, boots, boots)
	newAccelMemo(dir).remember(vmm.TCG)
	if seen := newAccelMemo(dir).recall(); seen != vmm.TCG {
		t.Fatalf("recalled %q", seen)
	}
	fakeQEMU(t, boots, hangs)
	if seen := newAccelMemo(dir).recall(); seen != "" {
		t.Errorf("recalled %q for another QEMU", seen)
	}
}

func TestABootThatFails(t *testing.T) {
	for script, want := range map[string]string{
		fails:                                   "QEMU failed (exit status 1): out of order",
		"kill -KILL $$":                         "QEMU failed (signal: killed): it gave no reason",
		dies:                                    ErrDiedBooting.Error(),
		"yes | head -c 1000000 >&2; exit 1":     "QEMU failed (exit status 1): y",
		strings.Replace(boots, ":1}", ":9}", 1): "agent speaks version 9",
		`printf '\001\0\0\0\020{"message":"no"}' >&3; exec sleep 600`: "agent could not start: no",
	} {
		running := fakeQEMU(t, "", script)
		_, err := (&Local{Accel: vmm.TCG}).bootFastest(t.Context(), noFiles)
		if wantError(t, err, want); len(fmt.Sprint(err)) > 4096 || running() > 0 {
			t.Errorf("%s: an error of %d bytes, and %d of QEMU still run", script, len(fmt.Sprint(err)), running())
		}
	}
}

func TestCheck(t *testing.T) {
	PretendKVM(t)
	fakeQEMU(t, boots, boots)
	t.Setenv("CLOISTER_FIRECRACKER", os.Getenv("CLOISTER_QEMU"))
	t.Setenv("CLOISTER_JAILER", "off")
	hung := t.TempDir()
	newAccelMemo(hung).remember(vmm.TCG)
	sim := Spec{Platform: attest.SimSNP}
	for want, test := range map[string]struct {
		Local
		Spec
		missing string
	}{
		"QEMU (/absent) was not found: install it": {Local{}, sim, "CLOISTER_QEMU"},
		"Firecracker (/absent) was not found":      {Local{VMM: "firecracker"}, sim, "CLOISTER_FIRECRACKER"},
		"jailer":                                   {Local{VMM: "firecracker"}, sim, "CLOISTER_JAILER"},
		`unknown VMM "xen"`:                        {Local{VMM: "xen"}, sim, ""},
		`unknown accelerator "hvf"`:                {Local{Accel: "hvf"}, sim, ""},
		`unknown fault "x"`:                        {Local{}, Spec{Platform: attest.SimSNP, Fault: "x"}, ""},
		"lower --memory":                           {Local{}, Spec{Platform: attest.SimSNP, Memory: 1 << 60}, ""},
		"lower --disk":                             {Local{CacheDir: hung + "/not/yet"}, Spec{Platform: attest.SimSNP, Scratch: 1 << 60}, ""},
		"firecracker needs KVM":                    {Local{VMM: "firecracker", Accel: "tcg"}, sim, ""},
		"at most 32 vCPUs":                         {Local{VMM: "firecracker"}, Spec{Platform: attest.SimSNP, CPUs: 33}, ""},
		"tpm needs QEMU":                           {Local{VMM: "firecracker"}, Spec{Platform: attest.TPM}, ""},
		"a guest did not boot with it":             {Local{VMM: "firecracker", CacheDir: hung}, sim, ""},
	} {
		t.Run(want, func(t *testing.T) {
			if test.missing != "" {
				t.Setenv(test.missing, "/absent")
			}
			wantError(t, test.Check(test.Spec), want)
		})
	}
	for _, l := range []Local{{}, {VMM: "firecracker"}, {VMM: "firecracker", Accel: "kvm", CacheDir: hung}} {
		if err := l.Check(sim); err != nil {
			t.Errorf("%+v: %v", l, err)
		}
	}
}
