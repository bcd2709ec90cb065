package terms

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/document"
)

var inputFields = map[reflect.Type][]string{
	// A broker that applies any conditions tells the agent to ignore Attributes, so that a
	// job need not know its policy. KeptBack does not reach the workload.
	reflect.TypeFor[manifest.Input](): {"Name", "Content", "Executable", "ReadOnly", "Sealed", "Attributes", "KeptBack"},
	// The broker holds Header to the other fields.
	reflect.TypeFor[manifest.Sealing](): {"Broker", "Key", "Folder", "Header"},
	reflect.TypeFor[manifest.Secret]():  {"Name", "Broker", "Value"},
}

func draftInputs(inputs []manifest.Input, d disclosed, data []string) (conditions, example string, err error) {
	var names []string
	for i, in := range inputs {
		name, named := d.input(in.Name)
		digest, opened := d.input(in.Content)
		if !named || !opened {
			return "", "", fmt.Errorf("input number %d is withheld", i+1)
		}
		names = append(names, name)
		example += "\n- name: " + scalar(name)
		varies := slices.Contains(data, name)
		if (varies || in.IsSealed()) && strings.Contains(name, "*") {
			return "", "", fmt.Errorf(`the data input %s would be read as a pattern; give it a name without "*"`, document.Quote(name))
		}
		// The digest of plain data stays out of the policy: it would confirm a guess.
		if in.IsSealed() {
			terms := draftSealed(in.Sealed, digest, varies)
			conditions += "\n- sealed: " + scalar(name) + terms
			example += terms
		} else if varies {
			conditions += "\n- data: " + scalar(name)
			if !strings.HasPrefix(digest, filePrefix) {
				conditions += "\n  folder: true"
			}
		} else {
			conditions += "\n- code: " + scalar(name) + "\n  digest: " + scalar(digest)
			example += "\n  digest: " + scalar(digest)
		}
		if in.ReadOnly {
			conditions += "\n  read_only: true"
			example += "\n  read_only: true"
		}
		if in.Executable {
			conditions += "\n  executable: true"
			example += "\n  executable: true"
		}
	}
	for _, name := range data {
		if !slices.Contains(names, name) {
			return "", "", fmt.Errorf("%s is named as data, but the job's inputs are: %s", document.Quote(name), list(names))
		}
	}
	return conditions, example, nil
}

func draftSealed(s manifest.Sealing, digest string, varies bool) string {
	terms := "\n  key: " + scalar(s.Key) + "\n  broker: " + s.Broker.String()
	if s.Folder {
		terms += "\n  folder: true"
	}
	if !varies {
		terms += "\n  digest: " + scalar(digest)
	}
	return terms
}

func exampleSealing(f document.Fields) (s manifest.Sealing) {
	if !f.Get("key").Present() && !f.Get("broker").Present() && !f.Get("folder").Present() {
		return s
	}
	s.Key, _ = f.Need("key", `"broker" and "folder" are for a sealed input: give the name of its key`).Text()
	copy(s.Broker[:], f.Need("broker", "give the public key of its broker").Hex("a broker's key", 32))
	s.Folder, s.Header = f.Get("folder").Bool(), "a header"
	return s
}

func exampleInputs(v document.Value, d manifest.Disclosure) []manifest.Input {
	var given []manifest.Input
	for _, item := range v.List() {
		name, digest, executable := item, filePrefix+strings.Repeat("0", 64), false
		var sealed manifest.Sealing
		var readOnly bool
		if item.IsMap() {
			f := item.Fields("name", "digest", "executable", "key", "broker", "folder", "read_only")
			sealed, readOnly = exampleSealing(f), f.Get("read_only").Bool()
			name, executable = f.Need("name", "give the input's name"), f.Get("executable").Bool()
			if f.Get("digest").Present() {
				digest = readDigest(f.Get("digest"))
			}
		}
		given = append(given, manifest.Input{Name: d.Commit(readInputName(name)), Content: d.Commit(digest), Executable: executable, ReadOnly: readOnly, Sealed: sealed})
	}
	return given
}

func exampleSecrets(v document.Value, d manifest.Disclosure) []manifest.Secret {
	var secrets []manifest.Secret
	for _, e := range v.Entries() {
		s := manifest.Secret{Name: e.Key}
		if source, _ := readSecretSource(e.Value); source == localSecret {
			s.Value = d.Commit("")
		} else {
			key, _, _ := strings.Cut(source, "/")
			_ = s.Broker.UnmarshalText([]byte(key)) // a fault is already recorded
		}
		secrets = append(secrets, s)
	}
	return secrets
}
