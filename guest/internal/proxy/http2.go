//go:build linux && amd64

package proxy

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
)

// maxStreams bounds the proxy's memory for one connection. Most servers allow far fewer.
const maxStreams = 1024

// An http2 relays frames, so the client and the server themselves agree on settings, flow
// control and how each stream ends. The server never learns of a stream that is denied.
type http2 struct {
	*session
	// greeted says that the workload has the server's settings, before which it may get no frame.
	greeted atomic.Bool

	// These belong to requests. Once a block is changed or dropped, the server's table is no
	// longer the workload's, and all that follow must be written anew.
	lastOpened, lastPassed uint32
	rewriting              bool

	mu sync.Mutex
	// uploads has each request that has not ended, with the bytes that it owes, or -1.
	uploads map[uint32]int64
	// replies has each response that is awaited, if there are credentials to mask.
	replies map[uint32]*reply
	// ready is where each reply writes what may pass, and latest the one that last did.
	ready  bytes.Buffer
	latest *reply
	// window and streamWindow are how much data the workload accepts now, and on a new stream.
	// unknown is what the proxy has sent of its own, for which the server must get no credit.
	window, streamWindow, unknown int
}

func newHTTP2(s *session) *http2 {
	return &http2{
		session: s, rewriting: s.credentials != nil,
		uploads: map[uint32]int64{}, replies: map[uint32]*reply{}, window: firstWindow, streamWindow: firstWindow,
	}
}

// requests starts at the workload's preface. opened is 1 after an upgrade, whose request is that stream.
func (c *http2) requests(opened uint32) error {
	c.lastOpened, c.lastPassed = opened, opened
	if start, err := c.client.in.Peek(len(preface)); err != nil {
		return err
	} else if string(start) != preface {
		return c.malformed(c.to, "it is not HTTP/2")
	}
	_ = c.client.forward(c.server, int64(len(preface)))
	agreed := opened > 0 || c.server.secure != nil && c.server.secure.ConnectionState().NegotiatedProtocol == "h2"
	for blocks := newBlockReader(c.client, maxRequestHead); ; {
		f, err := c.client.peekFrame()
		if err == nil && !agreed {
			agreed, err = c.awaitGreeting(f)
		}
		if err == nil {
			err = c.fromClient(f, blocks)
		}
		if errors.Is(err, errFrame) {
			return c.malformed(c.to, err.Error())
		} else if err != nil {
			return err
		}
	}
}

// awaitGreeting holds f back until the server has shown that it speaks HTTP/2, as one that
// speaks HTTP/1 could find a request in it. It lets settings pass, for which a server may
// be waiting, unless they could end a line.
func (c *http2) awaitGreeting(f frame) (greeted bool, _ error) {
	if f.kind == frameSettings && f.length <= safeFrameSize {
		if whole, err := c.client.in.Peek(int(f.size())); err != nil || !bytes.ContainsAny(whole, "\r\n") {
			return false, err
		}
	}
	if !c.await(c.greeted.Load) {
		return false, errGone
	}
	return true, nil
}

func (c *http2) fromClient(f frame, blocks *blockReader) error {
	switch f.kind {
	case frameHeaders:
		b, err := blocks.read(f)
		if err != nil {
			return err
		} else if f.stream%2 == 0 {
			return errFrame
		} else if f.stream > c.lastOpened {
			return c.open(b)
		}
		return c.passTrailers(b)
	case frameData:
		return c.passUpload(f)
	case framePush, frameContinuation:
		return errFrame
	case frameSettings, frameWindow:
		if f.stream == 0 {
			return c.passWindows(f)
		}
	case frameReset:
		c.server.sendFrames(windowFrame(0, c.forget(f.stream)))
	}
	// To the server, a frame for a stream that it has never seen is an error.
	if (f.kind == frameReset || f.kind == frameWindow) && f.stream%2 == 1 && f.stream > c.lastPassed {
		return c.client.forward(io.Discard, f.size())
	}
	return c.client.passFrame(c.server, f)
}

