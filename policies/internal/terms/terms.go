// Package terms reads and judges a policy's conditions on a manifest. They are
// closed: whatever they do not allow must be absent or at its default.
package terms

import (
	"slices"
	"strings"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/rule"
)

// Terms are the conditions under a policy's "manifest" key.
type Terms struct {
	image, owner   choice
	command        commands
	skipEntrypoint choice
	workdir        choice
	env, labels    table
	// sources is secrets with the tenants that the policy names.
	secrets, sources table
	inputs           inputs
	limits           limits
	egress           []manifest.Egress
	network          network
	packages         packages
	recipients       recipients
	writable         choice
	interactive      bool
	terminal         bool
	restore          bool
	rules            []rule.Rule
}

var keys = []string{
	"image", "command", "skip_entrypoint", "workdir", "env", "inputs", "secrets", "egress", "network", "packages",
	"recipients", "interactive", "terminal", "restore", "limits", "writable", "labels", "owner",
}

// Read reads conditions.
func Read(v document.Value) *Terms {
	f := v.Fields(append(slices.Clone(keys), "rules")...)
	t := &Terms{
		image:          readChoice(f.Need("image", `give a root hash from "cloister image hash", or write "image: any"`), readRootHash),
		command:        readCommands(f.Need("command", `give a list such as [python3, redact.py], or write "command: any"`)),
		skipEntrypoint: readChoice(f.Get("skip_entrypoint"), readSwitch),
		workdir:        readChoice(f.Get("workdir"), readWorkdir),
		env:            readTable(f.Get("env"), readText),
		inputs:         readInputs(f.Get("inputs")),
		sources:        readTable(f.Get("secrets"), readSecretSource),
		egress:         readEgress(f.Get("egress")),
		network:        readNetwork(f.Get("network")),
		packages:       readPackages(f.Get("packages")),
		recipients:     readRecipients(f.Get("recipients")),
		interactive:    f.Get("interactive").Bool(),
		terminal:       f.Get("terminal").Bool(),
		restore:        f.Get("restore").Bool(),
		limits:         readLimits(f.Need("limits", `give cpus, memory, disk and pids, or write "limits: any"`)),
		writable:       readChoice(f.Get("writable"), readWorkdir),
		labels:         readTable(f.Get("labels"), readText),
		owner:          choice{anything: true},
	}
	t.secrets = t.sources.withoutTenants()
	if owner := f.Get("owner"); owner.Present() {
		t.owner = readChoice(owner, readKey)
	}
	if t.terminal && !t.interactive {
		f.Get("terminal").Faultf(`a terminal is interactive; add "interactive: true" or remove this line`)
	}
	if t.restore && !t.interactive {
		f.Get("restore").Faultf(`only a sandbox is restored, and that is interactive; add "interactive: true" or remove this line`)
	}
	t.rules = rule.Read(f.Get("rules"), func() rule.Variables { return variables(new(manifest.Manifest), disclose(nil)) })
	return t
}

// PinsCommand reports whether t lists the commands that may run.
func (t *Terms) PinsCommand() bool { return !t.command.anything }

// Confines reports whether all that a workload learns stays with recipients whom t names.
func (t *Terms) Confines() bool {
	return !t.recipients.allows("", false) && len(t.egress) == 0 && len(t.packages) == 0
}

// OwnersSecrets lists the ways in which t lets a job's owner choose a secret's value.
func (t *Terms) OwnersSecrets() (ways []string) {
	if t.secrets.anything {
		return []string{"secrets: any lets the job's owner supply any secret"}
	}
	for _, name := range t.secrets.names {
		if t.secrets.choices[name].allows(localSecret, true) {
			ways = append(ways, "secrets: the job's owner may choose the value of "+document.Quote(name))
		}
	}
	return ways
}

