package attest

// A Check is one question about the evidence, with its answer.
type Check struct {
	// Name is stable and in snake case.
	Name string `json:"name"`
	OK   bool   `json:"ok"`
	// Undecided marks a check that is not OK only because something it needs,
	// such as a certificate, is absent. It is never set together with OK.
	Undecided bool   `json:"undecided,omitempty"`
	Expected  string `json:"expected"`
	Actual    string `json:"actual"`
	// Hint says what to do next. It is empty when OK.
	Hint string `json:"hint,omitempty"`
	// Outage is set if the check is undecided because a service failed.
	Outage *Outage `json:"-"`
}

// The names of the checks that Verify makes; docs/reference/checks.md describes each.
const (
	CheckSignature     = "signature"
	CheckChain         = "chain"
	CheckCertValidity  = "cert_validity"
	CheckSuppliedCerts = "supplied_certs"
	// CheckCRLPresent is undecided when a revocation list is absent. It is the
	// only check that a policy may waive.
	CheckCRLPresent = "crl_present"
	CheckCRLValid   = "crl_valid"
	CheckNotRevoked = "not_revoked"
	CheckEventLog   = "event_log"

	CheckReportFormat = "report_format"
	CheckCertProduct  = "cert_product"
	CheckCertTCB      = "cert_tcb"
	CheckCertChip     = "cert_chip"

	CheckQEReportSignature = "qe_report_signature"
	CheckKeyBinding        = "attestation_key_binding"
	CheckQuotingEnclave    = "quoting_enclave"
	CheckTCBInfo           = "tcb_info"
	CheckQEIdentity        = "qe_identity"
	CheckTDXModule         = "tdx_module"
	CheckTCBLevel          = "tcb_level"

	CheckAK        = "ak"
	CheckPCRDigest = "pcr_digest"
)

// CheckDebug is the name under which a policy judges Claims.Debug. Verify does
// not: a debug guest's evidence is as authentic as any other.
const CheckDebug = "debug"

// A Result says whether evidence is authentic and its collateral sound. Whether
// the guest is acceptable is for a policy to say, from Claims, and only once
// every one of Checks is OK.
type Result struct {
	Platform Platform `json:"platform"`
	// Genuine says that the evidence is signed by a key that chains to the
	// vendor's root, or for a TPM to one of Verifier.TPMRoots, through
	// certificates that are in date and not known to be revoked. It is never
	// set for simulated evidence, and is no reason by itself to accept.
	Genuine bool `json:"genuine"`
	// Simulated says that the evidence declares itself simulated, whether or
	// not its root is one of Verifier.SimRoots.
	Simulated bool    `json:"simulated"`
	Claims    Claims  `json:"claims"`
	Checks    []Check `json:"checks"`
	// Collateral is every file that the passed checks rested on. With these
	// attached to the bare evidence, the same checks pass offline.
	Collateral []File `json:"-"`
}

// A File is a certificate, a revocation list, an event log or the like.
type File struct {
	// Name is a plain file name, which Verify chooses.
	Name string
	Data []byte
}
