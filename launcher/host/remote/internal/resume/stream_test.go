package resume

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

const grace = 2 * time.Minute

func pair(t *testing.T) (a, b *Stream) {
	a, b = New(grace), New(grace)
	t.Cleanup(func() { a.Fail(net.ErrClosed); b.Fail(net.ErrClosed) })
	return a, b
}

// join connects two ends. wrap may spoil a's side of the connection.
func join(a, b *Stream, wrap func(net.Conn) io.ReadWriteCloser) (lost <-chan struct{}, err error) {
	x, y := net.Pipe()
	atA, atB := a.Detach(), b.Detach()
	lost, err = a.Attach(wrap(x), atA, atB)
	_, other := b.Attach(y, atB, atA)
	return lost, errors.Join(err, other)
}

func mustJoin(t *testing.T, a, b *Stream) {
	t.Helper()
	if _, err := join(a, b, func(c net.Conn) io.ReadWriteCloser { return c }); err != nil {
		t.Fatal(err)
	}
}

// brittle breaks in the middle of a write, once it has taken left bytes.
type brittle struct {
	net.Conn
	left int
}

func (b *brittle) Write(p []byte) (int, error) {
	if b.left -= len(p); b.left < 0 {
		_, _ = b.Conn.Write(p[:max(0, len(p)+b.left)])
		return len(p), b.Close()
	}
	return b.Conn.Write(p)
}

func TestEveryByteArrivesOnceOverBreakingConnections(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := pair(t)
		random, sent := rand.New(rand.NewPCG(1, 2)), make([]byte, 5*Window)
		_, _ = rand.NewChaCha8([32]byte{}).Read(sent)
		breaks := make(chan int)
		go func() {
			for n := 0; ; n++ {
				lost, err := join(a, b, func(c net.Conn) io.ReadWriteCloser { return &brittle{c, random.IntN(300 << 10)} })
				if err != nil {
					breaks <- n
					return
				}
				<-lost
			}
		}()
		go func() { _, _ = a.Write(sent) }()
		go func() { _, _ = io.CopyN(b, b, int64(len(sent))); _ = b.Close() }()
		if got, err := io.ReadAll(a); err != nil || !bytes.Equal(got, sent) {
			t.Errorf("got %d bytes of %d, or others, and %v", len(got), len(sent), err)
		}
		if n := <-breaks; n < 20 {
			t.Errorf("only %d connections broke", n)
		}
	})
}

func TestAWriterStopsAtTheWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := pair(t)
		mustJoin(t, a, b)
		_ = a.SetWriteDeadline(time.Now().Add(time.Hour))
		if n, err := a.Write(make([]byte, 2*Window)); n != Window || !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("wrote %d bytes to an end that does not read, with %v", n, err)
		}
		if a.Err() != nil || a.Outage() != 0 {
			t.Errorf("a slow reader counts as an outage of %v: %v", a.Outage(), a.Err())
		}
	})
}

// mute is a connection that a network has silently dropped.
type mute struct{ net.Conn }

func (mute) Write(p []byte) (int, error) { return len(p), nil }

func TestDeadlinesStandStillDuringAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := pair(t)
		if _, err := join(a, b, func(c net.Conn) io.ReadWriteCloser { return mute{c} }); err != nil {
			t.Fatal(err)
		}
		const patience, outage = 10 * time.Second, 100 * time.Second
		began := time.Now()
		_ = b.SetDeadline(began.Add(patience))
		_, _ = a.Write([]byte("x"))
		time.AfterFunc(outage, func() { mustJoin(t, a, b) })
		if _, err := b.Read(make([]byte, 1)); err != nil {
			t.Fatalf("after %v: %v", time.Since(began), err)
		}
		_, err := b.Read(make([]byte, 1))
		if took := time.Since(began); !errors.Is(err, os.ErrDeadlineExceeded) || took != outage-late+patience {
			t.Errorf("got %v after %v", err, took)
		}
	})
}

func TestAStreamEndsAfterItsGrace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := pair(t)
		_, _ = join(a, b, func(c net.Conn) io.ReadWriteCloser { return mute{c} })
		began := time.Now()
		_, err := b.Read(make([]byte, 1))
		if took := time.Since(began); !errors.Is(err, ErrLost) || took != silence+grace {
			t.Errorf("got %v after %v", err, took)
		}
	})
}

func TestACloseDeliversDataAndReasonAfterAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := pair(t)
		_, _ = a.Write([]byte("last words"))
		a.CloseWith("stopping")
		time.Sleep(grace / 2)
		mustJoin(t, a, b)
		got, err := io.ReadAll(b)
		if closed, ok := errors.AsType[*ClosedError](err); !ok || closed.Reason != "stopping" || string(got) != "last words" {
			t.Errorf("got %q and %v", got, err)
		}
		if synctest.Wait(); !errors.Is(a.Err(), io.EOF) {
			t.Errorf("the closing end has %v", a.Err())
		}
	})
}

func frame(kind byte, number uint64, body int) []byte {
	return append(binary.BigEndian.AppendUint64([]byte{kind}, number), make([]byte, body)...)
}

func TestAnEndThatBreaksTheRulesIsCutOff(t *testing.T) {
	full := frame(frameData, maxData, maxData)
	for name, c := range map[string]struct {
		sent []byte
		want error
	}{
		"a whole window":    {slices.Concat(bytes.Repeat(full, Window/maxData), frame(frameEnd, 0, 0)), io.EOF},
		"over the window":   {bytes.Repeat(full, Window/maxData+1), ErrProtocol},
		"a huge frame":      {frame(frameData, 1<<62, 0), ErrProtocol},
		"an ack of nothing": {frame(frameAck, 1, 0), ErrProtocol},
		"a long reason":     {frame(frameEnd, maxReason+1, maxReason+1), ErrProtocol},
		"an unknown kind":   {frame(9, 0, 0), ErrProtocol},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s, _ := pair(t)
				x, y := net.Pipe()
				_, _ = s.Attach(x, 0, 0)
				go func() { _, _ = io.Copy(io.Discard, y) }()
				_, _ = y.Write(c.sent)
				if <-s.Done(); !errors.Is(s.Err(), c.want) {
					t.Errorf("got %v, want %v", s.Err(), c.want)
				}
			})
		})
	}
}

func TestAResumeBeyondWhatWasSentIsRefused(t *testing.T) {
	s, _ := pair(t)
	_, _ = s.Write([]byte("abc"))
	x, _ := net.Pipe()
	if _, err := s.Attach(x, 0, 4); !errors.Is(err, ErrProtocol) {
		t.Errorf("got %v", err)
	}
}
