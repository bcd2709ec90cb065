package mcp

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/cloister/cloister/attest/shared/printable"
)

// A clip keeps the start and the end of a stream, since errors come last.
type clip struct {
	limit      int
	head, tail []byte
	total      int64
}

func (c *clip) Write(p []byte) (int, error) {
	c.total += int64(len(p))
	n := min(len(p), c.limit/2-len(c.head))
	c.head, c.tail = append(c.head, p[:n]...), append(c.tail, p[n:]...)
	if keep := c.limit - c.limit/2; len(c.tail) > keep {
		c.tail = c.tail[len(c.tail)-keep:]
	}
	return len(p), nil
}

func (c *clip) cut() bool { return c.total > int64(c.limit) }

// String says where bytes were cut, and how many.
func (c *clip) String() string {
	if !c.cut() {
		return string(c.head) + string(c.tail)
	}
	head, tail := wholeRunes(c.head), c.tail
	for i := 1; i < utf8.UTFMax && !utf8.RuneStart(tail[0]); i++ {
		tail = tail[1:]
	}
	return fmt.Sprintf("%s\n[cloister: %d bytes cut]\n%s", head, c.total-int64(len(head)+len(tail)), tail)
}

// wholeRunes drops a character that the end of p has split.
func wholeRunes(p []byte) []byte {
	for i := len(p) - 1; i >= 0 && i > len(p)-utf8.UTFMax; i-- {
		if utf8.RuneStart(p[i]) && !utf8.FullRune(p[i:]) {
			return p[:i]
		}
	}
	return p
}

func steersTerminal(r rune) bool { return unicode.IsControl(r) && r != '\n' && r != '\t' && r != '\r' }

// plain spells out each byte that is not UTF-8, and each character that could steer a terminal.
func plain(s string) string {
	var b strings.Builder
	for len(s) > 0 {
		r, size := utf8.DecodeRuneInString(s)
		if r == utf8.RuneError && size == 1 || steersTerminal(r) {
			for i := range size {
				fmt.Fprintf(&b, `\x%02x`, s[i])
			}
		} else {
			b.WriteString(s[:size])
		}
		s = s[size:]
	}
	return b.String()
}

// quote makes someone else's text short, and safe to show.
func quote(s string) string {
	if short := fmt.Sprintf("%.100s", s); len(short) < len(s) {
		return strconv.QuoteToASCII(short) + "..."
	}
	return strconv.QuoteToASCII(s)
}

func isPlainName(s string) bool {
	return s != "" && len(s) <= 128 && strings.Trim(s, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./") == ""
}

// encode returns one line of JSON. It is for values that cannot fail to encode.
func encode[T any](value T) []byte {
	var b bytes.Buffer
	enc := json.NewEncoder(&b)
	enc.SetEscapeHTML(false)
	_ = enc.Encode(value)
	return bytes.TrimSuffix(b.Bytes(), []byte("\n"))
}

// visible is encode for a person, who must see every character that a model would.
func visible[T any](value T) string {
	line, _ := printable.JSONLine(value)
	return line
}
