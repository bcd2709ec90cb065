// Package document reads YAML that a person typed. It forgives the ways in
// which editors save text, never lets YAML guess a value's type, and collects
// every fault with its line rather than stopping at the first.
//
// It is the one reader of policies, job files and capability files, and is outside
// an internal folder only because those are in different parts of this module.
// Other modules should not import it: it may change in any release.
package document

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/cloister/cloister/attest/shared/smallfile"
)

const (
	// MaxSize bounds a document, in bytes.
	MaxSize = 1 << 20
	// maxNodes and maxExpanded bound it once its aliases are expanded.
	maxNodes    = 200_000
	maxExpanded = 8 * MaxSize
	maxDepth    = 32
	// maxFaults is more than anyone reads.
	maxFaults = 50
)

// A Document is one YAML file and the faults found in it so far.
type Document struct {
	name   string
	lines  [][]rune
	faults []fault
}

type fault struct {
	line int
	text string
}

// Read parses data. Its error is for text that is not one YAML document. Faults
// in the values are gathered as they are read, and reported by Err.
func Read(name string, data []byte) (*Document, Value, error) {
	d := &Document{name: name}
	root := d.parse(data)
	if err := d.Err(); err != nil {
		return nil, Value{}, err
	}
	return d, Value{doc: d, node: root, line: root.Line}, nil
}

// Load is Read for the file at path.
func Load(path string) (*Document, Value, error) {
	data, err := smallfile.Read(path, MaxSize)
	if err != nil {
		return nil, Value{}, err
	}
	return Read(path, data)
}

// Err lists the faults, one a line, as "FILE:LINE: what is wrong".
func (d *Document) Err() error {
	slices.SortStableFunc(d.faults, func(a, b fault) int { return a.line - b.line })
	var errs []error
	for i, f := range d.faults {
		if i == maxFaults {
			errs = append(errs, fmt.Errorf("%s: and %d more faults", d.name, len(d.faults)-i))
			break
		}
		errs = append(errs, errors.New(d.place(f.line)+": "+f.text))
	}
	return errors.Join(errs...)
}

func (d *Document) place(line int) string {
	if line == 0 {
		return d.name
	}
	return d.name + ":" + strconv.Itoa(line)
}

func (d *Document) faultf(line int, format string, args ...any) {
	d.faults = append(d.faults, fault{line, fmt.Sprintf(format, args...)})
}

func (d *Document) parse(data []byte) *yaml.Node {
	if len(data) > MaxSize {
		d.faultf(0, "is larger than %dM", MaxSize>>20)
		return nil
	}
	text := d.decode(data)
	if len(d.faults) > 0 {
		return nil
	}
	for line := range strings.Lines(text) {
		d.lines = append(d.lines, []rune(line))
	}
	var root *yaml.Node
	for dec := yaml.NewDecoder(strings.NewReader(text)); ; {
		var doc yaml.Node
		if err := dec.Decode(&doc); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			d.syntaxFault(text, err)
			return nil
		}
		switch next := doc.Content[0]; {
		case isNull(next): // a stray "---"
		case root != nil:
			d.faultf(doc.Line, `a second document starts here; keep one to a file and remove the "---"`)
			return nil
		default:
			root = next
		}
	}
	if root == nil {
		d.faultf(0, "is empty")
		return nil
	}
	if !new(expansion).fits(root, 0) {
		d.faultf(0, "is nested too deeply (over %d levels), or its aliases expand too far; write the values out", maxDepth)
		return nil
	}
	if lines := placeholders(root); len(lines) > 0 {
		d.faultf(0, `is a template, and accepts nothing until each %s is replaced (line %s); "cloister policy init" fills in what it can`,
			Placeholder, strings.Join(lines[:min(len(lines), maxFaults)], ", "))
	}
	return root
}

// Placeholder marks a value that a template leaves to its user.
const Placeholder = "FILL-IN"

func placeholders(n *yaml.Node) (lines []string) {
	if n.Kind == yaml.ScalarNode && n.Style == 0 && n.Value == Placeholder {
		return []string{strconv.Itoa(n.Line)}
	}
	for _, child := range n.Content {
		lines = append(lines, placeholders(child)...)
	}
	return lines
}

