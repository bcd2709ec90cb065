package manifest

import (
	"strings"
	"unicode/utf8"
)

// CommandOpening salts a command afresh, for Manifest.Arguments. Its value is the
// words with a NUL after each, so no word may hold one.
func CommandOpening(words []string) Opening {
	return NewOpening([]byte(strings.Join(words, "\x00") + "\x00"))
}

// HasCommand reports whether m has a command of its own, and not the image's.
func (m *Manifest) HasCommand() bool { return len(m.Command) > 0 || m.Arguments != Commitment{} }

// OpenCommand returns m's command, which is empty for the image's. It reports false
// if d withholds the command or offers what is none, so d need not be trusted.
func (m *Manifest) OpenCommand(d Disclosure) ([]string, bool) {
	if m.Arguments == (Commitment{}) {
		return m.Command, true
	}
	value, _ := d.Open(m.Arguments)
	words, ok := strings.CutSuffix(value, "\x00")
	if !ok || len(value) > MaxSize || !utf8.ValidString(words) {
		return nil, false
	}
	return strings.Split(words, "\x00"), true
}
