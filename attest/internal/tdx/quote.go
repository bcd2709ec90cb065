// Package tdx reads Intel TDX quotes, PCK certificates and the TCB documents of
// Intel's Provisioning Certification Service, and applies Intel's rules for
// matching TCB levels.
package tdx

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/sha256"
	"crypto/x509"
	"encoding/binary"
	"encoding/pem"
	"errors"
	"fmt"
	"math/big"

	"github.com/cloister/cloister/attest/internal/cursor"
)

// Constants of the quote format.
const (
	KeyP256       = 2
	TEEType       = 0x81
	BodyTDX10     = 2
	BodyTDX15     = 3
	BodyTDX15Ex   = 4
	DataPCKChain  = 5
	DataQEReport  = 6
	QEReportSize  = 384
	IntelVendorID = "\x93\x9a\x72\x33\xf7\x9c\x4c\xa9\x94\x0a\x0d\xb3\x95\x7f\x06\x07"
)

var bodySizes = map[uint16]uint32{BodyTDX10: 584, BodyTDX15: 648, BodyTDX15Ex: 885}

// SimulatedUserData is the header's user data in a simulated quote. The mark is
// signed, so it cannot be added or removed.
const SimulatedUserData = "CLOISTER-SIMULATED\x00\x00"

// A Quote is a version 4 or 5 quote.
type Quote struct {
	Raw    []byte // the whole quote, without padding
	Signed []byte // header and body

	Version, BodyType  uint16
	VendorID, UserData []byte
	Body

	Signature, AttestationKey []byte
	QE                        QEReport
	QESignature, QEAuthData   []byte
	PCK                       *PCK
	CA, Root                  *x509.Certificate
}

// Body is the TD report in a quote.
type Body struct {
	TEETCBSVN, MRSeam, MRSignerSeam, SeamAttributes []byte
	TDAttributes, XFAM                              []byte
	MRTD, MRConfigID, MROwner, MROwnerConfig        []byte
	RTMRs                                           [4][]byte
	ReportData                                      []byte
	TEETCBSVN2, MRServiceTD                         []byte // from BodyTDX15
	VMID, TDID, DevInfo, ServiceTDExt               []byte // from BodyTDX15Ex
}

// A Field is one member of a Body and its length.
type Field struct {
	Value *[]byte
	Size  uint32
}

// Fields lists the members of b in the order in which a quote holds them.
func (b *Body) Fields(bodyType uint16) []Field {
	fields := []Field{
		{&b.TEETCBSVN, 16}, {&b.MRSeam, 48}, {&b.MRSignerSeam, 48}, {&b.SeamAttributes, 8},
		{&b.TDAttributes, 8}, {&b.XFAM, 8},
		{&b.MRTD, 48}, {&b.MRConfigID, 48}, {&b.MROwner, 48}, {&b.MROwnerConfig, 48},
		{&b.RTMRs[0], 48}, {&b.RTMRs[1], 48}, {&b.RTMRs[2], 48}, {&b.RTMRs[3], 48},
		{&b.ReportData, 64},
	}
	if bodyType >= BodyTDX15 {
		fields = append(fields, Field{&b.TEETCBSVN2, 16}, Field{&b.MRServiceTD, 48})
	}
	if bodyType >= BodyTDX15Ex {
		fields = append(fields, Field{&b.VMID, 1}, Field{&b.TDID, 32}, Field{&b.DevInfo, 48}, Field{&b.ServiceTDExt, 156})
	}
	return fields
}

// A QEReport is the SGX report of the quoting enclave, QEReportSize bytes long.
type QEReport []byte

// MiscSelect is the MISCSELECT field.
func (r QEReport) MiscSelect() []byte { return r[16:20] }

// Attributes is the ATTRIBUTES field.
func (r QEReport) Attributes() []byte { return r[48:64] }

// MRSigner is the digest of the key that signed the enclave.
func (r QEReport) MRSigner() []byte { return r[128:160] }

// Versions is the ISVPRODID and ISVSVN fields.
func (r QEReport) Versions() []byte { return r[256:260] }

// ProductID is the ISVPRODID field.
func (r QEReport) ProductID() int { return int(binary.LittleEndian.Uint16(r.Versions())) }

// SVN is the ISVSVN field.
func (r QEReport) SVN() int { return int(binary.LittleEndian.Uint16(r.Versions()[2:])) }

// ReportData is what the enclave vouches for.
func (r QEReport) ReportData() []byte { return r[320:384] }

