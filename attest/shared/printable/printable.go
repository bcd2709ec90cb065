// Package printable writes text that may be hostile, so that it cannot steer a terminal,
// pass for a line of its own, or hide characters from its reader.
package printable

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

// replace spells out each character of s that keep refuses.
func replace(s string, keep func(rune) bool, spell func(rune) string) string {
	var b strings.Builder
	for _, r := range s {
		if keep(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(spell(r))
		}
	}
	return b.String()
}

func goEscape(r rune) string { return strings.Trim(strconv.QuoteRuneToASCII(r), "'") }

// Line spells out every control and format character of s.
func Line(s string) string { return replace(s, unicode.IsGraphic, goEscape) }

// Lines is Line, but keeps newlines.
func Lines(s string) string {
	return replace(s, func(r rune) bool { return r == '\n' || unicode.IsGraphic(r) }, goEscape)
}

func visible(r rune) bool {
	return unicode.IsPrint(r) && !unicode.In(r, unicode.Variation_Selector, unicode.Other_Default_Ignorable_Code_Point)
}

// JSONLine returns value as one line of JSON, with an escape for every character that is not plainly visible.
func JSONLine[T any](value T) (string, error) {
	var line bytes.Buffer
	enc := json.NewEncoder(&line)
	enc.SetEscapeHTML(false)
	err := enc.Encode(value)
	return replace(strings.TrimSuffix(line.String(), "\n"), visible, func(r rune) (escape string) {
		for _, unit := range utf16.AppendRune(nil, r) {
			escape += fmt.Sprintf(`\u%04x`, unit)
		}
		return escape
	}), err
}

// JSON writes what JSONLine returns, indented, with a final newline.
func JSON[T any](w io.Writer, value T) error {
	line, err := JSONLine(value)
	if err != nil {
		return err
	}
	var text bytes.Buffer
	if err := json.Indent(&text, []byte(line+"\n"), "", "  "); err != nil {
		return err
	}
	_, err = text.WriteTo(w)
	return err
}
