// Package mapping declares the keys of a YAML mapping once, for both its reader and its schema.
package mapping

import (
	"strings"

	"github.com/cloister/cloister/policies/document"
)

// A Key is one key of a mapping.
type Key struct {
	Name string
	// Advice makes the key required. It tells a user who left the key out what to write.
	Advice string
	// About is the key's description in the schema.
	About  string
	Schema document.Schema
	// Read, if set, is given the key's value, also when that is absent.
	Read func(document.Value)
}

// Keys are all that a mapping may have.
type Keys []Key

// Read records a fault for each unknown or missing key of v, and calls each key's Read in order.
func (keys Keys) Read(v document.Value) document.Fields {
	var names []string
	for _, k := range keys {
		names = append(names, k.Name)
	}
	f := v.Fields(names...)
	for _, k := range keys {
		if k.Advice != "" {
			f.Need(k.Name, k.Advice)
		}
		if k.Read != nil {
			k.Read(f.Get(k.Name))
		}
	}
	return f
}

// Schema allows what Read reads.
func (keys Keys) Schema() document.Schema {
	s := document.Object(document.Keys{})
	for _, k := range keys {
		if k.About != "" {
			k.Schema = k.Schema.About(k.About)
		}
		if s.Properties[k.Name] = k.Schema; k.Advice != "" {
			s.Required = append(s.Required, k.Name)
		}
	}
	return s
}

// Hex is the schema of hex digits. YAML takes a digest that has only decimal digits for a number.
var Hex = document.Named("hex", document.Either(document.Matching(`^(0[xX])?[0-9a-fA-F][0-9a-fA-F:\s]{15,}$`), document.Schema{Type: "number"}))

// OrAny allows the keyword "any", or one of forms.
func OrAny(forms ...document.Schema) document.Schema {
	return document.Either(append([]document.Schema{document.Words("any")}, forms...)...)
}

// Entry writes a key with its value, which is one line of YAML or a block that starts with a newline.
func Entry(key, value string) string {
	if strings.HasPrefix(value, "\n") {
		return key + ":" + strings.ReplaceAll(value, "\n", "\n  ")
	}
	return key + ": " + value
}
