package attest

import (
	"cmp"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/internal/pki"
)

// A path is a chain of certificates, the leaf first and the root last.
type path []*x509.Certificate

func (p path) root() *x509.Certificate { return p[len(p)-1] }

func (p path) String() string {
	names := make([]string, len(p))
	for i, c := range p {
		names[i] = certName(c)
	}
	return strings.Join(names, " < ")
}

// certName is quoted, since whoever made the certificate chose it.
func certName(c *x509.Certificate) string {
	if c.Subject.CommonName == "" {
		return "the key's certificate"
	}
	return fmt.Sprintf("%.64q", c.Subject.CommonName)
}

// vendorPath finds leaf's path through one intermediate, as both AMD and Intel
// have it, and prefers one that is in date. It works from the root down, so it
// never computes with a key that an attacker chose.
func (r *run) vendorPath(leaf *x509.Certificate, candidates []*x509.Certificate, a pki.Anchors) (found path) {
	for i, ca := range slices.Concat(a.Intermediates, candidates) {
		if !pki.Names(ca, leaf.RawIssuer, nil) {
			continue
		}
		pinned := i < len(a.Intermediates)
		for _, root := range a.Roots {
			if !ca.Equal(root) && pki.Names(root, ca.RawIssuer, nil) && (pinned || r.issued(ca, root)) && r.issued(leaf, ca) {
				if found = (path{leaf, ca, root}); r.expired(found) == "" {
					return found
				}
			}
		}
	}
	return found
}

// checkVendorPath records the chain check. p may be nil, and fault says what
// else is wrong with it.
func (r *run) checkVendorPath(p path, leaf *x509.Certificate, vendor, fault string) bool {
	expected, hint := "a chain to "+vendor+"'s pinned root", "the certificate is not "+vendor+"'s; do not trust this evidence"
	if r.Simulated {
		expected, hint = "a chain to this installation's simulator root", "simulated evidence verifies only with the root of the installation that made it"
	}
	switch {
	case p == nil:
		fault = fmt.Sprintf("%s, which names %.64q as its issuer, has none", certName(leaf), leaf.Issuer.CommonName)
	case fault == "":
		return r.check(CheckChain, true, expected, p.String(), "")
	}
	return r.check(CheckChain, false, expected, fault, hint)
}

// expired describes the first certificate that is not in date, or returns "".
func (r *run) expired(p path) string {
	for _, c := range p {
		if fault := r.outOfDate(c.NotBefore, c.NotAfter); fault != "" {
			return certName(c) + " " + fault
		}
	}
	return ""
}

func (r *run) checkValidity(p path) bool {
	fault := r.expired(p)
	first := slices.MinFunc(p, func(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) })
	return r.check(CheckCertValidity, fault == "", "every certificate valid at "+stamp(r.now),
		either(fault == "", "valid until "+stamp(first.NotAfter), fault), hintDates)
}

// checkSupplied refuses a certificate that poses as the root or as one of those
// it issued. No check relies on such a copy, but it shows tampering.
func (r *run) checkSupplied(root *x509.Certificate, issued ...*x509.Certificate) {
	known := append(slices.Clip(issued), root)
	actual := ""
	for _, k := range known {
		if r.with.hasDamaged(false, k) {
			actual = fmt.Sprintf("a certificate that names %s cannot be read", certName(k))
		}
	}
	for _, c := range r.with.certs {
		poses := slices.ContainsFunc(known, func(k *x509.Certificate) bool { return pki.Names(k, c.RawSubject, c.SubjectKeyId) })
		if poses && !slices.ContainsFunc(known, c.Equal) && !r.issued(c, root) {
			actual = fmt.Sprintf("a copy of %s is not signed by %s", certName(c), certName(root))
		}
	}
	r.check(CheckSuppliedCerts, actual == "", "no forged or damaged copy of an issuer's certificate", either(actual == "", "none", actual),
		"the certificate was altered or damaged; get it again, or leave it out")
}

// A crlNeed asks for issuer's revocation list, to look subjects up in it.
type crlNeed struct {
	issuer   *x509.Certificate
	subjects []*x509.Certificate
	request  Request
	file     string
}

