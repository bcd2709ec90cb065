// Package tpm reads the TPM 2.0 structures that make up a quote: TPMS_ATTEST,
// TPMT_SIGNATURE and TPMT_PUBLIC, and PCR values as common tools save them.
package tpm

import (
	"bytes"
	"crypto"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/cloister/cloister/attest/internal/cursor"
	"github.com/cloister/cloister/attest/internal/eventlog"
)

const (
	generated = "\xffTCG" // a restricted key signs this prefix only for the TPM itself
	typeQuote = 0x8018
	maxBanks  = 4
)

// ErrUnsupported marks an attestation that may be sound, but cannot be judged.
var ErrUnsupported = errors.New("not supported")

// A Quote is a TPMS_ATTEST of type TPM_ST_ATTEST_QUOTE.
type Quote struct {
	Raw                      []byte
	Nonce                    []byte
	Clock, FirmwareVersion   uint64
	ResetCount, RestartCount uint32
	// Selection lists the quoted registers in the order of the digest.
	Selection []eventlog.Register
	Digest    []byte
}

// unsize removes the length of a TPM2B structure, if b has one.
func unsize(b []byte) []byte {
	if len(b) > 2 && int(binary.BigEndian.Uint16(b)) == len(b)-2 {
		return b[2:]
	}
	return b
}

// ParseQuote reads b, without copying. If b does not look like a quote at all,
// both the quote and the error are nil.
func ParseQuote(b []byte) (*Quote, error) {
	q := &Quote{Raw: unsize(b)}
	c := cursor.Big(q.Raw)
	if string(c.Bytes(4)) != generated {
		return nil, nil
	}
	if kind := c.U16(); kind != typeQuote && !c.Short() {
		return nil, fmt.Errorf("TPM attestation of type %#x is %w, only a quote", kind, ErrUnsupported)
	}
	c.Bytes16() // the signer's qualified name
	q.Nonce, q.Clock, q.ResetCount, q.RestartCount = c.Bytes16(), c.U64(), c.U32(), c.U32()
	c.U8() // whether the clock is safe
	q.FirmwareVersion = c.U64()
	banks := c.U32()
	if banks > maxBanks {
		return nil, fmt.Errorf("malformed TPM quote: it selects %d banks", banks)
	}
	for range banks {
		id, bitmap := c.U16(), c.Bytes(uint32(c.U8()))
		registers := selected(id, bitmap)
		if len(registers) > 0 && eventlog.Hash(id) == 0 {
			return nil, fmt.Errorf("TPM quote over bank %#x is %w, only SHA-1 and SHA-2", id, ErrUnsupported)
		}
		q.Selection = append(q.Selection, registers...)
	}
	q.Digest = c.Bytes16()
	if !c.Done() {
		return nil, errors.New("malformed TPM quote: its lengths do not add up")
	}
	return q, nil
}

func selected(bank uint16, bitmap []byte) []eventlog.Register {
	var registers []eventlog.Register
	for i := range 8 * len(bitmap) {
		if bitmap[i/8]>>(i%8)&1 == 1 {
			registers = append(registers, eventlog.Register{Bank: eventlog.Hash(bank), Index: i})
		}
	}
	return registers
}

// Bank is the strongest bank that is quoted, or zero if none is.
func (q *Quote) Bank() crypto.Hash {
	var bank crypto.Hash
	for _, r := range q.Selection {
		bank = max(bank, r.Bank)
	}
	return bank
}

// Values returns the quoted registers by value, which may return nil for one it
// does not know, and whether they give the quote's digest. It returns no values
// unless all are known.
func (q *Quote) Values(value func(eventlog.Register) []byte) (eventlog.Values, bool) {
	algorithm := hashOfSize(len(q.Digest))
	if algorithm == 0 {
		return nil, false
	}
	values, h := eventlog.Values{}, algorithm.New()
	for _, r := range q.Selection {
		// The length matters: bytes could otherwise move between neighbours.
		if values[r] = value(r); len(values[r]) != r.Bank.Size() {
			return nil, false
		}
		h.Write(values[r])
	}
	return values, bytes.Equal(h.Sum(nil), q.Digest)
}

func hashOfSize(n int) crypto.Hash {
	for _, h := range []crypto.Hash{crypto.SHA1, crypto.SHA256, crypto.SHA384, crypto.SHA512} {
		if h.Size() == n {
			return h
		}
	}
	return 0
}
