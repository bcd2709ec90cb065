package policies

import (
	"slices"
	"strings"
	"testing"

	"github.com/cloister/cloister/attest/manifest"
)

func TestAHiddenCommand(t *testing.T) {
	const rule = `any, rules: [{says: no shell, cel: '!("sh" in manifest.command)'}]`
	for _, c := range []struct {
		allowed, command string
		// opened and withheld name the check that fails in each case.
		opened, withheld string
	}{
		{"any", "sh", "", ""},
		{"[python3, redact.py]", "python3 redact.py", "", "manifest_command"},
		{"[python3, redact.py]", "python3 redact.py --raw", "manifest_command", "manifest_command"},
		{"[]", "sh", "manifest_command", "manifest_command"},
		{rule, "python3", "", "manifest_rule"},
		{rule, "sh", "manifest_rule", "manifest_rule"},
	} {
		p := mustParse(t, strings.Replace(withConditions(t, openConditions), "command: any", "command: "+c.allowed, 1))
		opening := manifest.CommandOpening(strings.Fields(c.command))
		var needs []manifest.Commitment
		wantVerdict(t, judgeJob(t, p, func(j *Job, m *manifest.Manifest) {
			m.Command, m.Arguments = nil, opening.Commitment()
			needs = p.Needs(*j)
		}), c.withheld, "")
		if asked := slices.Contains(needs, opening.Commitment()); asked != (c.allowed != "any") {
			t.Errorf("under %s, a broker asks for the command: %v", c.allowed, asked)
		}
		wantVerdict(t, judgeJob(t, p, func(j *Job, m *manifest.Manifest) {
			m.Command, m.Arguments = nil, opening.Commitment()
			j.Disclosure[m.Arguments] = opening
		}), c.opened, "")
	}
}
