//go:build linux && amd64

package proxy

import (
	"bytes"
	"encoding/binary"
	"io"
	"net/http"
	"strconv"
	"strings"
)

// A reply is the response on one stream of a host that has credentials.
type reply struct {
	method string
	part   *part
	// body is set once the final head has come.
	body *masker

	// grpc says that the body is messages, each after a flag and its 32-bit length.
	grpc   bool
	prefix []byte
	left   int // of the message
}

func isGRPC(all fields) bool {
	kind, _, _ := strings.Cut(all.get("Content-Type"), "+")
	return kind == "application/grpc"
}

// take returns what r has let pass, which lasts until the next frame. Only the latest
// reply keeps its room, since many may be waiting.
func (c *http2) take(r *reply) []byte {
	if c.latest != nil && c.latest != r {
		c.latest.body.shrink()
	}
	c.latest = r
	return c.ready.Next(c.ready.Len())
}

// Write holds nothing back at the end of a gRPC message, for which the workload may be
// waiting. No credential goes on with the next message's flag, which is 0 or 1.
func (r *reply) Write(p []byte) (int, error) {
	_, _ = r.body.Write(p)
	for rest := p; r.grpc && len(rest) > 0; {
		n := min(r.left, len(rest))
		if r.left -= n; n == 0 {
			if r.prefix, n = append(r.prefix, rest[0]), 1; len(r.prefix) == 5 {
				r.grpc, r.left, r.prefix = r.prefix[0] <= 1, int(binary.BigEndian.Uint32(r.prefix[1:])), nil
			}
		}
		rest = rest[n:]
	}
	if r.grpc && r.left == 0 && r.prefix == nil {
		r.body.flush()
	}
	return len(p), nil
}

// passMasked passes on a frame of the server's without any credential. It drops the kinds
// that it could not search.
func (c *http2) passMasked(f frame, blocks *blockReader) error {
	switch f.kind {
	case frameData:
		return c.maskData(f)
	case frameHeaders, framePush:
		b, err := blocks.read(f)
		if err == nil && f.kind == framePush {
			c.server.sendFrames(resetFrame(binary.BigEndian.Uint32(b.prefix)&lowBits31, codeCancel))
		} else if err == nil {
			c.maskBlock(b)
		}
		return err
	case framePriority, frameReset, frameSettings, framePing, frameGoAway, frameWindow:
		payload, err := c.server.peekPayload(f)
		if err != nil {
			return err
		}
		if f.kind == frameGoAway && len(payload) > 8 { // the rest is text
			c.credentials.apply(payload[8:], bytes.Clone(payload[8:]))
		}
		return c.server.passFrame(c.client, f)
	}
	return c.server.forward(io.Discard, f.size())
}

func (c *http2) maskBlock(b *block) {
	var last []byte
	var denied error
	c.mu.Lock()
	r := c.replies[b.stream]
	head := response{fields: b.fields}
	head.status, _ = strconv.Atoi(b.fields.get(":status"))
	switch {
	case r == nil:
		c.mu.Unlock()
		return
	case r.body != nil: // trailers
		r.body.flush()
		last = c.take(r)
		fallthrough
	case head.status < 200:
		c.credentials.fields(b.fields)
	default:
		var kept *piece
		kept, denied = c.credentials.inspect(&head, r.method, r.part)
		head.fields.set(":status", strconv.Itoa(head.status))
		r.body, b.fields = &masker{mask: c.credentials.mask, to: kept.of(&c.ready)}, head.fields
		// A body with a length is whole at the server, and so need not be passed on early.
		r.grpc = r.grpc && head.status == http.StatusOK && isGRPC(head.fields) && head.fields.values("Content-Length") == nil
	}
	if c.window -= len(last); b.ends() {
		delete(c.replies, b.stream)
	}
	_, uploading := c.uploads[b.stream]
	c.mu.Unlock()
	if denied == nil {
		c.client.sendFrames(dataFrames(b.stream, last, 0), b.encode(true))
		return
	}
	c.forget(b.stream)
	c.server.sendFrames(resetFrame(b.stream, codeCancel))
	c.answer(b.stream, r.method, uploading, http.StatusBadGateway, denied)
}

// maskData gives the server credit for the bytes that the workload will not get, such as
// padding and the margins of a part.
func (c *http2) maskData(f frame) error {
	before, after, err := c.server.padding(f)
	if err != nil {
		return err
	}
	if _, err := c.server.in.Discard(frameHeadSize + before); err != nil {
		return err
	}
	for left, padding := f.length-before-after, before+after; ; padding = 0 {
		data, err := c.server.in.Peek(min(left, safeFrameSize))
		if err != nil {
			return err
		}
		var flags byte
		if left -= len(data); left == 0 {
			flags = f.flags & flagEndStream
		}
		shown, dropped, open := c.maskPiece(f.stream, data, flags != 0)
		credit := windowFrame(0, dropped+padding)
		if open {
			c.client.sendFrames(dataFrames(f.stream, shown, flags))
			if !f.ends() {
				credit = append(credit, windowFrame(f.stream, dropped+padding)...)
			}
		}
		c.server.sendFrames(credit)
		if _, _ = c.server.in.Discard(len(data)); left == 0 {
			return c.server.forward(io.Discard, int64(after))
		}
	}
}

func (c *http2) maskPiece(stream uint32, data []byte, last bool) (shown []byte, dropped int, open bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	r := c.replies[stream]
	if r == nil || r.body == nil {
		return nil, len(data), false
	}
	held := r.body.held()
	if _, _ = r.Write(data); last {
		r.body.flush()
		delete(c.replies, stream)
	}
	shown = c.take(r)
	c.window -= len(shown)
	return shown, held + len(data) - len(shown) - r.body.held(), true
}
