package terms

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/cloister/cloister/policies/document"
)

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
	var words []string
	for _, item := range v.List() {
		word, _ := item.Text()
		words = append(words, word)
	}
	return words
}

func (c commands) judge(command []string, opened bool) Finding {
	show := func(words []string) string {
		if len(words) == 0 {
			return "(the image's own)"
		}
		return joinFew(quoted(words), " ")
	}
	f := Finding{Name: "command", OK: c.anything, Expected: "any", Actual: show(command), Problem: "command is not in the policy", Withheld: !opened}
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

var ageRecipient = regexp.MustCompile(`^age1[a-z0-9]+$`)

func readRecipient(v document.Value) (string, bool) {
	s, ok := v.Text()
	s = strings.ToLower(s)
	// The text is not quoted back, in case it is the private half.
	if ok && !ageRecipient.MatchString(s) {
		v.Faultf(`want a public age key, which starts with "age1"`)
	}
	return s, true
}

// recipients are those to whom output may be sealed.
type recipients struct {
	choice
	// all says that none of them may be left out.
	all bool
}

func readRecipients(v document.Value) recipients {
	if !v.IsMap() {
		return recipients{choice: readChoice(v, readRecipient)}
	}
	r := recipients{all: true}
	for _, item := range v.Fields("all_of").Need("all_of", "list the age keys to which all output must be sealed").Some() {
		key, _ := readRecipient(item)
		r.values = append(r.values, key)
	}
	return r
}

func (r recipients) String() string {
	if r.all {
		return strings.Join(r.values, " and ")
	}
	return r.choice.String()
}

func judgeRecipients(c recipients, recipients []string) Finding {
	var problems []string
	if len(recipients) == 0 && !c.allows("", false) {
		problems = append(problems, "is not sealed, and the policy requires a recipient")
	}
	for _, r := range recipients {
		if !c.allows(r, true) {
			problems = append(problems, "is sealed to "+document.Quote(r)+", which is not in the policy")
		}
	}
	for _, r := range c.values {
		if c.all && len(recipients) > 0 && !slices.Contains(recipients, r) {
			problems = append(problems, "is not sealed to "+document.Quote(r)+", as the policy requires")
		}
	}
	return Finding{Name: "recipients", OK: true, Expected: c.String(), Actual: list(recipients)}.unless("output", problems)
}

func judgePermission(name string, allowed, asked bool, fact string) Finding {
	expected := "false"
	if allowed {
		expected = "any"
	}
	return Finding{Name: name, OK: allowed || !asked, Expected: expected, Actual: strconv.FormatBool(asked), Problem: fact + ", which the policy does not allow"}
}
