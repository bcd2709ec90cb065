package conditions

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
	"github.com/cloister/cloister/policies/internal/rule"
)

// zeroDigest stands for the content of a file that does not matter.
var zeroDigest = filePrefix + strings.Repeat("0", 64)

func draftInputs(d *draft) (condition, test string) {
	var names []string
	for i, in := range d.Inputs {
		name, named := d.openInput(in.Name)
		digest, opened := d.openInput(in.Content)
		varies := slices.Contains(d.Data, name)
		if !named || !opened {
			d.err = fmt.Errorf("input number %d is withheld", i+1)
			return "", ""
		} else if (varies || in.IsSealed()) && strings.Contains(name, "*") {
			d.err = fmt.Errorf(`the data input %s would be read as a pattern; give it a name without "*"`, document.Quote(name))
			return "", ""
		}
		names = append(names, name)
		test += "\n- name: " + scalar(name)
		addToBoth := func(when bool, line string) {
			if when {
				condition, test = condition+"\n  "+line, test+"\n  "+line
			}
		}
		switch {
		case in.IsSealed():
			condition += "\n- sealed: " + scalar(name)
			addToBoth(true, "key: "+scalar(in.Sealed.Key)+"\n  broker: "+in.Sealed.Broker.String())
			condition += d.tenantSuffix(in.Sealed.Broker)
			addToBoth(in.Sealed.Folder, "folder: true")
		case !varies:
			condition += "\n- code: " + scalar(name)
		case strings.HasPrefix(digest, filePrefix):
			condition += "\n- data: " + scalar(name)
		default:
			condition += "\n- data: " + scalar(name) + "\n  folder: true"
		}
		// The digest of data stays out of the policy: it would confirm a guess.
		addToBoth(!varies, "digest: "+scalar(digest))
		addToBoth(in.ReadOnly, "read_only: true")
		addToBoth(in.Executable, "executable: true")
	}
	if i := slices.IndexFunc(d.Data, func(name string) bool { return !slices.Contains(names, name) }); i >= 0 {
		d.err = fmt.Errorf("%s is named as data, but the job's inputs are: %s", document.Quote(d.Data[i]), list(names))
	}
	return condition, test
}

func inputVariables(j job) rule.Variables {
	var nameErr, digestErr error
	var names []string
	digests := map[string]string{}
	for _, in := range j.Inputs {
		name, named := j.openInput(in.Name)
		if !named {
			nameErr = errWithheld("a withheld input name")
		}
		digest, opened := j.openInput(in.Content)
		if in.IsSealed() {
			digest = "sealed-" + digest // it is the ciphertext's, and may hide a folder
		}
		if _, repeated := digests[name]; !named || !opened {
			digestErr = errWithheld("the digest of a withheld input")
		} else if repeated {
			digestErr = fmt.Errorf("the digest of a repeated input is %w", rule.ErrUnknown)
		}
		names, digests[name] = append(names, name), digest
	}
	return rule.Variables{"input_names": rule.Maybe(names, nameErr), "inputs": rule.Maybe(digests, digestErr)}
}

var testInputKeys = mapping.Keys{
	{Name: "name", Schema: document.TextSchema, Advice: "give the input's name"}, {Name: "digest", Schema: digestSchema},
	{Name: "executable", Schema: document.BoolSchema}, {Name: "key", Schema: document.TextSchema}, {Name: "broker", Schema: mapping.Hex},
	{Name: "folder", Schema: document.BoolSchema}, {Name: "read_only", Schema: document.BoolSchema},
}

func readTestInputs(j job, v document.Value) {
	j.Inputs = nil
	for _, item := range v.List() {
		in, name, digest := manifest.Input{}, item, ""
		if item.IsMap() {
			f := testInputKeys.Read(item)
			in = manifest.Input{Sealed: readTestSealing(f), ReadOnly: f.Get("read_only").Bool(), Executable: f.Get("executable").Bool()}
			name, digest = f.Get("name"), readDigest(f.Get("digest"))
		}
		in.Name, in.Content = j.disclosure.Commit(readInputName(name)), j.disclosure.Commit(cmp.Or(digest, zeroDigest))
		j.Inputs = append(j.Inputs, in)
	}
}

func readTestSealing(f document.Fields) (s manifest.Sealing) {
	if !f.Get("key").Present() && !f.Get("broker").Present() && !f.Get("folder").Present() {
		return s
	}
	s.Key, _ = f.Need("key", `"broker" and "folder" are for a sealed input: give the name of its key`).Text()
	copy(s.Broker[:], f.Need("broker", "give the public key of its broker").Hex("a broker's key", 32))
	s.Folder, s.Header = f.Get("folder").Bool(), "a header"
	return s
}

// AssumeInput returns the input that cs wants under a name, for one whose file is not
// at hand. It reports false for code, whose digest cannot be assumed.
func (cs *Conditions) AssumeInput(name string, readOnly bool, d manifest.Disclosure) (manifest.Input, bool) {
	in, digest := manifest.Input{Name: d.Commit(name), ReadOnly: readOnly}, zeroDigest
	if c := cs.inputs.find(name); c != nil {
		if len(c.digests) > 0 {
			if digest = c.digests[0]; c.key == "" {
				return in, false
			}
			in.Executable = c.executable
		}
		in.Sealed = manifest.Sealing{Key: c.key, Broker: c.broker}
	}
	in.Content = d.Commit(digest)
	return in, true
}

// PinsInput reports whether cs lists the digests that the input of that name may have.
func (cs *Conditions) PinsInput(name string) bool {
	c := cs.inputs.find(name)
	return c != nil && len(c.digests) > 0
}

// ListsInputs reports whether cs says which inputs a job may have.
func (cs *Conditions) ListsInputs() bool { return !cs.inputs.anything }
