package attest

import (
	"bytes"
	"cmp"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/internal/cursor"
	"github.com/cloister/cloister/attest/internal/pki"
	"github.com/cloister/cloister/attest/internal/snp"
)

var snpFormat = &format{parse: func(b []byte) (part, error) {
	report, err := snp.Parse(b)
	if report == nil {
		return nil, err
	}
	return snpPart{report}, err
}}

type snpPart struct{ *snp.Report }

func (snpPart) format() *format { return snpFormat }

func (p snpPart) raw() []byte { return p.Report[:] }

func (p snpPart) simulated() bool {
	return bytes.HasPrefix(p.Bytes(snp.ChipID), []byte(snp.SimulatedChip))
}

func (p snpPart) claims(with *companions) Claims {
	for _, leaf := range with.leaves() {
		if fits(p.Report, leaf) {
			return snpClaims(p.Report, leaf)
		}
	}
	return snpClaims(p.Report, nil)
}

func (p snpPart) verify(r *run) bool { return r.verifySNP(p.Report, r.anchors(pki.AMD)) }

func (r *run) verifySNP(report *snp.Report, anchors pki.Anchors) bool {
	r.checkReportFormat(report)
	r.prefetch(func(r *run) { r.findEndorsement(report, anchors) }, func(r *run) {
		for _, root := range anchors.Roots {
			if product := report.Product(); root.Subject.CommonName == "ARK-"+product {
				r.obtainCRL(crlNeed{issuer: root, request: Request{Kind: KindAMDCRL, Product: product, Signer: report.Signer()}})
			}
		}
	})
	key, missing := r.findEndorsement(report, anchors)
	if key.leaf == nil {
		r.Claims = snpClaims(report, nil)
		if signer := report.Signer(); signer == snp.VCEK || signer == snp.VLEK {
			r.lacks(CheckSignature, "a valid signature by the "+strings.ToUpper(signer),
				"its certificate is needed: "+missing.why, certificateHint(report), missing.outage)
		}
		return false
	}
	leaf, p := key.leaf, key.path
	r.Claims = snpClaims(report, leaf)
	r.used(leaf.Kind+".der", leaf.Raw)

	ok := r.signed(CheckSignature, key.signs, "the "+strings.ToUpper(leaf.Kind),
		either(fits(report, leaf), hintAltered, "the report was altered, or the certificate is for another chip or TCB"))

	if missing.outage != nil {
		r.lacks(CheckChain, "a chain to AMD's pinned root", "the issuer's certificate is needed: "+missing.why, hintFetch, missing.outage)
		return false
	}
	// The root alone says what the product is: all else is compared with it.
	var product, fault string
	if p != nil {
		product = strings.TrimPrefix(p.root().Subject.CommonName, "ARK-")
		if leaf.Kind != report.Signer() {
			fault = fmt.Sprintf("the report's signer is %s, but the certificate is a %s", report.Signer(), leaf.Kind)
		} else if p[1].Subject.CommonName != snp.IssuerName(leaf.Kind, product) {
			fault = fmt.Sprintf("%s may not issue a %s", certName(p[1]), leaf.Kind)
		}
	}
	if !r.checkVendorPath(p, leaf.Certificate, "AMD", fault) {
		return false
	}
	r.used("cert_chain.pem", pki.EncodePEM(p[1:]...))
	ok = r.checkValidity(p) && ok
	ok = r.checkEndorsement(report, leaf, product) && ok
	// AMD publishes one list, the root's. It has no list of leaves, which it
	// retires by raising the TCB, but a leaf named there would be refused too.
	ok = r.checkRevocation(crlNeed{p.root(), p[:2], Request{Kind: KindAMDCRL, Product: product, Signer: leaf.Kind}, "crl"}) && ok
	r.checkSupplied(p.root(), p[1])
	return ok
}

// certificateHint does not send anyone looking for a certificate that could not
// be used. Each product line has its own root, and Venice its own TCB layout too.
func certificateHint(report *snp.Report) string {
	if id := report.Bytes(snp.CPUID); report.Uint(snp.Version) >= 3 && report.Product() == "" {
		return fmt.Sprintf("CPUID family %#x model %#x is not known, and only Milan, Genoa and Turin can be verified; if it is one of those, %s", id[0], id[1], hintFetch)
	}
	return hintFetch
}

