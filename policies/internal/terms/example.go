package terms

import (
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/internal/document"
)

// ReadExample reads the job of one of a policy's tests, which has the keys of
// the conditions with one value each. A key replaces that part of base.
// Openings are added to d.
func ReadExample(v document.Value, base manifest.Manifest, d manifest.Disclosure) manifest.Manifest {
	m := base
	readers := map[string]func(document.Value){
		"image": func(v document.Value) {
			root, _ := readRootHash(v)
			_ = m.Image.RootHash.UnmarshalText([]byte(root)) // a fault is already recorded
		},
		"command":         func(v document.Value) { m.Command = readCommand(v) },
		"skip_entrypoint": func(v document.Value) { m.SkipEntrypoint = v.Bool() },
		"workdir":         func(v document.Value) { m.WorkDir, _ = readWorkdir(v) },
		"env":             func(v document.Value) { m.Env = exampleEnv(v, d) },
		"inputs":          func(v document.Value) { m.Inputs = exampleInputs(v, d) },
		"secrets":         func(v document.Value) { m.Secrets = exampleSecrets(v, d) },
		"egress":          func(v document.Value) { m.Egress = readEgress(v) },
		"recipients": func(v document.Value) {
			m.Recipients = nil
			for _, item := range v.List() {
				r, _ := readRecipient(item)
				m.Recipients = append(m.Recipients, r)
			}
		},
		"interactive": func(v document.Value) { m.Interactive = v.Bool() },
		"terminal":    func(v document.Value) { m.Terminal = v.Bool() },
		"limits":      func(v document.Value) { m.Limits = exampleLimits(v, m.Limits) },
		"labels": func(v document.Value) {
			m.Labels = map[string]string{}
			for _, e := range v.Entries() {
				m.Labels[e.Key], _ = e.Text()
			}
		},
		"owner": func(v document.Value) { copy(m.Owner[:], v.Hex("an Ed25519 public key", 32)) },
	}
	f := v.Fields(keys...)
	for _, key := range keys {
		if value := f.Get(key); value.Present() {
			readers[key](value)
		}
	}
	return m
}

func exampleEnv(v document.Value, d manifest.Disclosure) []manifest.Variable {
	var env []manifest.Variable
	for _, e := range v.Entries() {
		value, _ := e.Text()
		env = append(env, manifest.Variable{Name: e.Key, Value: d.Commit(value)})
	}
	return env
}

func exampleInputs(v document.Value, d manifest.Disclosure) []manifest.Input {
	var given []manifest.Input
	for _, item := range v.List() {
		name, digest, executable := item, filePrefix+strings.Repeat("0", 64), false
		if item.IsMap() {
			f := item.Fields("name", "digest", "executable")
			name, executable = f.Need("name", "give the input's name"), f.Get("executable").Bool()
			if f.Get("digest").Present() {
				digest = readDigest(f.Get("digest"))
			}
		}
		given = append(given, manifest.Input{Name: d.Commit(readInputName(name)), Content: d.Commit(digest), Executable: executable})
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
			_ = s.Broker.UnmarshalText([]byte(source)) // a fault is already recorded
		}
		secrets = append(secrets, s)
	}
	return secrets
}

func exampleLimits(v document.Value, l manifest.Limits) manifest.Limits {
	f := v.Fields(limitKeys()...)
	for _, dim := range dimensions {
		if value := f.Get(dim.key); value.Present() {
			dim.set(&l, dim.read(value))
		}
	}
	return l
}

// Names lists the findings that Judge can make.
func Names() []string { return append(slices.Clone(keys), "rule", "other") }
