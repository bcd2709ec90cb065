package attest

import (
	"context"
	"time"
)

// A Source supplies the certificates that did not come with the evidence, and revocation
// lists and TCB documents that may be newer than those that did. Package
// collateral has one that caches, and asks the vendors. A Source is not trusted:
// what it returns is checked like anything else.
type Source interface {
	// Fetch returns the files that answer r, each in DER or PEM, or as Intel's JSON. One
	// verification makes several calls at once. If a service failed, as opposed to
	// saying that it has no such file, the error must be an *Outage.
	//
	// usable reports whether files are authentic, settle the question, and are no older than any that
	// it has approved, by which a cache can tell what to keep and when to look further. Fetch may
	// call it only from the calling goroutine and with no lock held, as it can
	// call Fetch.
	Fetch(ctx context.Context, r Request, usable func(files [][]byte) bool) ([][]byte, error)
}

// An Outage is a service's failure to answer. It says nothing about the evidence,
// and the same verification may succeed later.
type Outage struct {
	Err error
	// RetryAfter is how long asking again is known to be of no use. It may be zero.
	RetryAfter time.Duration
}

func (o *Outage) Error() string { return o.Err.Error() }

func (o *Outage) Unwrap() error { return o.Err }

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

// renewed reports whether a later one of the kind can overrule one that is still in date.
func (k Kind) renewed() bool { return k != KindVCEK && k != KindAMDChain }

// A TCBUpdate is one of the two editions of Intel's TCB documents. The empty value
// stands for the standard one, or the early one if that is at hand.
type TCBUpdate string

const (
	// EarlyUpdate counts a flaw from the day of its disclosure.
	EarlyUpdate TCBUpdate = "early"
	// StandardUpdate gives hosts up to a year to patch.
	StandardUpdate TCBUpdate = "standard"
)

// A Request names one piece of collateral. Fields that do not apply are zero.
type Request struct {
	Kind Kind
	// Supplied says that the verifier's caller has attached a sound one, or that this
	// verification has asked before. A Source should then answer only from what it has at hand.
	Supplied bool
	// Optional says that the verifier has a sound one, and looks for a newer. A
	// Source should then wait only briefly for a service.
	Optional bool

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
	// Update is set for a TCB info or QE identity.
	Update TCBUpdate
	// CA is platform or processor, for a PCK revocation list.
	CA string
}
