package terms

import (
	"fmt"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/internal/rule"
)

// variables shows a manifest to rules. A collection with one withheld member is
// unknown as a whole, so that leaving something out never helps a rule to pass.
func variables(m *manifest.Manifest, d disclosed) rule.Variables {
	var commandErr, envErr, nameErr, digestErr error
	var envNames, inputNames []string
	env, digests, secrets := map[string]string{}, map[string]string{}, map[string]string{}
	command, opened := m.OpenCommand(d.from)
	if !opened {
		commandErr = fmt.Errorf("a withheld command is %w", rule.ErrWithheld)
	}
	for _, s := range environment(m, d) {
		envNames, env[s.name] = append(envNames, s.name), s.value
		if s.withheld {
			envErr = fmt.Errorf("a withheld environment value is %w", rule.ErrWithheld)
		}
	}
	for _, in := range m.Inputs {
		name, ok := d.input(in.Name)
		if !ok {
			nameErr = fmt.Errorf("a withheld input name is %w", rule.ErrWithheld)
		}
		digest, opened := d.input(in.Content)
		if in.IsSealed() {
			digest = "sealed-" + digest // it is the ciphertext's, and may hide a folder
		}
		if _, repeated := digests[name]; !ok || !opened {
			digestErr = fmt.Errorf("the digest of a withheld input is %w", rule.ErrWithheld)
		} else if repeated {
			digestErr = fmt.Errorf("the digest of a repeated input is %w", rule.ErrUnknown)
		}
		inputNames, digests[name] = append(inputNames, name), digest
	}
	for _, s := range secretSources(m) {
		secrets[s.name] = s.value
	}
	limits := map[string]int64{}
	for _, dim := range dimensions {
		limits[dim.key] = dim.of(m.Limits)
	}
	return rule.Variables{
		"manifest.image":           rule.Of(m.Image.RootHash.String()),
		"manifest.command":         rule.Maybe(command, commandErr),
		"manifest.skip_entrypoint": rule.Of(m.SkipEntrypoint),
		"manifest.workdir":         rule.Of(m.WorkDir),
		"manifest.env_names":       rule.Of(envNames),
		"manifest.env":             rule.Maybe(env, envErr),
		"manifest.input_names":     rule.Maybe(inputNames, nameErr),
		"manifest.inputs":          rule.Maybe(digests, digestErr),
		"manifest.secrets":         rule.Of(secrets),
		"manifest.egress":          rule.Of(destinations(m.Egress)),
		"manifest.credentials":     rule.Of(credentialHosts(m.Network)),
		"manifest.roots":           rule.Of(fingerprints(m.Network.Roots)),
		"manifest.packages":        rule.Of(packageIndexes(m.Network.Packages)),
		"manifest.recipients":      rule.Of(m.Recipients),
		"manifest.interactive":     rule.Of(m.Interactive),
		"manifest.terminal":        rule.Of(m.Terminal),
		"manifest.restore":         rule.Of(m.Restores()),
		"manifest.limits":          rule.Of(limits),
		"manifest.writable":        rule.Of(m.Writable),
		"manifest.labels":          rule.Of(m.Labels),
		"manifest.owner":           rule.Of(m.Owner.String()),
	}
}
