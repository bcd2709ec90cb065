package audit

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/measure"
)

// A Guest predicts what one build of the guest reports. The Measurement methods of
// bundle.Release and bundle.Bundle are such functions.
type Guest func(platform string, cpus int) (measure.Measurement, error)

// Reports says whether claims have every register that m predicts.
func Reports(claims attest.Claims, m measure.Measurement) bool {
	for i, want := range m.RTMRs {
		if want != nil && (i >= len(claims.RTMRs) || !bytes.Equal(claims.RTMRs[i], want)) {
			return false
		}
	}
	for n, want := range m.PCRs {
		if claims.TPM == nil || !bytes.Equal(claims.TPM.PCRs[n], want) {
			return false
		}
	}
	// A TPM's digest covers whichever registers were quoted.
	return len(m.PCRs) > 0 || len(m.Digest) > 0 && bytes.Equal(claims.Measurement, m.Digest)
}

// judgeGuest requires that something has checked the measurement. Otherwise any
// software in a genuine VM could have signed the receipt.
func (a *audit) judgeGuest() {
	const name = "measurement"
	byPolicy := slices.ContainsFunc(a.verdict.Checks, func(c attest.Check) bool { return c.Name == name })
	guests, whose := a.Published, "the signed release's"
	if len(guests) == 0 {
		// A policy that does not allow the platform has refused already.
		if byPolicy || !slices.Contains(a.Policy.Platforms(), a.verdict.Platform) {
			return
		}
		guests, whose = a.Bundles, "the local bundle's"
	}
	c := attest.Check{
		Name: name, Undecided: true, Expected: "one that a policy, a signed release or the local bundle has", Actual: "not checked",
		Hint: `give --policy FILE, with measurements other than "any", or --release DIR with --release-key; for this installation's simulated runs, --simulate`,
	}
	reason := "nothing says which guest this should be"
	for _, guest := range guests {
		m, err := guest(string(a.verdict.Platform), a.manifest.Limits.CPUs)
		if err != nil && c.Undecided {
			c.Actual = fmt.Sprint("not checked: ", err)
		} else if err == nil && !c.OK {
			c.OK, c.Undecided, c.Expected, c.Actual = Reports(a.verdict.Claims, m), false, whose, a.verdict.Claims.Measurement.String()
			c.Hint, reason = "if another version of Cloister made the run, give --policy FILE with that guest's measurement, or its --release", "measurement is not "+whose
		}
	}
	if c.OK {
		c.Actual = whose + ", " + c.Actual
	}
	a.verdict.Add(c, reason)
	// The check takes the place of the policy's note.
	a.verdict.Notes = slices.DeleteFunc(a.verdict.Notes, func(note string) bool { return strings.HasPrefix(note, "no measurement was checked") })
}
