package host

import (
	"testing"

	"github.com/cloister/cloister/launcher/host/internal/doctor"
)

// PretendKVM lets a stand-in for a VMM be started where there is no /dev/kvm.
func PretendKVM(tb testing.TB) {
	thisMachine = func() doctor.System {
		system := doctor.ThisMachine()
		system.Arch, system.MayOpen = "amd64", func(string) error { return nil }
		return system
	}
	tb.Cleanup(func() { thisMachine = doctor.ThisMachine })
}

// RememberKVM makes l take KVM as seen to work.
func RememberKVM(l *Local) { newAccelMemo(l.CacheDir).remember("kvm") }
