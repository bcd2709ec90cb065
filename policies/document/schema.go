package document

import (
	"bytes"
	"encoding/json"
	"maps"
	"path"
	"slices"
)

// A Schema is as much of JSON Schema (draft 7, which editors know best) as describes
// what this package reads. It gives each value's usual spelling, where a [Value]
// forgives others too.
type Schema struct {
	Dialect     string             `json:"$schema,omitempty"`
	Ref         string             `json:"$ref,omitempty"`
	Title       string             `json:"title,omitempty"`
	Description string             `json:"description,omitempty"`
	Type        string             `json:"type,omitempty"`
	Enum        []json.RawMessage  `json:"enum,omitempty"`
	Pattern     string             `json:"pattern,omitempty"`
	Minimum     *uint64            `json:"minimum,omitempty"`
	Maximum     *uint64            `json:"maximum,omitempty"`
	Items       *Schema            `json:"items,omitempty"`
	MinItems    int                `json:"minItems,omitempty"`
	Required    []string           `json:"required,omitempty"`
	Properties  Keys               `json:"properties,omitempty"`
	Others      json.RawMessage    `json:"additionalProperties,omitempty"`
	MinKeys     int                `json:"minProperties,omitempty"`
	AnyOf       []Schema           `json:"anyOf,omitempty"`
	AllOf       []Schema           `json:"allOf,omitempty"`
	OneOf       []Schema           `json:"oneOf,omitempty"`
	Definitions map[string]*Schema `json:"definitions,omitempty"`

	// inner is the definition that Ref names, or the schema that Others encodes.
	inner *Schema
}

// Keys are those of an object.
type Keys map[string]Schema

// The schemas of what the methods of [Value] read.
var (
	// TextSchema allows what YAML would take for a number or a boolean, since that is read as typed.
	TextSchema     = Named("text", Either(Schema{Type: "string"}, Schema{Type: "number"}, Schema{Type: "boolean"}))
	BoolSchema     = Named("switch", Either(Schema{Type: "boolean"}, Words("yes", "no", "on", "off")))
	SizeSchema     = Named("size", Either(Matching(`^[0-9]+(\.[0-9]+)? ?([KMGTkmgt]i?)?[Bb]?$`), Schema{Type: "integer"}))
	DurationSchema = Named("duration", Either(Matching(`^([0-9]*\.?[0-9]+(ns|us|ms|s|m|h))+$`), Number(0, 0)))
	// VersionSchema is that of the key "version".
	VersionSchema = Schema{Description: "The version of this format", Enum: []json.RawMessage{[]byte(`1`), []byte(`"1"`)}}
)

// Words allows only those.
func Words(words ...string) (s Schema) {
	for _, word := range words {
		s.Enum = append(s.Enum, encode(word, ""))
	}
	return s
}

// Matching allows text that has the pattern.
func Matching(pattern string) Schema { return Schema{Type: "string", Pattern: pattern} }

// Number allows a whole one from least to most.
func Number(least, most uint64) Schema {
	return Schema{Type: "integer", Minimum: &least, Maximum: &most}
}

// Either allows what any of its arguments does.
func Either(forms ...Schema) Schema { return Schema{AnyOf: forms} }

// Array allows a list in brackets or with dashes.
func Array(item Schema) Schema { return Schema{Type: "array", Items: &item} }

// List allows what [Value.List] reads.
func List(item Schema) Schema { return Either(item, Array(item)) }

// Some allows what [Value.Some] reads.
func Some(item Schema) Schema { return Either(item, Schema{Type: "array", Items: &item, MinItems: 1}) }

// Object allows what [Value.Fields] reads.
func Object(keys Keys, required ...string) Schema {
	return Schema{Type: "object", Properties: keys, Required: required, Others: []byte("false")}
}

// Table allows what [Value.Entries] reads.
func Table(value Schema) Schema {
	return Schema{Type: "object", Others: encode(value, ""), inner: &value}
}

// About returns s with a description.
func (s Schema) About(text string) Schema {
	if s.Ref != "" {
		s = Schema{AllOf: []Schema{s}} // whatever is beside a reference is ignored
	}
	s.Description = text
	return s
}

// NotEmpty returns s, an object, requiring at least one key.
func (s Schema) NotEmpty() Schema {
	s.MinKeys = 1
	return s
}

// Named returns a reference to part, which a file then defines once under that name.
func Named(name string, part Schema) Schema {
	return Schema{Ref: "#/definitions/" + name, inner: &part}
}

// gather adds the definitions that s refers to.
func (s *Schema) gather(definitions map[string]*Schema) {
	if s == nil {
		return
	} else if s.Ref != "" {
		definitions[path.Base(s.Ref)] = s.inner
	}
	s.inner.gather(definitions)
	s.Items.gather(definitions)
	for _, part := range slices.Concat(s.AnyOf, s.AllOf, s.OneOf, slices.Collect(maps.Values(s.Properties))) {
		part.gather(definitions)
	}
}

// File returns s as a file of its own.
func (s Schema) File(title string) []byte {
	s.Dialect, s.Title, s.Definitions = "http://json-schema.org/draft-07/schema#", title, map[string]*Schema{}
	s.gather(s.Definitions)
	return append(encode(s, "  "), '\n')
}

func encode[T string | Schema](value T, indent string) []byte {
	var text bytes.Buffer
	enc := json.NewEncoder(&text)
	enc.SetEscapeHTML(false)
	enc.SetIndent("", indent)
	_ = enc.Encode(value) // neither type has anything that cannot be encoded
	return slices.Clip(bytes.TrimSpace(text.Bytes()))
}
