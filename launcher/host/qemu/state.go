package qemu

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"
)

// dumpLimit bounds the saving of a guest's memory. The guest's owner waits for a minute.
const dumpLimit = 40 * time.Second

// A guestState is what may be told of a guest. Its other registers can hold a workload's data.
type guestState struct {
	runState, reason string
	// pointers has the first few instruction pointers that differ.
	pointers []string
	// restarted says that a processor has no table of interrupts, which is how Linux restarts.
	restarted bool
	// dumped tells of the dump, if the operator has asked for one.
	dumped string
}

func (s guestState) String() string {
	text := "run state " + s.runState
	if s.reason != "" {
		text += ", reason " + s.reason
	}
	if len(s.pointers) > 0 {
		text += ", instruction pointer " + strings.Join(s.pointers, " ")
	}
	return text + s.dumped
}

// inspect is for a guest that is to be ended, and ends a QEMU that does not answer.
func (m *machine) inspect(runState string) guestState {
	s := guestState{runState: runState}
	if m.encrypted {
		s.reason = m.monitor.shutdownReason()
		return s
	}
	limit := time.AfterFunc(askLimit, m.Process.Kill)
	defer limit.Stop()
	var registers string
	raw, _ := m.monitor.call(`{"execute":"human-monitor-command","arguments":{"command-line":"info registers -a"}}`, nil)
	_ = json.Unmarshal(raw, &registers)
	for _, match := range regexp.MustCompile(`[RE]IP=0*([0-9a-f]{1,16})`).FindAllStringSubmatch(registers, -1) {
		if pointer := "0x" + match[1]; len(s.pointers) < 4 && !slices.Contains(s.pointers, pointer) {
			s.pointers = append(s.pointers, pointer)
		}
	}
	s.reason, s.restarted = m.monitor.shutdownReason(), regexp.MustCompile(`IDT= +0+ 0{8}`).MatchString(registers)
	if parent := os.Getenv("CLOISTER_DUMP"); parent != "" {
		limit.Reset(dumpLimit)
		dir, err := m.dump(parent, registers)
		if s.dumped = ", saved in " + dir; err != nil {
			s.dumped = fmt.Sprintf(", not saved in CLOISTER_DUMP: %v", err)
		}
	}
	return s
}

// dump saves all registers, and the guest's memory as an ELF core, in a new private folder.
func (m *machine) dump(parent, registers string) (dir string, err error) {
	if dir, err = os.MkdirTemp(parent, "guest-"); err != nil {
		return "", err
	}
	memory, err := os.OpenFile(filepath.Join(dir, "memory"), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return "", err
	}
	if _, err = m.monitor.call(`{"execute":"getfd","arguments":{"fdname":"dump"}}`, memory); err == nil {
		_, err = m.monitor.call(`{"execute":"dump-guest-memory","arguments":{"paging":false,"protocol":"fd:dump"}}`, nil)
	}
	return dir, errors.Join(err, memory.Close(), os.WriteFile(filepath.Join(dir, "registers"), []byte(registers), 0o600))
}
