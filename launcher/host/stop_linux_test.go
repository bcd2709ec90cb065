package host_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"syscall"
	"testing"

	"github.com/cloister/cloister/launcher/host"
)

// wrapQEMU has the real one started by a script, and returns the script's folder.
func wrapQEMU(t *testing.T, script string) string {
	qemu, err := exec.LookPath("qemu-system-x86_64")
	check(t, err)
	dir := t.TempDir()
	check(t, os.WriteFile(dir+"/qemu", fmt.Appendf(nil, "#!/bin/sh\ncd '%s'; qemu='%s'\n%s\n", dir, qemu, script), 0o755))
	t.Setenv("CLOISTER_QEMU", dir+"/qemu")
	t.Setenv("CLOISTER_CONFINE", "off") // it makes files
	return dir
}

func wantMatch(t *testing.T, err error, pattern string) {
	t.Helper()
	if err == nil || !regexp.MustCompile(pattern).MatchString(err.Error()) {
		t.Errorf("got %v, want %s", err, pattern)
	}
}

func TestEachStopOfAGuestIsNamed(t *testing.T) {
	if testing.Short() {
		t.Skip("boots VMs")
	}
	client, spec := realGuest(t)
	local := &host.Local{Accel: "tcg", CacheDir: t.TempDir(), SimulatorDir: client.Dirs.Simulator()}

	t.Run("a pause during the boot", func(t *testing.T) {
		wrapQEMU(t, `printf 'KVM: entry failed\nRAX=000000005ec2e75e\n' >&2; exec "$qemu" "$@" -S`)
		_, err := local.Launch(t.Context(), spec)
		wantMatch(t, err, `^QEMU paused the guest \(run state prelaunch, instruction pointer 0xfff0\); QEMU said: KVM: entry failed$`)
	})

	t.Run("a triple fault", func(t *testing.T) {
		// It loads a table of interrupts that has room for none, and raises one.
		firmware, faulty := make([]byte, 64<<10), spec
		copy(firmware[0xfff0:], "\x2e\x0f\x01\x1e\xf8\xff\xcc\x00\x01")
		faulty.Firmware = filepath.Join(t.TempDir(), "firmware")
		check(t, os.WriteFile(faulty.Firmware, firmware, 0o644))
		_, err := local.Launch(t.Context(), faulty)
		wantMatch(t, err, `^the guest died while booting: the guest had a triple fault \(run state shutdown, (reason guest-reset, )?instruction pointer 0xfff6\)$`)
	})

	dir := wrapQEMU(t, `exec "$qemu" "$@" -qmp unix:monitor,server=on,wait=off`)
	signal := func(s syscall.Signal) func(*testing.T, host.VM) {
		return func(t *testing.T, _ host.VM) { check(t, syscall.Kill(descendants(os.Getpid())[0], s)) }
	}
	for name, test := range map[string]struct {
		stop func(*testing.T, host.VM)
		want string
	}{
		"a killed VMM":     {signal(syscall.SIGKILL), `^QEMU failed \(signal: killed\)`},
		"a terminated VMM": {signal(syscall.SIGTERM), `^QEMU was told to quit \(reason host-signal\); QEMU said: .*signal 15`},
		"an agent's end":   {func(_ *testing.T, vm host.VM) { host.Garble(vm) }, `^the guest's kernel or its agent failed \(run state shutdown, reason guest-reset, `},
		"a pause": {func(t *testing.T, _ host.VM) {
			monitor, err := net.Dial("unix", dir+"/monitor")
			check(t, err)
			t.Cleanup(func() { _ = monitor.Close() })
			_, err = io.WriteString(monitor, `{"execute":"qmp_capabilities"}{"execute":"stop"}`)
			check(t, err)
		}, `^QEMU paused the guest \(run state paused, instruction pointer 0x[0-9a-f]+\)$`},
	} {
		t.Run(name, func(t *testing.T) {
			vm, err := local.Launch(t.Context(), spec)
			check(t, err)
			defer func() { vm.Destroy(); <-host.Gone(vm) }()
			// A pause of our own is no stop.
			check(t, errors.Join(vm.(host.Pauser).Pause(t.Context()), vm.(host.Pauser).Resume(t.Context())))
			conn, err := vm.Dial()
			check(t, err)
			test.stop(t, vm)
			_, err = io.ReadAll(conn)
			if wantMatch(t, err, test.want); !errors.As(err, new(*host.StopError)) {
				t.Errorf("got a %T", err)
			}
		})
	}

	t.Run("a dump", func(t *testing.T) {
		dumps := t.TempDir()
		t.Setenv("CLOISTER_DUMP", dumps)
		t.Setenv("CLOISTER_QEMU", "")
		t.Setenv("CLOISTER_CONFINE", "")
		vm, err := local.Launch(t.Context(), spec)
		check(t, err)
		defer vm.Destroy()
		conn, err := vm.Dial()
		check(t, err)
		host.Garble(vm)
		_, err = io.ReadAll(conn)
		wantMatch(t, err, "saved in "+dumps)
		for name, want := range map[string]string{"registers": "RAX=", "memory": "cloister: the agent ends: (invalid protocol|session shut)"} {
			paths, _ := filepath.Glob(dumps + "/*/" + name)
			if len(paths) != 1 {
				t.Fatalf("the %s is in %q", name, paths)
			}
			data, err := os.ReadFile(paths[0])
			if info, _ := os.Stat(paths[0]); err != nil || !regexp.MustCompile(want).Match(data) || info.Mode() != 0o600 {
				t.Errorf("%s lacks %q, or is not private: %v", name, want, err)
			}
		}
	})

	t.Run("no stop", func(t *testing.T) {
		vm, err := local.Launch(t.Context(), spec)
		check(t, err)
		if vm.Destroy(); host.Stopped(vm) != nil {
			t.Errorf("a VM that was destroyed is said to have stopped: %v", host.Stopped(vm))
		}
	})
}
