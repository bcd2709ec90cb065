package policies_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/sim"
	"github.com/cloister/cloister/policies"
)

func check[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func Example() {
	dir := check(os.MkdirTemp("", "simulator"))
	defer func() { _ = os.RemoveAll(dir) }()
	nonce := [64]byte{1, 2, 3}
	guest := sim.Guest{Platform: attest.SimSNP, Measurement: make([]byte, 48), HostData: make([]byte, 32), OldTCB: true}
	report := check(check(sim.Open(dir)).Attest(guest, nonce))

	policy := check(policies.Parse("ci.yaml", []byte(`
version: 1
platforms:
  sim-snp:
    measurements: any
    products:
      Milan:
        min_tcb: {bootloader: 4, tee: 0, snp: 29, microcode: 222}
manifest: any
`)))
	verifier := policy.Verifier(check(sim.Roots(dir)))
	result := check(verifier.Verify(context.Background(), check(attest.Parse(report))))
	fmt.Println(policy.Appraise(result, policies.Expect{ReportData: nonce[:]}).Err())
	// Output: refused (simulated): firmware (TCB) is older than the policy's minimum
}
