// Package show lays out verdicts and claims for people and for scripts. All
// that it is given may come from hostile evidence, so nothing that it writes can
// steer a terminal or pass for a line of its own.
package show

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
)

// Line spells out every character of s that is not plainly visible.
func Line(s string) string {
	return replaceInvisible(s, func(r rune) string { return strings.Trim(strconv.QuoteRuneToASCII(r), "'") })
}

func replaceInvisible(s string, spell func(rune) string) string {
	var b strings.Builder
	for _, r := range s {
		if unicode.IsGraphic(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(spell(r))
		}
	}
	return b.String()
}

// JSON writes value indented. It also escapes the control characters that JSON
// itself lets through, since scripts' output reaches terminals too.
func JSON[T any](w io.Writer, value T) error {
	var buf bytes.Buffer
	enc := json.NewEncoder(&buf)
	enc.SetEscapeHTML(false)
	enc.SetIndent("", "  ")
	if err := enc.Encode(value); err != nil {
		return err
	}
	_, err := io.WriteString(w, replaceInvisible(buf.String(), func(r rune) (escape string) {
		if r == '\n' {
			return "\n"
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			escape += fmt.Sprintf(`\u%04x`, unit)
		}
		return escape
	}))
	return err
}
