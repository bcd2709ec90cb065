package mint

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha512"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"slices"

	"github.com/cloister/cloister/attest/internal/snp"
)

// AMD is a root and one intermediate: an ASK, or for VLEKs an ASVK.
type AMD struct {
	ARK, ASK *Signer
	Product  string
	label    string
}

func (a *AMD) name(commonName string) pkix.Name {
	name := vendorName("Advanced Micro Devices", commonName, a.label)
	name.OrganizationalUnit = []string{"Engineering"}
	return name
}

// NewAMD certifies two RSA keys as the hierarchy for one kind of key.
func NewAMD(product, kind, label string, ark, ask crypto.Signer, valid Period) (a *AMD, err error) {
	a = &AMD{Product: product, label: label}
	crlURL := func(kind string) string { return "https://kdsintf.amd.com/" + kind + "/v1/" + product + "/crl" }
	if a.ARK, err = a.ARK.Issue(CA(a.name("ARK-"+product), crlURL(snp.VCEK)), ark, valid); err != nil {
		return nil, err
	}
	a.ASK, err = a.ARK.Issue(CA(a.name(snp.IssuerName(kind, product)), crlURL(kind)), ask, valid)
	return a, err
}

// Leaf makes a key, and certifies it with the fields of l other than Certificate.
func (a *AMD) Leaf(l snp.Leaf, valid Period) (*Signer, error) {
	template := &x509.Certificate{Subject: a.name("SEV-VCEK")}
	add := func(value []byte, arcs ...int) {
		template.ExtraExtensions = append(template.ExtraExtensions, pkix.Extension{Id: snp.OID(arcs...), Value: value})
	}
	var failure error
	encoded := func(der []byte, err error) []byte {
		failure = errors.Join(failure, err)
		return der
	}
	add(encoded(asn1.Marshal(0)), 1)
	add(encoded(asn1.MarshalWithParams(l.ProductName, "ia5")), 2)
	levels := []uint8{1: l.TCB.Bootloader, 2: l.TCB.TEE, 3: l.TCB.SNP, 8: l.TCB.Microcode}
	if l.Product() == snp.Turin {
		levels = append(levels, l.TCB.FMC)
	}
	for i, level := range levels[1:] {
		add(encoded(asn1.Marshal(int(level))), 3, i+1)
	}
	if l.Kind == snp.VLEK {
		template.Subject = a.name("SEV-VLEK")
		add(encoded(asn1.MarshalWithParams(l.CSPID, "ia5")), 5)
	} else {
		add(l.HWID, 4)
	}
	key, err := ecdsa.GenerateKey(elliptic.P384(), rand.Reader)
	if err := errors.Join(failure, err); err != nil {
		return nil, err
	}
	// AMD's leaves have no authority key id, and go-sev-guest counts extensions.
	issuer := *a.ASK.Cert
	issuer.SubjectKeyId = nil
	return (&Signer{&issuer, a.ASK.Key}).Issue(template, key, valid)
}

// Report returns an unsigned version 3 report of a well-configured guest.
func Report(product string, chipID []byte, tcb snp.TCB) *snp.Report {
	r := new(snp.Report)
	r.SetUint(snp.Version, 3)
	r.SetUint(snp.Policy, 0x30000) // SMT allowed, and the bit that must be one
	r.SetUint(snp.Algorithm, snp.ECDSAP384)
	r.SetUint(snp.PlatformInfo, 0x25) // SMT, ECC, alias check complete
	copy(r.Bytes(snp.ReportIDMA), bytes.Repeat([]byte{0xff}, 32))
	copy(r.Bytes(snp.CPUID), map[string][]byte{snp.Milan: {0x19, 0x01, 1}, snp.Genoa: {0x19, 0x11, 1}, snp.Turin: {0x1a, 0x02, 1}}[product])
	copy(r.Bytes(snp.ChipID), chipID)
	for _, f := range []snp.Field{snp.CurrentTCB, snp.ReportedTCB, snp.CommittedTCB, snp.LaunchTCB} {
		r.SetTCB(f, product, tcb)
	}
	for _, f := range []snp.Field{snp.Firmware, snp.CommittedFirmware} {
		copy(r.Bytes(f), []byte{40, 55, 1})
	}
	return r
}

// SignReport fills in r's signature.
func SignReport(r *snp.Report, key crypto.Signer) error {
	digest := sha512.Sum384(r.Bytes(snp.Signed))
	signature, err := signRaw(key, digest[:], 72)
	if err != nil {
		return err
	}
	slices.Reverse(signature) // now s then r, each little-endian
	copy(r.Bytes(snp.SignatureS), signature[:72])
	copy(r.Bytes(snp.SignatureR), signature[72:])
	return nil
}

// signRaw returns r then s, each big-endian in size bytes.
func signRaw(key crypto.Signer, digest []byte, size int) ([]byte, error) {
	private, ok := key.(*ecdsa.PrivateKey)
	if !ok {
		return nil, errors.New("signing key is not ECDSA")
	}
	r, s, err := ecdsa.Sign(rand.Reader, private, digest)
	if err != nil {
		return nil, err
	}
	return append(r.FillBytes(make([]byte, size)), s.FillBytes(make([]byte, size))...), nil
}

// Table lays entries out as a certificate table.
func Table(entries ...snp.Entry) ([]byte, error) {
	var head, body []byte
	for _, e := range entries {
		var err error
		if head, err = hex.AppendDecode(head, []byte(e.GUID)); err != nil {
			return nil, err
		}
		head = binary.LittleEndian.AppendUint32(head, uint32((len(entries)+1)*snp.EntrySize+len(body)))
		head = binary.LittleEndian.AppendUint32(head, uint32(len(e.Data)))
		body = append(body, e.Data...)
	}
	return slices.Concat(head, make([]byte, snp.EntrySize), body), nil
}
