package host

import (
	"context"
	"errors"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// A relayRig is a gateway with a real link on one side, and a server on loopback on the other.
type relayRig struct {
	*guestGateway
	t        *testing.T
	listener net.Listener
	open     func() (net.Conn, error)
	accept   func() (net.Conn, error)
}

func newRelayRig(t *testing.T) *relayRig {
	r := &relayRig{t: t}
	near, far := net.Pipe()
	agent, err1 := wire.Multiplex(near, false)
	host, err2 := wire.Multiplex(far, true)
	listener, err3 := net.Listen("tcp", "127.0.0.1:0")
	r.must(err1, err2, err3)
	t.Cleanup(func() { _, _, _ = agent.Close(), host.Close(), listener.Close() })
	r.listener, r.open, r.accept = listener, agent.Open, host.Accept
	r.guestGateway = Gateway{Map: map[string]string{"a.test:25": listener.Addr().String()}}.open(Spec{Egress: []manifest.Egress{{Host: "a.test", Port: 25}}})
	return r
}

func (r *relayRig) must(errs ...error) {
	r.t.Helper()
	if err := errors.Join(errs...); err != nil {
		r.t.Fatal(err)
	}
}

// join returns the two ends of a new connection, and a context that ends when the gateway is done with it.
func (r *relayRig) join(service byte) (*wire.Chunks, *net.TCPConn, context.Context) {
	stream, err1 := r.open()
	guest, err2 := r.accept()
	r.must(err1, err2)
	serving, done := context.WithCancel(context.Background())
	go func() { r.serve(r.t.Context(), guest, service); done() }()
	_, err1 = stream.Write(wire.Destination{Host: "a.test", Port: 25}.Append(nil))
	_, err2 = stream.Read(make([]byte, 1))
	server, err3 := r.listener.Accept()
	r.must(err1, err2, err3)
	r.t.Cleanup(func() { _ = server.Close() })
	deadline := time.Now().Add(time.Minute)
	r.must(stream.SetDeadline(deadline), server.SetDeadline(deadline))
	return wire.NewChunks(stream), server.(*net.TCPConn), serving
}

func (r *relayRig) expect(from io.Reader, want string, reset bool) {
	r.t.Helper()
	got, err := io.ReadAll(from)
	if timeout, ok := errors.AsType[net.Error](err); string(got) != want || (err != nil) != reset || ok && timeout.Timeout() {
		r.t.Errorf("got %q, %v; want %q, and a reset: %v", got, err, want, reset)
	}
}

func (r *relayRig) say(to io.Writer, text string) {
	_, err := io.WriteString(to, text)
	r.must(err)
}

func (r *relayRig) awaitEnd(serving context.Context) {
	r.t.Helper()
	select {
	case <-serving.Done():
	case <-time.After(time.Minute):
		r.t.Error("the gateway holds on to the connection")
	}
}

func TestGatewayPassesOnEachWayOfClosing(t *testing.T) {
	r := newRelayRig(t)

	agent, server, serving := r.join(wire.ServiceRelay)
	r.must(server.CloseWrite())
	r.expect(agent, "", false)
	r.say(agent, "after the server's end")
	r.must(agent.CloseWrite(), agent.Close())
	r.expect(server, "after the server's end", false)
	r.awaitEnd(serving)

	agent, server, serving = r.join(wire.ServiceRelay)
	r.must(agent.CloseWrite())
	r.expect(server, "", false)
	r.say(server, "before a reset")
	r.must(server.SetLinger(0), server.Close())
	r.expect(agent, "before a reset", true)
	r.must(agent.Close())
	r.awaitEnd(serving)

	agent, server, serving = r.join(wire.ServiceRelay)
	agent.Reset()
	if _, err := io.ReadAll(server); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("a reset reached the server as %v", err)
	}
	r.awaitEnd(serving)

	agent, _, serving = r.join(wire.ServiceRelay) // this server never closes
	r.must(agent.CloseWrite(), agent.Close())
	r.awaitEnd(serving)

	agent, server, serving = r.join(wire.ServiceEgress)
	r.say(server, "in no chunk")
	r.must(server.CloseWrite())
	r.expect(agent.Conn, "in no chunk", false)
	r.say(agent, "in a chunk")
	r.must(agent.CloseWrite(), agent.Close())
	r.expect(server, "in a chunk", false)
	r.awaitEnd(serving)
}

func TestGatewayGivesUpOnAStalledServerOnlyForItsSlot(t *testing.T) {
	r := newRelayRig(t)
	r.stallLimit = 10 * time.Millisecond
	r.free.Store(2)
	agent, _, stalled := r.join(wire.ServiceRelay)
	go func() {
		for data := make([]byte, 1<<20); stalled.Err() == nil; {
			if _, err := agent.Write(data); err != nil {
				return
			}
		}
	}()
	go func() { agent.AwaitGone(); agent.Reset() }()
	if time.Sleep(50 * r.stallLimit); stalled.Err() != nil {
		t.Fatal("it was reset while a slot was free")
	}
	_, _, idle := r.join(wire.ServiceRelay)
	if r.awaitEnd(stalled); idle.Err() != nil {
		t.Error("a connection with nothing to send was reset")
	}
}
