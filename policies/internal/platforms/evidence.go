package platforms

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"

	"github.com/cloister/cloister/attest"
)

// A verifierCheck is one of attest.Verifier's checks, with the words for its failure
// and for its being undecided.
type verifierCheck struct{ name, failed, undecided string }

// The checks that several formats have.
var (
	reportFormat  = verifierCheck{attest.CheckReportFormat, "report is malformed", ""}
	signature     = verifierCheck{attest.CheckSignature, "signature is not valid", "signature cannot be checked without a file that is absent"}
	chain         = verifierCheck{attest.CheckChain, "signing key does not chain to a trusted root", "no certificate chain to a trusted root is at hand"}
	certValidity  = verifierCheck{attest.CheckCertValidity, "a certificate is expired or not yet valid", ""}
	eventLog      = verifierCheck{attest.CheckEventLog, "event log does not match the evidence", ""}
	suppliedCerts = verifierCheck{attest.CheckSuppliedCerts, "a certificate that came with the evidence is not authentic", ""}
	crlPresent    = verifierCheck{attest.CheckCRLPresent, "a revocation list is absent", "a revocation list is absent"}
	crlValid      = verifierCheck{attest.CheckCRLValid, "a revocation list is out of date or not authentic", ""}
	notRevoked    = verifierCheck{attest.CheckNotRevoked, "a certificate is revoked", ""}
)

var verifierChecks = func() map[string]verifierCheck {
	all := map[string]verifierCheck{}
	for _, e := range table {
		for _, c := range e.verifierChecks {
			all[c.name] = c
		}
	}
	return all
}()

// Reason says in a few words what it means that one of the verifier's checks is not OK.
func Reason(c attest.Check) string {
	if c.Undecided {
		return cmp.Or(verifierChecks[c.Name].undecided, "the check "+c.Name+" could not be made")
	}
	return cmp.Or(verifierChecks[c.Name].failed, "the check "+c.Name+" failed")
}

// Caveat returns a note for every verdict on the platform, or "".
func Caveat(platform attest.Platform) string { return find(platform).caveat }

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
