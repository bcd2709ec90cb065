package unwrap

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"net/url"
	"strconv"
	"strings"
	"unicode/utf16"
)

// fromUTF16 converts text that has a byte order mark, or that starts with
// sixteen ASCII characters.
func fromUTF16(b []byte) ([]byte, bool) {
	for _, order := range []binary.ByteOrder{binary.LittleEndian, binary.BigEndian} {
		ascii := true
		for i := 0; i < minSize && ascii; i += 2 {
			u := order.Uint16(b[i:])
			ascii = u >= '\t' && u < 0x7f
		}
		if !ascii && order.Uint16(b) != 0xfeff {
			continue
		}
		units := make([]uint16, len(b)/2)
		for i := range units {
			units[i] = order.Uint16(b[2*i:])
		}
		return []byte(string(utf16.Decode(units))), true
	}
	return nil, false
}

// asText trims b, if it is text and not blank.
func asText(b []byte) ([]byte, bool) {
	b = bytes.TrimSpace(bytes.TrimRight(bytes.TrimPrefix(b, []byte("\xef\xbb\xbf")), "\x00"))
	for _, c := range b {
		if c < ' ' && c != '\t' && c != '\n' && c != '\r' {
			return nil, false
		}
	}
	return b, len(b) > 0
}

// splitText removes one encoding from text that is not a JSON object.
func splitText(text []byte) (name string, parts [][]byte) {
	switch text[0] {
	case '"':
		var s string
		if json.Unmarshal(text, &s) == nil {
			return "JSON", [][]byte{[]byte(s)}
		}
	case '[':
		var values []byte
		if json.Unmarshal(text, &values) == nil {
			return "byte array", [][]byte{values}
		}
		var elements []json.RawMessage
		if json.Unmarshal(text, &elements) == nil {
			for _, e := range elements {
				parts = append(parts, e)
			}
			return "JSON", parts
		}
	}
	if bytes.Contains(text, []byte("-----BEGIN ")) {
		return "PEM", fromPEM(text)
	}
	if bytes.Contains(text, []byte("-----BEGIN%20")) || bytes.Contains(text, []byte("-----BEGIN+")) {
		// As in Intel's headers. Not QueryUnescape: base64 has a "+" of its own.
		if s, err := url.PathUnescape(strings.NewReplacer("-BEGIN+", "-BEGIN ", "-END+", "-END ").Replace(string(text))); err == nil {
			return "URL escapes", [][]byte{[]byte(s)}
		}
	}
	if b, ok := fromDump(text); ok {
		return "hex dump", [][]byte{b}
	}
	if b, ok := fromHex(text); ok {
		return "hex", [][]byte{b}
	}
	if b, ok := fromBase64(text); ok {
		return "base64", [][]byte{b}
	}
	return "text", longWords(text)
}

// longWords finds hex or base64 among other text, as in a log line or YAML.
func longWords(text []byte) (words [][]byte) {
	const long = 100
	for word := range bytes.FieldsFuncSeq(text, func(r rune) bool { return r <= ' ' || strings.ContainsRune(`:=,;"'<>()[]{}`, r) }) {
		if len(word) >= long && len(word) < len(text) {
			words = append(words, word)
		}
	}
	return words
}

// fromPEM returns the content of each block, whatever its label. Unlike
// encoding/pem it takes blocks that were indented or joined into one line.
func fromPEM(text []byte) (blocks [][]byte) {
	for {
		var body []byte
		var found bool
		_, text, _ = bytes.Cut(text, []byte("-----BEGIN "))
		_, text, _ = bytes.Cut(text, []byte("-----"))
		if body, text, found = bytes.Cut(text, []byte("-----END ")); !found {
			return blocks
		}
		if b, ok := fromBase64(body); ok {
			blocks = append(blocks, b)
		}
	}
}

// fromHex takes digits of either case, in words that may start with 0x and be
// parted by space, commas or colons.
func fromHex(text []byte) ([]byte, bool) {
	digits := make([]byte, 0, len(text))
	for word := range bytes.FieldsFuncSeq(text, func(r rune) bool { return r <= ' ' || r == ',' || r == ':' }) {
		if len(word) > 2 && word[0] == '0' && word[1]|0x20 == 'x' {
			word = word[2:]
		}
		digits = append(digits, word...)
	}
	n, err := hex.Decode(digits, digits)
	return digits[:n], err == nil
}

// fromDump takes the output of xxd: lines of offset, hex and characters.
func fromDump(text []byte) ([]byte, bool) {
	if !bytes.HasPrefix(text, []byte("00000000: ")) {
		return nil, false
	}
	var all []byte
	for line := range strings.Lines(string(text)) {
		offset, rest, _ := strings.Cut(line, ": ")
		digits, _, _ := strings.Cut(rest, "  ")
		at, err := strconv.ParseUint(offset, 16, 32)
		b, ok := fromHex([]byte(digits))
		if err != nil || at != uint64(len(all)) || !ok {
			return nil, false
		}
		all = append(all, b...)
	}
	return all, true
}

// fromBase64 takes either alphabet, with or without padding and line breaks.
func fromBase64(text []byte) ([]byte, bool) {
	plain := make([]byte, 0, len(text))
	for _, c := range text {
		switch {
		case c == '-':
			plain = append(plain, '+')
		case c == '_':
			plain = append(plain, '/')
		case c > ' ':
			plain = append(plain, c)
		}
	}
	b, err := base64.RawStdEncoding.AppendDecode(nil, bytes.TrimRight(plain, "="))
	return b, err == nil
}
