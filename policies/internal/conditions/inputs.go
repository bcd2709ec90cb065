package conditions

import (
	"fmt"
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
)

var inputsField = field{
	Key: mapping.Key{Name: "inputs", About: "The only files and folders that the job may bring", Schema: mapping.OrAny(document.List(inputSchema()))},
	covers: parts{
		"Manifest": {"Inputs"},
		// A broker that applies any conditions tells the agent to ignore Attributes, so that a
		// job need not know its policy. KeptBack does not reach the workload.
		"Input": {"Name", "Content", "Executable", "ReadOnly", "Sealed", "Attributes", "KeptBack"},
		// The broker checks that Header agrees with the other fields.
		"Sealing": {"Broker", "Key", "Folder", "Header"},
	},
	read:       func(cs *Conditions, v document.Value) { cs.inputs = readInputs(v) },
	judge:      func(cs *Conditions, j job) finding { return cs.inputs.judge(j) },
	draft:      draftInputs,
	variables:  inputVariables,
	testSchema: new(document.List(document.Either(document.TextSchema, document.Named("givenInput", testInputKeys.Schema())))),
	readTest:   readTestInputs,
}

// The prefixes of what manifest.Tree.Sum returns.
const (
	filePrefix = "sha256:"
	treePrefix = "tree-sha256:"
)

var digestSchema = document.Named("digest", document.Either(mapping.Hex, document.Matching(`^(tree-)?sha256:[0-9a-fA-F]{64}$`)))

var inputKeys = mapping.Keys{
	{Name: "code", Schema: document.TextSchema, About: "The name of an input with fixed content"},
	{Name: "data", Schema: document.TextSchema, About: `The name of an input with any content, or a pattern such as "*.csv"`},
	{Name: "sealed", Schema: document.TextSchema, About: "The name of an input that is sealed under key"},
	{Name: "key", Schema: document.TextSchema, About: "The name of the sealing key"},
	{Name: "broker", Schema: brokerSchema, About: "The public key of the broker that has the sealing key, or KEY/TENANT"},
	{Name: "digest", Schema: document.Some(digestSchema), About: `What sha256sum prints for a file, or what "cloister policy init" writes for a folder`},
	{Name: "executable", Schema: document.BoolSchema, About: "Code must have its execute bit, and data may"},
	{Name: "folder", Schema: document.BoolSchema, About: "The data may be a folder"},
	{Name: "optional", Schema: document.BoolSchema, About: "The input may be absent"},
	{Name: "read_only", Schema: document.BoolSchema, About: "It must be given with :ro"},
}

func inputSchema() document.Schema {
	s := inputKeys.Schema()
	s.OneOf = []document.Schema{{Required: []string{"code", "digest"}}, {Required: []string{"data"}}, {Required: []string{"sealed", "key", "broker"}}}
	return document.Named("input", s)
}

// inputs are the files and folders that a job may bring.
type inputs struct {
	anything bool
	// code is pinned by content. data may have any content, unless it is sealed and
	// its ciphertext is pinned.
	code, data []input
}

type input struct {
	name string
	// pattern is set for data whose name has a "*".
	pattern *regexp.Regexp
	digests []string

	executable, folder, optional, readOnly bool
	// key and broker are set for sealed data.
	key    string
	broker manifest.Bytes32
	tenant string
}

