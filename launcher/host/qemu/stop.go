package qemu

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// askLimit bounds each wait for a QEMU that may no longer answer.
const askLimit = 5 * time.Second

// watch ends QEMU as soon as its guest no longer runs, and keeps the reason for Failure.
// QEMU pauses a guest after an error of KVM's, and with -no-shutdown one that has ended.
// Suspend stops the whole process, so its monitor reports no pause of ours.
func (m *machine) watch() {
	defer close(m.watched)
	state, err := m.monitor.leave("running")
	if m.saving.Load() {
		return
	}
	if err == nil {
		m.stop = describeStop(m.inspect(state))
	} else if reason := m.monitor.shutdownReason(); strings.HasPrefix(reason, "host-") {
		m.stop = fmt.Errorf("QEMU was told to quit (reason %s)", reason)
	}
	late := time.After(askLimit)
	if err == nil {
		m.Process.Kill()
	}
	// A QEMU that is giving back a large guest's memory holds its link until that is done.
	select {
	case <-m.Done():
	case <-late:
		m.link.close()
	}
}

func (m *machine) Failure() error {
	select {
	case <-m.watched:
		if m.stop != nil {
			return m.WithOutput(m.stop)
		}
	case <-time.After(askLimit):
	}
	return m.Process.Failure()
}

// resetVector is where a processor points after KVM has reset it, as on AMD after a triple fault.
const resetVector = "0xfff0"

func describeStop(s guestState) error {
	var cause string
	switch {
	case s.runState == "guest-panicked":
		cause = "the guest reported a fatal error"
	case s.runState != "shutdown":
		return fmt.Errorf("QEMU paused the guest (%v)", s)
	case s.reason == "guest-shutdown":
		cause = "the guest shut down"
	case s.restarted:
		cause = "the guest's kernel or its agent failed"
	case len(s.pointers) > 0 && !slices.Contains(s.pointers, resetVector):
		cause = "the guest had a triple fault"
	default:
		cause = "the guest reset, as it does when its firmware, its kernel or its agent fails"
	}
	return vmm.GuestStop(fmt.Sprintf("%s (%v)", cause, s))
}
