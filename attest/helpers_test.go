package attest

import (
	"bytes"
	"slices"
	"strings"
	"testing"

	"github.com/cloister/cloister/attest/internal/pki"
	"github.com/cloister/cloister/attest/internal/tdx"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func parse(t testing.TB, data []byte, companions ...[]byte) *Evidence {
	t.Helper()
	e, err := Parse(data)
	if err != nil {
		t.Fatal(err)
	}
	attach(t, e, companions...)
	return e
}

// quote is nil unless e is a TDX quote.
func (e *Evidence) quote() *tdx.Quote {
	p, _ := e.parts[0].(tdxPart)
	return p.Quote
}

func attach(t testing.TB, e *Evidence, files ...[]byte) {
	t.Helper()
	for i, file := range files {
		if file == nil {
			continue
		}
		if err := e.Attach(file); err != nil {
			t.Fatalf("companion %d: %v", i, err)
		}
	}
}

func verify(t testing.TB, v *Verifier, e *Evidence) *Result {
	t.Helper()
	r, err := v.Verify(t.Context(), e)
	if err != nil {
		t.Fatal(err)
	}
	return r
}

// outcome lists the checks that are not OK, with "?" after an undecided one.
func outcome(r *Result) string {
	var names []string
	for _, c := range r.Checks {
		if !c.OK {
			names = append(names, c.Name+either(c.Undecided, "?", ""))
		}
	}
	return strings.Join(names, " ")
}

// wantOutcome also wants reason in the Actual of a check that is not OK.
func wantOutcome(t testing.TB, r *Result, want, reason string) {
	t.Helper()
	if got := outcome(r); got != want {
		t.Errorf("not OK: %q, want %q\n%+v", got, want, r.Checks)
	}
	if reason != "" && !slices.ContainsFunc(r.Checks, func(c Check) bool { return !c.OK && strings.Contains(c.Actual, reason) }) {
		t.Errorf("no check gives the reason %q\n%+v", reason, r.Checks)
	}
	for _, c := range r.Checks {
		if c.Expected == "" || c.Actual == "" || c.OK != (c.Hint == "") || c.OK && c.Undecided {
			t.Errorf("ill-formed check %+v", c)
		}
	}
}

// refusesEveryChange flips a bit in each byte of the evidence, and then of each
// certificate, list and document that its checks rest on. Only the outcome of
// the untouched evidence, base, counts as getting through.
func refusesEveryChange(t *testing.T, v *Verifier, e *Evidence, base string) {
	evidenceStep, collateralStep := 1, 13
	if testing.Short() {
		evidenceStep, collateralStep = 53, 211
	}
	raw := e.Bytes()
	for i := 0; i < len(raw); i += evidenceStep {
		changed, err := Parse(flipped(raw, i))
		if err != nil {
			continue
		}
		// Line ends and the spare bits of base64 in a quote's PEM are not signed.
		if q := changed.quote(); q != nil && i >= bytes.Index(raw, []byte("-----BEGIN")) &&
			q.PCK.Equal(e.quote().PCK.Certificate) && q.CA.Equal(e.quote().CA) && q.Root.Equal(e.quote().Root) {
			continue
		}
		changed.with = e.with
		if r := verify(t, v, changed); !failed(r) || outcome(r) == base {
			t.Errorf("byte %d of the evidence changed: not OK: %q", i, outcome(r))
		}
	}

	// The pieces are each file, and each certificate of a chain, once.
	var pieces, unsigned [][]byte
	for _, f := range verify(t, v, e).Collateral {
		switch {
		case strings.HasSuffix(f.Name, ".pem"):
			for _, c := range must(pki.DecodePEM(f.Data)) {
				if !slices.ContainsFunc(v.TPMRoots, c.Equal) && !slices.ContainsFunc(pieces, func(p []byte) bool { return bytes.Equal(p, c.Raw) }) {
					pieces = append(pieces, c.Raw)
				}
			}
		case slices.Contains([]string{"ak.der", "ak_public.bin", "pcrs.txt", "eventlog.bin"}, f.Name):
			unsigned = append(unsigned, f.Data)
		default:
			pieces = append(pieces, f.Data)
		}
	}
	for n, piece := range pieces {
		others := parse(t, raw, slices.Concat(unsigned, pieces[:n], pieces[n+1:])...)
		for i := 4; i < len(piece); i += collateralStep {
			changed := *others
			if found, err := readCompanions(flipped(piece, i)); err == nil {
				changed.with = changed.with.plus(found)
			}
			// A policy may waive a list that is absent, so that is no refusal.
			if got := outcome(verify(t, v, &changed)); got == base || got == "crl_present?" {
				t.Errorf("byte %d of collateral %d changed: not OK: %q", i, n, got)
			}
		}
	}
}

func failed(r *Result) bool {
	return slices.ContainsFunc(r.Checks, func(c Check) bool { return !c.OK && !c.Undecided })
}

func flipped(b []byte, i int) []byte {
	b = bytes.Clone(b)
	b[i] ^= 1 << (i % 5)
	return b
}
