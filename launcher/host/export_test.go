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

// Garble sends vm's agent a frame that breaks the link's protocol, after which it ends.
func Garble(vm VM) { _, _ = vm.(*localVM).link.Write([]byte("not a frame.")) }
