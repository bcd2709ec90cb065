//go:build linux && amd64

package proxy

import (
	"bufio"
	"errors"
	"io"
	"regexp"
	"strconv"
	"strings"
	"sync"
)

// maxFields bounds the memory that a head of very short lines takes.
const maxFields = 2000

var errSyntax = errors.New("it is not HTTP/1, or a head is too long")

// A parser reads the lines of HTTP/1, and keeps their bytes until they are taken.
type parser struct {
	*peer
	limit int
	read  []byte
}

func (p *parser) take() string {
	text := string(p.read)
	p.read = nil
	return text
}

// line includes the line's ending.
func (p *parser) line() (string, error) {
	for start := len(p.read); ; {
		piece, err := p.in.ReadSlice('\n')
		if p.read = append(p.read, piece...); len(p.read) > p.limit {
			return "", errSyntax
		} else if !errors.Is(err, bufio.ErrBufferFull) {
			return string(p.read[start:]), err
		}
	}
}

// fields reads up to an empty line, which it also returns. It takes any line for a
// field, and leaves it to the caller to be strict.
func (p *parser) fields() (all fields, end string, _ error) {
	for {
		line, err := p.line()
		text := strings.TrimSuffix(strings.TrimSuffix(line, "\n"), "\r")
		if err != nil || text == "" {
			return all, line, err
		} else if len(all) == maxFields {
			return nil, "", errSyntax
		}
		name, value, _ := strings.Cut(text, ":")
		all = append(all, field{name: name, value: strings.Trim(value, " \t"), line: line})
	}
}

// wellFormed reports whether each line is a name and a colon, and ends in CR LF.
func wellFormed(all fields, end string) bool {
	for _, f := range all {
		if !isToken(f.name) || !strings.Contains(f.line, ":") || !strings.HasSuffix(f.line, "\r\n") {
			return false
		}
	}
	return end == "\r\n"
}

// chunkLine leaves no quote open, which some servers would follow past the line's end.
var chunkLine = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^([[:xdigit:]]{1,16})(?:[ \t]*;(?:[\t !#-:<-\[\]-~]|"[ !#-\[\]-~]*")*)*[ \t]*\r\n$`)
})

// chunks passes on a chunked body, up to its trailers. What is not data goes to frame.
func (p *parser) chunks(data io.Writer, frame func(string)) error {
	const maxLine = 1024
	for {
		line, err := p.line()
		if err != nil {
			return err
		}
		match := chunkLine().FindStringSubmatch(line)
		if match == nil || len(line) > maxLine {
			return errSyntax
		}
		size, err := strconv.ParseInt(match[1], 16, 32)
		if err != nil {
			return errSyntax
		}
		if frame(p.take()); size == 0 {
			return nil
		}
		if err := p.forward(data, size); err != nil {
			return err
		}
		if line, err = p.line(); err != nil {
			return err
		} else if line != "\r\n" {
			return errSyntax
		}
		frame(p.take())
	}
}
