package mcp

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/cloister/cloister/attest/shared/smallfile"
)

// maxMessage bounds what a client or a wrapped server sends at once.
const maxMessage = 8 << 20

func trimMark(line []byte) []byte { return smallfile.Text(line) }

// readLine skips blank lines. After a tooLongError, r is at the start of the next line.
func readLine(r *bufio.Reader) ([]byte, error) {
	var line []byte
	for {
		part, err := r.ReadSlice('\n')
		if line = append(line, part...); len(line) > maxMessage {
			var o outline
			for _, _ = o.Write(line); errors.Is(err, bufio.ErrBufferFull); _, _ = o.Write(part) {
				part, err = r.ReadSlice('\n')
			}
			return nil, tooLongError{o.head()}
		} else if errors.Is(err, bufio.ErrBufferFull) {
			continue
		}
		if line = bytes.TrimSpace(trimMark(line)); len(line) > 0 {
			return line, nil
		} else if err != nil {
			return nil, err
		}
	}
}

// serveLines serves one client, until in or ctx ends.
func serveLines(ctx context.Context, server *sdk.Server, in io.Reader, out io.Writer) error {
	c := &lineConn{out: out, incoming: make(chan jsonrpc.Message), closed: make(chan struct{})}
	session, err := server.Connect(ctx, c, nil)
	if err != nil {
		return err
	}
	go c.receive(bufio.NewReaderSize(in, 64<<10))
	ended := make(chan struct{})
	go func() {
		_ = session.Wait() // a client that is gone cannot be told why
		close(ended)
	}()
	select {
	case <-ended:
	case <-ctx.Done():
		// Calls have ended with ctx. A client that reads should learn why.
		for deadline := time.Now().Add(time.Second); c.unanswered.Load() > 0 && time.Now().Before(deadline); {
			time.Sleep(5 * time.Millisecond)
		}
	}
	return c.Close()
}

// A lineConn is the stdio transport. The SDK's own ends the session, and so every
// sandbox, at a line that it cannot read. This one answers the line and carries on.
type lineConn struct {
	writing    sync.Mutex
	out        io.Writer
	incoming   chan jsonrpc.Message
	unanswered atomic.Int64
	closed     chan struct{}
	closing    sync.Once
}

func (c *lineConn) receive(in *bufio.Reader) {
	defer close(c.incoming)
	for {
		line, err := readLine(in)
		if long, ok := errors.AsType[tooLongError](err); ok {
			c.refuse(long.head, err)
			continue
		} else if err != nil {
			return
		}
		var message jsonrpc.Message
		if json.Valid(line) { // which also bounds its depth
			message, err = jsonrpc.DecodeMessage(line)
		}
		if err != nil || message == nil {
			var o outline
			_, _ = o.Write(line)
			c.refuse(o.head(), err)
			continue
		}
		if request, ok := message.(*jsonrpc.Request); ok && request.IsCall() {
			c.unanswered.Add(1)
		}
		select {
		case c.incoming <- message:
		case <-c.closed:
			return
		}
	}
}

func (c *lineConn) refuse(h head, cause error) {
	if answer := h.refusal(cause); answer != nil {
		_ = c.writeLine(answer)
	}
}

func (c *lineConn) writeLine(line []byte) error {
	c.writing.Lock()
	defer c.writing.Unlock()
	_, err := c.out.Write(append(line, '\n'))
	return err
}

func (c *lineConn) Connect(context.Context) (sdk.Connection, error) { return c, nil }

func (c *lineConn) Read(context.Context) (jsonrpc.Message, error) {
	select {
	case message, open := <-c.incoming:
		if open {
			return message, nil
		}
	case <-c.closed:
	}
	return nil, io.EOF
}

func (c *lineConn) Write(_ context.Context, message jsonrpc.Message) error {
	if _, ok := message.(*jsonrpc.Response); ok {
		defer c.unanswered.Add(-1)
	}
	line, err := jsonrpc.EncodeMessage(message)
	if err != nil {
		return err
	}
	return c.writeLine(line)
}

func (c *lineConn) Close() error {
	c.closing.Do(func() { close(c.closed) })
	return nil
}

func (*lineConn) SessionID() string { return "" }