// checkReportFormat leaves reserved fields under the signature alone: AMD
// vouches for them, and gives them meanings without a new report version.
func (r *run) checkReportFormat(report *snp.Report) {
	var fault string
	switch signer := report.Signer(); {
	case report.Uint(snp.Algorithm) != snp.ECDSAP384:
		fault = fmt.Sprintf("signature algorithm %d", report.Uint(snp.Algorithm))
	case signer != snp.VCEK && signer != snp.VLEK:
		fault = "the signing key is " + signer
	case !cursor.All(report.Bytes(snp.Unsigned), 0):
		fault = "data in the unsigned bytes after the signature"
	}
	r.check(CheckReportFormat, fault == "", "ECDSA P-384 by a VCEK or VLEK, then zeros",
		cmp.Or(fault, fmt.Sprintf("version %d, by a %s", report.Uint(snp.Version), strings.ToUpper(report.Signer()))),
		"the report is unsigned, altered or damaged; get it again from the guest")
}

// checkEndorsement compares the certificate with the report. Without it, a key
// taken from old firmware could sign a report that claims new firmware.
func (r *run) checkEndorsement(report *snp.Report, leaf *snp.Leaf, product string) bool {
	const hint = "supply the certificate for this report's chip and reported TCB"
	actual, agrees := "certificate "+leaf.Product(), leaf.Product() == product
	if report.Uint(snp.Version) >= 3 {
		id := report.Bytes(snp.CPUID)
		actual += fmt.Sprintf(", CPUID family %#x model %#x", id[0], id[1])
		// A model newer than this code is taken on the root's word, within its family.
		agrees = agrees && cmp.Or(report.Product(), product) == product && id[0] == snp.Family(product)
	}
	ok := r.check(CheckCertProduct, agrees, product+", as the root is", actual, hint)

	reported := report.TCB(snp.ReportedTCB, leaf.Product())
	ok = r.check(CheckCertTCB, reported == leaf.TCB, TCB(reported).String(), TCB(leaf.TCB).String(), hint) && ok

	if id := report.Bytes(snp.ChipID); leaf.Kind == snp.VCEK {
		expected := Hex(id).String()
		if report.Masked() {
			expected = "any chip, as the host masks its id"
		} else if leaf.IsForChip(id) {
			expected = Hex(leaf.HWID).String()
		}
		ok = r.check(CheckCertChip, report.Masked() || leaf.IsForChip(id), expected, Hex(leaf.HWID).String(), hint) && ok
	}
	return ok
}

func (c *companions) leaves() (leaves []*snp.Leaf) {
	for _, cert := range c.certs {
		if leaf, err := snp.ParseLeaf(cert); err == nil {
			leaves = append(leaves, leaf)
		}
	}
	return leaves
}

// fits reports whether leaf says that it is the report's certificate.
func fits(report *snp.Report, leaf *snp.Leaf) bool {
	return leaf.Kind == report.Signer() && leaf.TCB == report.TCB(snp.ReportedTCB, leaf.Product()) &&
		(leaf.Kind == snp.VLEK || report.Masked() || leaf.IsForChip(report.Bytes(snp.ChipID)))
}

// An endorsement is a candidate for the report's certificate.
type endorsement struct {
	leaf  *snp.Leaf
	path  path
	signs bool
}

// findEndorsement returns the best certificate there is. That may be a wrong
// one, so that the checks can say how it is wrong. The absence is that of the certificate,
// or if there is one, that of its issuer's.
func (r *run) findEndorsement(report *snp.Report, anchors pki.Anchors) (endorsement, absence) {
	var noIssuer absence // of the last call of pathOf
	pathOf := func(leaf *snp.Leaf) path {
		noIssuer = absence{}
		// AMD may come to issue an intermediate that is not pinned here.
		if product := leaf.Product(); slices.Contains([]string{snp.Milan, snp.Genoa, snp.Turin}, product) {
			noIssuer = r.obtain(Request{Kind: KindAMDChain, Product: product, Signer: leaf.Kind}, func(with *companions) bool {
				return r.vendorPath(leaf.Certificate, with.certs, anchors) != nil
			})
		}
		return r.vendorPath(leaf.Certificate, r.with.certs, anchors)
	}
	sound := func(leaf *snp.Leaf) bool {
		if !fits(report, leaf) {
			return false
		}
		p := pathOf(leaf)
		return p != nil && r.expired(p) == ""
	}

	missing := absence{why: "none was supplied, and AMD serves none for a VLEK or a masked chip id"}
	if report.Signer() == snp.VCEK && !report.Masked() {
		req := Request{Kind: KindVCEK, Product: report.Layout(), HWID: slices.Clone(report.Bytes(snp.ChipID))}
		if req.TCB = TCB(report.TCB(snp.ReportedTCB, req.Product)); req.Product == snp.Turin {
			req.HWID = req.HWID[:8]
		}
		missing = r.obtain(req, func(with *companions) bool { return slices.ContainsFunc(with.leaves(), sound) })
	}

	var likely, others []*snp.Leaf
	for _, leaf := range r.with.leaves() {
		if sound(leaf) {
			likely = append(likely, leaf)
		} else {
			others = append(others, leaf)
		}
	}
	leaves := append(likely, others[:min(len(others), maxCarried)]...)
	i := slices.IndexFunc(leaves, func(l *snp.Leaf) bool { return report.SignedBy(l.Certificate) })
	if len(leaves) == 0 {
		return endorsement{}, missing
	}
	// A host may keep a certificate that has expired or is for its earlier firmware, and AMD's would have replaced it.
	if missing.outage != nil && (i < 0 && likely == nil || i >= 0 && r.now.After(leaves[i].NotAfter)) {
		missing.why = fmt.Sprintf("none that fits and is in date was supplied, and %v", missing.outage)
		return endorsement{}, missing
	}
	best := leaves[max(i, 0)]
	found := endorsement{best, pathOf(best), i >= 0}
	if slices.ContainsFunc(slices.Concat(anchors.Intermediates, r.with.certs), func(ca *x509.Certificate) bool { return pki.Names(ca, best.RawIssuer, nil) }) {
		return found, absence{}
	}
	return found, noIssuer
}

