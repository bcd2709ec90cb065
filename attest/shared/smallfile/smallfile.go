// Package smallfile reads the files that people write and name: keys, tokens, policies and the like.
package smallfile

import (
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Read returns a file of up to limit bytes. It reads no more of a larger or endless one.
func Read(path string, limit int) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	return ReadFrom(f, path, limit)
}

// ReadFrom is Read for a stream, which its error calls name.
func ReadFrom(r io.Reader, name string, limit int) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r, int64(limit)+1))
	switch {
	case len(data) <= limit:
		return data, err
	case limit%(1<<20) == 0:
		return nil, fmt.Errorf("%s is larger than %dM", name, limit>>20)
	}
	return nil, fmt.Errorf("%s is larger than %d bytes", name, limit)
}

// ReadText is Read, then Text.
func ReadText(path string, limit int) ([]byte, error) {
	data, err := Read(path, limit)
	return Text(data), err
}

// Text returns data as UTF-8 with no byte-order mark. Data with no mark is unchanged.
func Text(data []byte) []byte {
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), data) // it replaces what it cannot decode
	return text
}

// TextReader is Text for a stream.
func TextReader(r io.Reader) io.Reader {
	return transform.NewReader(r, unicode.BOMOverride(transform.Nop))
}

// UnixLines turns the line ends of Windows and of old Macs into newlines.
func UnixLines(text []byte) string {
	return strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text))
}
