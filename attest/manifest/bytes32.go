package manifest

import (
	"encoding/hex"
	"fmt"
)

// Bytes32 is a digest, key or nonce. Its text form is lower-case hex.
type Bytes32 [32]byte

func (b Bytes32) String() string { return hex.EncodeToString(b[:]) }

// MarshalText implements encoding.TextMarshaler.
func (b Bytes32) MarshalText() ([]byte, error) { return hex.AppendEncode(nil, b[:]), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (b *Bytes32) UnmarshalText(text []byte) error {
	if len(text) != 2*len(b) {
		return fmt.Errorf("want %d hex digits, got %d", 2*len(b), len(text))
	}
	_, err := hex.Decode(b[:], text)
	return err
}
