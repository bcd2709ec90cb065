package mcp

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/attest/shared/smallfile"
)

const (
	pinsVersion   = 1
	maxPins       = 64 << 20
	maxDefinition = 64 << 10
)

// pins are all of a server's text that a client is shown, outside results.
type pins struct {
	Version      int                   `json:"version"`
	Instructions string                `json:"instructions,omitempty"`
	Tools        map[string]definition `json:"tools"`
}

// A definition has no icons and no _meta, by which a server could have its client fetch a URL.
type definition struct {
	Title        string          `json:"title,omitempty"`
	Description  string          `json:"description,omitempty"`
	InputSchema  json.RawMessage `json:"inputSchema"`
	OutputSchema json.RawMessage `json:"outputSchema,omitempty"`
	Annotations  *hints          `json:"annotations,omitempty"`
}

type hints struct {
	Title       string `json:"title,omitempty"`
	ReadOnly    bool   `json:"readOnlyHint,omitempty"`
	Destructive *bool  `json:"destructiveHint,omitempty"`
	Idempotent  bool   `json:"idempotentHint,omitempty"`
	OpenWorld   *bool  `json:"openWorldHint,omitempty"`
}

func (d definition) tool(name string) *sdk.Tool {
	t := &sdk.Tool{Name: name, Title: d.Title, Description: d.Description, InputSchema: d.InputSchema}
	if d.OutputSchema != nil {
		t.OutputSchema = d.OutputSchema
	}
	if h := d.Annotations; h != nil {
		t.Annotations = &sdk.ToolAnnotations{Title: h.Title, ReadOnlyHint: h.ReadOnly, DestructiveHint: h.Destructive, IdempotentHint: h.Idempotent, OpenWorldHint: h.OpenWorld}
	}
	return t
}

// canonical gives a definition its one spelling, so that the order of keys changes nothing,
// and a key that is repeated cannot read in two ways.
func (d definition) canonical() definition {
	for _, schema := range []*json.RawMessage{&d.InputSchema, &d.OutputSchema} {
		if value := decodeTree(*schema); value != nil {
			*schema = encode(value)
		} else {
			*schema = nil
		}
	}
	return d
}

// decodeTree keeps numbers as they are written. It is nil for no JSON at all.
func decodeTree(data []byte) (tree any) {
	dec := json.NewDecoder(bytes.NewReader(data))
	dec.UseNumber()
	_ = dec.Decode(&tree)
	return tree
}

// usable finds out whether the SDK will serve d, which it says only by a panic.
func (d definition) usable() (err error) {
	defer func() {
		if recover() != nil {
			err = errors.New("has an input schema that the protocol does not allow")
		}
	}()
	sdk.NewServer(implementation(), nil).AddTool(d.tool("tool"), nil)
	return nil
}

// only returns what is exposed of p.
func (p pins) only(tools []string, instructions bool) pins {
	part := pins{Version: pinsVersion, Tools: map[string]definition{}}
	for name, d := range p.Tools {
		if slices.Contains(tools, name) {
			part.Tools[name] = d
		}
	}
	if instructions {
		part.Instructions = p.Instructions
	}
	return part
}

func (p pins) digest() string {
	return fmt.Sprintf("%x", sha256.Sum256(append([]byte("cloister mcp pins\x00"), encode(p)...)))
}

// readPins takes a missing file for one that approves nothing.
func readPins(path string) (p pins, err error) {
	data, err := smallfile.ReadText(path, maxPins)
	if errors.Is(err, fs.ErrNotExist) {
		return p, nil
	} else if err != nil {
		return p, err
	}
	if err = json.Unmarshal(data, &p); p.Version > pinsVersion {
		return p, fmt.Errorf("%s has version %d, and this program reads version %d", path, p.Version, pinsVersion)
	} else if err != nil {
		return p, fmt.Errorf("%s is damaged (%w): restore it, or remove it and review the server again", path, err)
	} else if p.Version != pinsVersion || p.Tools == nil {
		return p, fmt.Errorf(`%s is no file of pins, which has "version" and "tools"`, path)
	}
	for name, d := range p.Tools {
		p.Tools[name] = d.canonical()
	}
	return p, nil
}

// write spells out what is invisible, as the file is for review too.
func (p pins) write(path string) error {
	var text bytes.Buffer
	if err := printable.JSON(&text, p); err != nil {
		return err
	}
	return atomicfile.WriteFile(path, text.Bytes(), 0o666)
}
