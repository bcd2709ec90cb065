package console

import (
	"regexp"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"
)

// shown returns what a terminal gets of some writes.
func shown(t testing.TB, writes ...string) string {
	var screen strings.Builder
	f := &filter{to: &screen}
	for _, text := range writes {
		if n, err := f.Write([]byte(text)); n != len(text) || err != nil {
			t.Fatalf("wrote %d bytes of %q: %v", n, text, err)
		}
	}
	if err := f.pass(nil, true); err != nil {
		t.Fatal(err)
	}
	return screen.String()
}

var colours = regexp.MustCompile("\x1b\\[[0-9;:]*m")

const unchanged = "="

var filtered = map[string]string{
	"a\tb\r\n 10%\r100%\n":             unchanged,
	"é Û 漢 👩‍🔬 \ufffd":                 unchanged,
	"\x1b[01;31mred\x1b[00m":           unchanged,
	"\x1b[38;5;8;48;2;1;8;3ma\x1b[m":   unchanged,
	"\x1b[38:2::1:2:3;4:3;97ma\x1b[0m": unchanged,

	"\x1b[30;40mdark":             "\x1b[30;40mdark\x1b[0m",
	"\x1b[30;40;0ma":              "\x1b[30;40;0ma\x1b[0m",
	"\x1b[8ma\x1b[08m\x1b[8:1m":   "a",
	"\x1b[1;8;5;11;31ma":          "\x1b[1;31ma\x1b[0m",
	"\x1b[38;8;1ma\x1b[58;5;1m":   "a",
	"\x1b[>4;2ma\x1b[?1m\x1b[1 m": "a",

	"a\x1b[1A\x1b[2K\x1b[6n\x1b[?1049h\x1b[200~b":          "ab",
	"a\x1bc\x1b7\x1b(0\x1b#8\x1b%G\x1bMb":                  "ab",
	"a\x1b]52;c;aGk=\ab\x1b]8;;http://é\x1b\\c":            "abc",
	"a\x1bP$qm\x1b\\\x1b_x\x1b\\\x1b^x\x1b\\\x1bXx\x1b\\b": "ab",
	"a\x00\x05\a\b\v\f\x0e\x18\x7f\u202eb":                 "ab",
	"\u009b2J\u009d0;t\u009c\u0090":                        "2J0;t",
	"\x9b2J\xc0\x9b\xe2\x9b":                               "\ufffd2J\ufffd\ufffd\ufffd\ufffd",
	"\x1b\x1b[1A[2J\x1b\x00[2J":                            "[2J[2J",

	"\x1b]0;open\nnext\n":  "0;open\nnext\n",
	"\x1bPopen\x1b[2Jnext": "opennext",
	"\x1b]to the end":      "to the end",
	"\x1b[1\nnext\x1b":     "1\nnext",
	"\x1b]" + strings.Repeat("x", 2*maxSequence) + "\a": strings.Repeat("x", 2*maxSequence),
}

func TestFilter(t *testing.T) {
	for text, want := range filtered {
		if want == unchanged {
			want = text
		}
		if got := shown(t, text); got != want {
			t.Errorf("%.60q is shown as %.60q, want %.60q", text, got, want)
		}
	}
}

func TestColoursLastFromWriteToWrite(t *testing.T) {
	const want = "\x1b[1m\x1b[31ma\x1b[0m" + "\x1b[1;31mb\x1b[32mc\x1b[0m" + "\x1b[1;32md\x1b[0m" + "e"
	if got := shown(t, "\x1b[1m\x1b[31ma\x1b[", "", "2", "Jb\x1b[32mc", "d\x1b[0m", "e"); got != want {
		t.Errorf("got %q", got)
	}
}

func TestTextIsNotHeldBack(t *testing.T) {
	var screen strings.Builder
	if _, err := (&filter{to: &screen}).Write([]byte("\x1b]open\nname? ")); err != nil || screen.String() != "open\nname? " {
		t.Errorf("got %q, %v", &screen, err)
	}
}

// However the bytes are split, each write is safe alone, and so beside the other stream's.
func FuzzFilter(f *testing.F) {
	for text := range filtered {
		f.Add(text, uint8(0))
		f.Add(text, uint8(2))
	}
	f.Fuzz(func(t *testing.T, text string, step uint8) {
		var screen strings.Builder
		var all string
		filter := &filter{to: &screen}
		for rest, last := text, false; !last; screen.Reset() {
			n := min(len(rest), int(step)+1)
			last = n == 0
			if err := filter.pass([]byte(rest[:n]), last); err != nil {
				t.Fatal(err)
			}
			plain, styles := colours.ReplaceAllString(screen.String(), ""), colours.FindAllString(screen.String(), -1)
			if !utf8.ValidString(plain) || strings.ContainsFunc(plain, func(r rune) bool { return unicode.IsControl(r) && !strings.ContainsRune("\n\r\t", r) }) ||
				len(styles) > 0 && !isReset(styles[len(styles)-1]) {
				t.Fatalf("the terminal got %q", &screen)
			}
			all, rest = all+plain, rest[n:]
		}
		if whole := colours.ReplaceAllString(shown(t, text), ""); all != whole {
			t.Errorf("in parts the text is %q, and whole %q", all, whole)
		}
	})
}
