package attest

import "context"

// A Source supplies the collateral that did not come with the evidence. Package
// collateral has one that caches, and asks the vendors. A Source is not trusted:
// what it returns is checked like anything else.
type Source interface {
	// Fetch returns the files that answer r, in any form that Attach reads.
	//
	// usable reports whether files are authentic and settle the question, by
	// which a cache can tell what to keep and when to look further. Fetch may
	// call it only from the calling goroutine and with no lock held, as it can
	// call Fetch.
	Fetch(ctx context.Context, r Request, usable func(files [][]byte) bool) ([][]byte, error)
}

// Kind is a kind of collateral.
type Kind string

// The kinds of collateral. Intel's come with their issuers' certificates.
const (
	KindVCEK       Kind = "vcek"
	KindAMDChain   Kind = "amd_chain"
	KindAMDCRL     Kind = "amd_crl"
	KindTCBInfo    Kind = "tcb_info"
	KindQEIdentity Kind = "qe_identity"
	KindPCKCRL     Kind = "pck_crl"
	KindRootCRL    Kind = "root_crl"
)

// A Request names one piece of collateral. Fields that do not apply are zero.
type Request struct {
	Kind Kind

	// Product is Milan, Genoa or Turin. For a VCEK it is empty when the report
	// does not say whether it is Milan or Genoa.
	Product string
	// Signer is vcek or vlek, for AMD's chain and revocation list.
	Signer string
	// HWID and TCB identify a VCEK.
	HWID Hex
	TCB  TCB

	// FMSPC identifies a TCB info.
	FMSPC Hex
	// CA is platform or processor, for a PCK revocation list.
	CA string
}
