package console

import (
	"bytes"
	"io"
	"os"
	"sync"
	"unicode"
	"unicode/utf8"

	"golang.org/x/term"
)

// Streams are this process's stdout and stderr, for a workload that has no terminal of
// its own. One that is a terminal gets text and colours, and no other escape or
// control. Any other gets every byte.
type Streams struct{ Stdout, Stderr Stream }

// A Stream has its file's Fd, by which the launcher keeps sealed output from a terminal,
// and its Stat, by which it keeps results from replacing the file.
type Stream interface {
	io.Writer
	Fd() uintptr
	Stat() (os.FileInfo, error)
}

// NewStreams returns streams that the caller must Flush.
func NewStreams() Streams {
	guard := func(f *os.File) Stream {
		if !term.IsTerminal(int(f.Fd())) {
			return f
		}
		return &filter{to: f, file: f}
	}
	return Streams{guard(os.Stdout), guard(os.Stderr)}
}

// Flush shows, once the workload has written all, what began as a sequence and never ended.
func (s Streams) Flush() {
	for _, w := range []Stream{s.Stdout, s.Stderr} {
		if f, ok := w.(*filter); ok {
			_ = f.pass(nil, true) // a terminal that is gone has no reader to tell
		}
	}
}

// filtering guards every filter, so that one's write never lands within another's.
var filtering sync.Mutex

const (
	esc = 0x1b
	// maxSequence bounds what is held back to see whether it ends as a sequence.
	maxSequence = 4096
)

// A filter ends each of its writes between characters, and in the terminal's own
// colours. So nothing carries over into the other stream, into a message of
// Cloister's, or past the end of this process.
type filter struct {
	to    io.Writer
	file  *os.File
	held  []byte // the start of a character or a sequence
	style style
}

func (f *filter) Fd() uintptr { return f.file.Fd() }

func (f *filter) Stat() (os.FileInfo, error) { return f.file.Stat() }

func (f *filter) Write(p []byte) (int, error) {
	if err := f.pass(p, false); err != nil {
		return 0, err
	}
	return len(p), nil
}

func (f *filter) pass(p []byte, last bool) error {
	filtering.Lock()
	defer filtering.Unlock()
	in, out := append(f.held, p...), []byte(f.style.String())
	opening, coloured := len(out), len(out) > 0
	for len(in) > 0 && (last || utf8.FullRune(in)) {
		r, size := utf8.DecodeRune(in)
		if r == esc {
			if size = sequenceLength(in, last); size == 0 {
				break
			}
			if kept := f.style.apply(in[:size]); kept != "" {
				// A terminal may read a long list differently, so only a reset alone is relied on.
				out, coloured = append(out, kept...), !isReset(kept)
			}
		} else if r == '\n' || r == '\r' || r == '\t' || !unicode.In(r, unicode.Cc, unicode.Bidi_Control) {
			out = utf8.AppendRune(out, r) // U+FFFD for a stray byte, which could be a C1 control
		}
		in = in[size:]
	}
	if f.held = bytes.Clone(in); len(out) == opening {
		return nil
	}
	if coloured {
		out = append(out, reset...)
	}
	_, err := f.to.Write(out)
	return err
}

// sequenceLength measures the escape sequence that in starts with, by ECMA-48. It
// returns 0 if more bytes are needed to tell. Of a sequence that breaks off, it counts
// only the introducer, so that what follows is shown as text.
func sequenceLength(in []byte, last bool) int {
	if in = in[:min(len(in), maxSequence)]; len(in) == maxSequence {
		last = true
	}
	n, introducer := 1, 1
	skip := func(accept func(byte) bool) {
		for n < len(in) && accept(in[n]) {
			n++
		}
	}
	var ends func(byte) bool
	switch kind := in[min(1, len(in)-1)]; kind {
	case '[':
		n, introducer = 2, 2
		skip(between(' ', '?'))
		ends = between('@', '~')
	case ']', 'P', 'X', '^', '_': // a string, up to BEL or ESC \
		n, introducer = 2, 2
		skip(between(' ', 0xff))
		if ends = between('\a', '\a'); n < len(in) && in[n] == esc {
			n, ends = n+1, between('\\', '\\')
		}
	default:
		skip(between(' ', '/'))
		ends = between('0', '~')
	}
	switch {
	case n == len(in) && !last:
		return 0
	case n < len(in) && ends(in[n]):
		return n + 1
	}
	return introducer
}

func between(low, high byte) func(byte) bool {
	return func(b byte) bool { return low <= b && b <= high }
}
