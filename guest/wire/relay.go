package wire

import (
	"errors"
	"io"
	"sync"
	"sync/atomic"
)

// An End is one side of a connection that is relayed, with each way that TCP has to
// close it.
type End interface {
	CloseWrite() error
	Close() error
	Reset()
	// AwaitGone is for when the peer has sent all that it will. It returns once the
	// peer reads no more either, or the End is closed.
	AwaitGone()
}

// Relay runs forth, which carries a's bytes to b, and back, which carries b's to a,
// and closes both ends as their peers do. Each function must return nil at the end
// of its input. An error resets the connection.
func Relay(a, b End, forth, back func() error) {
	var closing sync.Once
	var ended atomic.Int32
	carry := func(from, to End, pass func() error) {
		if pass() != nil {
			closing.Do(func() { from.Reset(); to.Reset() })
			return
		}
		if _ = to.CloseWrite(); ended.Add(1) == 1 {
			from.AwaitGone()
		}
		closing.Do(func() { _, _ = from.Close(), to.Close() })
	}
	var other sync.WaitGroup
	other.Go(func() { carry(a, b, forth) })
	carry(b, a, back)
	other.Wait()
}

// Pass returns a function for Relay that changes nothing. It goes on after a failed
// write: what that peer had sent is still to be delivered, and the other direction
// then finds that it has gone.
func Pass(to io.Writer, from io.Reader, bufferSize int) func() error {
	return func() error {
		for buf := make([]byte, bufferSize); ; {
			n, err := from.Read(buf)
			if n > 0 {
				_, _ = to.Write(buf[:n])
			}
			if errors.Is(err, io.EOF) {
				return nil
			} else if err != nil {
				return err
			}
		}
	}
}
