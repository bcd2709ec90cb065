//go:build linux && amd64

package proxy

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"strings"
)

// A mask overwrites credentials with stars, so that lengths stay right.
type mask struct {
	hide  []string
	found func()
}

// apply searches original and writes to shown, which is as long. Were they one, a
// job's owner could break up a real credential with a short one of their own.
func (m *mask) apply(shown, original []byte) {
	for _, secret := range m.hide {
		for from := 0; ; from++ {
			i := bytes.Index(original[from:], []byte(secret))
			if i < 0 {
				break
			}
			m.found()
			from += i
			copy(shown[from:], strings.Repeat("*", len(secret)))
		}
	}
}

func (m *mask) text(original string) string {
	shown := []byte(original)
	m.apply(shown, []byte(original))
	return string(shown)
}

// fields searches names in any case, since servers change that.
func (m *mask) fields(all fields) {
	for i, f := range all {
		f.value, f.line = m.text(f.value), m.text(f.line)
		if slices.ContainsFunc(m.hide, func(secret string) bool { return strings.Contains(strings.ToLower(f.name), strings.ToLower(secret)) }) {
			m.found()
			f.name, f.line = strings.Repeat("*", len(f.name)), ""
		}
		all[i] = f
	}
}

// undecided returns how many of the last bytes could be the start of a credential.
// It looks at no credential but for its length. Else a workload could have its
// guesses echoed, and learn byte by byte which were held back.
func (m *mask) undecided(data []byte) (n int) {
	for most := min(len(data), m.longest()-1); n < most && data[len(data)-1-n] >= ' '; {
		n++
	}
	return n
}

func (m *mask) longest() int {
	return len(slices.MaxFunc(m.hide, func(a, b string) int { return len(a) - len(b) }))
}

// A masker passes on each line of a body as soon as it is whole, so streams stay live.
// It ignores errors in writing.
type masker struct {
	*mask
	to io.Writer
	// original and shown are the last bytes, before and after masking. Those from sent on
	// are held back.
	original, shown []byte
	sent            int
	frames          []heldFrame
}

// A heldFrame is text that is no part of the body, and goes before the held byte at.
type heldFrame struct {
	at   int
	text string
}

func (m *masker) Write(p []byte) (int, error) {
	m.original, m.shown = append(m.original, p...), append(m.shown, p...)
	m.apply(m.shown, m.original)
	m.release(max(m.sent, len(m.shown)-m.undecided(m.original)))
	return len(p), nil
}

// frame puts text, such as a chunk's size, after the bytes that have been written.
func (m *masker) frame(text string) {
	m.frames = append(m.frames, heldFrame{len(m.shown), m.text(text)})
	m.release(m.sent)
}

func (m *masker) held() int { return len(m.shown) - m.sent }

// flush is for the end of a body or a message. If a credential goes on after it, the rest
// is still masked.
func (m *masker) flush() { m.release(len(m.shown)) }

// shrink gives back the room that a large write took.
func (m *masker) shrink() { m.original, m.shown = bytes.Clone(m.original), bytes.Clone(m.shown) }

func (m *masker) release(n int) {
	var out []byte
	from := m.sent
	for ; len(m.frames) > 0 && m.frames[0].at <= n; m.frames = m.frames[1:] {
		out, from = append(append(out, m.shown[from:m.frames[0].at]...), m.frames[0].text...), m.frames[0].at
	}
	if out == nil {
		out = m.shown[from:n]
	} else {
		out = append(out, m.shown[from:n]...)
	}
	_, _ = m.to.Write(out)
	done := min(n, len(m.shown)-m.undecided(m.original))
	for i := range m.frames {
		m.frames[i].at -= done
	}
	m.original, m.shown, m.sent = append(m.original[:0], m.original[done:]...), append(m.shown[:0], m.shown[done:]...), n-done
}

// A maskedBody reads through a masker.
type maskedBody struct {
	io.ReadCloser
	masker masker
	ready  bytes.Buffer
	err    error
}

func newMaskedBody(body io.ReadCloser, m *mask) *maskedBody {
	b := &maskedBody{ReadCloser: body}
	b.masker = masker{mask: m, to: &b.ready}
	return b
}

func (b *maskedBody) Read(p []byte) (int, error) {
	for len(p) > 0 && b.ready.Len() == 0 && b.err == nil {
		n, err := b.ReadCloser.Read(p)
		if _, _ = b.masker.Write(p[:n]); errors.Is(err, io.EOF) {
			b.masker.flush()
			b.err = io.EOF
		} else if err != nil {
			b.err = errUpstream
		}
	}
	if b.ready.Len() == 0 {
		return 0, b.err
	}
	return b.ready.Read(p)
}
