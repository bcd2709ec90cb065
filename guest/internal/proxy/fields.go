//go:build linux && amd64

package proxy

import (
	"slices"
	"strconv"
	"strings"
)

const (
	maxRequestHead  = 64 << 10
	maxResponseHead = 256 << 10
	tokenBytes      = "!#$%&'*+-.^_`|~0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
)

// A field is a header or a trailer.
type field struct {
	name, value string
	// line is the field as HTTP/1 sent it, unless it has been changed.
	line string
	// sensitive is HTTP/2's mark on a field that no table may keep.
	sensitive bool
}

// fields keep their order, case and repetition.
type fields []field

func (f field) is(name string) bool {
	return len(f.name) == len(name) && strings.EqualFold(f.name, name)
}

func (all fields) values(name string) (values []string) {
	for _, f := range all {
		if f.is(name) {
			values = append(values, f.value)
		}
	}
	return values
}

func (all fields) get(name string) string { return strings.Join(all.values(name), ",") }

// list returns the members of a field's comma-separated values, in lower case.
func (all fields) list(name string) []string {
	return strings.FieldsFunc(strings.ToLower(all.get(name)), func(r rune) bool { return r == ',' || r == ' ' || r == '\t' })
}

// set keeps the place and the spelling of the first field of that name, and drops the others.
func (all *fields) set(name, value string) {
	i := slices.IndexFunc(*all, func(f field) bool { return f.is(name) })
	if i < 0 {
		*all = append(*all, field{name: name, value: value})
		return
	}
	first := (*all)[i]
	if first.value != value {
		first.value, first.line = value, ""
	}
	all.remove(name)
	*all = slices.Insert(*all, i, first)
}

func (all *fields) remove(name string) {
	*all = slices.DeleteFunc(*all, func(f field) bool { return f.is(name) })
}

// contentLength is -1 if there is none. It accepts one field, in one spelling.
func (all fields) contentLength() (n int64, ok bool) {
	values := all.values("Content-Length")
	if values == nil {
		return -1, true
	}
	n, err := strconv.ParseInt(values[0], 10, 64)
	return n, err == nil && n >= 0 && len(values) == 1 && strconv.FormatInt(n, 10) == values[0]
}

// String spells the fields for HTTP/1.
func (all fields) String() string {
	var text strings.Builder
	for _, f := range all {
		if f.line == "" {
			f.line = f.name + ": " + f.value + "\r\n"
		}
		text.WriteString(f.line)
	}
	return text.String()
}

func isToken(s string) bool { return s != "" && strings.Trim(s, tokenBytes) == "" }

func hasControl(s string) bool {
	return strings.ContainsFunc(s, func(r rune) bool { return r < ' ' && r != '\t' || r == 0x7f })
}
