package test

import (
	"bufio"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

// The proxy's own tests compare far more. This one has the real kernel, agent and host in between.
func TestNetworkKeepsBytesAndClosings(t *testing.T) {
	needVM(t)
	t.Parallel()
	var resets atomic.Int32
	released := make(chan struct{})
	serve := func(conn net.Conn, tcp *net.TCPConn) {
		in, head := bufio.NewReader(conn), ""
		for !strings.HasSuffix(head, "\r\n\r\n") {
			line, err := in.ReadString('\n')
			if head += line; err != nil {
				return
			}
		}
		_, _ = io.WriteString(conn, "HTTP/1.0 299 As  it is\r\n\r\n"+head)
		switch _, way, _ := strings.Cut(strings.Fields(head)[1], "?"); way {
		case "close":
			_, _ = io.WriteString(conn, "the end")
		case "reset":
			_, _ = io.Copy(io.Discard, in)
			_ = tcp.SetLinger(0)
		case "listen":
			if _, err := in.ReadByte(); errors.Is(err, syscall.ECONNRESET) {
				resets.Add(1)
			}
		case "late":
			<-released
			_, _ = io.WriteString(conn, "still open")
		case "release":
			close(released)
		case "hold":
			<-t.Context().Done()
		}
	}
	root := issueCertificate(t, nil, nil, time.Hour)
	config := &tls.Config{Certificates: []tls.Certificate{*issueCertificate(t, root, []string{"open.test"}, time.Hour)}}
	plain := listenRaw(t, func(conn net.Conn) { serve(conn, conn.(*net.TCPConn)) })
	secure := listenRaw(t, func(conn net.Conn) { serve(tls.Server(conn, config), conn.(*net.TCPConn)) })
	stdout, stderr, _ := runOnline(t, slices.Concat(
		startUpstreams(t).flags(map[string]string{"raw.test:80 plain.test:80": plain, "open.test:443": secure}),
		allowFlags("tcp://raw.test:80", "http://plain.test", "open.test"),
		[]string{"--trust-root", saveCertificate(t, root), "--memory", "256M", "--in", "testdata/network/closing.py", "python3", "closing.py"})...)
	const want = `raw.test close the end
raw.test reset (reset)
plain.test close the end
plain.test reset (reset)
open.test close the end
half-closed still open
`
	if stdout != want || resets.Load() != 3 {
		t.Errorf("the server saw %d resets of 3, and the workload\n%s\n%s", resets.Load(), stdout, stderr)
	}
}