// crls sorts the lists that name issuer: the newest that is authentic and in
// date, all that are authentic, and what is wrong with any other.
func (r *run) crls(with *companions, issuer *x509.Certificate) (current *x509.RevocationList, authentic []*x509.RevocationList, fault string) {
	if with.hasDamaged(true, issuer) {
		fault = "cannot be read"
	}
	for _, crl := range with.crls {
		if !pki.Names(issuer, crl.RawIssuer, crl.AuthorityKeyId) {
			continue
		}
		if !r.verifier.memo.IssuedCRL(crl, issuer) {
			fault = "is not a complete list signed by it"
			continue
		}
		authentic = append(authentic, crl)
		if dates := r.outOfDate(crl.ThisUpdate, crl.NextUpdate); dates != "" {
			fault = dates
		} else if current == nil || crl.ThisUpdate.After(current.ThisUpdate) {
			current = crl
		}
	}
	return current, authentic, fault
}

func (r *run) obtainCRL(n crlNeed) absence {
	return r.obtain(n.request, func(with *companions) bool {
		// A cached list that has expired still shows what it revoked.
		current, authentic, _ := r.crls(with, n.issuer)
		return current != nil || slices.ContainsFunc(n.subjects, func(c *x509.Certificate) bool {
			crl, _ := listed(authentic, c)
			return crl != nil
		})
	})
}

// checkRevocation records the three checks on revocation lists, and returns
// false if a certificate is revoked. Any authentic list can show that, even one
// that is out of date; only a current one can show the opposite.
func (r *run) checkRevocation(needs ...crlNeed) bool {
	var issuers, absent, faults, valid, revoked, clear, outdated []string
	var absentOutage, outdatedOutage *Outage
	for _, n := range needs {
		name := certName(n.issuer)
		issuers = append(issuers, name)
		missing := r.obtainCRL(n)
		current, authentic, fault := r.crls(&r.with, n.issuer)
		switch {
		case current != nil:
			valid = append(valid, fmt.Sprintf("that of %s is valid until %s", name, stamp(current.NextUpdate)))
			r.used(n.file+".der", current.Raw)
		case fault != "" && missing.outage != nil:
			// The vendor's list would have taken its place. Unlike an absence, no policy waives this.
			outdated = append(outdated, fmt.Sprintf("the list of %s %s, and %v", name, fault, missing.outage))
			outdatedOutage = missing.outage
		case fault != "":
			faults = append(faults, fmt.Sprintf("the list of %s %s", name, fault))
		default:
			absent = append(absent, fmt.Sprintf("for %s %s", name, missing.why))
			absentOutage = cmp.Or(absentOutage, missing.outage)
		}
		for _, c := range n.subjects {
			if crl, entry := listed(authentic, c); crl != nil {
				revoked = append(revoked, fmt.Sprintf("%s, serial %#x, was revoked at %s", certName(c), c.SerialNumber, stamp(entry.RevocationTime)))
				if crl != current {
					r.used(fmt.Sprintf("%s_%d.der", n.file, len(revoked)), crl.Raw)
				}
			} else if current != nil && !slices.Contains(clear, certName(c)) {
				clear = append(clear, certName(c))
			}
		}
	}

	if expected := "a revocation list from " + strings.Join(issuers, " and "); absent != nil {
		r.lacks(CheckCRLPresent, expected, strings.Join(absent, "; "), hintFetch+"; a policy may waive this check", absentOutage)
	} else {
		r.check(CheckCRLPresent, true, expected, "present", "")
	}
	if expected := "signed by its issuer and current at " + stamp(r.now); faults == nil && outdated != nil {
		r.lacks(CheckCRLValid, expected, strings.Join(outdated, "; "), hintDates, outdatedOutage)
	} else if faults != nil || valid != nil {
		r.check(CheckCRLValid, faults == nil, expected,
			either(faults == nil, strings.Join(valid, "; "), strings.Join(faults, "; ")), hintDates)
	}
	if revoked != nil || clear != nil {
		r.check(CheckNotRevoked, revoked == nil, "no certificate revoked",
			either(revoked == nil, "not listed: "+strings.Join(clear, ", "), strings.Join(revoked, "; ")),
			"the issuer has withdrawn this key; do not trust this evidence")
	}
	return revoked == nil
}

func listed(crls []*x509.RevocationList, c *x509.Certificate) (*x509.RevocationList, *x509.RevocationListEntry) {
	for _, crl := range crls {
		for i := range crl.RevokedCertificateEntries {
			if entry := &crl.RevokedCertificateEntries[i]; entry.SerialNumber.Cmp(c.SerialNumber) == 0 {
				return crl, entry
			}
		}
	}
	return nil, nil
}
