// Package unwrap peels off the encodings in which people and programs save
// binary data: gzip, UTF-16, PEM, hex, base64, JSON and protocol buffers, nested
// in any order. It knows nothing of what is inside.
package unwrap

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
)

const (
	maxDepth = 12
	// minSize is below the size of anything worth finding.
	minSize = 32
	// partCost is charged for each part, so that many small ones also end a walk.
	partCost = 256
)

// ErrTooComplex means that the input unfolds into more than a walk will look at.
var ErrTooComplex = errors.New("input unfolds into too much data")

// A Part is the input, or something found inside it.
type Part struct {
	Data []byte
	// Form lists the encodings that were removed, the outermost first.
	Form []string
	// Text says that Data is text, trimmed of space.
	Text bool
	// Members is set when Data is a JSON object.
	Members map[string]json.RawMessage
}

// A Visitor is shown each part, and says whether it took it. What it leaves is
// unwrapped further.
type Visitor func(Part) (taken bool, err error)

// Walk shows data, then what data holds, to visit. No part is larger than limit,
// and all together they are at most eight times that.
func Walk(data []byte, limit int, visit Visitor) error {
	w := &walker{visit: visit, limit: limit, budget: 8 * limit}
	return w.walk(data, nil, 0)
}

type walker struct {
	visit         Visitor
	limit, budget int
}

// inside notes one more encoding, and a JSON value in another only once.
func inside(form []string, name string) []string {
	if len(form) > 0 && form[len(form)-1] == name {
		return form
	}
	return append(slices.Clip(form), name)
}

func (w *walker) walk(data []byte, form []string, depth int) error {
	if w.budget -= len(data) + partCost; w.budget < 0 {
		return ErrTooComplex
	}
	if len(data) < minSize || depth > maxDepth {
		return nil
	}
	if text, ok := fromUTF16(data); ok {
		data, form = text, inside(form, "UTF-16")
	}
	p := Part{Data: data, Form: form}
	if text, ok := asText(data); ok {
		p.Data, p.Text = text, true
		if text[0] == '{' && json.Unmarshal(text, &p.Members) != nil {
			p.Members = nil
		}
	}
	if taken, err := w.visit(p); taken || err != nil {
		return err
	}
	name, parts, err := w.split(p)
	if err != nil {
		return err
	}
	for _, part := range parts {
		if err := w.walk(part, inside(form, name), depth+1); err != nil {
			return err
		}
	}
	return nil
}

// split removes one encoding.
func (w *walker) split(p Part) (name string, parts [][]byte, err error) {
	switch {
	case p.Members != nil:
		for _, key := range slices.Sorted(maps.Keys(p.Members)) {
			parts = append(parts, p.Members[key])
		}
		return "JSON", parts, nil
	case p.Text:
		name, parts = splitText(p.Data)
		return name, parts, nil
	case bytes.HasPrefix(p.Data, []byte("\x1f\x8b\x08")):
		plain, err := gunzip(p.Data, w.limit)
		return "gzip", [][]byte{plain}, err
	}
	for _, f := range Protobuf(p.Data) {
		parts = append(parts, f.Bytes)
	}
	return "protobuf", parts, nil
}

func gunzip(data []byte, limit int) ([]byte, error) {
	r, err := gzip.NewReader(bytes.NewReader(data))
	if err != nil {
		return nil, fmt.Errorf("gzip: %w", err)
	}
	r.Multistream(false)
	plain, err := io.ReadAll(io.LimitReader(r, int64(limit)+1))
	if err != nil {
		return nil, fmt.Errorf("gzip: %w", err)
	}
	if len(plain) > limit {
		return nil, ErrTooComplex
	}
	return plain, nil
}