// Parse reads the quote at the start of b, without copying. If b does not look
// like a quote at all, both the quote and the error are nil.
func Parse(b []byte) (*Quote, error) {
	c := cursor.Little(b)
	q := &Quote{Version: c.U16()}
	keyType, tee := c.U16(), c.U32()
	c.Bytes(4)
	q.VendorID, q.UserData = c.Bytes(16), c.Bytes(20)
	known := q.Version == 4 || q.Version == 5
	ours := known && keyType == KeyP256 && tee == TEEType
	switch {
	case !ours && string(q.VendorID) != IntelVendorID:
		return nil, nil
	case tee != TEEType:
		return nil, fmt.Errorf("quote is for TEE type %#x, not TDX; SGX quotes are not supported", tee)
	case !known:
		return nil, fmt.Errorf("TDX quote version %d is not supported, only 4 and 5", q.Version)
	case keyType != KeyP256:
		return nil, fmt.Errorf("TDX attestation key type %d is not supported, only ECDSA P-256", keyType)
	}

	if q.Version == 5 {
		q.BodyType = c.U16()
		size := c.U32()
		if want, ok := bodySizes[q.BodyType]; (!ok || size != want) && !c.Short() {
			return nil, fmt.Errorf("TDX quote body of type %d and %d bytes is not supported, only types 2 to 4", q.BodyType, size)
		}
	}
	for _, f := range q.Fields(q.BodyType) {
		*f.Value = c.Bytes(f.Size)
	}
	q.Signed = b[:len(b)-len(c.Rest())]
	signatureData := c.Bytes32()
	if c.Short() {
		return nil, fmt.Errorf("truncated TDX quote: it declares more than its %d bytes", len(b))
	}
	q.Raw = b[:len(b)-len(c.Rest())]
	if err := q.parseSignatureData(signatureData); err != nil {
		return nil, fmt.Errorf("malformed TDX quote: %w", err)
	}
	return q, nil
}

func (q *Quote) parseSignatureData(b []byte) error {
	c := cursor.Little(b)
	q.Signature, q.AttestationKey = c.Bytes(64), c.Bytes(64)
	outerType, outer := c.U16(), c.Bytes32()
	if !c.Done() {
		return errors.New("the lengths in its signature data do not add up")
	}
	if outerType != DataQEReport {
		return fmt.Errorf("certification data of type %d, not 6", outerType)
	}
	c = cursor.Little(outer)
	q.QE, q.QESignature, q.QEAuthData = c.Bytes(QEReportSize), c.Bytes(64), c.Bytes16()
	innerType, chain := c.U16(), c.Bytes32()
	if !c.Done() {
		return errors.New("the lengths in its certification data do not add up")
	}
	if innerType != DataPCKChain {
		return fmt.Errorf("it holds data of type %d in place of the PCK certificate chain; the host needs its PCK certificate", innerType)
	}

	// A host joins the certificates itself, and some put no line end between.
	chain = bytes.ReplaceAll(chain, []byte("----------BEGIN"), []byte("-----\n-----BEGIN"))
	var certs [3]*x509.Certificate
	var err error
	for i := range certs {
		var block *pem.Block
		if block, chain = pem.Decode(bytes.TrimRight(chain, "\x00")); block == nil {
			return fmt.Errorf("the PCK chain has %d readable certificates, not 3", i)
		}
		if certs[i], err = x509.ParseCertificate(block.Bytes); err != nil {
			return fmt.Errorf("certificate %d of the PCK chain: %w", i+1, err)
		}
	}
	if len(bytes.TrimSpace(chain)) > 0 {
		return errors.New("other data follows the PCK chain")
	}
	q.CA, q.Root = certs[1], certs[2]
	q.PCK, err = parsePCK(certs[0])
	return err
}

// SignatureOK reports whether the attestation key signed the header and body.
func (q *Quote) SignatureOK() bool {
	key, err := ecdsa.ParseUncompressedPublicKey(elliptic.P256(), append([]byte{4}, q.AttestationKey...))
	return err == nil && verify(key, q.Signed, q.Signature)
}

// KeyBinding is the report data by which a quoting enclave vouches for a key.
func KeyBinding(attestationKey, authData []byte) []byte {
	digest := sha256.Sum256(append(bytes.Clone(attestationKey), authData...))
	return append(digest[:], make([]byte, 32)...)
}

// SignedBy reports whether signature, r then s, is that of cert's key on message.
func SignedBy(cert *x509.Certificate, message, signature []byte) bool {
	key, ok := cert.PublicKey.(*ecdsa.PublicKey)
	return ok && key.Curve == elliptic.P256() && verify(key, message, signature)
}

func verify(key *ecdsa.PublicKey, message, signature []byte) bool {
	digest := sha256.Sum256(message)
	return len(signature) == 64 &&
		ecdsa.Verify(key, digest[:], new(big.Int).SetBytes(signature[:32]), new(big.Int).SetBytes(signature[32:]))
}
