package terms

import (
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/internal/document"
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

func (c commands) judge(command []string) Finding {
	show := func(words []string) string {
		if len(words) == 0 {
			return "(the image's own)"
		}
		return joinFew(quoted(words), " ")
	}
	f := Finding{"command", c.anything, "any", show(command), "command is not in the policy"}
	var allowed []string
	for _, line := range c.lines {
		f.OK = f.OK || slices.Equal(line, command)
		allowed = append(allowed, show(line))
	}
	if !c.anything {
		f.Expected = strings.Join(allowed, " or ")
	}
	return f
}

func readEgress(v document.Value) []manifest.Egress {
	var rules []manifest.Egress
	for _, item := range v.List() {
		var e manifest.Egress
		if item.IsMap() {
			f := item.Fields("to", "host_visible")
			item, e.HostVisible = f.Need("to", "give HOST:PORT"), f.Get("host_visible").Bool()
		}
		text, ok := item.Text()
		if !ok {
			continue
		}
		host, port, err := net.SplitHostPort(text)
		n, _ := strconv.Atoi(port) // zero is refused below
		if err != nil || host == "" || strings.ContainsAny(host, "/ ") || n < 1 || n > 65535 {
			item.Faultf("want HOST:PORT such as api.example.com:443, got %s; leave the key out to allow no egress", document.Quote(text))
			continue
		}
		e.Host, e.Port = host, uint16(n)
		rules = append(rules, e)
	}
	return rules
}

func destination(e manifest.Egress) string {
	return net.JoinHostPort(e.Host, strconv.Itoa(int(e.Port)))
}

func destinations(rules []manifest.Egress) []string {
	var all []string
	for _, e := range rules {
		all = append(all, destination(e))
	}
	return all
}

// judgeEgress compares rules as text, so a wildcard in a manifest needs the
// same wildcard in the policy.
func judgeEgress(allowed, rules []manifest.Egress) Finding {
	var problems []string
	for _, e := range rules {
		listed, visible := false, false
		for _, a := range allowed {
			// Equal lengths keep Unicode's case folding from equating two hosts.
			if a.Port == e.Port && len(a.Host) == len(e.Host) && strings.EqualFold(a.Host, e.Host) {
				listed, visible = true, visible || a.HostVisible
			}
		}
		if !listed {
			problems = append(problems, document.Quote(destination(e))+" is not in the policy")
		} else if e.HostVisible && !visible {
			problems = append(problems, document.Quote(destination(e))+" is visible to the host, which the policy does not allow")
		}
	}
	return Finding{Name: "egress", OK: true, Expected: list(destinations(allowed)), Actual: list(destinations(rules))}.unless("egress to", problems)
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

func judgeRecipients(c choice, recipients []string) Finding {
	var problems []string
	if len(recipients) == 0 && !c.allows("", false) {
		problems = append(problems, "is not sealed, and the policy requires a recipient")
	}
	for _, r := range recipients {
		if !c.allows(r, true) {
			problems = append(problems, "is sealed to "+document.Quote(r)+", which is not in the policy")
		}
	}
	return Finding{Name: "recipients", OK: true, Expected: c.String(), Actual: list(recipients)}.unless("output", problems)
}

func judgePermission(name string, allowed, asked bool, fact string) Finding {
	expected := "false"
	if allowed {
		expected = "any"
	}
	return Finding{name, allowed || !asked, expected, strconv.FormatBool(asked), fact + ", which the policy does not allow"}
}
