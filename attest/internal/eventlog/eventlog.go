// Package eventlog replays TCG PC Client event logs, in the crypto-agile format
// that a TDX guest's CCEL shares and in the older SHA-1 format. It follows the
// digests only: an event's type and data are not covered by any register.
package eventlog

import (
	"bytes"
	"crypto"
	_ "crypto/sha1" // the banks that Hash names
	_ "crypto/sha256"
	_ "crypto/sha512"
	"errors"
	"fmt"

	"github.com/cloister/cloister/attest/internal/cursor"
)

const (
	noAction      = 3          // EV_NO_ACTION, which extends nothing
	hcrtm         = 0x80000010 // EV_EFI_HCRTM_EVENT: hardware measured first, at locality 4
	specID        = "Spec ID Event03\x00"
	locality      = "StartupLocality\x00"
	algSHA1       = 0x04
	maxAlgorithms = 16
)

// Registers is the number of PCRs of a PC's TPM.
const Registers = 24

// Hash returns the hash with a TPM algorithm id, or zero.
func Hash(id uint16) crypto.Hash {
	switch id {
	case algSHA1:
		return crypto.SHA1
	case 0x0b:
		return crypto.SHA256
	case 0x0c:
		return crypto.SHA384
	case 0x0d:
		return crypto.SHA512
	}
	return 0
}

// A Register is one index in one bank.
type Register struct {
	Bank  crypto.Hash
	Index int
}

// Values holds the values of registers.
type Values map[Register][]byte

// A Log is a replayed event log.
type Log struct {
	Raw    []byte
	Events int
	// Values has the registers that the log extends.
	Values Values
	// Err says why a log that begins well cannot be replayed.
	Err error

	startupLocality byte
}

// Parse replays b. It returns nil if b is not an event log.
func Parse(b []byte) *Log {
	c := cursor.Little(b)
	index, kind := c.U32(), c.U32()
	c.Bytes(20)
	header := c.Bytes32()
	if c.Short() || index >= Registers {
		return nil
	}
	l := &Log{Raw: b, Values: Values{}}
	if kind == noAction && bytes.HasPrefix(header, []byte(specID)) {
		var sizes map[uint16]uint16
		if sizes, l.Err = digestSizes(header); l.Err == nil {
			l.Err = l.replay(c, sizes)
		}
		return l
	}
	// The older format has no magic number: it is a log if all of it reads as
	// one that measures firmware.
	if l.replay(cursor.Little(b), nil) != nil || l.Events < 2 || l.Values[Register{crypto.SHA1, 0}] == nil {
		return nil
	}
	return l
}

func digestSizes(header []byte) (map[uint16]uint16, error) {
	c := cursor.Little(header)
	c.Bytes(uint32(len(specID)) + 8)
	n := c.U32()
	sizes := map[uint16]uint16{}
	for range min(n, maxAlgorithms) {
		id, size := c.U16(), c.U16()
		if h := Hash(id); h != 0 && h.Size() != int(size) {
			return nil, fmt.Errorf("its header gives %s a size of %d", h, size)
		}
		sizes[id] = size
	}
	if c.Short() || n == 0 || n > maxAlgorithms {
		return nil, errors.New("its header is malformed")
	}
	return sizes, nil
}

// replay reads events up to the padding. With nil sizes they are SHA-1 events.
func (l *Log) replay(c *cursor.Cursor, sizes map[uint16]uint16) error {
	for !cursor.All(c.Rest(), 0xff) && !cursor.All(c.Rest(), 0) {
		l.Events++
		index, kind, count := c.U32(), c.U32(), uint32(1)
		if sizes != nil {
			if count = c.U32(); (count == 0 || count > uint32(len(sizes))) && !c.Short() {
				return fmt.Errorf("event %d has %d digests", l.Events, count)
			}
		} else if kind == 0 {
			// Reserved; and a run of zeros must not read as many events.
			return fmt.Errorf("event %d has no type", l.Events)
		}
		if kind != noAction && index >= Registers {
			return fmt.Errorf("event %d is for register %d", l.Events, index)
		}
		if kind == hcrtm && index == 0 {
			l.startupLocality = 4
		}
		for range count {
			id, size := uint16(algSHA1), uint16(20)
			if sizes != nil {
				id = c.U16()
				if size = sizes[id]; size == 0 && !c.Short() {
					return fmt.Errorf("event %d uses algorithm %#x, which the header does not list", l.Events, id)
				}
			}
			if digest := c.Bytes(uint32(size)); kind != noAction && Hash(id) != 0 {
				l.extend(Register{Hash(id), int(index)}, digest)
			}
		}
		data := c.Bytes32()
		if c.Short() {
			return fmt.Errorf("event %d is cut short", l.Events)
		}
		if at, ok := bytes.CutPrefix(data, []byte(locality)); ok && kind == noAction && index == 0 && len(at) == 1 {
			l.startupLocality = at[0]
		}
	}
	return nil
}

func (l *Log) extend(r Register, digest []byte) {
	old := l.Values[r]
	if old == nil {
		old = make([]byte, r.Bank.Size())
		if r.Index == 0 {
			old[len(old)-1] = l.startupLocality
		}
	}
	h := r.Bank.New()
	h.Write(old)
	h.Write(digest)
	l.Values[r] = h.Sum(nil)
}

// Value is r after the log: what the events give, or else its value at reset.
func (l *Log) Value(r Register) []byte {
	if v := l.Values[r]; v != nil {
		return v
	}
	if r.Index >= 17 && r.Index <= 22 { // these start as ones until a dynamic launch
		return bytes.Repeat([]byte{0xff}, r.Bank.Size())
	}
	return make([]byte, r.Bank.Size())
}
