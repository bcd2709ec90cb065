package terms

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/document"
)

// Draft returns, by key, the YAML of conditions that allow this job alone,
// except that the inputs named in data may have any content, and the variables named
// in private any value. It also returns the job
// as a test spells it. A value is one line, or a block that starts with a
// newline. A key at its default is left out.
func Draft(m *manifest.Manifest, disclosure manifest.Disclosure, data, private []string) (conditions map[string]string, example string, err error) {
	d := disclose(disclosure)
	command, opened := m.OpenCommand(disclosure)
	if !opened {
		return nil, "", errors.New("the command is withheld")
	}
	c := map[string]string{
		"image":   m.Image.RootHash.String(),
		"command": flow(command),
	}
	for _, dim := range dimensions {
		c["limits"] += "\n" + dim.key + ": " + dim.show(dim.of(m.Limits))
	}
	for key, on := range map[string]bool{"skip_entrypoint": m.SkipEntrypoint, "interactive": m.Interactive, "terminal": m.Terminal, "restore": m.Restores()} {
		if on {
			c[key] = "true"
		}
	}
	if m.WorkDir != "" {
		c["workdir"] = scalar(m.WorkDir)
	}
	env, givenEnv, err := draftEnv(environment(m, d), private, commands{lines: [][]string{command}})
	if err != nil {
		return nil, "", err
	}
	for _, s := range secretSources(m) {
		c["secrets"] += "\n" + scalar(s.name) + ": " + s.value
	}
	for _, s := range labels(m) {
		c["labels"] += "\n" + scalar(s.name) + ": " + scalar(s.value)
	}
	if len(m.Writable) > 0 {
		c["writable"] = flow(m.Writable)
	}
	for _, r := range m.Recipients {
		c["recipients"] += "\n- " + scalar(r)
	}
	c["egress"], c["network"], c["packages"] = draftEgress(m.Egress), draftNetwork(m.Network), draftPackages(m.Network.Packages)
	pinned, given, err := draftInputs(m.Inputs, d, data)
	if err != nil {
		return nil, "", err
	}
	c["inputs"], c["env"] = given, givenEnv
	for _, key := range keys {
		if c[key] != "" {
			example += "\n" + Entry(key, c[key])
		}
	}
	c["inputs"], c["env"] = pinned, env
	if len(m.Recipients) > 1 {
		c["recipients"] = "\n" + Entry("all_of", c["recipients"])
	}
	return c, example, nil
}

// draftEnv writes nothing that is derived from a private value, since even a salted
// digest would confirm a guess. One that chooses the code is left for a person to settle.
func draftEnv(settings []setting, private []string, command commands) (conditions, example string, err error) {
	for _, s := range settings {
		lead := "\n" + scalar(s.name) + ": "
		switch {
		case slices.Contains(private, s.name) && command.loads(s.name):
			conditions += "\n# It can choose the code, and its value came from the environment. Write the value." + lead + document.Placeholder
			example += lead + document.Placeholder
		case slices.Contains(private, s.name):
			conditions += lead + "any # its value came from the environment, and is not written here"
			example += lead + "example"
		case s.withheld:
			return "", "", fmt.Errorf("the value of %s is withheld", document.Quote(s.name))
		default:
			conditions += lead + scalar(s.value)
			example += lead + scalar(s.value)
		}
	}
	return conditions, example, nil
}

// Entry joins a key to a value in Draft's form.
func Entry(key, value string) string {
	if strings.HasPrefix(value, "\n") {
		return key + ":" + strings.ReplaceAll(value, "\n", "\n  ")
	}
	return key + ": " + value
}

var plain = regexp.MustCompile(`^[A-Za-z_/][A-Za-z0-9_./:=-]*[A-Za-z0-9_./]$`)

// scalar spells text so that it is read back as that text and nothing else.
// YAML's double quotes take every escape that Go writes.
func scalar(text string) string {
	keywords := []string{"any", "unset", "null", "true", "false", "yes", "no", "on", "off", strings.ToLower(document.Placeholder)}
	if plain.MatchString(text) && !slices.Contains(keywords, strings.ToLower(text)) {
		return text
	}
	return strconv.Quote(text)
}

func flow(words []string) string {
	items := make([]string, len(words))
	for i, w := range words {
		items[i] = scalar(w)
	}
	return "[" + strings.Join(items, ", ") + "]"
}
