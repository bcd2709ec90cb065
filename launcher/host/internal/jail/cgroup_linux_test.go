package jail

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// Plain files stand for the kernel's, so this shows what is written, and not its effect.
func TestLimitsAreSuspendedAndRestored(t *testing.T) {
	unit, vm := t.TempDir(), cgroupName(1<<30)
	write := func(name, text string) {
		path := filepath.Join(unit, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	want := func(err error, name, text string) {
		t.Helper()
		if got, _ := os.ReadFile(filepath.Join(unit, name)); err != nil || strings.TrimSpace(string(got)) != text {
			t.Errorf("%s has %q, and not %q: %v", name, got, text, err)
		}
	}
	for _, name := range []string{"main/memory.max", "other-7/memory.max", vm + "/memory.max", vm + "/pids.max", vm + "/memory.swap.max"} {
		write(name, "")
	}
	const control = "cgroup.subtree_control"
	write(control, "")
	want(restoreLimits(unit), control, "+memory +pids")
	for name, text := range map[string]string{"main/memory.max": "", "other-7/memory.max": "", vm + "/memory.max": "1073741824", vm + "/pids.max": "512", vm + "/memory.swap.max": "0"} {
		want(nil, name, text)
	}

	write(control, "memory pids")
	want(suspendLimits(filepath.Join(unit, "main")), control, "memory pids")
	want(errors.Join(os.RemoveAll(filepath.Join(unit, "other-7")), suspendLimits(filepath.Join(unit, "main"))), control, "-memory -pids")
}
