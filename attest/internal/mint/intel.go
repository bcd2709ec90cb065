package mint

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/cloister/cloister/attest/internal/pki"
	"github.com/cloister/cloister/attest/internal/tdx"
)

// Intel is a root, a PCK CA and the signer of TCB documents.
type Intel struct {
	Root, CA, TCBSigner *Signer
	label               string
}

const (
	rootCRLURL = "https://certificates.trustedservices.intel.com/IntelSGXRootCA.der"
	pckCRLURL  = "https://api.trustedservices.intel.com/sgx/certification/v4/pckcrl?ca=platform&encoding=der"
)

func (in *Intel) name(commonName string) pkix.Name {
	return vendorName("Intel Corporation", commonName, in.label)
}

func (in *Intel) leaf(commonName, crlURL string) *x509.Certificate {
	return &x509.Certificate{
		Subject: in.name(commonName), BasicConstraintsValid: true, CRLDistributionPoints: []string{crlURL},
		KeyUsage: x509.KeyUsageDigitalSignature | x509.KeyUsageContentCommitment,
	}
}

// IssueP256 is Issue with a new key.
func (s *Signer) IssueP256(template *x509.Certificate, valid Period) (*Signer, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	return s.Issue(template, key, valid)
}

// NewIntel makes a hierarchy whose PCK CA has the given common name.
func NewIntel(caName, label string, valid Period) (in *Intel, err error) {
	in = &Intel{label: label}
	if in.Root, err = in.Root.IssueP256(CA(in.name("Intel SGX Root CA"), rootCRLURL), valid); err != nil {
		return nil, err
	}
	if in.CA, err = in.Root.IssueP256(CA(in.name(caName), rootCRLURL), valid); err != nil {
		return nil, err
	}
	in.TCBSigner, err = in.Root.IssueP256(in.leaf(tdx.NameTCBSigning, rootCRLURL), valid)
	return in, err
}

// PCK makes a key, and certifies it with the fields of p other than Certificate.
func (in *Intel) PCK(p tdx.PCK, valid Period) (*Signer, error) {
	var failure error
	encoded := func(der []byte, err error) asn1.RawValue {
		failure = errors.Join(failure, err)
		return asn1.RawValue{FullBytes: der}
	}
	var tcb []tdx.Member
	var cpuSVN []byte
	for i, svn := range p.Components {
		tcb, cpuSVN = append(tcb, tdx.Member{ID: tdx.OID(2, i+1), Value: encoded(asn1.Marshal(svn))}), append(cpuSVN, byte(svn))
	}
	tcb = append(tcb,
		tdx.Member{ID: tdx.OID(2, 17), Value: encoded(asn1.Marshal(p.PCESVN))},
		tdx.Member{ID: tdx.OID(2, 18), Value: encoded(asn1.Marshal(cpuSVN))})
	extension := encoded(asn1.Marshal([]tdx.Member{
		{ID: tdx.OID(1), Value: encoded(asn1.Marshal(p.PPID))},
		{ID: tdx.OID(2), Value: encoded(asn1.Marshal(tcb))},
		{ID: tdx.OID(3), Value: encoded(asn1.Marshal(p.PCEID))},
		{ID: tdx.OID(4), Value: encoded(asn1.Marshal(p.FMSPC))},
		{ID: tdx.OID(5), Value: encoded(asn1.Marshal(asn1.Enumerated(1)))}, // a scalable platform
	}))
	if failure != nil {
		return nil, failure
	}
	template := in.leaf(tdx.NamePCK, pckCRLURL)
	template.ExtraExtensions = []pkix.Extension{{Id: tdx.OID(), Value: extension.FullBytes}}
	return in.CA.IssueP256(template, valid)
}

func signP256(key crypto.Signer, message []byte) ([]byte, error) {
	digest := sha256.Sum256(message)
	return signRaw(key, digest[:], 32)
}

// Document signs content as Intel's service serves it.
func (s *Signer) Document(kind string, content tdx.Content) ([]byte, error) {
	body, err := json.Marshal(content)
	if err != nil {
		return nil, err
	}
	signature, err := signP256(s.Key, body)
	return fmt.Appendf(nil, `{%q:%s,"signature":"%x"}`, kind, body, signature), err
}

// The versions of an up-to-date machine. One less is out of date.
const (
	PlatformSVN = 8
	ModuleSVN   = 6
	QESVN       = 6
)

// Advisory is what TCBInfo holds against an out-of-date platform.
const Advisory = "SIMULATED-SA-00001"

// Platform describes a Sapphire Rapids machine whose every component is at svn.
func Platform(svn int) tdx.PCK {
	p := tdx.PCK{PPID: make([]byte, 16), PCEID: []byte{0, 0}, FMSPC: []byte{0x00, 0x80, 0x6f, 0x05, 0, 0}, PCESVN: 13}
	for i := range 8 {
		p.Components[i] = svn
	}
	return p
}

