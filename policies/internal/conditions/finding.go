package conditions

import (
	"strconv"
	"strings"

	"github.com/cloister/cloister/policies/document"
)

// A finding is the outcome of one condition.
type finding struct {
	OK               bool
	Expected, Actual string
	// Problem says what is wrong when OK is false. Empty means that the value is not in the policy.
	Problem string
	// Withheld says that the only fault is a value that was not disclosed.
	Withheld bool
}

// unless sets f.OK if there are no problems. Each completes a sentence that starts with noun.
func (f finding) unless(noun string, problems []string) finding {
	if f.OK = len(problems) == 0; !f.OK {
		f.Problem, f.Actual = noun+" "+problems[0], joinFew(problems, "; ")
	}
	return f
}

// list shows words on one line, quoting those that need it.
func list(words []string) string {
	if len(words) == 0 {
		return "none"
	}
	return joinFew(quoted(words), ", ")
}

func quoted(words []string) []string {
	shown := make([]string, len(words))
	for i, w := range words {
		if shown[i] = document.Quote(w); shown[i] == `"`+w+`"` && w != "" && !strings.ContainsAny(w, " ,") {
			shown[i] = w
		}
	}
	return shown
}

// joinFew keeps a hostile manifest from filling a log.
func joinFew(items []string, separator string) string {
	const limit = 20
	if len(items) > limit {
		items = append(items[:limit:limit], "and "+strconv.Itoa(len(items)-limit)+" more")
	}
	return strings.Join(items, separator)
}
