package qemu

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"

	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// maxMessage has room for the registers of 255 processors. A guest may have broken
// into its QEMU, so nothing that comes from there is trusted.
const maxMessage = 4 << 20

var errMonitorClosed = errors.New("QEMU closed its monitor")

// A monitor speaks QMP on a socket pair.
type monitor struct {
	conn    net.Conn
	answers chan message
	// changed says that the run state may have, and closed that no more will come.
	changed, closed chan struct{}
	// ready is called before any command. QEMU sends no event until then.
	ready func() error

	calling sync.Mutex // held from a command to its answer

	mu     sync.Mutex // guards reason
	reason string
}

type message struct {
	Event string
	Data  struct {
		Reason string
		Info   json.RawMessage
	}
	Return json.RawMessage
	Error  *struct{ Desc string }
}

// addMonitor gives QEMU a monitor that has no name, and has it stay to be asked once its guest has ended.
func addMonitor(cmd *command) (*monitor, error) {
	conn, theirs, err := vmm.SocketPair()
	if err != nil {
		return nil, err
	}
	cmd.add("-chardev", fmt.Sprintf("socket,id=monitor,fd=%d", cmd.pass(theirs)), "-qmp", "chardev:monitor") // QEMU 11.1 warns of -mon
	cmd.add("-no-shutdown")
	m := &monitor{conn: conn, answers: make(chan message, 1), changed: make(chan struct{}, 1), closed: make(chan struct{})}
	m.ready = sync.OnceValue(func() error {
		_, err := m.exchange(`{"execute":"qmp_capabilities"}`, nil)
		return err
	})
	go m.read()
	return m, nil
}

func (m *monitor) read() {
	defer close(m.closed)
	lines := bufio.NewScanner(m.conn)
	for lines.Buffer(nil, maxMessage); lines.Scan(); {
		var got message
		if json.Unmarshal(lines.Bytes(), &got) != nil {
			continue
		}
		switch got.Event {
		case "":
			if got.Return != nil || got.Error != nil {
				offer(m.answers, got)
			}
		case "STOP", "RESUME", "SUSPEND":
			offer(m.changed, struct{}{})
		case "SHUTDOWN", "GUEST_PANICKED":
			m.mu.Lock()
			if m.reason == "" {
				m.reason = fmt.Sprintf("%.200s", got.Data.Reason+string(got.Data.Info))
			}
			m.mu.Unlock()
		}
	}
}

func offer[T any](to chan<- T, value T) {
	select {
	case to <- value:
	default:
	}
}

// shutdownReason is what QEMU gave when the guest first shut down or panicked, if it has.
func (m *monitor) shutdownReason() string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.reason
}

// call sends a command, with file unless that is nil. It relies on Kill to end its waiting.
func (m *monitor) call(command string, file *os.File) (json.RawMessage, error) {
	if err := m.ready(); err != nil {
		return nil, err
	}
	return m.exchange(command, file)
}

func (m *monitor) exchange(command string, file *os.File) (_ json.RawMessage, err error) {
	m.calling.Lock()
	defer m.calling.Unlock()
	if file != nil {
		err = vmm.SendFile(m.conn, file, command)
	} else {
		_, err = io.WriteString(m.conn, command)
	}
	if err != nil {
		return nil, errMonitorClosed
	}
	select {
	case got := <-m.answers:
		if got.Error != nil {
			return nil, fmt.Errorf("QEMU's monitor: %.500s", got.Error.Desc)
		}
		return got.Return, nil
	case <-m.closed:
		return nil, errMonitorClosed
	}
}

// status returns that field of the answer to a query.
func (m *monitor) status(query string) (string, error) {
	var answer struct{ Status string }
	raw, err := m.call(`{"execute":"`+query+`"}`, nil)
	if err == nil {
		err = json.Unmarshal(raw, &answer)
	}
	return fmt.Sprintf("%.32s", answer.Status), err
}

// leave returns the guest's run state, once that is other than state.
func (m *monitor) leave(state string) (string, error) {
	for {
		if now, err := m.status("query-status"); err != nil || now != state {
			return now, err
		}
		select {
		case <-m.changed:
		case <-m.closed:
			return "", errMonitorClosed
		}
	}
}
