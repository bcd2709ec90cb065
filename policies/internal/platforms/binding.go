package platforms

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/cloister/cloister/attest"
)

// CheckManifest names the check that evidence binds a manifest.
const CheckManifest = "manifest"

// JudgeBinding checks that the guest was launched for the manifest with that digest.
func JudgeBinding(r Recorder, platform attest.Platform, c attest.Claims, digest []byte) {
	find(platform).judgeBinding(r, c, digest)
}

// judgeHostData is the binding of hardware that takes a value from the host at launch.
func judgeHostData(r Recorder, c attest.Claims, digest []byte) {
	addBinding(r, holds(c.HostData, digest), attest.Hex(digest), c.HostData)
}

func addBinding(r Recorder, ok bool, expected, actual fmt.Stringer) {
	r.Add(attest.Check{
		Name: CheckManifest, OK: ok, Expected: expected.String(), Actual: actual.String(), Hint: "the host bound something else to this VM at launch",
	}, "guest was launched for another manifest")
}

// HoldsNonce reports whether the report data of c is nonce.
func HoldsNonce(platform attest.Platform, c attest.Claims, nonce []byte) bool {
	return holds(c.ReportData, nonce) && (!find(platform).exactNonce || len(c.ReportData) == len(nonce))
}

// holds reports whether field is value followed by zeros.
func holds(field, value []byte) bool {
	rest, ok := bytes.CutPrefix(field, value)
	return ok && len(value) > 0 && isZero(rest)
}

func isZero(b []byte) bool { return !slices.ContainsFunc(b, func(c byte) bool { return c != 0 }) }