func readInputs(v document.Value) inputs {
	in := inputs{anything: v.Is("any")}
	if in.anything {
		return in
	}
	seen := map[string]bool{}
	for _, item := range v.List() {
		f := inputKeys.Read(item)
		if !item.IsMap() {
			continue
		}
		one := input{executable: f.Get("executable").Bool(), folder: f.Get("folder").Bool(), optional: f.Get("optional").Bool()}
		one.readOnly = f.Get("read_only").Bool()
		switch code, data := f.Get("code"), f.Get("data"); {
		case f.Get("sealed").Present() && !code.Present() && !data.Present():
			one.readSealed(f)
			in.data = append(in.data, one)
		case f.Get("sealed").Present() || code.Present() == data.Present():
			item.Faultf(`give either "code: NAME" with its digest, or "data: NAME", or "sealed: NAME" with its key and broker`)
		case f.Get("key").Present() || f.Get("broker").Present():
			item.Faultf(`"key" and "broker" belong with "sealed: NAME"`)
		case code.Present():
			one.name = readInputName(code)
			for _, digest := range f.Need("digest", `give what sha256sum prints, or use "data:" for content that may vary`).Some() {
				one.digests = append(one.digests, readDigest(digest))
			}
			if one.folder {
				f.Get("folder").Faultf("applies to data only; a digest already says whether code is a folder")
			}
			in.code = append(in.code, one)
		default:
			one.name = readInputName(data)
			one.pattern = readPattern(data, one.name)
			if f.Get("digest").Present() {
				f.Get("digest").Faultf(`data may have any content; write "code:" to pin it`)
			}
			in.data = append(in.data, one)
		}
		if seen[one.name] && one.name != "" {
			item.Faultf("%s is listed twice; keep one", document.Quote(one.name))
		}
		seen[one.name] = true
	}
	return in
}

func (c *input) readSealed(f document.Fields) {
	c.name = readInputName(f.Get("sealed"))
	c.pattern = readPattern(f.Get("sealed"), c.name)
	key := f.Need("key", "give the name of the sealing key")
	var ok bool
	if c.key, ok = key.Text(); ok && c.key == "" {
		key.Faultf("want the name of the sealing key")
	}
	c.broker, c.tenant = readBroker(f.Need("broker", "give the public key of the broker that has the sealing key"), "a broker's key")
	for _, digest := range f.Get("digest").Some() {
		c.digests = append(c.digests, readDigest(digest))
	}
}

func readInputName(v document.Value) string {
	name, ok := v.Text()
	if !ok {
		return ""
	}
	if name = path.Clean(name); !isInputName(name) {
		v.Faultf("want a path within /sandbox, such as redact.py, got %s", document.Quote(name))
	}
	return name
}

func isInputName(name string) bool { return fs.ValidPath(name) && name != "." }

func readDigest(v document.Value) string {
	text, ok := v.Text()
	if !ok {
		return ""
	}
	text, prefix := strings.ToLower(text), filePrefix
	if strings.HasPrefix(text, treePrefix) {
		prefix = treePrefix
	}
	return fmt.Sprintf("%s%x", prefix, v.HexIn(strings.TrimPrefix(text, prefix), "a SHA-256 digest", 32))
}

// readPattern compiles a name with "*" in it. A pattern must fix the ending,
// or else it would admit a file such as csv.py that shadows pinned code.
func readPattern(v document.Value, name string) *regexp.Regexp {
	if !strings.Contains(name, "*") {
		return nil
	}
	if ending := path.Ext(name); len(ending) < 2 || strings.Contains(ending, "*") {
		v.Faultf(`%s could match code such as sitecustomize.py; fix the ending, as in "*.csv", or write "inputs: any"`, document.Quote(name))
	}
	parts := strings.Split(name, "/")
	for i, part := range parts {
		// A name that starts with "." is configuration, and one with "-" an option.
		if rest, wild := strings.CutPrefix(part, "*"); wild {
			parts[i] = `[^/.\-][^/]*` + strings.ReplaceAll(regexp.QuoteMeta(rest), `\*`, `[^/]*`)
		} else {
			parts[i] = strings.ReplaceAll(regexp.QuoteMeta(part), `\*`, `[^/]*`)
		}
	}
	pattern, err := regexp.Compile("^" + strings.Join(parts, "/") + "$")
	if err != nil {
		v.Faultf("the pattern is too long")
	}
	return pattern
}

