package conditions

import (
	"errors"
	"slices"
	"strings"

	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
	"github.com/cloister/cloister/policies/internal/rule"
)

var wordsSchema = document.Array(document.TextSchema)

var commandField = field{
	Key: mapping.Key{
		Name: "command", About: "A list of words, or a list of such lists. [] is the image's own command",
		Schema: mapping.OrAny(wordsSchema, document.Array(wordsSchema)), Advice: `give a list such as [python3, redact.py], or write "command: any"`,
	},
	covers: parts{"Manifest": {"Command", "Arguments"}},
	read:   func(cs *Conditions, v document.Value) { cs.command = readCommands(v) },
	judge:  func(cs *Conditions, j job) finding { return cs.command.judge(j.OpenCommand(j.disclosure)) },
	draft: func(d *draft) (string, string) {
		command, opened := d.OpenCommand(d.disclosure)
		if !opened {
			d.err = errors.New("the command is withheld")
		}
		return both(flow(command))
	},
	variables: func(j job) rule.Variables {
		if command, opened := j.OpenCommand(j.disclosure); opened {
			return rule.Variables{"command": rule.Of(command)}
		}
		return rule.Variables{"command": rule.Maybe([]string{}, errWithheld("a withheld command"))}
	},
	testSchema: &wordsSchema,
	readTest:   func(j job, v document.Value) { j.Command = readCommand(v) },
}

// commands are the command lines that a job may have.
type commands struct {
	anything bool
	lines    [][]string
}

func readCommands(v document.Value) commands {
	c := commands{anything: v.Is("any")}
	if c.anything || !v.Present() {
		return c
	}
	lines := []document.Value{v}
	if slices.ContainsFunc(v.List(), document.Value.IsList) {
		lines = v.List()
	}
	for _, line := range lines {
		c.lines = append(c.lines, readCommand(line))
	}
	return c
}

func readCommand(v document.Value) []string {
	if v.Present() && !v.IsList() {
		if _, ok := v.Text(); ok {
			v.Faultf("want a list with one item for each word, such as [python3, redact.py]")
		}
		return nil
	}
	return readEach(v, readText)
}

func (c commands) judge(command []string, opened bool) finding {
	show := func(words []string) string {
		if len(words) == 0 {
			return "(the image's own)"
		}
		return joinFew(quoted(words), " ")
	}
	f := finding{OK: c.anything, Expected: "any", Actual: show(command), Withheld: !opened}
	if !opened {
		f.Actual, f.Problem = "withheld", "command is withheld, and the policy restricts it"
	}
	var allowed []string
	for _, line := range c.lines {
		f.OK = f.OK || opened && slices.Equal(line, command)
		allowed = append(allowed, show(line))
	}
	if !c.anything {
		f.Expected = strings.Join(allowed, " or ")
	}
	return f
}

var skipEntrypointField = field{
	Key:    mapping.Key{Name: "skip_entrypoint", About: "True for a job run with --entrypoint", Schema: choiceSchema(document.BoolSchema)},
	covers: parts{"Manifest": {"SkipEntrypoint"}},
	read: func(cs *Conditions, v document.Value) {
		cs.skipEntrypoint = readChoice(v, func(v document.Value) (string, bool) { return "true", v.Bool() })
	},
	judge:      func(cs *Conditions, j job) finding { return cs.skipEntrypoint.judge(trueOrEmpty(j.SkipEntrypoint)) },
	draft:      func(d *draft) (string, string) { return both(trueOrEmpty(d.SkipEntrypoint)) },
	variables:  func(j job) rule.Variables { return rule.Variables{"skip_entrypoint": rule.Of(j.SkipEntrypoint)} },
	testSchema: &document.BoolSchema,
	readTest:   func(j job, v document.Value) { j.SkipEntrypoint = v.Bool() },
}

func trueOrEmpty(on bool) string {
	if on {
		return "true"
	}
	return ""
}