// open judges the request that starts a stream.
func (c *http2) open(b *block) error {
	c.lastOpened = b.stream
	r, err := c.readRequest(b)
	if err == nil {
		err = c.judge(r, c.to)
	}
	c.mu.Lock()
	crowded := max(len(c.uploads), len(c.replies)) >= maxStreams
	c.mu.Unlock()
	if err == nil && crowded {
		err = c.deny("send a request to "+c.to.String(), fmt.Sprintf("%d streams are open already", maxStreams), "")
	}
	if err != nil {
		if c.rewriting = true; !c.await(c.greeted.Load) {
			return errGone
		}
		c.answer(b.stream, r.method, !b.ends(), refusalStatus(err), err)
		return nil
	}
	c.mu.Lock()
	if !b.ends() {
		c.uploads[b.stream], _ = r.fields.contentLength()
	}
	if c.credentials != nil {
		c.replies[b.stream] = &reply{method: r.method, part: c.credentials.add(r), grpc: r.method == http.MethodPost && isGRPC(r.fields)}
		b.fields = r.fields
	}
	c.mu.Unlock()
	c.lastPassed = b.stream
	c.passBlock(b)
	return nil
}

// readRequest refuses what a server that turns requests into HTTP/1 could misread.
func (c *http2) readRequest(b *block) (*request, error) {
	r := &request{method: b.fields.get(":method"), target: b.fields.get(":path"), protocol: b.fields.get(":protocol"), fields: b.fields}
	scheme := b.fields.get(":scheme")
	switch length, _ := b.fields.contentLength(); {
	case r.method == http.MethodConnect && r.protocol == "websocket":
		r.method = http.MethodGet // RFC 8441
	case r.method == http.MethodConnect:
		return r, c.deny("CONNECT "+c.to.String(), "a rule allows requests for paths, and no tunnel", "")
	case r.protocol != "" || b.ends() && length > 0:
		return r, c.malformed(c.to, "it has a protocol without CONNECT, or a length without a body")
	}
	if scheme != "https" && scheme != "http" || r.target != "*" && !strings.HasPrefix(r.target, "/") {
		return r, c.malformed(c.to, "its scheme or its path is not one")
	}
	pseudo := []string{":method", ":scheme", ":authority", ":path", ":protocol"}
	for _, f := range b.fields {
		if i := slices.Index(pseudo, f.name); i >= 0 {
			pseudo = slices.Delete(pseudo, i, i+1)
			continue
		}
		pseudo = nil
		if !isToken(f.name) || f.name != strings.ToLower(f.name) || slices.Contains([]string{"connection", "transfer-encoding", "upgrade"}, f.name) {
			return r, c.malformed(c.to, "a header is repeated, out of place or not allowed in HTTP/2")
		}
	}
	return r, nil
}

func (c *http2) passBlock(b *block) {
	if c.rewriting {
		b.raw = b.encode(true)
	}
	c.server.sendFrames(b.raw)
}

func (c *http2) passTrailers(b *block) error {
	if open, err := c.noteUpload(b.frame, 0); err != nil || !open {
		c.rewriting = true
		return err
	} else if err := c.judgeTrailers(b.fields, c.to); err != nil {
		return err
	}
	c.passBlock(b)
	return nil
}

func (c *http2) passUpload(f frame) error {
	before, after, err := c.client.padding(f)
	if err != nil {
		return err
	}
	if open, err := c.noteUpload(f, int64(f.length-before-after)); err != nil {
		return err
	} else if open {
		return c.client.passFrame(c.server, f)
	} else if !c.await(c.greeted.Load) {
		return errGone
	}
	c.client.sendFrames(windowFrame(0, f.length))
	return c.client.forward(io.Discard, f.size())
}

