package qemu

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// A snapshot is a migration that leaves out the guest's memory, which is a file:
// shared with a template, and mapped privately by each copy.

// A monitor speaks QMP on a socket pair. A copy's is closed before its guest is
// told anything.
type monitor struct {
	conn    net.Conn
	decoder *json.Decoder
}

type answer struct {
	Event  string
	Return *struct{ Status string }
	Error  *struct{ Desc string }
}

// await returns the first message that is wanted.
func (m *monitor) await(wanted func(answer) bool) (answer, error) {
	for {
		var a answer
		if err := m.decoder.Decode(&a); err != nil {
			return a, fmt.Errorf("read from QEMU's monitor: %w", err)
		}
		if a.Error != nil {
			return a, fmt.Errorf("QEMU's monitor: %s", a.Error.Desc)
		}
		if wanted(a) {
			return a, nil
		}
	}
}

// migrate starts a migration by command, and returns the other end of its stream.
func (m *monitor) migrate(command string) (net.Conn, error) {
	stream, theirs, err := vmm.SocketPair()
	if err != nil {
		return nil, err
	}
	defer func() { _ = theirs.Close() }()
	err = vmm.SendFile(m.conn, theirs, `{"execute":"qmp_capabilities"}
		{"execute":"getfd","arguments":{"fdname":"state"}}
		{"execute":"migrate-set-capabilities","arguments":{"capabilities":[{"capability":"x-ignore-shared","state":true}]}}
		{"execute":"`+command+`","arguments":{"uri":"fd:state"}}`)
	for i := 0; i < 4 && err == nil; i++ {
		_, err = m.await(func(a answer) bool { return a.Return != nil })
	}
	if err != nil {
		_ = stream.Close()
		return nil, err
	}
	return stream, nil
}

// Save relies on Kill to end its waiting.
func (m *machine) Save(context.Context) (*vmm.Saved, error) {
	stream, err := m.monitor.migrate("migrate")
	if err != nil {
		return nil, err
	}
	defer func() { _ = stream.Close() }()
	state, err := io.ReadAll(io.LimitReader(stream, vmm.MaxState))
	if err != nil {
		return nil, err
	}
	if _, err := io.WriteString(m.monitor.conn, `{"execute":"query-migrate"}`); err != nil {
		return nil, err
	}
	if a, err := m.monitor.await(func(a answer) bool { return a.Return != nil }); err != nil || a.Return.Status != "completed" {
		return nil, errors.Join(errors.New("QEMU did not save the guest"), err)
	}
	memory, err := vmm.Dup(m.memory)
	return &vmm.Saved{Memory: memory, State: state}, err
}

// load returns when the guest runs.
func (m *machine) load(ctx context.Context, state []byte) error {
	defer context.AfterFunc(ctx, m.Kill)()
	defer func() { _ = m.monitor.conn.Close() }()
	stream, err := m.monitor.migrate("migrate-incoming")
	if err != nil {
		return err
	}
	// QEMU may hang up before the description that ends the stream. If it has
	// missed anything else, it exits.
	_, _ = stream.Write(state)
	_ = stream.Close()
	_, err = m.monitor.await(func(a answer) bool { return a.Event == "RESUME" })
	return err
}
