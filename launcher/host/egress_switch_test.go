package host

import (
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"time"
)

func TestNothingPassesAnEgressSwitchThatIsOff(t *testing.T) {
	var s EgressSwitch
	// open returns a guest's end and, once the request is let through, the gateway's.
	open := func() (net.Conn, <-chan net.Conn) {
		guest, gateway := net.Pipe()
		served := make(chan net.Conn, 1)
		go s.pass(t.Context(), gateway, func(conn net.Conn) { served <- conn })
		return guest, served
	}
	guest, served := open()
	gateway := <-served
	up, far := net.Pipe()
	go func() { _, _ = io.Copy(up, gateway) }()
	arrives := func(at net.Conn, within time.Duration) bool {
		_ = at.SetReadDeadline(time.Now().Add(within))
		_, err := at.Read(make([]byte, 1))
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatal(err)
		}
		return err == nil
	}

	s.Set(false)
	go func() { _, _ = guest.Write([]byte{1}) }()
	go func() { _, _ = gateway.Write([]byte{2}) }()
	_, later := open()
	if arrives(far, 100*time.Millisecond) || arrives(guest, 100*time.Millisecond) || len(later) > 0 {
		t.Fatal("a byte or a new connection has passed")
	}
	s.Set(true)
	if <-later; !arrives(far, time.Minute) || !arrives(guest, time.Minute) {
		t.Error("a byte was lost")
	}
}
