//go:build linux && amd64

package guest

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"path"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// Copies are made as the workload, so that no link or race of its making leads
// anywhere that it could not go itself.

// put merges a tree into the workload's files. name is used if to is a folder.
func (b *sandbox) put(conn *wire.Conn, to, name string) error {
	if to = b.absolute(to); name != "" && !wire.IsLocal(name) {
		return errors.New("the name is not a plain relative path")
	}
	defer b.takeStill(false)()
	return b.box.As(func() error {
		if info, err := os.Stat(to); err == nil && info.IsDir() {
			to = path.Join(to, name)
		}
		done := step{Path: to}
		amend, err := b.record("put", &done)
		if err != nil {
			return err
		}
		defer amend()
		if err := os.MkdirAll(path.Dir(to), 0o755); err != nil {
			return err
		}
		var tree manifest.Tree
		var attributes wire.Attributes
		m := merger{to: to}
		err = conn.ReceiveTree(b.first.manifest.Limits.Disk, wire.Digesting(&tree, func(e wire.Entry, content io.Reader) error {
			if b.first.released.fixedAttributes {
				e = e.Fixed()
			}
			attributes.Add(e)
			return m.add(e, content)
		}))
		if err == nil {
			err = m.placeLinks()
		}
		err = cmp.Or(err, m.closeFolders())
		if done.Tree, done.Attributes, done.Incomplete = tree.Sum(), attributes.Sum(), err != nil; err != nil {
			return err
		}
		return conn.Send(&wire.Started{})
	})
}

func (b *sandbox) get(conn *wire.Conn, from string) error {
	from = b.absolute(from)
	done := step{Path: from}
	amend, err := b.record("get", &done)
	if err != nil {
		return err
	}
	defer amend()
	return b.box.As(func() error {
		// A failure cannot be told apart from content once the tree has begun.
		var size int64
		if err := wire.Walk(from, func(e wire.Entry, _ io.Reader) error {
			size += e.Size
			return b.checkOutput(b.first.output.written.Load() + size)
		}); err != nil {
			return err
		}
		if err := conn.Send(&wire.Started{}); err != nil {
			return err
		}
		var tree manifest.Tree
		err := conn.SendTree(func(send wire.Visitor) error {
			send = wire.Digesting(&tree, send)
			return wire.Walk(from, func(e wire.Entry, content io.Reader) error {
				if err := b.checkOutput(b.first.output.written.Add(e.Size)); err != nil {
					return err
				}
				return send(e, content)
			})
		})
		done.Tree, done.Incomplete = tree.Sum(), err != nil
		return nil // the stream's early end is all that can still be said
	})
}

func (b *sandbox) checkOutput(total int64) error {
	if most := b.first.manifest.Limits.Output; most > 0 && total > most {
		return errors.New("that would take the sandbox's output past --max-output")
	}
	return nil
}

func (b *sandbox) absolute(name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join(b.spec.Dir, name)
}

// forward joins a stream to a port of the workload. Each port is one step.
func (b *sandbox) forward(stream *request, conn *wire.Conn, port uint16) error {
	b.mu.Lock()
	known := b.ports[port]
	b.mu.Unlock()
	if !known {
		if _, err := b.record("forward", &step{Port: port}); err != nil {
			return err
		}
		b.mu.Lock()
		b.ports[port] = true
		b.mu.Unlock()
	}
	server, err := b.box.Dial(port)
	if err != nil {
		return err
	}
	defer func() { _ = server.Close() }()
	if err := conn.Send(&wire.Started{}); err != nil {
		return err
	}
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		_, err := io.Copy(server, conn.Rest())
		stream.closed.Store(true)
		if tcp, ok := server.(interface{ CloseWrite() error }); ok && err == nil {
			_ = tcp.CloseWrite()
		} else {
			_ = server.Close()
			_, _ = io.Copy(io.Discard, conn.Rest()) // or the owner's writes would block
		}
	}()
	// What a client sent before it went is still delivered, if the workload takes it.
	defer context.AfterFunc(stream.ctx, func() {
		_ = server.SetWriteDeadline(time.Now().Add(stillPatience))
		<-sent
		_ = server.Close()
	})()
	if _, err := io.Copy(stream, server); err != nil && stream.ctx.Err() == nil {
		_ = server.Close()
	}
	_ = stream.Close() // which ends only this direction
	<-sent
	return nil
}