// namesBroker reports whether t lists a broker's secret or a sealed input.
func (t *Terms) namesBroker() bool {
	return slices.ContainsFunc(t.inputs.data, func(c input) bool { return c.key != "" }) ||
		slices.ContainsFunc(t.secrets.names, func(name string) bool {
			return slices.ContainsFunc(t.secrets.choices[name].values, func(source string) bool { return source != localSecret })
		})
}

// A Finding is the outcome of one condition.
type Finding struct {
	// Name is the condition's key.
	Name             string
	OK               bool
	Expected, Actual string
	// Problem says what is wrong when OK is false.
	Problem string
	// Withheld says that nothing is wrong but that a value was not disclosed.
	Withheld bool
}

// Judge applies every condition. No finding holds the value of an environment
// variable or the digest of a data input, because findings are logged.
func (t *Terms) Judge(m *manifest.Manifest, disclosure manifest.Disclosure, now time.Time) []Finding {
	d := disclose(disclosure)
	findings := []Finding{
		t.image.judge("image", m.Image.RootHash.String()),
		t.command.judge(m.OpenCommand(disclosure)),
		t.skipEntrypoint.judge("skip_entrypoint", switchText(m.SkipEntrypoint)),
		t.workdir.judge("workdir", m.WorkDir),
		t.env.judge("env", "environment variable", environment(m, d)),
		t.inputsOf(m).judge(m.Inputs, d),
		t.secrets.judge("secrets", "secret", secretSources(m)),
		judgeEgress(t.egress, m.Egress),
		t.network.judge(m),
		t.packages.judge(m.Network.Packages, now),
		judgeRecipients(t.recipients, m.Recipients),
		judgePermission("interactive", t.interactive, m.Interactive, "the job is interactive"),
		judgePermission("terminal", t.terminal, m.Terminal, "the job has a terminal"),
		judgePermission("restore", t.restore, m.Restores(), "the job starts from a checkpoint"),
		t.limits.judge(m.Limits),
		judgeWritable(t.writable, m.Writable),
		t.labels.judge("labels", "label", labels(m)),
		t.owner.judge("owner", m.Owner.String()),
	}
	if f := judgeRemainder(m); !f.OK {
		findings = append(findings, f)
	}
	if len(t.rules) > 0 {
		findings = append(findings, JudgeRules(t.rules, variables(m, d))...)
	}
	return findings
}

// JudgeRules gives one finding for each rule.
func JudgeRules(rules []rule.Rule, variables rule.Variables) []Finding {
	var findings []Finding
	for _, r := range rules {
		ok, withheld, outcome := r.Holds(variables)
		findings = append(findings, Finding{"rule", ok, r.Says, outcome, "a rule is not met: " + r.Says, withheld})
	}
	return findings
}

// Weaknesses lists the ways in which t lets a job's owner choose the code or
// carry data away.
func (t *Terms) Weaknesses() []string {
	weak := t.CodeChoices()
	add := func(when bool, text string) {
		if when {
			weak = append(weak, text)
		}
	}
	add(t.workdir.anything, "workdir: any lets the job's owner change which files the command finds")
	add(t.skipEntrypoint.anything, "skip_entrypoint: any lets the job's owner bypass the image's entrypoint")
	weak = append(weak, t.inputs.weaknesses()...)
	if t.namesBroker() {
		weak = append(weak, t.OwnersSecrets()...)
	}
	add(t.recipients.anything, "recipients: any lets the job's owner choose who reads the output")
	add(t.recipients.unset && len(t.recipients.values) > 0, "recipients: unset lets the job's owner leave the output unsealed")
	add(slices.ContainsFunc(t.egress, func(e manifest.Egress) bool { return e.HostVisible }),
		"egress: host_visible lets the host read that traffic and answer in the destination's place")
	add(slices.ContainsFunc(t.egress, func(e manifest.Egress) bool { return strings.HasPrefix(e.Host, "*.") }),
		"egress: a wildcard lets the workload put data in names, which the host reads")
	return append(weak, t.packages.weaknesses()...)
}
