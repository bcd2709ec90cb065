package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptrace"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/launcher/host/remote/internal/resume"
)

// destroyLimit bounds Destroy. After it the runner's grace time sees to the VM.
const destroyLimit = 5 * time.Second

// A remoteVM is the client's handle of a VM.
type remoteVM struct {
	client         *Client
	id, path       string
	vmm, accel     string
	restored, warm bool
	grace          time.Duration
	kept           atomic.Bool
	// hasty says that the job may still go to another runner, and lost that it should.
	hasty, lost atomic.Bool
	// ctx ends when Destroy is called.
	ctx     context.Context
	cancel  context.CancelFunc
	destroy sync.Once

	mu      sync.Mutex
	streams map[*resume.Stream]bool // whether it has lost its connection
}

func (c *Client) newVM(id string) *remoteVM {
	v := &remoteVM{client: c, id: id, path: "vms/" + id, streams: make(map[*resume.Stream]bool)}
	v.ctx, v.cancel = context.WithCancel(context.Background())
	return v
}

func (v *remoteVM) learn(s status) {
	v.grace = time.Duration(min(max(s.GraceMS, minGrace.Milliseconds()), maxGrace.Milliseconds())) * time.Millisecond
	v.vmm, v.accel, v.restored, v.warm = word(s.VMM), word(s.Accel), s.Restored, s.Warm
}

var wordPattern = lazyPattern(`^[a-z]{1,16}$`)

// word keeps a runner from putting its own text into the owner's reports.
func word(s string) string { return cmp.Or(wordPattern().FindString(s), "unknown") }

func (v *remoteVM) await(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, bootLimit, fmt.Errorf("the runner did not boot the VM within %v", bootLimit))
	defer cancel()
	for {
		now, err := call[status](ctx, v.client, patience(v.grace, v.hasty.Load()), http.MethodGet, v.path, none{})
		if err != nil {
			return err
		} else if now.Stopping && v.hasty.Load() {
			return errStopping
		} else if now.VMM != "" {
			v.learn(now)
			return nil
		} else if err := sleep(ctx, 10*time.Millisecond); err != nil {
			return err
		}
	}
}

func (v *remoteVM) VMM() string { return v.vmm }

func (v *remoteVM) Accel() string { return v.accel }

func (v *remoteVM) Restored() bool { return v.restored }

// Output is what host.Output asks. It is empty if the runner does not tell at once.
func (v *remoteVM) Output(ctx context.Context) string {
	ctx, cancel := context.WithTimeout(ctx, destroyLimit)
	defer cancel()
	said, _ := call[vmmOutput](ctx, v.client, 0, http.MethodGet, v.path+"/output", none{})
	return fmt.Sprintf("%.2048s", said.Output)
}

func (v *remoteVM) Dial() (net.Conn, error) {
	s, err := v.open(v.ctx, newID())
	if err != nil {
		if unreachable(err) && v.ctx.Err() == nil || is(err, codeNotFound) {
			v.lose()
		}
		if _, answered := errors.AsType[*refusal](err); !answered && v.ctx.Err() == nil {
			err = fmt.Errorf("%w: %w", host.ErrRunnerGone, err)
		}
		return nil, err
	}
	return conn{s, v}, nil
}

func (v *remoteVM) open(ctx context.Context, name string) (*resume.Stream, error) {
	s, path := resume.New(v.grace), v.path+"/streams/"+name
	v.mu.Lock()
	if v.ctx.Err() != nil {
		s.Fail(net.ErrClosed)
	}
	v.streams[s] = false
	v.mu.Unlock()
	current, err := v.connect(ctx, s, http.MethodPut, path)
	go func() {
		for current != nil {
			began, last := time.Now(), current
			if <-last.lost; s.Err() != nil {
				current = nil
			} else {
				v.note(s, true)
				time.Sleep(100*time.Millisecond - time.Since(began)) // a runner that only hangs up is not hammered
				if current, _ = v.connect(context.Background(), s, http.MethodPost, path); current != nil {
					v.note(s, false)
				}
			}
			go func() { _ = last.ReadWriteCloser.Close() }() // TLS may wait to say goodbye
		}
		v.mu.Lock()
		defer v.mu.Unlock()
		delete(v.streams, s)
	}()
	return s, err
}

// An attachment stays open until the next is made, or its stream has ended. A runner on
// this machine would take an earlier close for the end of this process.
type attachment struct {
	io.ReadWriteCloser
	lost <-chan struct{}
}

