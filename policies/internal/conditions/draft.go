package conditions

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
)

// DraftOptions say where drafted conditions differ from the job.
type DraftOptions struct {
	// Data names the inputs that may have any content, and Private the variables that may have any value.
	Data, Private []string
	// Tenants names, by a broker's key, the tenant to write after it.
	Tenants map[manifest.Bytes32]string
}

// A draft is a job for which conditions are being written. A field that cannot be drafted sets err.
type draft struct {
	job
	DraftOptions
	err error
}

// Draft returns, by key, the YAML of conditions that allow this job alone, and the YAML of
// the job for a test. Each is a value for mapping.Entry, and empty for a key at its default.
func Draft(m *manifest.Manifest, disclosure manifest.Disclosure, o DraftOptions) (conditions map[string]string, testJob string, err error) {
	d, conditions := &draft{job: newJob(m, disclosure), DraftOptions: o}, map[string]string{}
	for _, f := range fields {
		condition, test := f.draft(d)
		if conditions[f.Name] = condition; d.err != nil {
			return nil, "", d.err
		} else if test != "" {
			testJob += "\n" + mapping.Entry(f.Name, test)
		}
	}
	return conditions, testJob, nil
}

// both is the draft of a field whose condition and test read the same.
func both(text string) (condition, test string) { return text, text }

// bothIf is both for a field that is left out unless it is set.
func bothIf(set bool, text string) (condition, test string) {
	if !set {
		return "", ""
	}
	return text, text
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