// noteUpload holds a body to its Content-Length, and reports whether the server awaits f.
func (c *http2) noteUpload(f frame, n int64) (open bool, _ error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	owed, open := c.uploads[f.stream]
	if open && owed >= 0 {
		if n > owed || f.ends() && n < owed {
			return false, c.malformed(c.to, "its body is not as long as Content-Length says")
		}
		c.uploads[f.stream] -= n
	}
	if f.ends() {
		delete(c.uploads, f.stream)
	}
	return open, nil
}

// passWindows notes how much data the workload accepts.
func (c *http2) passWindows(f frame) error {
	payload, err := c.client.peekPayload(f)
	if err != nil {
		return err
	}
	granted, withheld := 0, 0
	c.mu.Lock()
	if f.kind == frameWindow && len(payload) == 4 {
		granted = int(binary.BigEndian.Uint32(payload) & lowBits31)
		withheld = min(granted, c.unknown)
		c.window, c.unknown = c.window+granted, c.unknown-withheld
	}
	for ; f.kind == frameSettings && len(payload) >= 6; payload = payload[6:] {
		if binary.BigEndian.Uint16(payload) == settingWindow {
			c.streamWindow = int(binary.BigEndian.Uint32(payload[2:]))
		}
	}
	c.mu.Unlock()
	if withheld == 0 {
		return c.client.passFrame(c.server, f)
	}
	c.server.sendFrames(windowFrame(0, granted-withheld))
	return c.client.forward(io.Discard, f.size())
}

// answer ends a stream with the proxy's own response. It leaves out a reason for which
// the workload has no room.
func (c *http2) answer(stream uint32, method string, uploading bool, status int, reason error) {
	body := []byte(reason.Error() + "\n")
	c.mu.Lock()
	if method == http.MethodHead || len(body) > min(c.window, c.streamWindow) {
		body = nil
	}
	c.window, c.unknown = c.window-len(body), c.unknown+len(body)
	c.mu.Unlock()
	head := &block{frame: frame{stream: stream}, fields: fields{
		{name: ":status", value: strconv.Itoa(status)}, {name: "content-type", value: "text/plain; charset=utf-8"},
	}}
	frames := append(head.encode(c.credentials != nil), dataFrames(stream, body, flagEndStream)...)
	if uploading {
		frames = append(frames, resetFrame(stream, codeNoError)...)
	}
	c.client.sendFrames(frames)
}

// forget is for a stream that is reset. It returns how many bytes of its response the
// workload will never get, and so never give the server credit for.
func (c *http2) forget(stream uint32) (dropped int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if r := c.replies[stream]; r != nil && r.body != nil {
		dropped = r.body.held()
	}
	delete(c.uploads, stream)
	delete(c.replies, stream)
	return dropped
}

// responses starts at the server's settings.
func (c *http2) responses() error {
	for blocks := newBlockReader(c.server, maxResponseHead); ; {
		f, err := c.server.peekFrame()
		if err != nil {
			return err
		} else if !c.greeted.Load() && f.kind != frameSettings && f.kind != frameGoAway {
			return errFrame
		} else if f.kind == frameReset {
			c.server.sendFrames(windowFrame(0, c.forget(f.stream)))
		}
		if c.credentials != nil {
			err = c.passMasked(f, blocks)
		} else {
			if f.kind == frameData {
				c.mu.Lock()
				c.window -= f.length
				c.mu.Unlock()
			}
			err = c.passWhole(f)
		}
		if err != nil {
			return err
		}
		c.greeted.Store(true)
	}
}

// passWhole passes on a frame with those that continue it, between which no other may come.
func (c *http2) passWhole(f frame) (err error) {
	c.client.writing.Lock()
	defer c.client.writing.Unlock()
	for err == nil {
		inBlock := (f.kind == frameHeaders || f.kind == framePush || f.kind == frameContinuation) && f.flags&flagEndHeaders == 0
		if err = c.server.forward(c.client, f.size()); err != nil || !inBlock {
			break
		}
		f, err = c.server.peekFrame()
	}
	return err
}
