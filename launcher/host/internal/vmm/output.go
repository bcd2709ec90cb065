package vmm

import (
	"regexp"
	"strings"
	"sync"
)

const (
	// A guest can make its VMM log without end. keptOutput has room for a message
	// and the registers that follow it.
	keptOutput  = 16 << 10
	shownOutput = 2048
)

// A tail keeps the end of what a VMM prints.
type tail struct {
	mu   sync.Mutex
	data []byte
	cut  bool
}

func (t *tail) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.data = append(t.data, p...); len(t.data) > keptOutput {
		t.data, t.cut = append(t.data[:0], t.data[len(t.data)-keptOutput:]...), true
	}
	return len(p), nil
}

// registerLine matches the lines that QEMU prints of a processor after an error of KVM's.
var registerLine = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`[A-Z][A-Za-z0-9]{1,7} ?=[0-9a-f ]{8}|Code=|extra data\[`)
})

// String leaves out registers and code, which may hold a workload's data.
func (t *tail) String() string {
	t.mu.Lock()
	text, cut := string(t.data), t.cut
	t.mu.Unlock()
	if _, rest, found := strings.Cut(text, "\n"); cut && found {
		text = rest // a line without its start cannot be judged
	}
	var kept strings.Builder
	for line := range strings.Lines(text) {
		if strings.TrimSpace(line) != "" && !registerLine().MatchString(line) {
			kept.WriteString(line)
		}
	}
	text = kept.String()
	return strings.TrimSpace(strings.ToValidUTF8(text[max(0, len(text)-shownOutput):], ""))
}
