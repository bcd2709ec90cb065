package attest

import (
	"bytes"
	"cmp"
	"crypto/x509"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/cloister/cloister/attest/internal/pki"
	"github.com/cloister/cloister/attest/internal/tdx"
)

var tdxFormat = &format{parse: func(b []byte) (part, error) {
	quote, err := tdx.Parse(b)
	if quote == nil {
		return nil, err
	}
	return tdxPart{quote}, err
}}

type tdxPart struct{ *tdx.Quote }

func (tdxPart) format() *format { return tdxFormat }

func (p tdxPart) raw() []byte { return p.Raw }

func (p tdxPart) simulated() bool { return string(p.UserData) == tdx.SimulatedUserData }

func (p tdxPart) claims(*companions) Claims { return tdxClaims(p.Quote) }

func (p tdxPart) verify(r *run) bool { return r.verifyTDX(p.Quote, r.anchors(pki.Intel)) }

// verifyTDX makes the checks on a quote, and says whether it is authentic. The
// attestation key signs the quote, the quoting enclave's report vouches for
// that key, and the PCK signs that report.
func (r *run) verifyTDX(q *tdx.Quote, anchors pki.Anchors) bool {
	r.Claims = tdxClaims(q)
	ok := r.check(CheckReportFormat, string(q.VendorID) == tdx.IntelVendorID,
		"vendor id "+Hex(tdx.IntelVendorID).String(), "vendor id "+Hex(q.VendorID).String(), hintAltered)
	ok = r.signed(CheckSignature, q.SignatureOK(), "the attestation key", hintAltered) && ok

	binding := tdx.KeyBinding(q.AttestationKey, q.QEAuthData)
	ok = r.check(CheckKeyBinding, bytes.Equal(binding, q.QE.ReportData()),
		Hex(binding).String(), Hex(q.QE.ReportData()).String(), hintAltered) && ok

	pck := q.PCK.Certificate
	qeSigned := r.verifier.memo.Signed("qe report", pck, func() bool { return tdx.SignedBy(pck, q.QE, q.QESignature) }, q.QE, q.QESignature)
	ok = r.signed(CheckQEReportSignature, qeSigned, "the PCK", hintAltered) && ok

	p := r.vendorPath(pck, []*x509.Certificate{q.CA}, anchors)
	ca := map[string]string{tdx.NamePlatformCA: "platform", tdx.NameProcessorCA: "processor"}[q.CA.Subject.CommonName]
	var fault string
	if pck.Subject.CommonName != tdx.NamePCK || ca == "" {
		fault = fmt.Sprintf("%s under %s is not a PCK certificate", certName(pck), certName(q.CA))
	} else if p != nil && !q.Root.Equal(p.root()) && !r.issued(q.Root, p.root()) {
		fault = "the root in the quote is forged"
	}
	if !r.checkVendorPath(p, pck, "Intel", fault) {
		return false
	}
	ok = r.checkValidity(p) && ok

	rootList := crlNeed{p.root(), p[1:2], Request{Kind: KindRootCRL}, "root_crl"}
	pckList := crlNeed{q.CA, p[:1], Request{Kind: KindPCKCRL, CA: ca}, "pck_crl"}
	r.prefetch(
		func(r *run) { r.checkDocument(CheckTCBInfo, q, p.root()) }, func(r *run) { r.checkDocument(CheckQEIdentity, q, p.root()) },
		func(r *run) { r.obtainCRL(rootList) }, func(r *run) { r.obtainCRL(pckList) })
	info := r.checkDocument(CheckTCBInfo, q, p.root())
	identity := r.checkDocument(CheckQEIdentity, q, p.root())
	issued := []*x509.Certificate{q.CA}
	for _, d := range []signedDocument{info, identity} {
		if d.Document != nil {
			issued = append(issued, d.signer)
		}
	}
	rootList.subjects = issued
	ok = r.checkRevocation(rootList, pckList) && ok
	r.checkSupplied(p.root(), issued...)
	ok = r.checkQuotingEnclave(q, identity.Document) && ok
	r.checkTCBLevel(q, info.Document, identity.Document)
	r.checkCCEL(q)
	return ok
}

// A signedDocument is a sound document and its signer, or else says why there
// is none. All its fields are zero if there was not even a candidate.
type signedDocument struct {
	*tdx.Document
	signer   *x509.Certificate
	fault    string
	noSigner bool
	// lapsed is the latest evaluation among the authentic documents that have expired.
	lapsed int
}

