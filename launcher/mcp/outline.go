package mcp

import (
	"encoding/json"
	"errors"
	"fmt"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
)

const (
	maxOutline       = 64 << 10
	maxOutlineString = 4 << 10
)

// An outline takes a JSON message of any size, and keeps only its top level. That has
// its id, which some clients write last.
type outline struct {
	text              []byte
	depth             int
	inString, escaped bool
	// stringAt is where the current string begins in text, or -1 if it is left out.
	stringAt int
}

func (o *outline) Write(p []byte) (int, error) {
	for _, c := range p {
		if o.take(c) && len(o.text) < maxOutline {
			o.text = append(o.text, c)
		}
	}
	return len(p), nil
}

// take reports whether c is part of the outline.
func (o *outline) take(c byte) bool {
	if o.inString {
		o.inString, o.escaped = o.escaped || c != '"', !o.escaped && c == '\\'
		if o.depth <= 1 && o.stringAt >= 0 && len(o.text)-o.stringAt > maxOutlineString {
			o.text, o.stringAt = append(o.text[:o.stringAt], "null"...), -1
		}
		return o.depth <= 1 && o.stringAt >= 0
	}
	switch c {
	case ' ', '\t', '\r', '\n':
		return false
	case '"':
		o.inString, o.stringAt = true, len(o.text)
	case '{', '[':
		o.depth++
		return o.depth <= 2
	case '}', ']':
		o.depth--
	}
	return o.depth <= 1
}

// A head is what tells whose a message is.
type head struct {
	// id is nil unless it is a number or a string.
	id        json.RawMessage
	hasMethod bool
}

func (o *outline) head() head {
	var fields map[string]json.RawMessage
	_ = json.Unmarshal(trimMark(o.text), &fields) // it then has neither
	h := head{hasMethod: fields["method"] != nil}
	if id := fields["id"]; len(id) > 0 && (id[0] == '"' || id[0] == '-' || '0' <= id[0] && id[0] <= '9') {
		h.id = id
	}
	return h
}

// A tooLongError stands for a message that was passed over.
type tooLongError struct{ head }

func (tooLongError) Error() string {
	return fmt.Sprintf("a message is larger than %dM", maxMessage>>20)
}

// refusal answers a client's message that cannot be taken. It is nil for a notification
// or a response, which get no answer. Clients hang up on an error that has no id.
func (h head) refusal(cause error) []byte {
	problem := jsonrpc.Error{Code: jsonrpc.CodeParseError, Message: "want one JSON-RPC message on each line"}
	if errors.As(cause, new(tooLongError)) {
		if h.hasMethod != (h.id != nil) {
			return nil
		}
		problem = jsonrpc.Error{Code: jsonrpc.CodeInvalidRequest, Message: cause.Error()}
	}
	if h.id == nil || !h.hasMethod {
		h.id = []byte("null")
	}
	return encode(message{Version: "2.0", ID: h.id, Error: &problem})
}
