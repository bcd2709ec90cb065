//go:build linux && amd64

package proxy

import (
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// A workload is the wire.End of one connection that the workload has made.
type workload struct {
	*batcher
	tcp *net.TCPConn
	to  target
	// heard is called once all that the workload sent is passed on, and done on closing.
	heard, done func()
}

func newWorkload(conn *net.TCPConn, to target, heard, done func()) *workload {
	return &workload{newBatcher(conn), conn, to, heard, sync.OnceFunc(done)}
}

func (w *workload) CloseWrite() error {
	w.flush()
	return w.tcp.CloseWrite()
}

func (w *workload) Close() error {
	defer w.done()
	return w.batcher.Close()
}

// Reset first gives the workload time to take what came before the reset.
func (w *workload) Reset() {
	defer w.done()
	deadline := time.Now().Add(lastWords)
	_ = w.tcp.SetWriteDeadline(deadline)
	w.flush()
	w.await(func() bool {
		info := w.info()
		return info == nil || info.Notsent_bytes == 0 || time.Now().After(deadline)
	})
	reset(w.tcp)
}

func (w *workload) AwaitGone() {
	w.heard()
	w.await(func() bool { return false })
}

// await waits for ready, and returns false if the workload closes its socket first.
// A close sends the same packet as a half-close. They differ under a keep-alive probe,
// which carries no data, and which a socket that is gone answers with a reset.
func (w *workload) await(ready func() bool) bool {
	const longestPause = 256 * time.Millisecond
	for pause := time.Millisecond; !ready(); pause = min(2*pause, longestPause) {
		if info := w.info(); info == nil || info.State == unix.BPF_TCP_CLOSE {
			return false
		}
		if pause == longestPause/2 { // most waits are over by now
			_ = w.tcp.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second})
		}
		time.Sleep(pause)
	}
	return true
}

// info returns nil once the proxy has closed the connection.
func (w *workload) info() (info *unix.TCPInfo) {
	if raw, err := w.tcp.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { info, _ = unix.GetsockoptTCPInfo(int(fd), unix.SOL_TCP, unix.TCP_INFO) })
	}
	return info
}