// snpClaims takes a nil leaf when there is none.
func snpClaims(shared *snp.Report, leaf *snp.Leaf) Claims {
	r := *shared // the claims get bytes of their own
	product, layout := r.Product(), r.Layout()
	if product == "" && leaf != nil {
		product, layout = leaf.Product(), leaf.Product()
	}
	firmware := func(f snp.Field) string {
		b := r.Bytes(f)
		return fmt.Sprintf("%d.%d.%d", b[2], b[1], b[0])
	}
	policy, info := Bits(r.Uint(snp.Policy)), Bits(r.Uint(snp.PlatformInfo))
	s := &SNPClaims{
		Policy: policy, SMTAllowed: policy.Has(16), MigrationAgent: policy.Has(18), SingleSocket: policy.Has(20),

		PlatformInfo: info, SMTEnabled: info.Has(0), TSMEEnabled: info.Has(1), ECCEnabled: info.Has(2),
		RAPLDisabled: info.Has(3), CiphertextHiding: info.Has(4), AliasCheckComplete: info.Has(5),

		VMPL: uint32(r.Uint(snp.VMPL)), GuestSVN: uint32(r.Uint(snp.GuestSVN)), SignerInfo: Bits(r.Uint(snp.SignerInfo)),
		FamilyID: r.Bytes(snp.FamilyID), ImageID: r.Bytes(snp.ImageID),
		IDKeyDigest: r.Bytes(snp.IDKeyDigest), AuthorKeyDigest: r.Bytes(snp.AuthorKeyDigest),
		ReportID: r.Bytes(snp.ReportID), ReportIDMA: r.Bytes(snp.ReportIDMA), ChipID: r.Bytes(snp.ChipID),

		ReportedTCB: TCB(r.TCB(snp.ReportedTCB, layout)), RawReportedTCB: r.Bytes(snp.ReportedTCB),
		CurrentTCB: TCB(r.TCB(snp.CurrentTCB, layout)), RawCurrentTCB: r.Bytes(snp.CurrentTCB),
		CommittedTCB: TCB(r.TCB(snp.CommittedTCB, layout)), RawCommittedTCB: r.Bytes(snp.CommittedTCB),
		LaunchTCB: TCB(r.TCB(snp.LaunchTCB, layout)), RawLaunchTCB: r.Bytes(snp.LaunchTCB),

		Firmware: firmware(snp.Firmware), CommittedFirmware: firmware(snp.CommittedFirmware),
	}
	version := int(r.Uint(snp.Version))
	if id := r.Bytes(snp.CPUID); version >= 3 {
		s.CPUID = &CPUID{id[0], id[1], id[2]}
	}
	if version >= 5 {
		s.LaunchMitVector, s.CurrentMitVector = new(Bits(r.Uint(snp.LaunchMitVector))), new(Bits(r.Uint(snp.CurrentMitVector)))
	}
	if leaf != nil {
		s.CertProductName, s.CertTCB, s.CertHWID, s.CertCSPID = leaf.ProductName, new(TCB(leaf.TCB)), slices.Clone(leaf.HWID), leaf.CSPID
	}
	return Claims{
		Product: product, Version: version, Signer: r.Signer(), Debug: policy.Has(snp.PolicyDebug), SNP: s,
		Measurement: r.Bytes(snp.Measurement), ReportData: r.Bytes(snp.ReportData), HostData: r.Bytes(snp.HostData),
	}
}
