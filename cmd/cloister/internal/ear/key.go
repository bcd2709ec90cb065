package ear

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/rsa"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"

	"github.com/go-jose/go-jose/v4"

	"github.com/cloister/cloister/attest/shared/smallfile"
)

// A Signer holds the key with which a verifier signs its results.
type Signer struct{ jose jose.Signer }

// NewSigner reads an unencrypted private key in PEM or as a JWK.
func NewSigner(data []byte) (*Signer, error) {
	key, err := parseKey(bytes.TrimSpace(smallfile.Text(data)))
	if err != nil {
		return nil, err
	}
	algorithm, err := algorithmFor(key)
	if err != nil {
		return nil, err
	}
	if key.KeyID == "" {
		thumbprint, err := key.Thumbprint(crypto.SHA256)
		if err != nil {
			return nil, err
		}
		key.KeyID = base64.RawURLEncoding.EncodeToString(thumbprint)
	}
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: algorithm, Key: key}, new(jose.SignerOptions).WithType("JWT"))
	if err != nil {
		return nil, err
	}
	return &Signer{signer}, nil
}

var errNoKey = errors.New("not an unencrypted private key in PEM or as a JWK")

func parseKey(data []byte) (key jose.JSONWebKey, err error) {
	if bytes.HasPrefix(data, []byte("{")) {
		// The library's error is left out, as it might quote the key.
		if key.UnmarshalJSON(data) != nil {
			return key, errNoKey
		}
		return key, nil
	}
	for block, rest := pem.Decode(data); block != nil; block, rest = pem.Decode(rest) {
		switch block.Type {
		case "PRIVATE KEY":
			key.Key, err = x509.ParsePKCS8PrivateKey(block.Bytes)
		case "EC PRIVATE KEY":
			key.Key, err = x509.ParseECPrivateKey(block.Bytes)
		case "RSA PRIVATE KEY":
			key.Key, err = x509.ParsePKCS1PrivateKey(block.Bytes)
		default:
			continue
		}
		if err != nil {
			return key, fmt.Errorf("%w: %w", errNoKey, err)
		}
		return key, nil
	}
	return key, errNoKey
}

func algorithmFor(jwk jose.JSONWebKey) (jose.SignatureAlgorithm, error) {
	switch key := jwk.Key.(type) {
	case ed25519.PrivateKey:
		return jose.EdDSA, nil
	case *ecdsa.PrivateKey:
		if algorithm, ok := map[int]jose.SignatureAlgorithm{256: jose.ES256, 384: jose.ES384, 521: jose.ES512}[key.Params().BitSize]; ok {
			return algorithm, nil
		}
	case *rsa.PrivateKey:
		if key.N.BitLen() >= 2048 {
			return jose.PS256, nil
		}
	}
	return "", errors.New("want a private key: ECDSA on P-256, P-384 or P-521, Ed25519, or RSA of at least 2048 bits")
}
