//go:build linux && amd64

package egress

import (
	"io"
	"net"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/attest/activity"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

func chunk(data string) string { return "\x00" + string(rune(len(data))) + data }

// The proxy is not trusted to keep to the rules or the caps, and nor is the host.
func TestUplink(t *testing.T) {
	var log activity.Recorder
	dialled := 0
	m := &manifest.Manifest{Egress: []manifest.Egress{{Host: "a.test", Port: 443}}, Network: manifest.Network{MaxDownload: 15}}
	u := newUplink(m, func() (net.Conn, error) {
		dialled++
		near, far := net.Pipe()
		go func() {
			_, _ = far.Read(make([]byte, 300))
			_, _ = io.WriteString(far, string(rune(wire.Reached))+chunk("0123456789")+chunk(""))
			_ = far.Close()
		}()
		return near, nil
	}, func() time.Time { return time.UnixMilli(7) }, &log)
	requests, err := net.Listen("unix", filepath.Join(t.TempDir(), "s"))
	if err != nil {
		t.Fatal(err)
	}
	stop := u.serve(requests)
	const now = "\x00\x00\x00\x00\x00\x00\x00\x07"
	for _, step := range []struct {
		host  string
		reach wire.Reach
		data  string
	}{{"b.test", wire.NotListed, ""}, {"a.test", wire.Reached, now + chunk("0123456789") + chunk("")}, {"a.test", wire.Reached, now + chunk("01234")}, {"a.test", wire.CapMet, ""}} {
		conn, err := net.Dial("unix", requests.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		_, _ = conn.Write(wire.Destination{Host: step.host, Port: 443}.Append(nil))
		if got, _ := io.ReadAll(conn); string(got) != string(rune(step.reach))+step.data {
			t.Errorf("%+v: got %q", step, got)
		}
		_ = conn.Close()
	}
	stop()
	got := log.Log()
	if want := (activity.Connection{To: "a.test:443", Count: 2, Received: 15}); dialled != 2 || len(got.Connections) != 1 || got.Connections[0] != want {
		t.Errorf("the host was asked %d times, and the log has %+v", dialled, got.Connections)
	}
	if len(got.Denials) != 1 || got.Denials[0].Count != 2 || !strings.HasPrefix(got.Denials[0].Flag, "--max-download ") {
		t.Errorf("the denials are %+v", got.Denials)
	}
}

// The host counts what it has sent, read or not, and the agent must keep step with it.
func TestUplinkCountsWhatNobodyReads(t *testing.T) {
	var log activity.Recorder
	m := &manifest.Manifest{Egress: []manifest.Egress{{Host: "a.test", Port: 443}}, Network: manifest.Network{MaxDownload: 25}}
	hungUp := make(chan struct{})
	u := newUplink(m, func() (net.Conn, error) {
		near, far := net.Pipe()
		go func() {
			_, _ = far.Read(make([]byte, 300))
			_, _ = far.Write([]byte{byte(wire.Reached)})
			go func() { _, _ = io.Copy(io.Discard, far) }()
			<-hungUp
			for range 3 {
				_, _ = io.WriteString(far, chunk("0123456789"))
			}
			_ = far.Close()
		}()
		return halfClosing{near}, nil
	}, func() time.Time { return time.UnixMilli(7) }, &log)
	proxy, local := net.Pipe()
	go func() {
		_, _ = proxy.Write(wire.Destination{Host: "a.test", Port: 443}.Append(nil))
		_, _ = proxy.Read(make([]byte, 1))
		_ = proxy.Close()
		close(hungUp)
	}()
	u.carry(t.Context(), local, func() {})
	if got := log.Log().Denials; len(got) != 1 || !strings.HasPrefix(got[0].Flag, "--max-download ") {
		t.Errorf("the denials are %+v", got)
	}
}

// halfClosing can be read after Close, as a stream of the link can.
type halfClosing struct{ net.Conn }

func (halfClosing) Close() error { return nil }
