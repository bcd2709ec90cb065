package launcher

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys/seal"
	"github.com/cloister/cloister/launcher/internal/pick"
)

// CopyIn copies a file or folder into the sandbox, as cp -a would: into the folder
// to, if there is one or it ends in a slash. "dir/." stands for what dir holds.
// The path to is relative to the sandbox's working directory. A folder is treated as
// that of an [Input] is.
func (s *Sandbox) CopyIn(ctx context.Context, from, to string) error {
	if h, _ := seal.Inspect(from); h != nil {
		return fmt.Errorf("%q is sealed, and a copy would stay ciphertext: give it with --in when the sandbox is made", from)
	}
	var total int64
	files := pick.Source{Path: from, Secrets: s.vg.secretFiles()}
	naming := func(string) string { return "a copy of that file alone" }
	if _, err := s.vg.vet(files, naming, func(e wire.Entry) { total += e.Size }); err != nil {
		return err
	}
	if disk := s.vg.manifest.Limits.Disk; total > disk {
		return fmt.Errorf("%q has %dM, and the sandbox's disk %dM", from, total/mib, disk/mib)
	}
	name := filepath.Base(from)
	if !wire.IsLocal(name) {
		name = ""
	}
	if strings.HasSuffix(to, "/") {
		to, name = path.Join(to, name), ""
	}
	return s.put(ctx, files, to, name, total)
}

func (s *Sandbox) put(ctx context.Context, from pick.Source, to, name string, total int64) error {
	return s.ask(ctx, Job{}, wire.Request{Put: []byte(path.Clean(to)), Name: []byte(name)}, func(call *verifiedGuest) error {
		meter := meter{ctx: ctx, what: "sending " + from.Path, total: total, report: call.Progress}
		return call.deliver(func() error {
			return call.conn.SendTree(func(send wire.Visitor) error {
				_, err := from.Walk(meter.visitor(func(e wire.Entry, content io.Reader) error {
					if call.policy.Restricts() {
						e = e.Fixed()
					}
					return send(e, content)
				}))
				return err
			})
		})
	})
}

// CopyOut is the reverse of CopyIn. What arrives is treated as a job's /out is, and
// replaces nothing: a file that exists, or a folder that is not empty, is refused.
func (s *Sandbox) CopyOut(ctx context.Context, from, to string) error {
	return s.get(ctx, from, to, false)
}

// CopyOver is CopyOut, but replaces files and merges folders as cp -r would. It never
// does so to the sandbox's inputs.
func (s *Sandbox) CopyOver(ctx context.Context, from, to string) error {
	return s.get(ctx, from, to, true)
}

func (s *Sandbox) get(ctx context.Context, from, to string, merge bool) error {
	to = withoutClimbs(to)
	dir, name := filepath.Dir(to), filepath.Base(to)
	if info, err := os.Stat(to); err == nil && info.IsDir() || to != "" && os.IsPathSeparator(to[len(to)-1]) {
		if dir, name = to, path.Base(from); !filepath.IsLocal(name) {
			name = "."
		}
	}
	if err := checkWritable(dir); err != nil {
		return err
	}
	if to = filepath.Join(dir, name); merge && isTaken(to) {
		if err := CheckReplaceable(to, s.vg.job.protected()); err != nil {
			return err
		}
	} else if name != "." && isTaken(to) {
		return fmt.Errorf("%q is in the way: copy to another name, or give --overwrite", to)
	}
	return s.ask(ctx, Job{}, wire.Request{Get: []byte(path.Clean(from))}, func(call *verifiedGuest) error {
		if err := call.conn.Receive(new(wire.Started)); err != nil {
			return err
		}
		out := &outputs{name: name, from: from, merge: merge, warn: call.Warn}
		if err := errors.Join(os.MkdirAll(dir, 0o700), out.open(dir, dir)); err != nil {
			return err
		}
		meter := meter{ctx: ctx, what: "receiving " + from, report: call.Progress}
		// The image's files can be copied too, and are not on the guest's disk.
		most := call.manifest.Limits.Disk + int64(call.manifest.Image.Blocks)*wire.DiskBlockSize
		err := call.conn.ReceiveTree(most, meter.visitor(out.write))
		if errors.Is(err, errGivenUp) {
			err = fmt.Errorf("%q changed while it was being copied", from)
		}
		if err = cmp.Or(err, out.finish()); err == nil && len(out.leftOut) > 0 {
			err = fmt.Errorf("%w: the rest of %q is saved", ErrIncomplete, from)
		} else if errors.Is(err, errInTheWay) && !merge {
			err = fmt.Errorf("%w: copy to another folder, or give --overwrite", err)
		}
		return err
	})
}

// Dial connects to a TCP port on the sandbox's loopback, through the attested
// channel. ctx bounds only the call. The connection has a CloseWrite method.
func (s *Sandbox) Dial(ctx context.Context, port uint16) (net.Conn, error) {
	call, _, err := s.call(Job{}, wire.Request{Forward: port})
	if err != nil {
		return nil, err
	}
	unwatch := context.AfterFunc(ctx, call.vm.Destroy)
	if err = call.conn.Receive(new(wire.Started)); !unwatch() {
		err = context.Cause(ctx)
	}
	if err != nil {
		call.vm.Destroy()
		return nil, asRefusal(err, false)
	}
	call.link.plain.Store(true)
	_ = call.link.SetDeadline(time.Time{})
	return &forwarded{Conn: call.link, sandbox: s, in: call.conn.Rest(), end: call.vm.Destroy}, nil
}

type forwarded struct {
	net.Conn
	sandbox *Sandbox
	in      io.Reader
	end     func()
}

// Read does not pass the end of the sandbox off as that of the server's answer.
func (f *forwarded) Read(p []byte) (int, error) {
	n, err := f.in.Read(p)
	if err != nil && f.sandbox.mux.IsClosed() {
		err = f.sandbox.whyGone()
	}
	return n, err
}

func (f *forwarded) CloseWrite() error { return f.Conn.Close() }

func (f *forwarded) Close() error {
	f.end()
	return nil
}

// Forward joins each connection that listener accepts to a port of the sandbox,
// until ctx or the sandbox ends. It closes listener.
func (s *Sandbox) Forward(ctx context.Context, listener net.Listener, port uint16) error {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	go func() {
		select {
		case <-s.mux.CloseChan():
			stop(s.whyGone())
		case <-ctx.Done():
		}
		_ = listener.Close()
	}()
	for {
		client, err := listener.Accept()
		if err != nil {
			stop(err)
			return context.Cause(ctx)
		}
		go func() {
			defer func() { _ = client.Close() }()
			server, err := s.Dial(ctx, port)
			if _, refused := errors.AsType[*RefusedError](err); refused || hasEnded(err) {
				stop(err)
			} else if err != nil {
				s.vg.Warn(fmt.Sprintf("port %d: %v", port, err))
			} else {
				join(ctx, client, server)
			}
		}()
	}
}

// join returns when both directions have ended, or one has failed.
func join(ctx context.Context, a, b net.Conn) {
	ctx, abort := context.WithCancel(ctx)
	defer abort()
	context.AfterFunc(ctx, func() { _, _ = a.Close(), b.Close() })
	carry := func(to, from net.Conn) {
		_, err := io.Copy(to, from)
		if half, ok := to.(interface{ CloseWrite() error }); !ok || err != nil || half.CloseWrite() != nil {
			abort()
		}
	}
	var back sync.WaitGroup
	back.Go(func() { carry(a, b) })
	carry(b, a)
	back.Wait()
}