func (*attachment) Close() error { return nil }

// connect tries for as long as s waits, and ends s if it fails.
func (v *remoteVM) connect(ctx context.Context, s *resume.Stream, method, path string) (made *attachment, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		select {
		case <-s.Done():
			cancel()
		case <-ctx.Done():
		}
	}()
	for s.Err() == nil {
		hasty := v.hasty.Load()
		err = persist(ctx, patience(maxGrace, hasty), func() (err error) {
			made, err = v.attach(ctx, s, method, path)
			return err
		})
		// If the workload has started meanwhile, it is worth the whole grace time.
		if !unreachable(err) || hasty == v.hasty.Load() {
			break
		}
	}
	if made == nil {
		// A runner that hangs up on a request has not ended the stream.
		if ordinary(err) {
			err = errors.New(err.Error())
		}
		s.Fail(err)
		return nil, s.Err()
	}
	return made, nil
}

func (v *remoteVM) attach(ctx context.Context, s *resume.Stream, method, path string) (*attachment, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout/3)
	defer cancel()
	ours := s.Detach()
	request := v.client.request(ctx, method, path, nil, 0)
	request.Header.Set("Connection", "Upgrade")
	request.Header.Set("Upgrade", streamProtocol)
	request.Header.Set(receivedHeader, strconv.FormatUint(ours, 10))
	request = request.WithContext(httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GotConn: func(got httptrace.GotConnInfo) { request.Header.Set(addressHeader, got.Conn.LocalAddr().String()) },
	}))
	response, err := v.client.send(request, http.StatusSwitchingProtocols)
	if err != nil {
		return nil, err
	}
	link, ok := response.Body.(io.ReadWriteCloser)
	theirs, err := strconv.ParseUint(response.Header.Get(receivedHeader), 10, 64)
	if !ok || err != nil {
		_ = response.Body.Close()
		return nil, refuse(codeFailed, "%v", resume.ErrProtocol)
	}
	made := &attachment{ReadWriteCloser: link}
	if made.lost, err = s.Attach(made, ours, theirs); err != nil {
		_ = link.Close()
		return nil, refuse(codeFailed, "%v", err)
	}
	return made, nil
}

// note tells of the first stream that is lost, and of the last that is back.
func (v *remoteVM) note(s *resume.Stream, lost bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.streams[s] = lost
	for other, lost := range v.streams {
		if lost && other != s {
			return
		}
	}
	switch warn := v.client.Warn; {
	case warn == nil || v.ctx.Err() != nil || v.hasty.Load():
	case lost:
		warn(fmt.Sprintf("lost the connection to the runner: trying again for %v", v.grace))
	default:
		warn("connected to the runner again")
	}
}

func (v *remoteVM) Destroy() {
	v.destroy.Do(func() {
		ctx, cancel := context.WithTimeout(context.Background(), destroyLimit)
		defer cancel()
		v.mu.Lock()
		v.cancel()
		streams := maps.Clone(v.streams)
		v.mu.Unlock()
		for s := range streams {
			_ = s.Close()
		}
		if !v.kept.Load() {
			if err := v.client.Remove(ctx, v.id); err != nil {
				if cancel(); unreachable(err) {
					v.lose()
				}
			}
		}
		for s := range streams {
			select {
			case <-s.Done():
			case <-ctx.Done():
				s.Fail(net.ErrClosed)
			}
		}
	})
}

// A conn tells a runner that has gone from a guest that has.
type conn struct {
	*resume.Stream
	vm *remoteVM
}

func (c conn) Read(p []byte) (int, error) {
	n, err := c.Stream.Read(p)
	return n, c.blame(err)
}

func (c conn) Write(p []byte) (int, error) {
	n, err := c.Stream.Write(p)
	return n, c.blame(err)
}

func (c conn) blame(err error) error {
	if err == nil || ordinary(err) {
		return err
	}
	if closed, ok := errors.AsType[*resume.ClosedError](err); ok {
		if reason, ok := strings.CutPrefix(closed.Reason, stopPrefix); ok {
			return &host.StopError{Reason: reason}
		}
	}
	c.vm.lose()
	return fmt.Errorf("%w: %w", host.ErrRunnerGone, err)
}

// ordinary reports whether a stream that is sound can give err.
func ordinary(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, net.ErrClosed) || errors.Is(err, os.ErrDeadlineExceeded)
}
