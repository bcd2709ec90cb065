//go:build linux && amd64

package proxy

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"strings"

	"golang.org/x/net/http2/hpack"
)

// The numbers of RFC 9113.
const (
	preface = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

	frameData, frameHeaders, framePriority, frameReset, frameSettings    = 0, 1, 2, 3, 4
	framePush, framePing, frameGoAway, frameWindow, frameContinuation    = 5, 6, 7, 8, 9
	flagEndStream, flagEndHeaders, flagPadded, flagPriority              = 1, 4, 8, 32
	codeNoError, codeCancel, settingWindow                               = 0, 8, 4
	frameHeadSize, safeFrameSize, firstWindow, firstTableSize, lowBits31 = 9, 16 << 10, 1<<16 - 1, 4096, 1<<31 - 1
)

var errFrame = errors.New("an HTTP/2 frame is invalid or too large")

// A frame is the head of one that has not yet been consumed.
type frame struct {
	length      int
	kind, flags byte
	stream      uint32
}

func (f frame) ends() bool  { return f.flags&flagEndStream != 0 }
func (f frame) size() int64 { return int64(frameHeadSize + f.length) }

func (p *peer) peekFrame() (frame, error) {
	head, err := p.in.Peek(frameHeadSize)
	if err != nil {
		return frame{}, err
	}
	return frame{int(binary.BigEndian.Uint32(head) >> 8), head[3], head[4], binary.BigEndian.Uint32(head[5:]) & lowBits31}, nil
}

// peekPayload is for small frames. Its result lasts until the next read.
func (p *peer) peekPayload(f frame) ([]byte, error) {
	if f.length > safeFrameSize {
		return nil, errFrame
	}
	whole, err := p.in.Peek(frameHeadSize + f.length)
	if err != nil {
		return nil, err
	}
	return whole[frameHeadSize:], nil
}

// padding returns how many bytes of f's payload lie before its content, and after it.
func (p *peer) padding(f frame) (before, after int, _ error) {
	if f.flags&flagPadded == 0 {
		return 0, 0, nil
	} else if f.length == 0 {
		return 0, 0, errFrame
	}
	head, err := p.in.Peek(frameHeadSize + 1)
	if err != nil {
		return 0, 0, err
	} else if after = int(head[frameHeadSize]); after >= f.length {
		return 0, 0, errFrame
	}
	return 1, after, nil
}

func (p *peer) passFrame(to *peer, f frame) error {
	to.writing.Lock()
	defer to.writing.Unlock()
	return p.forward(to, f.size())
}

func (p *peer) sendFrames(frames ...[]byte) {
	if !slices.ContainsFunc(frames, func(f []byte) bool { return len(f) > 0 }) {
		return // without waiting for a frame that the other direction is passing
	}
	p.writing.Lock()
	defer p.writing.Unlock()
	for _, f := range frames {
		_, _ = p.Write(f)
	}
}

func newFrame(kind, flags byte, stream uint32, payload []byte) []byte {
	head := append(binary.BigEndian.AppendUint32(nil, uint32(len(payload))<<8|uint32(kind)), flags)
	return append(binary.BigEndian.AppendUint32(head, stream), payload...)
}

func resetFrame(stream, code uint32) []byte {
	return newFrame(frameReset, 0, stream, binary.BigEndian.AppendUint32(nil, code))
}

// windowFrame lets a peer send n more bytes. Stream zero is the whole connection.
func windowFrame(stream uint32, n int) []byte {
	if n <= 0 {
		return nil
	}
	return newFrame(frameWindow, 0, stream, binary.BigEndian.AppendUint32(nil, uint32(n)))
}

func dataFrames(stream uint32, data []byte, flags byte) []byte {
	if len(data) > safeFrameSize {
		return append(dataFrames(stream, data[:safeFrameSize], 0), dataFrames(stream, data[safeFrameSize:], flags)...)
	} else if len(data) == 0 && flags == 0 {
		return nil
	}
	return newFrame(frameData, flags, stream, data)
}

// A block is the fields of a HEADERS or PUSH_PROMISE frame, and of those that continue it.
type block struct {
	frame
	fields fields
	// prefix is the priority, or the promised stream.
	prefix []byte
	raw    []byte
}

// A blockReader must see every block that its peer sends, since they share one table.
type blockReader struct {
	*peer
	limit   int
	decoder *hpack.Decoder
}

func newBlockReader(from *peer, limit int) *blockReader {
	r := &blockReader{from, limit, hpack.NewDecoder(firstTableSize, nil)}
	r.decoder.SetAllowedMaxDynamicTableSize(uint32(limit))
	r.decoder.SetMaxStringLength(limit)
	return r
}

func (r *blockReader) read(f frame) (*block, error) {
	b, size := &block{frame: f}, 0
	r.decoder.SetEmitFunc(func(h hpack.HeaderField) {
		if size += int(h.Size()); size <= r.limit {
			b.fields = append(b.fields, field{name: h.Name, value: h.Value, sensitive: h.Sensitive})
		}
	})
	before, after, err := r.padding(f)
	prefix := 0
	if f.kind == framePush {
		prefix = 4
	} else if f.flags&flagPriority != 0 {
		prefix = 5
	}
	for err == nil {
		if len(b.raw)+f.length > r.limit || before+prefix+after > f.length {
			return nil, errFrame
		}
		whole := make([]byte, f.size())
		if _, err := io.ReadFull(r.in, whole); err != nil {
			return nil, err
		}
		content := whole[frameHeadSize+before : len(whole)-after]
		b.raw, b.prefix = append(b.raw, whole...), append(b.prefix, content[:prefix]...)
		if _, err := r.decoder.Write(content[prefix:]); err != nil || size > r.limit {
			return nil, errFrame
		} else if f.flags&flagEndHeaders != 0 {
			if r.decoder.Close() != nil {
				return nil, errFrame
			}
			return b, nil
		}
		before, prefix, after = 0, 0, 0
		if f, err = r.peekFrame(); err == nil && (f.kind != frameContinuation || f.stream != b.stream) {
			err = errFrame
		}
	}
	return nil, err
}

// encode writes b anew, and adds nothing to the receiver's table. So a credential's length on
// the wire owes nothing to the workload's fields. With dropTable it also empties the table,
// which suits any limit that the receiver has set, and is for when no block will use it again.
func (b *block) encode(dropTable bool) []byte {
	var encoded bytes.Buffer
	encoder := hpack.NewEncoder(&encoded)
	if dropTable {
		encoder.SetMaxDynamicTableSizeLimit(0)
	}
	for _, f := range b.fields {
		_ = encoder.WriteField(hpack.HeaderField{Name: strings.ToLower(f.name), Value: f.value, Sensitive: f.sensitive || !dropTable})
	}
	var frames []byte
	kind, flags, rest := byte(frameHeaders), b.flags&(flagEndStream|flagPriority), slices.Concat(b.prefix, encoded.Bytes())
	for ; len(rest) > safeFrameSize; kind, flags, rest = frameContinuation, 0, rest[safeFrameSize:] {
		frames = append(frames, newFrame(kind, flags, b.stream, rest[:safeFrameSize])...)
	}
	return append(frames, newFrame(kind, flags|flagEndHeaders, b.stream, rest)...)
}
