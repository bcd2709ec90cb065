package platforms

import (
	"bytes"
	"cmp"
	"crypto/sha512"
	"fmt"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
)

const (
	checkMeasurement = "measurement"
	// measurementSize is that of a TEE's registers.
	measurementSize = sha512.Size384
)

// measurements are the guests that may boot.
type measurements struct {
	anything bool
	allowed  []measurement
}

// A measurement is one allowed guest: registers that must all match. Parts of
// different measurements never combine.
type measurement []register

type register struct {
	name  string
	value attest.Hex
}

// A layout says which registers one format's measurement has.
type layout struct {
	schema document.Schema
	read   func(document.Value) measurement
	// of returns what the evidence reports, by the names that a policy uses. It is
	// empty for claims of another format.
	of func(attest.Claims) measurement
	// draft returns the YAML of one measurement, as an item of a list.
	draft func(Draft, measurement) string
	// explain, if set, adds to the check of a measurement that is not allowed.
	explain func(*attest.Check, attest.Claims)
	warn    func(*warnings)
}

func (ms *measurements) field(l layout) field {
	return field{
		Key: mapping.Key{
			Name: "measurements", About: `The guests that may boot, as "cloister measure" prints them`, Schema: mapping.OrAny(document.Some(l.schema)),
			Advice: `list what "cloister measure" prints, or write "measurements: any"`,
			Read: func(v document.Value) {
				if ms.anything = v.Is("any"); !ms.anything {
					for _, item := range v.Some() {
						ms.allowed = append(ms.allowed, l.read(item))
					}
				}
			},
		},
		check: checkMeasurement,
		judge: func(r namedRecorder, c attest.Claims) {
			if !ms.anything {
				check := ms.judge(l.of(c))
				if !check.OK && l.explain != nil {
					l.explain(&check, c)
				}
				r.Add(check, "measurement is not in the policy")
			}
		},
		draft: func(d Draft, c attest.Claims) string {
			comment := "List the next one beside it for a rolling upgrade."
			if d.Seen != nil {
				comment = "Copied from one piece of evidence, so only as trustworthy as that guest."
			}
			return "\n# " + comment + "\nmeasurements:\n  - " + l.draft(d, l.of(c))
		},
		warn:     l.warn,
		baseline: func() { ms.anything = true },
	}
}

// judge shows, on a mismatch, only the registers that differ from the nearest allowed measurements.
func (ms *measurements) judge(actual measurement) attest.Check {
	check := attest.Check{Expected: "one that the policy lists", Actual: actual.String(), Hint: `"cloister measure" shows what a guest bundle should report`}
	fewest := 0
	for _, allowed := range ms.allowed {
		switch want, got := allowed.differences(actual); {
		case len(allowed) == 0:
		case len(want) == 0:
			return attest.Check{OK: true, Expected: allowed.String(), Actual: allowed.String()}
		case fewest == 0 || len(want) < fewest:
			fewest, check.Expected, check.Actual = len(want), want.String(), got.String()
		case got.String() == check.Actual:
			check.Expected = fmt.Sprintf("%s or %s", check.Expected, want)
		}
	}
	return check
}

func (m measurement) get(name string) attest.Hex {
	if i := slices.IndexFunc(m, func(r register) bool { return r.name == name }); i >= 0 {
		return m[i].value
	}
	return nil
}

// differences returns the registers of m that actual does not match, and
// actual's values for them.
func (m measurement) differences(actual measurement) (want, got measurement) {
	for _, r := range m {
		if value := actual.get(r.name); len(value) == 0 || !bytes.Equal(value, r.value) {
			want, got = append(want, r), append(got, register{r.name, value})
		}
	}
	return want, got
}

func (m measurement) String() string {
	var parts []string
	for _, r := range m {
		switch {
		case r.name == checkMeasurement:
			parts = append(parts, r.value.String())
		case len(r.value) == 0:
			parts = append(parts, r.name+"=unknown")
		default:
			parts = append(parts, r.name+"="+r.value.String())
		}
	}
	return strings.Join(parts, " ")
}

// draft writes the named registers of m, and a placeholder for each that m lacks.
func (m measurement) draft(names ...string) string {
	var lines []string
	for _, name := range names {
		lines = append(lines, name+": "+cmp.Or(m.get(name).String(), document.Placeholder))
	}
	return strings.Join(lines, "\n    ")
}