// checkDocument finds the TCB info or QE identity for q, and records its check.
func (r *run) checkDocument(name string, q *tdx.Quote, root *x509.Certificate) signedDocument {
	kind, req, subject := tdx.KindQEIdentity, Request{Kind: KindQEIdentity}, "the TD quoting enclave's identity"
	applies := func(d *tdx.Document) bool { return d.ID == "TD_QE" }
	if name == CheckTCBInfo {
		kind, req = tdx.KindTCBInfo, Request{Kind: KindTCBInfo, FMSPC: slices.Clone(q.PCK.FMSPC)}
		subject = "TDX TCB info for FMSPC " + req.FMSPC.String()
		applies = func(d *tdx.Document) bool {
			return d.ID == "TDX" && bytes.Equal(d.FMSPC, q.PCK.FMSPC) && bytes.Equal(d.PCEID, q.PCK.PCEID)
		}
	}
	req.Update = r.verifier.TCBUpdate
	lapsed := 0
	missing := r.obtain(req, func(with *companions) bool {
		d := r.bestDocument(with, kind, applies, root)
		lapsed = max(lapsed, d.lapsed)
		return d.Document != nil
	})
	d := r.bestDocument(&r.with, kind, applies, root)

	// A host or an owner must not take a verifier back behind an evaluation that has expired
	// in its cache. The baseline's cache may hold early ones, which it did not ask for.
	if d.Document != nil && missing.unmet && req.Update != "" && d.EvaluationNumber < lapsed {
		d = signedDocument{fault: fmt.Sprintf("it has the evaluation number %d, which %d has replaced", d.EvaluationNumber, lapsed)}
	}

	expected := fmt.Sprintf("%s, signed and current at %s", subject, stamp(r.now))
	switch {
	case d.Document != nil:
		r.check(name, true, expected, fmt.Sprintf("evaluation number %d, valid until %s", d.EvaluationNumber, stamp(d.NextUpdate)), "")
		r.used(name+".json", d.Raw)
		r.used(name+"_issuer_chain.pem", pki.EncodePEM(d.signer, root))
	case d.fault != "" && missing.outage != nil:
		r.lacks(name, expected, fmt.Sprintf("%s, and %v", d.fault, missing.outage), hintDates, missing.outage)
	case d.fault != "":
		r.check(name, false, expected, d.fault, hintDates)
	case d.noSigner:
		r.lacks(name, expected, "the certificate of its signer was not supplied", "supply the issuer chain that Intel serves with it", missing.outage)
	default:
		r.lacks(name, expected, missing.why, hintFetch, missing.outage)
	}
	return d
}

// bestDocument picks, of the sound documents that apply, the latest evaluation.
func (r *run) bestDocument(with *companions, kind string, applies func(*tdx.Document) bool, root *x509.Certificate) (best signedDocument) {
	var signers []*x509.Certificate
	noSigner := true
	for _, c := range with.certs {
		if c.Subject.CommonName == tdx.NameTCBSigning {
			if noSigner = false; r.issued(c, root) {
				signers = append(signers, c)
			}
		}
	}
	var fault, forged string
	for _, d := range with.documents {
		if d.Kind != kind {
			continue
		}
		if noSigner {
			best.noSigner = best.noSigner || applies(d)
			continue
		}
		var signer *x509.Certificate
		for _, c := range signers {
			// Intel has renewed this certificate with the same key.
			if (signer == nil || r.expired(path{signer}) != "") &&
				r.verifier.memo.Signed("document", c, func() bool { return d.SignedBy(c) }, d.Signed, d.Signature) {
				signer = c
			}
		}
		if signer == nil {
			forged = "its signature is not that of the root's TCB signing key"
		} else if applies(d) {
			if f := r.documentFault(d, signer); f != "" {
				if fault = f; r.now.After(d.NextUpdate) {
					best.lapsed = max(best.lapsed, d.EvaluationNumber)
				}
			} else if best.Document == nil || cmp.Or(d.EvaluationNumber-best.EvaluationNumber, d.IssueDate.Compare(best.IssueDate)) > 0 {
				best.Document, best.signer = d, signer
			}
		}
	}
	best.fault = cmp.Or(fault, forged)
	return best
}