// find returns the condition for a name. An exact name beats a pattern, so no
// pattern can loosen pinned code.
func (in inputs) find(name string) *input {
	for _, set := range [][]input{in.code, in.data} {
		if i := slices.IndexFunc(set, func(c input) bool { return c.pattern == nil && c.name == name }); i >= 0 {
			return &set[i]
		}
	}
	if i := slices.IndexFunc(in.data, func(c input) bool { return c.pattern != nil && c.pattern.MatchString(name) }); i >= 0 {
		return &in.data[i]
	}
	return nil
}

func (in inputs) judge(j job) finding {
	if in.anything {
		return finding{OK: true, Expected: "any", Actual: fmt.Sprint(len(j.Inputs), " given")}
	}
	var names, problems []string
	// undecided counts the problems that a fuller disclosure might remove.
	var unnamed, undecided int
	count, used := map[string]int{}, map[string]bool{}
	for i, g := range j.Inputs {
		name, ok := j.openInput(g.Name)
		if !ok {
			problems = append(problems, fmt.Sprintf("number %d has its name withheld", i+1))
			if unnamed++; len(in.code)+len(in.data) > 0 {
				undecided++
			}
			continue
		}
		if count[name]++; count[name] > 1 {
			continue // refused below
		}
		names = append(names, name)
		c := in.find(name)
		if c == nil || !isInputName(name) {
			problems = append(problems, document.Quote(name)+" is not in the policy")
			continue
		}
		used[c.name] = true
		if problem := c.judge(g, j); problem != "" {
			if problems = append(problems, document.Quote(name)+" "+problem); problem == digestWithheld {
				undecided++
			}
		}
	}
	for _, name := range names {
		if overlaps(name, count) {
			problems = append(problems, document.Quote(name)+" repeats another input, or lies inside one")
		}
	}
	var expected []string
	for _, c := range slices.Concat(in.code, in.data) {
		expected = append(expected, c.name)
		// A job whose files come from a checkpoint needs no input.
		if !c.optional && !used[c.name] && !j.Restores() {
			if unnamed--; unnamed < 0 {
				problems = append(problems, document.Quote(c.name)+" is missing")
			}
		}
	}
	withheld := undecided > 0 && undecided == len(problems)
	return finding{Expected: list(expected), Actual: list(names), Withheld: withheld}.unless("input", problems)
}

const digestWithheld = "has its digest withheld"

// overlaps reports whether name could add to or replace another input's content.
func overlaps(name string, count map[string]int) bool {
	for i := range len(name) {
		if name[i] == '/' && count[name[:i]] > 0 {
			return true
		}
	}
	return count[name] > 1
}

func (c *input) judge(given manifest.Input, j job) (problem string) {
	pinned := len(c.digests) > 0
	content, opened := j.openInput(given.Content)
	switch s := given.Sealed; {
	// The digest of a sealed input says nothing of what appears in /sandbox.
	case given.IsSealed() && c.key == "":
		return "is sealed, which the policy does not allow"
	case s.Key != c.key || s.Broker != c.broker:
		return "is not sealed under the policy's key and broker"
	case s.Folder && !c.folder:
		return "is a sealed folder, and the policy allows only a file"
	case given.Executable && !c.executable:
		return "is executable, which the policy does not allow"
	case pinned && !given.Executable && c.executable:
		return "is not executable, as the policy has it"
	// Code that edits an input in place may go on without, and emit it as it was.
	case given.ReadOnly && !c.readOnly:
		return "is read-only, which the policy does not allow"
	case !given.ReadOnly && c.readOnly:
		return "is not read-only, as the policy has it"
	case !c.readsDigest():
		return ""
	case !opened:
		return digestWithheld
	case pinned && !slices.Contains(c.digests, content):
		return fmt.Sprintf("has digest %s, not %s", document.Quote(content), strings.Join(c.digests, " or "))
	case !pinned && !strings.HasPrefix(content, filePrefix):
		// A link could point the job's code at a secret.
		return "is a folder or a link, and the policy allows only a file"
	}
	return ""
}

// readsDigest reports whether judging an input needs its digest.
func (c *input) readsDigest() bool { return len(c.digests) > 0 || !c.folder && c.key == "" }
