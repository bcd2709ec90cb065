package show

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/policies"
)

// Title says in one line what kind of evidence this is.
func Title(platform attest.Platform, c attest.Claims) string {
	title := platform.Title()
	if platform.Hardware().Confidential() { // a TPM's title has its version
		title += fmt.Sprintf(", version %d", c.Version)
	}
	if c.Product != "" {
		title += ", " + c.Product
	}
	return printable.Line(title)
}

// Verdict writes a checklist that ends in the verdict.
func Verdict(w io.Writer, v policies.Verdict) error {
	return checklist(w, Title(v.Platform, v.Claims)+"\n\n", v)
}

func checklist(w io.Writer, head string, v policies.Verdict) error {
	var b strings.Builder
	b.WriteString(head)
	writeChecks(&b, v.Checks)
	b.WriteString("\n")
	for _, note := range v.Notes {
		b.WriteString("note: " + printable.Line(note) + "\n")
	}
	b.WriteString("genuine: " + genuineness(v) + "\n" + conclusion(v) + "\n")
	_, err := io.WriteString(w, b.String())
	return err
}

func writeChecks(b *strings.Builder, checks []attest.Check) {
	width := 0
	for _, c := range checks {
		width = max(width, len(c.Name))
	}
	var hints []string
	for _, c := range checks {
		if c.OK {
			fmt.Fprintf(b, "  ok    %-*s  %s\n", width, printable.Line(c.Name), abridge(printable.Line(c.Actual)))
			continue
		}
		mark := "FAIL"
		if c.Undecided {
			mark = "?"
		}
		fmt.Fprintf(b, "  %-4s  %s\n          expected  %s\n          actual    %s\n", mark, printable.Line(c.Name), printable.Line(c.Expected), printable.Line(c.Actual))
		if c.Hint != "" && !slices.Contains(hints, c.Hint) {
			hints = append(hints, c.Hint)
			fmt.Fprintf(b, "          next      %s\n", printable.Line(c.Hint))
		}
	}
}

// abridge keeps a passed check to one line of a terminal.
func abridge(text string) string {
	const limit = 64
	if runes := []rune(text); len(runes) > limit {
		return string(runes[:limit-3]) + "..."
	}
	return text
}

// LeavesOriginOpen reports whether c could not say who signed the evidence.
func LeavesOriginOpen(c attest.Check) bool {
	return c.Undecided && (c.Name == attest.CheckSignature || c.Name == attest.CheckChain)
}

func genuineness(v policies.Verdict) string {
	switch {
	case v.Simulated:
		return "no, simulated"
	case v.Genuine:
		return "yes"
	case slices.ContainsFunc(v.Checks, LeavesOriginOpen):
		return "not shown"
	}
	return "no"
}

func conclusion(v policies.Verdict) string {
	if refusal, ok := errors.AsType[*policies.Refusal](v.Err()); ok {
		return printable.Line(refusal.Error())
	}
	if v.Simulated {
		return "accepted (simulated)"
	}
	return "accepted"
}
