package slim

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// parseConfig returns the value of each option. One that is "not set" has "n".
func parseConfig(text []byte) map[string]string {
	options := map[string]string{}
	for line := range strings.Lines(string(text)) {
		line = strings.TrimSpace(line)
		if name, ok := strings.CutSuffix(line, " is not set"); ok && strings.HasPrefix(name, "# CONFIG_") {
			options[name[2:]] = "n"
		} else if name, value, ok := strings.Cut(line, "="); ok && strings.HasPrefix(name, "CONFIG_") {
			options[name] = value
		}
	}
	return options
}

// checkConfig names each option that did not come out as asked. Kconfig says
// nothing when an option is renamed, lacks a dependency or is forced on.
func checkConfig(asked, result []byte) error {
	got := parseConfig(result)
	var wrong []string
	for name, want := range parseConfig(asked) {
		if actual := cmp.Or(got[name], "n"); actual != want {
			wrong = append(wrong, fmt.Sprintf("%s is %s, not %s", name, actual, want))
		}
	}
	if wrong == nil {
		return nil
	}
	slices.Sort(wrong)
	return fmt.Errorf("this version of %s does not take the slim configuration (%s): update Cloister, or use --lock with saved packages",
		SourcePackage, strings.Join(wrong, "; "))
}
