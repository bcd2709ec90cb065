//go:build linux && amd64

package guest

import (
	"io"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"
)

func TestStreamsShareOneCap(t *testing.T) {
	var written atomic.Int64
	var stops int
	read := func(text string) string {
		data, _ := io.ReadAll(&capped{from: strings.NewReader(text), most: 8, written: &written, exceeded: func() { stops++ }})
		return string(data)
	}
	if got := read("12345") + read("678"); got != "12345678" || stops != 0 {
		t.Errorf("at the limit: got %q and %d stops", got, stops)
	}
	written.Store(6)
	if got := read("789") + read("more"); got != "78" || stops == 0 {
		t.Errorf("past the limit: got %q and %d stops", got, stops)
	}
}

func TestComplaintsAreHeardInAnyPieces(t *testing.T) {
	stderr := strings.Repeat("x", 3*maxComplaint) + `
OSError: [Errno 30] Read-only file system: '/etc/python'
/bin/sh: 1: cannot create /usr/dash: Read-only file system
all is well in /srv
mkdir: cannot create directory ‘/coreutils’: Read-only file system
Error: EROFS: read-only file system, open '/app/../node'
touch: relative: Read-only file system
`
	for _, from := range []io.Reader{strings.NewReader(stderr), iotest.OneByteReader(strings.NewReader(stderr))} {
		var got []string
		c := &complaints{heard: func(line []byte) { got = append(got, lastPath(line)) }}
		if _, err := io.Copy(c, from); err != nil || !slices.Equal(got, []string{"/etc/python", "/usr/dash", "/coreutils", "/node", ""}) {
			t.Errorf("got %q, %v", got, err)
		}
	}
}
