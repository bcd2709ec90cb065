package tpm

import (
	"cmp"
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rsa"
	"math/big"

	"github.com/cloister/cloister/attest/internal/cursor"
	"github.com/cloister/cloister/attest/internal/eventlog"
)

// Algorithm ids.
const (
	algRSA    = 0x01
	algNull   = 0x10
	algRSASSA = 0x14
	algRSAPSS = 0x16
	algECDSA  = 0x18
	algECC    = 0x23
)

// Bits of TPMA_OBJECT.
const (
	fixedTPM   = 1 << 1
	restricted = 1 << 16
	sign       = 1 << 18
)

// A Signature is a TPMT_SIGNATURE.
type Signature struct {
	Raw    []byte
	Hash   crypto.Hash
	scheme uint16
	r, s   []byte // an RSA signature is r alone
}

// ParseSignature returns nil if b is not an RSA or ECDSA signature.
func ParseSignature(b []byte) *Signature {
	c := cursor.Big(b)
	s := &Signature{Raw: b, scheme: c.U16(), Hash: eventlog.Hash(c.U16()), r: c.Bytes16()}
	switch s.scheme {
	case algECDSA:
		s.s = c.Bytes16()
	case algRSASSA, algRSAPSS:
	default:
		return nil
	}
	if !c.Done() || s.Hash == 0 {
		return nil
	}
	return s
}

// Verify reports whether s is key's signature on message. RSA keys must have
// 2048 to 4096 bits.
func (s *Signature) Verify(key crypto.PublicKey, message []byte) bool {
	h := s.Hash.New()
	h.Write(message)
	digest := h.Sum(nil)
	switch key := key.(type) {
	case *rsa.PublicKey:
		if bits := key.N.BitLen(); bits < 2048 || bits > 4096 {
			return false
		}
		return s.scheme == algRSASSA && rsa.VerifyPKCS1v15(key, s.Hash, digest, s.r) == nil ||
			s.scheme == algRSAPSS && rsa.VerifyPSS(key, s.Hash, digest, s.r, nil) == nil
	case *ecdsa.PublicKey:
		return s.scheme == algECDSA && ecdsa.Verify(key, digest, new(big.Int).SetBytes(s.r), new(big.Int).SetBytes(s.s))
	}
	return false
}

// A Public is the TPMT_PUBLIC of a signing key.
type Public struct {
	Raw        []byte
	Key        crypto.PublicKey
	Attributes uint32
}

// IsAK reports whether the key signs only what the TPM made, and cannot leave it.
func (p *Public) IsAK() bool { return p.Attributes&(fixedTPM|restricted) == fixedTPM|restricted }

// ParsePublic returns nil if b is not the public area of a signing key.
func ParsePublic(b []byte) *Public {
	c := cursor.Big(unsize(b))
	kind, nameHash := c.U16(), eventlog.Hash(c.U16())
	p := &Public{Raw: b, Attributes: c.U32()}
	c.Bytes16() // the policy
	if symmetric := c.U16(); symmetric != algNull || nameHash == 0 || p.Attributes&sign == 0 {
		return nil
	}
	skipScheme := func() {
		if c.U16() != algNull {
			c.U16()
		}
	}
	skipScheme()
	switch kind {
	case algRSA:
		c.U16() // the size
		p.Key = &rsa.PublicKey{E: int(cmp.Or(c.U32(), 65537)), N: new(big.Int).SetBytes(c.Bytes16())}
	case algECC:
		curve := map[uint16]elliptic.Curve{3: elliptic.P256(), 4: elliptic.P384(), 5: elliptic.P521()}[c.U16()]
		skipScheme() // of key derivation
		p.Key = point(curve, c.Bytes16(), c.Bytes16())
	}
	if !c.Done() || p.Key == nil {
		return nil
	}
	return p
}

func point(curve elliptic.Curve, x, y []byte) crypto.PublicKey {
	if curve == nil {
		return nil
	}
	n := (curve.Params().BitSize + 7) / 8
	if len(x) > n || len(y) > n {
		return nil
	}
	b := make([]byte, 1+2*n)
	b[0] = 4
	copy(b[1+n-len(x):], x)
	copy(b[1+2*n-len(y):], y)
	key, err := ecdsa.ParseUncompressedPublicKey(curve, b)
	if err != nil {
		return nil
	}
	return key
}
