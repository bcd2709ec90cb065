package wire

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha512"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"math/big"

	"github.com/cloister/cloister/attest/manifest"
)

// TLSConfig is the configuration of both owner and agent. The handshake proves
// only that each side holds the key in its certificate. The caller must then
// decide whom it is talking to: the owner by evidence over BindChannel, the
// agent by the owner key in the manifest.
func TLSConfig(key ed25519.PrivateKey) (*tls.Config, error) {
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	return &tls.Config{
		Certificates:                []tls.Certificate{{Certificate: [][]byte{cert}, PrivateKey: key}},
		MinVersion:                  tls.VersionTLS13,
		CurvePreferences:            []tls.CurveID{tls.X25519MLKEM768},
		ClientAuth:                  tls.RequireAnyClientCert,
		InsecureSkipVerify:          true,
		SessionTicketsDisabled:      true,
		DynamicRecordSizingDisabled: true,
	}, nil
}

// Keys are the public keys that an agent makes when it boots.
type Keys struct {
	// Signing is the Ed25519 key that signs the Account.
	Signing manifest.Bytes32 `json:"signing"`
	// Encryption is the HPKE key to which secrets are released.
	Encryption []byte `json:"encryption"`
}

// BindChannel returns the report data that ties k to one TLS connection. A relay
// that terminates TLS has two connections, and so two different values.
func (k Keys) BindChannel(state tls.ConnectionState) ([64]byte, error) {
	exporter, err := state.ExportKeyingMaterial("EXPORTER-Channel-Binding", nil, 32) // RFC 9266
	if err != nil {
		return [64]byte{}, err
	}
	return sha512.Sum512(labelled("cloister channel v1", exporter, k.Signing[:], k.Encryption)), nil
}

// BindRelease returns the report data that ties k to one nonce of one broker.
func (k Keys) BindRelease(c Challenge) [64]byte {
	return sha512.Sum512(labelled("cloister challenge v1", c.Broker[:], c.Nonce[:], k.Signing[:], k.Encryption))
}

// labelled joins fields so that no other label or other fields give the same bytes.
func labelled(label string, fields ...[]byte) []byte {
	out := append([]byte(label), 0)
	for _, f := range fields {
		out = append(binary.BigEndian.AppendUint32(out, uint32(len(f))), f...)
	}
	return out
}