// decode returns data as UTF-8 with Unix line ends. A byte that is not UTF-8
// becomes U+FFFD, which is harmless in a comment and a fault in a value.
func (d *Document) decode(data []byte) string {
	// YAML allows UTF-16 with no byte-order mark, since a file starts with an ASCII character.
	if i := bytes.IndexByte(data[:min(len(data), 2)], 0); i >= 0 {
		data = append([]byte([]string{"\xfe\xff", "\xff\xfe"}[i]), data...)
	}
	text := strings.ToValidUTF8(smallfile.UnixLines(smallfile.Text(data)), "\ufffd")
	text = strings.TrimRight(strings.TrimLeft(text, "\ufeff"), "\x1a")
	lines := strings.Split(text, "\n")
	for i, line := range lines {
		// Trailing tabs are invisible, and YAML refuses them on a blank line.
		lines[i] = strings.TrimRight(line, " \t\u00a0")
		// YAML ends a comment at these, where an editor shows no line break,
		// or they make a reviewer see the text in another order.
		if at := strings.IndexFunc(line, hidden); at >= 0 {
			d.faultf(i+1, "holds the invisible character %U; remove it, or save the file as plain text", []rune(line[at:])[0])
			return ""
		}
		if noBreakSyntax.MatchString(lines[i]) {
			d.faultf(i+1, "has no-break spaces, as text copied from a web page often does; use ordinary spaces")
			return ""
		}
	}
	return strings.Join(lines, "\n") + "\n"
}

func hidden(r rune) bool {
	return r < ' ' && r != '\t' || r >= 0x7f && r <= 0x9f || r >= 0x2028 && r <= 0x202e || r >= 0x2066 && r <= 0x2069
}

var (
	// noBreakSyntax finds a no-break space where YAML needs an ordinary one.
	noBreakSyntax = regexp.MustCompile(`^[ \t-]*(?:[\w.-]+: *)?\x{a0}`)
	yamlPlace     = regexp.MustCompile(`^yaml: (?:line (\d+): )?`)
)

// syntaxSlips are common causes of errors that YAML itself explains badly.
var syntaxSlips = [][2]string{
	{"```", "is a Markdown fence; remove it"},
	{"\t", "is indented with a tab, which YAML forbids; use spaces"},
}

func (d *Document) syntaxFault(text string, err error) {
	for i, line := range strings.Split(text, "\n") {
		for _, slip := range syntaxSlips {
			if strings.HasPrefix(strings.TrimLeft(line, " "), slip[0]) {
				d.faultf(i+1, "%s", slip[1])
				return
			}
		}
	}
	line, problem := 0, err.Error()
	if m := yamlPlace.FindStringSubmatch(problem); m != nil {
		line, _ = strconv.Atoi(m[1]) // zero where YAML names no line
		problem = problem[len(m[0]):]
	}
	d.faultf(line, `not valid YAML: %s; check the indentation near here, and quote text that starts with "*" or holds ": "`, problem)
}

// An expansion counts what a reader who follows every alias would visit.
type expansion struct{ nodes, bytes int }

func (e *expansion) fits(n *yaml.Node, depth int) bool {
	e.nodes++
	e.bytes += len(n.Value)
	if e.nodes > maxNodes || e.bytes > maxExpanded || depth > maxDepth {
		return false
	}
	if n.Kind == yaml.AliasNode {
		return e.fits(n.Alias, depth+1)
	}
	for _, child := range n.Content {
		if !e.fits(child, depth+1) {
			return false
		}
	}
	return true
}

// tagged reports whether a scalar starts with a YAML tag. The parser leaves no
// trace of a lone "!", which would turn the rule "! x" into "x".
func (d *Document) tagged(n *yaml.Node) bool {
	if n.Style&yaml.TaggedStyle != 0 {
		return n.Tag != "!!str"
	}
	if n.Line > len(d.lines) || n.Column > len(d.lines[n.Line-1]) {
		return false
	}
	rest := d.lines[n.Line-1][n.Column-1:]
	if rest[0] == '&' {
		rest = rest[min(1+len(n.Anchor), len(rest)):]
	}
	start := slices.IndexFunc(rest, func(r rune) bool { return r != ' ' && r != '\t' })
	return start >= 0 && rest[start] == '!'
}

func isNull(n *yaml.Node) bool {
	return n.Kind == yaml.ScalarNode && n.Style == 0 && n.Value == ""
}
