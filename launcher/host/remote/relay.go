package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/launcher/host/remote/internal/resume"
)

type streamID struct{ vm, stream string }

// A stream is the server's end of one of a client's connections to a guest.
type stream struct {
	*resume.Stream
	token  string // the id of the one that opened it
	cancel context.CancelCauseFunc
}

// attach makes the request's connection the one that carries a stream.
func (s *Server) attach(w http.ResponseWriter, r *http.Request, c caller) error {
	theirs, err := strconv.ParseUint(r.Header.Get(receivedHeader), 10, 64)
	if err != nil || r.Header.Get("Upgrade") != streamProtocol {
		return refuse(codeInvalid, "a stream needs the upgrade %s, and %s", streamProtocol, receivedHeader)
	}
	st, err := s.stream(r, c)
	if err != nil {
		return err
	}
	conn, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return err
	}
	ours := st.Detach()
	_ = conn.SetDeadline(time.Now().Add(requestTimeout))
	_, err = fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %s\r\n%s: %d\r\n\r\n", streamProtocol, receivedHeader, ours)
	// From here on the client learns of a fault by losing the connection.
	if err == nil && buffered.Reader.Buffered() == 0 {
		_ = conn.SetDeadline(time.Time{}) // the stream has heartbeats
		var link io.ReadWriteCloser = conn
		if s.private() || isDirect(r) {
			link = resume.Direct{ReadWriteCloser: conn}
		}
		_, _ = st.Attach(link, ours, theirs)
	} else {
		_ = conn.Close()
	}
	return nil
}

// isDirect reports whether r comes from this machine, and not through a tunnel or a proxy.
func isDirect(r *http.Request) bool {
	peer, err := netip.ParseAddrPort(r.RemoteAddr)
	return err == nil && peer.Addr().IsLoopback() && r.Header.Get(addressHeader) == r.RemoteAddr
}

// stream finds the one that r names, or for a PUT opens it.
func (s *Server) stream(r *http.Request, c caller) (*stream, error) {
	id := streamID{r.PathValue("vm"), r.PathValue("stream")}
	paused := r.Method == http.MethodPut && id.stream != holdStream && s.isPaused(r, c)
	s.mu.Lock()
	defer s.mu.Unlock()
	if st := c.account.streams[id]; st != nil && st.token == c.token && st.Err() == nil {
		return st, nil
	} else if v := c.account.vms[id.vm]; v != nil && v.left() {
		return nil, errAway
	} else if v != nil && v.ctx.Err() == nil && st == nil && r.Method != http.MethodPut && time.Since(v.adopted) < s.options.Grace {
		return nil, refuse(codeNotFound, "the runner was restarted, which has ended this connection, but the VM runs on")
	} else if st != nil || r.Method != http.MethodPut {
		return nil, refuse(codeNotFound, "the runner has given up the connection, after its grace time or to make room for another, or was restarted")
	}
	v, err := c.find(r)
	if err != nil {
		return nil, err
	}
	if err := s.checkStream(c, v, id); err != nil {
		return nil, err
	} else if paused {
		return nil, errPaused
	}
	ctx, cancel := context.WithCancelCause(v.ctx)
	st := &stream{resume.New(s.options.Grace), c.token, cancel}
	c.account.streams[id] = st
	if id.stream == holdStream && !v.kept {
		v.stopTimer()
	}
	s.running.Go(func() {
		defer cancel(nil)
		if id.stream == holdStream {
			s.hold(ctx, v, st)
		} else {
			s.relay(ctx, v, st)
		}
		<-st.Done()
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(c.account.streams, id)
	})
	return st, nil
}

func (s *Server) checkStream(c caller, v *vm, id streamID) error {
	// Streams outlast their VM while they have something to deliver.
	most, ever := host.MaxClients(v.size.memory), wire.MaxRequests+host.SpareConnections
	if c.account.makeRoom(id.vm, most) >= most+host.SpareConnections || len(c.account.streams) >= ever*(len(c.account.vms)+1) {
		return refuse(codeCrowded, "%v", host.ErrCrowded)
	} else if id.stream == holdStream {
		return nil
	} else if !idPattern().MatchString(id.stream) {
		return refuse(codeInvalid, "a stream's id is 16 hex digits")
	}
	_, err := v.ready()
	return err
}

// makeRoom counts a VM's streams. If they would keep a newcomer out of a sandbox, it first
// gives up the one whose client has been away for longest, which may have been killed.
func (a *account) makeRoom(vm string, most int) (open int) {
	var oldest *stream
	var longest time.Duration
	for id, st := range a.streams {
		if id.vm != vm || id.stream == holdStream || st.Err() != nil {
			continue
		}
		if open++; st.Away() > longest {
			oldest, longest = st, st.Away()
		}
	}
	if open < most || oldest == nil {
		return open
	}
	oldest.Fail(resume.ErrLost)
	return open - 1
}

func (s *Server) hold(ctx context.Context, v *vm, st *stream) {
	why := error(errReleased)
	select {
	case <-ctx.Done():
		why = context.Cause(ctx)
		st.CloseWith(why.Error())
	case <-st.Done():
		if errors.Is(st.Err(), resume.ErrLost) {
			why = errAbandoned
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !v.kept {
		v.end(why)
	}
}

// relay copies both ways until either side has ended.
func (s *Server) relay(ctx context.Context, v *vm, st *stream) {
	// A guest that stopped by itself is not the runner's doing, and may have last words.
	explain := func() bool {
		v.noticeHalt()
		why := cmp.Or(context.Cause(ctx), context.Cause(v.ctx)) // the VM's ends first
		if why == nil || errors.Is(why, errHalted) {
			return false
		}
		st.CloseWith(why.Error())
		return true
	}
	guest, err := v.guest.Dial()
	if err != nil {
		explain()
		st.CloseWith(stopReason(v.guest))
		return
	}
	interrupt := func() {
		_ = guest.SetDeadline(time.Now()) // Close alone leaves a Read waiting
		_ = guest.Close()
	}
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		if pump(guest, st, &s.metrics.toGuests) != nil {
			_, _ = io.Copy(io.Discard, st) // what the guest has already said is still to be delivered
		}
		interrupt()
	}()
	go func() {
		select {
		case <-sent:
		case <-st.Done():
			// A guest that takes nothing more does not keep its client's last bytes for ever.
			limit := time.AfterFunc(requestTimeout, interrupt)
			<-sent
			limit.Stop()
		}
	}()
	tell := func() {
		if explain() {
			interrupt()
		}
	}
	defer context.AfterFunc(ctx, tell)()
	if pump(st, guest, &s.metrics.fromGuests) == nil {
		tell()
		st.CloseWith(stopReason(v.guest))
		interrupt()
	}
	<-sent
}

// stopPrefix starts the reason of a stream that the guest or its VMM has ended, and not the runner.
const stopPrefix = "the guest stopped: "

// stopReason is empty unless guest has failed.
func stopReason(guest host.VM) string {
	if stop := host.Stopped(guest); stop != nil {
		return stopPrefix + stop.Reason
	}
	return ""
}

// pump copies until from ends, and returns an error only if to has.
func pump(to, from net.Conn, count *atomic.Int64) error {
	buf := make([]byte, 64<<10)
	for more := true; more; {
		n, err := from.Read(buf)
		if more = err == nil; n == 0 {
			continue
		}
		count.Add(int64(n))
		if _, err := to.Write(buf[:n]); err != nil {
			return err
		}
	}
	return nil
}
