package host

import (
	"fmt"
	"net"
	"testing"

	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

type failedMachine struct{ vmm.Machine }

func (failedMachine) Failure() error { return vmm.GuestStop("a reset") }

func TestTheLastFrameTellsWhoEndedALink(t *testing.T) {
	const rest = "\x00\x00\x00\x00\x00\x00\x00\x00\x00"
	for last, want := range map[string]string{
		"":                         "a reset",
		"\x00\x03" + rest + "\x00": "<nil>", // a goodbye
		"\x00\x03" + rest + "\x01": "the guest sent what its link does not allow, so the host closed that",
		"\x00\x02" + rest + "\x00": "the guest sent what its link does not allow, so the host closed that",
	} {
		ours, theirs := net.Pipe()
		v := &localVM{machine: failedMachine{}, link: new(switchedLink), guard: guardedLink{Conn: ours}}
		v.mux, _ = wire.Multiplex(&v.guard, true)
		_, _ = theirs.Write([]byte(last))
		_ = theirs.Close()
		if <-v.Done(); fmt.Sprint(v.Failure()) != want {
			t.Errorf("after %q: got %v, want %s", last, v.Failure(), want)
		}
	}
}
