package platforms

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
)

// tee holds the requirements that confidential VMs share, and makes their fields.
type tee struct {
	*Section
	anyProduct bool
	products   []string
}

func (t *tee) debug() field {
	return t.forbid(attest.CheckDebug, waiver{
		word: "debug", risk: "lets the host read the guest's memory", safe: "off", unsafe: "on",
		reason: "guest allows debugging", hint: "the host can read a debug guest's memory; start it again with debugging off",
	}, func(c attest.Claims) bool { return c.Debug })
}

func (t *tee) migration(migratable func(attest.Claims) bool) field {
	return t.forbid("migration", waiver{
		word: "migration", risk: "lets a migration agent export the guest's memory", safe: "off", unsafe: "on",
		reason: "guest allows migration", hint: "a migration agent can export the guest's memory; start it again without one",
	}, migratable)
}

// withProducts turns f into the key "products". f.Read gets any value but "any", and must fill t.products.
// mayBeUnknown says that sound evidence may lack the product.
func (t *tee) withProducts(mayBeUnknown bool, f field) field {
	read := f.Read
	f.Name, f.Schema, f.check = "products", mapping.OrAny(f.Schema), "product"
	f.Read = func(v document.Value) {
		if t.anyProduct = v.Is("any"); !t.anyProduct {
			read(v)
		}
	}
	f.judge = func(r namedRecorder, c attest.Claims) {
		if !t.anyProduct {
			r.Add(attest.Check{
				OK: c.Product != "" && slices.Contains(t.products, c.Product), Undecided: c.Product == "" && mayBeUnknown,
				Expected: strings.Join(t.products, " or "), Actual: cmp.Or(c.Product, "unknown"), Hint: `to accept it, add it under "products" in the policy`,
			}, "processor is not in the policy")
		}
	}
	f.baseline = func() { t.anyProduct = true }
	return f
}

// chipsField allows any chip unless the policy lists ids. what names an id in a fault.
func chipsField(id func(attest.Claims) attest.Hex, what string, sizes ...int) field {
	var chips []attest.Hex
	return field{
		Key: mapping.Key{Name: "chips", About: "The only chips that may run the guest", Schema: mapping.OrAny(document.Some(mapping.Hex)), Read: func(v document.Value) {
			if v.Is("any") {
				return
			}
			for _, item := range v.Some() {
				chip := item.Hex(what, sizes...)
				if chips = append(chips, chip); chip != nil && isZero(chip) {
					item.Faultf("zeros are what any host reports when it masks the id, so they pin nothing")
				}
			}
		}},
		check: "chip",
		judge: func(r namedRecorder, c attest.Claims) {
			if len(chips) > 0 {
				r.Add(attest.Check{
					OK:       slices.ContainsFunc(chips, func(chip attest.Hex) bool { return holds(id(c), chip) }),
					Expected: fmt.Sprintf("one of the %d that the policy lists", len(chips)), Actual: id(c).String(),
					Hint: `to accept it, add it under "chips" in the policy`,
				}, "chip is not in the policy")
			}
		},
	}
}

const checkKernel = "kernel"

// stockKernel refuses Debian's kernel on hardware. otherwise is the draft when no waiver is needed.
func (t *tee) stockKernel(otherwise string) field {
	w := t.stockKernelWaiver()
	return field{
		check: checkKernel, waiver: w,
		judgeKernel: func(r namedRecorder, stock bool) {
			if stock && t.platform.Confidential() {
				t.judgeHazard(r, w, true)
			}
		},
		draft: func(d Draft, _ attest.Claims) string {
			if !d.StockKernel || !t.platform.Confidential() {
				return otherwise
			}
			return "\n# Debian's kernel runs the host's ACPI code with the guest's memory in reach.\n# The slim kernel needs no such waiver.\nallow: [" + w.word + "]"
		},
	}
}

func (t *tee) stockKernelWaiver() waiver {
	return waiver{
		word: "stock_kernel", risk: "trusts a kernel that runs the host's ACPI code with the guest's memory in reach", safe: "slim", unsafe: "stock",
		reason: "the stock kernel lets the host's ACPI code read the guest's memory",
		hint:   `use --kernel slim; to accept the risk, write "allow: [stock_kernel]" under ` + string(t.platform) + " in the policy",
	}
}

// pinRegisters allows only m, whose digest and RTMRs must be the named registers.
func (t *tee) pinRegisters(m measure.Measurement, names ...string) error {
	values := append([][]byte{m.Digest}, m.RTMRs...)
	if len(values) != len(names) || slices.ContainsFunc(values, func(v []byte) bool { return len(v) != measurementSize }) {
		return fmt.Errorf("a measurement for %s is %v, of %d bytes each", t.platform, names, measurementSize)
	}
	var want measurement
	for i, name := range names {
		want = append(want, register{name, slices.Clone(values[i])})
	}
	t.measurements.allowed = []measurement{want}
	return nil
}
