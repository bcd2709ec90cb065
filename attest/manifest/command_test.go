package manifest

import (
	"bytes"
	"os"
	"slices"
	"strings"
	"testing"
)

func TestOpenCommand(t *testing.T) {
	for _, words := range [][]string{{"echo", "a b"}, {"echo", "a", "b"}, {""}, {"", ""}, {"é\n"}} {
		o := CommandOpening(words)
		m := Manifest{Arguments: o.Commitment()}
		if got, ok := m.OpenCommand(Disclosure{m.Arguments: o}); !ok || !slices.Equal(got, words) || !m.HasCommand() {
			t.Errorf("%q opens as %q, %v", words, got, ok)
		}
		guess := CommandOpening(words)
		for _, d := range []Disclosure{nil, {m.Arguments: guess}, {guess.Commitment(): guess}} {
			if got, ok := m.OpenCommand(d); ok {
				t.Errorf("%q opens as %q without its salt", words, got)
			}
		}
	}
	// None of these may pass for the image's own command, or for other words.
	for _, value := range []string{"", "echo", "echo\x00a", "\xff\x00", strings.Repeat("\x00", MaxSize+1)} {
		d := Disclosure{}
		m := Manifest{Arguments: d.Commit(value)}
		if got, ok := m.OpenCommand(d); ok {
			t.Errorf("%.20q opens as %.20q", value, got)
		}
	}
	if got, ok := full().OpenCommand(nil); !ok || !slices.Equal(got, full().Command) {
		t.Errorf("a command in the clear opens as %q, %v", got, ok)
	}
}

func TestAHiddenCommandKeepsItsEncoding(t *testing.T) {
	stored, err := os.ReadFile("testdata/v1-arguments.json")
	if err != nil {
		t.Fatal(err)
	}
	m := full()
	m.Arguments = Opening{Value: []byte("echo\x00a\x00")}.Commitment()
	if _, err := m.Encode(); err == nil || !strings.Contains(err.Error(), "both in the clear and") {
		t.Errorf("a manifest with two commands gives %v", err)
	}
	m.Command = nil
	if encoded, err := m.Encode(); err != nil || !bytes.Equal(encoded, stored) {
		t.Errorf("Encode = %s, %v\nwant     %s", encoded, err, stored)
	}
}
