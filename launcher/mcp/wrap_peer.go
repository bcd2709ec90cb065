package mcp

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
)

const (
	// wrappedVersion is the last with a handshake, by which a server can choose an earlier one.
	wrappedVersion = "2025-11-25"
	// progressGap is the least time between two reports of progress that are passed on.
	progressGap = 100 * time.Millisecond
)

// A peer is the wrapped server, as its client sees it. It is not the SDK's client, which
// queues a server's messages without bound and rounds large numbers. This one understands
// only answers, pings, progress and the news that tools have changed.
type peer struct {
	// life ends with the server's stdout.
	life context.Context
	// announced has a value when the server has said that its tools have changed.
	announced    chan struct{}
	instructions string
	outgoing     chan []byte

	mu      sync.Mutex
	lastID  int64
	waiting map[string]*waiter
}

type waiter struct {
	answer   chan message
	progress chan progress
}

type message struct {
	Version string          `json:"jsonrpc"`
	ID      json.RawMessage `json:"id,omitempty"`
	Method  string          `json:"method,omitempty"`
	Params  json.RawMessage `json:"params,omitempty"`
	Result  json.RawMessage `json:"result,omitempty"`
	Error   *jsonrpc.Error  `json:"error,omitempty"`
}

// params are those of every request that is made.
type params struct {
	ProtocolVersion string              `json:"protocolVersion,omitempty"`
	Capabilities    *struct{}           `json:"capabilities,omitempty"`
	ClientInfo      *sdk.Implementation `json:"clientInfo,omitempty"`

	Cursor    string                     `json:"cursor,omitempty"`
	Name      string                     `json:"name,omitempty"`
	Arguments map[string]json.RawMessage `json:"arguments,omitzero"`
	Meta      map[string]json.RawMessage `json:"_meta,omitempty"`
}

type progress struct {
	Token    json.RawMessage `json:"progressToken"`
	Progress float64         `json:"progress"`
	Total    float64         `json:"total"`
	Message  string          `json:"message"`
}

// newPeer calls stray with each line that is no message, such as a banner.
func newPeer(from io.Reader, to io.Writer, stray func([]byte)) *peer {
	life, end := context.WithCancelCause(context.Background())
	p := &peer{life: life, announced: make(chan struct{}, 1), outgoing: make(chan []byte, 2*maxCalls), waiting: map[string]*waiter{}}
	go func() {
		defer end(errEnded)
		p.receive(bufio.NewReaderSize(from, 64<<10), stray)
	}()
	go func() {
		for {
			select {
			case line := <-p.outgoing:
				_, _ = to.Write(append(line, '\n')) // a server that is gone ends life
			case <-life.Done():
				return
			}
		}
	}()
	return p
}

// receive waits for nobody, so a server can neither stall it nor make it hold more than a line.
func (p *peer) receive(from *bufio.Reader, stray func([]byte)) {
	for {
		line, err := readLine(from)
		var m message
		switch long, tooLong := errors.AsType[tooLongError](err); {
		case tooLong && !long.hasMethod && long.id != nil:
			offer(p.waiter(long.id).answer, message{Error: &jsonrpc.Error{Message: err.Error()}})
		case tooLong && !long.hasMethod:
			p.failAll(err) // there is no telling whose answer it was
		case tooLong && long.id != nil:
			offer(p.outgoing, long.refusal(err))
		case tooLong:
		case err != nil:
			return
		case json.Unmarshal(line, &m) != nil || m.Version != "2.0":
			stray(line)
		case m.Method == "":
			offer(p.waiter(m.ID).answer, m)
		case m.ID != nil && len(m.ID) <= 256:
			p.decline(m)
		case m.Method == "notifications/tools/list_changed":
			offer(p.announced, struct{}{})
		case m.Method == "notifications/progress":
			if report := new(progress); json.Unmarshal(m.Params, report) == nil {
				offer(p.waiter(report.Token).progress, *report)
			}
		}
	}
}

// offer drops a value for which there is no room.
func offer[T any](c chan<- T, value T) {
	select {
	case c <- value:
	default:
	}
}

// decline answers a request of the server's: for sampling, roots, elicitation or anything else.
func (p *peer) decline(request message) {
	reply := message{Version: "2.0", ID: request.ID, Result: []byte("{}")}
	if request.Method != "ping" {
		reply.Result, reply.Error = nil, &jsonrpc.Error{Code: jsonrpc.CodeMethodNotFound, Message: "a wrapped server can ask nothing of its client"}
	}
	offer(p.outgoing, encode(reply))
}

// waiter has nil channels for an id that nobody waits for.
func (p *peer) waiter(id json.RawMessage) waiter {
	p.mu.Lock()
	defer p.mu.Unlock()
	if w := p.waiting[string(id)]; w != nil {
		return *w
	}
	return waiter{}
}

func (p *peer) failAll(err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, w := range p.waiting {
		offer(w.answer, message{Error: &jsonrpc.Error{Message: err.Error()}})
	}
}

func (p *peer) notify(method string, params json.RawMessage) {
	offer(p.outgoing, encode(message{Version: "2.0", Method: method, Params: params}))
}

// call decodes the answer into result. hear, if set, is told of progress.
func (p *peer) call(ctx context.Context, method string, with params, result any, hear func(progress)) error {
	ctx, release := alsoUntil(ctx, p.life)
	defer release()
	w := &waiter{answer: make(chan message, 1)}
	p.mu.Lock()
	p.lastID++
	id := strconv.FormatInt(p.lastID, 10)
	if p.waiting[id] = w; hear != nil {
		w.progress, with.Meta = make(chan progress, 1), map[string]json.RawMessage{"progressToken": []byte(id)}
	}
	p.mu.Unlock()
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.waiting, id)
	}()

	send, request := p.outgoing, encode(message{Version: "2.0", ID: []byte(id), Method: method, Params: encode(with)})
	for reached, told := math.Inf(-1), (time.Time{}); ; {
		select {
		case send <- request:
			send = nil
		case report := <-w.progress:
			if report.Progress > reached && time.Since(told) >= progressGap {
				reached, told = report.Progress, time.Now()
				hear(report)
			}
		case answer := <-w.answer:
			return answer.decode(result)
		case <-ctx.Done():
			if len(w.answer) > 0 { // a server may answer, and end
				return (<-w.answer).decode(result)
			} else if send == nil && method != "initialize" {
				p.notify("notifications/cancelled", []byte(`{"requestId":`+id+`}`))
			}
			return context.Cause(ctx)
		}
	}
}

func (m message) decode(result any) error {
	if m.Error != nil {
		return fmt.Errorf("the server failed: %.1000q", m.Error.Message)
	} else if err := json.Unmarshal(m.Result, result); err != nil {
		return fmt.Errorf("the server's answer cannot be read: %.200q", err.Error())
	}
	return nil
}

// greet offers the server no capability.
func (p *peer) greet(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, answerTime, errSilent)
	defer cancel()
	var answer struct{ ProtocolVersion, Instructions string }
	if err := p.call(ctx, "initialize", params{ProtocolVersion: wrappedVersion, Capabilities: &struct{}{}, ClientInfo: implementation()}, &answer, nil); err != nil {
		return err
	}
	if v := answer.ProtocolVersion; v > wrappedVersion || !slices.Contains(sdk.SupportedProtocolVersions(), v) {
		return fmt.Errorf("the server speaks version %s of the protocol, which is not supported", quote(v))
	}
	p.instructions = answer.Instructions
	p.notify("notifications/initialized", nil)
	return nil
}
