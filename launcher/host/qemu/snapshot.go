package qemu

import (
	"context"
	"errors"
	"io"
	"net"

	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// A snapshot is a migration that leaves out the guest's memory, which is a file:
// shared with a template, and mapped privately by each copy.

// migrate starts a migration by command, and returns the other end of its stream.
func (m *monitor) migrate(command string) (net.Conn, error) {
	stream, theirs, err := vmm.SocketPair()
	if err != nil {
		return nil, err
	}
	defer func() { _ = theirs.Close() }()
	_, err = m.call(`{"execute":"getfd","arguments":{"fdname":"state"}}`, theirs)
	if err == nil {
		_, err = m.call(`{"execute":"migrate-set-capabilities","arguments":{"capabilities":[{"capability":"x-ignore-shared","state":true}]}}`, nil)
	}
	if err == nil {
		_, err = m.call(`{"execute":"`+command+`","arguments":{"uri":"fd:state"}}`, nil)
	}
	if err != nil {
		_ = stream.Close()
		return nil, err
	}
	return stream, nil
}

// Save relies on Kill to end its waiting.
func (m *machine) Save(context.Context) (*vmm.Saved, error) {
	m.saving.Store(true)
	stream, err := m.monitor.migrate("migrate")
	if err != nil {
		return nil, err
	}
	defer func() { _ = stream.Close() }()
	state, err := io.ReadAll(io.LimitReader(stream, vmm.MaxState))
	if err != nil {
		return nil, err
	}
	if status, err := m.monitor.status("query-migrate"); err != nil || status != "completed" {
		return nil, errors.Join(errors.New("QEMU did not save the guest"), err)
	}
	memory, err := vmm.Dup(m.memory)
	return &vmm.Saved{Memory: memory, State: state}, err
}

// load returns when the guest has its state.
func (m *machine) load(ctx context.Context, state []byte) error {
	defer context.AfterFunc(ctx, m.Kill)()
	stream, err := m.monitor.migrate("migrate-incoming")
	if err != nil {
		return err
	}
	// QEMU may hang up before the description that ends the stream. If it has
	// missed anything else, it exits.
	_, _ = stream.Write(state)
	_ = stream.Close()
	_, err = m.monitor.leave("inmigrate")
	return err
}
