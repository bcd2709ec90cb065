package conditions

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
	"github.com/cloister/cloister/policies/internal/rule"
)

var imageField = field{
	Key: mapping.Key{
		Name: "image", About: `Root hashes from "cloister image hash"`, Schema: choiceSchema(mapping.Hex),
		Advice: `give a root hash from "cloister image hash", or write "image: any"`,
	},
	// RootHash fixes every block that can be read, whatever Blocks says. Name and
	// Digest are unproven, so no condition may rest on them.
	covers:     parts{"Manifest": {"Image"}, "Image": {"RootHash", "Blocks", "Name", "Digest"}},
	read:       func(cs *Conditions, v document.Value) { cs.image = readChoice(v, readRootHash) },
	judge:      func(cs *Conditions, j job) finding { return cs.image.judge(j.Image.RootHash.String()) },
	draft:      func(d *draft) (string, string) { return both(d.Image.RootHash.String()) },
	variables:  func(j job) rule.Variables { return rule.Variables{"image": rule.Of(j.Image.RootHash.String())} },
	testSchema: &mapping.Hex,
	readTest: func(j job, v document.Value) {
		root, _ := readRootHash(v)
		_ = j.Image.RootHash.UnmarshalText([]byte(root)) // a fault is already recorded
	},
}

func readRootHash(v document.Value) (string, bool) {
	s, ok := v.Text()
	if !ok {
		return "", true
	}
	if strings.HasPrefix(s, "sha256:") || strings.Trim(strings.ToLower(s), "0123456789abcdefx: \n") != "" {
		v.Faultf(`%s is not a root hash; a name or an OCI digest is only the owner's claim, so give what "cloister image hash" prints for it`, document.Quote(s))
		return "", true
	}
	return fmt.Sprintf("%x", v.Hex("a root hash", 32)), true
}

// The owner is the one key that allows anything when it is left out, since every job has an owner.
var ownerField = field{
	Key:    mapping.Key{Name: "owner", About: "The Ed25519 keys of the only owners", Schema: choiceSchema(mapping.Hex)},
	covers: parts{"Manifest": {"Owner"}},
	read: func(cs *Conditions, v document.Value) {
		cs.owner = readChoice(v, func(v document.Value) (string, bool) { return fmt.Sprintf("%x", readOwner(v)), true })
		cs.owner.anything = cs.owner.anything || !v.Present()
	},
	judge:      func(cs *Conditions, j job) finding { return cs.owner.judge(j.Owner.String()) },
	draft:      func(*draft) (string, string) { return "", "" },
	variables:  func(j job) rule.Variables { return rule.Variables{"owner": rule.Of(j.Owner.String())} },
	testSchema: &mapping.Hex,
	readTest:   func(j job, v document.Value) { copy(j.Owner[:], readOwner(v)) },
}

func readOwner(v document.Value) []byte { return v.Hex("an Ed25519 public key", 32) }

var labelsField = field{
	Key:    mapping.Key{Name: "labels", About: "The only labels that may be set, each with its values, any or unset", Schema: textTableSchema},
	covers: parts{"Manifest": {"Labels"}},
	read:   func(cs *Conditions, v document.Value) { cs.labels = readTable(v, readText) },
	judge:  func(cs *Conditions, j job) finding { return cs.labels.judge("label", j.labels()) },
	draft: func(d *draft) (text, _ string) {
		for _, s := range d.labels() {
			text += "\n" + scalar(s.name) + ": " + scalar(s.value)
		}
		return both(text)
	},
	variables:  func(j job) rule.Variables { return rule.Variables{"labels": rule.Of(j.Labels)} },
	testSchema: new(document.Table(document.TextSchema)),
	readTest: func(j job, v document.Value) {
		j.Labels = map[string]string{}
		for _, e := range v.Entries() {
			j.Labels[e.Key], _ = e.Text()
		}
	},
}

func (j job) labels() (settings []setting) {
	for _, name := range slices.Sorted(maps.Keys(j.Labels)) {
		settings = append(settings, setting{name: name, value: j.Labels[name]})
	}
	return settings
}
