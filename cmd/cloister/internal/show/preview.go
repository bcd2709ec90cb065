package show

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/policies"
)

// Preview writes the checks that were made without a VM, and then those that were not.
func Preview(w io.Writer, v policies.Preview) error {
	var b strings.Builder
	writeChecks(&b, v.Checks)
	b.WriteString("\nleft out, since only a run can make them:\n")
	var platforms []attest.Platform
	authenticity := map[attest.Platform][]string{}
	for _, o := range v.LeftOut {
		if o.Expected == "" {
			platforms, authenticity[o.Platform] = append(platforms, o.Platform), append(authenticity[o.Platform], o.Name)
		}
	}
	for _, platform := range slices.Compact(platforms) {
		for names := range slices.Chunk(authenticity[platform], 6) {
			fmt.Fprintf(&b, "  %-7s  %s\n", platform, strings.Join(names, ", "))
		}
	}
	for _, o := range v.LeftOut {
		if o.Expected != "" {
			expected := printable.Line(o.Expected)
			if o.Platform != "" {
				expected = abridge(expected)
			}
			fmt.Fprintf(&b, "  %-7s  %-17s  %s\n", o.Platform, o.Name, expected)
		}
	}
	if v.Refused() {
		b.WriteString("\nthe policy would refuse this job\n")
	} else {
		fmt.Fprintf(&b, "\n%d checks passed, and a run can still be refused by the %d that were left out\n", len(v.Checks), len(v.LeftOut))
	}
	_, err := io.WriteString(w, b.String())
	return err
}
