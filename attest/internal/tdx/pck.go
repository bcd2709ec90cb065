package tdx

import (
	"crypto/x509"
	"encoding/asn1"
	"fmt"
	"slices"
)

// The common names that tell the roles of Intel's certificates apart.
const (
	NamePCK         = "Intel SGX PCK Certificate"
	NamePlatformCA  = "Intel SGX PCK Platform CA"
	NameProcessorCA = "Intel SGX PCK Processor CA"
	NameTCBSigning  = "Intel SGX TCB Signing"
)

// OID returns an identifier under Intel's arc for PCK certificates.
func OID(arcs ...int) asn1.ObjectIdentifier {
	return append(asn1.ObjectIdentifier{1, 2, 840, 113741, 1, 13, 1}, arcs...)
}

// A PCK is the certificate of a platform at one patch level.
type PCK struct {
	*x509.Certificate
	PPID, PCEID, FMSPC []byte
	Components         [16]int
	PCESVN             int
}

// A Member is one element of Intel's extension, or of the TCB inside it.
type Member struct {
	ID    asn1.ObjectIdentifier
	Value asn1.RawValue
}

func parsePCK(cert *x509.Certificate) (*PCK, error) {
	p := &PCK{Certificate: cert}
	var all, tcb []Member
	for _, e := range cert.Extensions {
		if e.Id.Equal(OID()) {
			if _, err := asn1.Unmarshal(e.Value, &all); err != nil {
				return nil, fmt.Errorf("PCK certificate: SGX extension: %w", err)
			}
		}
	}
	ok := member(all, &p.PPID, 1) && member(all, &tcb, 2) && member(all, &p.PCEID, 3) &&
		member(all, &p.FMSPC, 4) && len(p.FMSPC) == 6 && member(tcb, &p.PCESVN, 2, 17)
	for i := range p.Components {
		ok = ok && member(tcb, &p.Components[i], 2, i+1)
	}
	if !ok {
		return nil, fmt.Errorf("PCK certificate: SGX extension %s is missing or incomplete", OID())
	}
	return p, nil
}

func member[T int | []byte | []Member](members []Member, into *T, arcs ...int) bool {
	oid := OID(arcs...)
	i := slices.IndexFunc(members, func(m Member) bool { return m.ID.Equal(oid) })
	if i < 0 {
		return false
	}
	_, err := asn1.Unmarshal(members[i].Value.FullBytes, into)
	return err == nil
}

// Product names the processor by the CPUID family and model inside the FMSPC.
func (p *PCK) Product() string {
	switch uint16(p.FMSPC[1])<<8 | uint16(p.FMSPC[2]) {
	case 0x806f:
		return "Sapphire Rapids"
	case 0xc06f:
		return "Emerald Rapids"
	case 0xa06d, 0xa06e:
		return "Granite Rapids"
	case 0xa06f:
		return "Sierra Forest"
	}
	return ""
}