// TCBInfo rates what Platform and NewQuote describe.
func TCBInfo(evaluation int, valid Period) tdx.Content {
	platformLevel := func(svn int, status string, advisories ...string) tdx.Level {
		p := Platform(svn)
		l := tdx.Level{Date: valid.From, Status: status, Advisories: advisories}
		l.TCB = tdx.LevelTCB{PCESVN: p.PCESVN, TDX: make([]tdx.Component, 16)}
		l.TCB.TDX[0].SVN, l.TCB.TDX[2].SVN = ModuleSVN-1, 2
		for _, c := range p.Components {
			l.TCB.SGX = append(l.TCB.SGX, tdx.Component{SVN: c})
		}
		return l
	}
	module := tdx.Module{MRSigner: make(tdx.Hex, 48), Attributes: make(tdx.Hex, 8), AttributesMask: slices.Repeat(tdx.Hex{0xff}, 8)}
	major1 := module
	major1.ID, major1.Levels = "TDX_01", svnLevels(ModuleSVN, valid)
	p := Platform(PlatformSVN)
	return tdx.Content{
		ID: "TDX", Version: 3, IssueDate: valid.From, NextUpdate: valid.Until, EvaluationNumber: evaluation,
		FMSPC: p.FMSPC, PCEID: p.PCEID, Module: &module, Modules: []tdx.Module{major1},
		Levels: []tdx.Level{platformLevel(PlatformSVN, "UpToDate"), platformLevel(PlatformSVN-1, "OutOfDate", Advisory)},
	}
}

// QEIdentity rates the quoting enclave of NewQuote.
func QEIdentity(evaluation int, valid Period) tdx.Content {
	return tdx.Content{
		ID: "TD_QE", Version: 2, IssueDate: valid.From, NextUpdate: valid.Until, EvaluationNumber: evaluation,
		Enclave: tdx.IntelQE(), Levels: svnLevels(QESVN, valid),
	}
}

func svnLevels(current int, valid Period) []tdx.Level {
	return []tdx.Level{
		{TCB: tdx.LevelTCB{SVN: current}, Date: valid.From, Status: "UpToDate"},
		{TCB: tdx.LevelTCB{SVN: current - 1}, Date: valid.From, Status: "OutOfDate"},
	}
}

// NewQuote returns an unsigned version 4 quote of a well-configured guest.
// Fields that are left short are padded with zeros.
func NewQuote() *tdx.Quote {
	q := &tdx.Quote{Version: 4, VendorID: []byte(tdx.IntelVendorID), QE: make(tdx.QEReport, tdx.QEReportSize), QEAuthData: make([]byte, 32)}
	q.TEETCBSVN = []byte{ModuleSVN, 1, 2}
	q.TDAttributes = []byte{0, 0, 0, 0x10} // SEPT_VE_DISABLE
	q.XFAM = []byte{0xe7, 0x02, 0x06}
	enclave := tdx.IntelQE()
	copy(q.QE.Attributes(), enclave.Attributes)
	copy(q.QE.MRSigner(), enclave.MRSigner)
	copy(q.QE.Versions(), []byte{byte(enclave.ProductID), 0, QESVN, 0})
	return q
}

// SignQuote signs q with a new attestation key, which pck certifies. issuers
// are the PCK's CA and root.
func SignQuote(q *tdx.Quote, pck *Signer, issuers ...*x509.Certificate) ([]byte, error) {
	le := binary.LittleEndian
	padded := func(b []byte, n uint32) []byte { return append(slices.Clone(b), make([]byte, n)...)[:n] }
	sized := func(parts ...[]byte) []byte {
		b := slices.Concat(parts...)
		return append(le.AppendUint32(nil, uint32(len(b))), b...)
	}
	u16 := func(n int) []byte { return le.AppendUint16(nil, uint16(n)) }

	var body []byte
	for _, f := range q.Fields(q.BodyType) {
		body = append(body, padded(*f.Value, f.Size)...)
	}
	if q.Version == 5 {
		body = append(u16(int(q.BodyType)), sized(body)...)
	}
	signed := slices.Concat(u16(int(q.Version)), u16(tdx.KeyP256), le.AppendUint32(nil, tdx.TEEType), make([]byte, 4),
		padded(q.VendorID, 16), padded(q.UserData, 20), body)

	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	point, err := key.PublicKey.Bytes()
	if err != nil {
		return nil, err
	}
	qe := slices.Clone(q.QE)
	copy(qe.ReportData(), tdx.KeyBinding(point[1:], q.QEAuthData))
	signature, err := signP256(key, signed)
	qeSignature, qeErr := signP256(pck.Key, qe)
	chain := pki.EncodePEM(append([]*x509.Certificate{pck.Cert}, issuers...)...)
	return append(signed, sized(signature, point[1:], u16(tdx.DataQEReport),
		sized(qe, qeSignature, u16(len(q.QEAuthData)), q.QEAuthData, u16(tdx.DataPCKChain), sized(chain, []byte{0})))...), errors.Join(err, qeErr)
}