func (r *run) documentFault(d *tdx.Document, signer *x509.Certificate) string {
	if err := d.Validate(); err != nil {
		return "it cannot be used: " + err.Error()
	}
	if fault := r.outOfDate(d.IssueDate, d.NextUpdate); fault != "" {
		return "it " + fault
	}
	return r.expired(path{signer})
}

func (r *run) checkQuotingEnclave(q *tdx.Quote, identity *tdx.Document) bool {
	enclave, expected := tdx.IntelQE(), "Intel's TD quoting enclave, by its pinned identity"
	if identity != nil {
		enclave, expected = identity.Enclave, "the enclave that the QE identity describes"
	}
	if err := enclave.Match(q.QE); err != nil {
		return r.check(CheckQuotingEnclave, false, expected, err.Error(), "another enclave made this quote; do not trust it")
	}
	return r.check(CheckQuotingEnclave, true, expected, fmt.Sprintf("matches, at version %d", q.QE.SVN()), "")
}

// checkTCBLevel works out the TCB status. It refuses only the two statuses that
// no policy may accept. Either document may be nil.
func (r *run) checkTCBLevel(q *tdx.Quote, info, identity *tdx.Document) {
	const expected, expectedModule = "a TCB level that Intel lists and has not revoked", "a TDX module that the TCB info describes"
	if info == nil || identity == nil {
		r.undecided(CheckTCBLevel, expected, "unknown without a sound TCB info and QE identity", "settle those two checks first")
		return
	}
	platform, module, err := info.Judge(q)
	if err != nil {
		r.check(CheckTDXModule, false, expectedModule, err.Error(), "get current collateral; if this stays, the module is not Intel's")
		return
	}
	r.check(CheckTDXModule, true, expectedModule, fmt.Sprintf("major version %d, SVN %d", q.TEETCBSVN[1], q.TEETCBSVN[0]), "")

	qe := identity.JudgeQE(q.QE)
	all := tdx.Merge(tdx.Merge(platform, module), qe)
	r.Claims.TCBStatus, r.Claims.Advisories = TCBStatus(all.Status), all.Advisories
	r.Claims.TDX.TCBParts = &TCBParts{TCBStatus(platform.Status), TCBStatus(module.Status), TCBStatus(qe.Status)}
	r.Claims.TDX.TCBEvaluationDataNumber = min(info.EvaluationNumber, identity.EvaluationNumber)
	r.check(CheckTCBLevel, all.Status != tdx.Revoked && all.Status != tdx.NoMatchingLevel, expected,
		fmt.Sprintf("%s (platform %s, module %s, quoting enclave %s)", all.Status, platform.Status, cmp.Or(module.Status, "not rated"), qe.Status),
		"the host needs newer firmware, microcode or TDX software, and then a new PCK certificate")
}

func tdxClaims(q *tdx.Quote) Claims {
	own := func(b []byte) Hex { return slices.Clone(b) }
	attributes := Bits(binary.LittleEndian.Uint64(q.TDAttributes))
	return Claims{
		Product: q.PCK.Product(), Version: int(q.Version), Signer: "pck", Debug: attributes&0xffff != 0,
		Measurement: own(q.MRTD), ReportData: own(q.ReportData), HostData: own(q.MRConfigID),
		RTMRs: []Hex{own(q.RTMRs[0]), own(q.RTMRs[1]), own(q.RTMRs[2]), own(q.RTMRs[3])},
		TDX: &TDXClaims{
			TDAttributes:  own(q.TDAttributes),
			SEPTVEDisable: attributes.Has(28), Migratable: attributes.Has(29), PerfMon: attributes.Has(63),
			XFAM: own(q.XFAM), MROwner: own(q.MROwner), MROwnerConfig: own(q.MROwnerConfig),
			TEETCBSVN: own(q.TEETCBSVN), MRSeam: own(q.MRSeam), MRSignerSeam: own(q.MRSignerSeam),
			SeamAttributes: own(q.SeamAttributes), QEISVSVN: q.QE.SVN(),
			BodyType: int(q.BodyType), TEETCBSVN2: own(q.TEETCBSVN2), MRServiceTD: own(q.MRServiceTD),
			VMID: own(q.VMID), TDID: own(q.TDID), DevInfo: own(q.DevInfo), ServiceTDExt: own(q.ServiceTDExt),
			FMSPC: own(q.PCK.FMSPC), PPID: own(q.PCK.PPID),
			PCKSGXComponents: slices.Clone(q.PCK.Components[:]), PCKPCESVN: q.PCK.PCESVN,
		},
	}
}
