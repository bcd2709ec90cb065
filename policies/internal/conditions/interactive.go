package conditions

import (
	"strconv"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
	"github.com/cloister/cloister/policies/internal/rule"
)

var interactiveField = field{
	Key:    mapping.Key{Name: "interactive", Schema: document.BoolSchema.About("The job's owner may send more than the manifest shows")},
	covers: parts{"Manifest": {"Interactive"}},
	read:   func(cs *Conditions, v document.Value) { cs.interactive = v.Bool() },
	judge: func(cs *Conditions, j job) finding {
		return permit(cs.interactive, j.Interactive, "the job is interactive")
	},
	draft:     func(d *draft) (string, string) { return bothIf(d.Interactive, "true") },
	variables: func(j job) rule.Variables { return rule.Variables{"interactive": rule.Of(j.Interactive)} },
	readTest:  func(j job, v document.Value) { j.Interactive = v.Bool() },
}

var terminalField = field{
	Key:    mapping.Key{Name: "terminal", Schema: document.BoolSchema.About("The job may have a terminal")},
	covers: parts{"Manifest": {"Terminal"}},
	read: func(cs *Conditions, v document.Value) {
		cs.terminal = cs.readIfInteractive(v, "a terminal is interactive")
	},
	judge:     func(cs *Conditions, j job) finding { return permit(cs.terminal, j.Terminal, "the job has a terminal") },
	draft:     func(d *draft) (string, string) { return bothIf(d.Terminal, "true") },
	variables: func(j job) rule.Variables { return rule.Variables{"terminal": rule.Of(j.Terminal)} },
	readTest:  func(j job, v document.Value) { j.Terminal = v.Bool() },
}

var restoreField = field{
	Key: mapping.Key{Name: "restore", Schema: document.BoolSchema.About("The job may start from a checkpoint")},
	// "restore: true" allows any checkpoint. These parts only identify it and its history.
	covers: parts{
		"Manifest": {"Restore"}, "Restore": {"Checkpoint", "Older"}, "Received": {"Broker", "Name", "Version"},
		"Checkpoint": {"Sandbox", "Manifest", "Version", "Lineage", "Recipients", "SHA256", "Size"},
	},
	read: func(cs *Conditions, v document.Value) {
		cs.restore = cs.readIfInteractive(v, "only a sandbox is restored, and that is interactive")
	},
	judge: func(cs *Conditions, j job) finding {
		return permit(cs.restore, j.Restores(), "the job starts from a checkpoint")
	},
	draft:     func(d *draft) (string, string) { return bothIf(d.Restores(), "true") },
	variables: func(j job) rule.Variables { return rule.Variables{"restore": rule.Of(j.Restores())} },
	readTest: func(j job, v document.Value) {
		if j.Restore = (manifest.Restore{}); v.Bool() {
			j.Restore.Checkpoint = manifest.Checkpoint{Sandbox: manifest.Bytes32{1}, Version: 1, SHA256: manifest.Bytes32{1}, Size: 1}
		}
	},
}

// readIfInteractive reads a switch that needs "interactive: true", for the given reason.
func (cs *Conditions) readIfInteractive(v document.Value, reason string) bool {
	on := v.Bool()
	if on && !cs.interactive {
		v.Faultf(`%s; add "interactive: true" or remove this line`, reason)
	}
	return on
}

func permit(allowed, asked bool, fact string) finding {
	expected := "false"
	if allowed {
		expected = "any"
	}
	return finding{OK: allowed || !asked, Expected: expected, Actual: strconv.FormatBool(asked), Problem: fact + ", which the policy does not allow"}
}
