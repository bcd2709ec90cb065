package conditions

import (
	"regexp"
	"slices"
	"strings"

	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
	"github.com/cloister/cloister/policies/internal/rule"
)

var (
	ageRecipient    = regexp.MustCompile(`^age1[a-z0-9]+$`)
	recipientSchema = document.Matching(ageRecipient.String())
	allOfKeys       = mapping.Keys{{Name: "all_of", Schema: document.Some(recipientSchema), Advice: "list the age keys to which all output must be sealed"}}
)

var recipientsField = field{
	Key: mapping.Key{
		Name: "recipients", About: "Output must be sealed, and only to these age keys: to some of a list, or to all_of them",
		Schema: document.Either(choiceSchema(recipientSchema), allOfKeys.Schema()),
	},
	covers: parts{"Manifest": {"Recipients"}},
	read:   func(cs *Conditions, v document.Value) { cs.recipients = readRecipients(v) },
	judge:  func(cs *Conditions, j job) finding { return cs.recipients.judge(j.Recipients) },
	draft: func(d *draft) (_, keys string) {
		for _, r := range d.Recipients {
			keys += "\n- " + scalar(r)
		}
		if len(d.Recipients) > 1 {
			return "\n" + mapping.Entry("all_of", keys), keys
		}
		return both(keys)
	},
	variables:  func(j job) rule.Variables { return rule.Variables{"recipients": rule.Of(j.Recipients)} },
	testSchema: new(document.List(recipientSchema)),
	readTest:   func(j job, v document.Value) { j.Recipients = readEach(v, readRecipient) },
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
	for _, item := range allOfKeys.Read(v).Get("all_of").Some() {
		key, _ := readRecipient(item)
		r.values = append(r.values, key)
	}
	return r
}

func readRecipient(v document.Value) (string, bool) {
	s, ok := v.Text()
	s = strings.ToLower(s)
	// The text is not quoted back, in case it is the private half.
	if ok && !ageRecipient.MatchString(s) {
		v.Faultf(`want a public age key, which starts with "age1"`)
	}
	return s, true
}

func (c recipients) String() string {
	if c.all {
		return strings.Join(c.values, " and ")
	}
	return c.choice.String()
}

func (c recipients) judge(recipients []string) finding {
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
	return finding{Expected: c.String(), Actual: list(recipients)}.unless("output", problems)
}
