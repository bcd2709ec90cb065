// Package attest verifies attestation evidence from AMD SEV-SNP, Intel TDX and
// TPM 2.0, and from Cloister's simulator.
//
// [Decode] reads evidence from a guest, and [Parse] from a file. [Verifier.Verify] says
// whether it is authentic and its collateral sound. Whether the guest is acceptable (its measurement,
// its debug flag, its patch level, the freshness of its report data) is a
// separate question, which package policies answers from the [Claims].
//
// The package imports only the standard library, and none of its networking
// clients: collateral that did not come with the evidence is asked of a
// [Source]. It does not build on go-sev-guest, go-tdx-guest or go-tpm. The
// first refuses genuine Turin and Siena reports and accepts expired revocation
// lists; the second drops the platform's TCB status and trusts unsigned JSON;
// both panic on some lengths, and bring protobuf and a logger into every
// program. What is left to take from them is a table of offsets. The tests use
// all three as independent readers of the same bytes.
package attest
