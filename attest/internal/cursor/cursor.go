// Package cursor reads binary structures whose lengths cannot be trusted.
package cursor

import "encoding/binary"

// A Cursor reads from the front of a byte string. A read past the end returns
// zeros, or no bytes, and makes Short true, so a parser need only ask once.
type Cursor struct {
	rest  []byte
	order binary.ByteOrder
	short bool
}

// Little returns a Cursor that reads little-endian integers.
func Little(b []byte) *Cursor { return &Cursor{rest: b, order: binary.LittleEndian} }

// Big returns a Cursor that reads big-endian integers.
func Big(b []byte) *Cursor { return &Cursor{rest: b, order: binary.BigEndian} }

// Short reports whether any read ran past the end.
func (c *Cursor) Short() bool { return c.short }

// Done reports whether the reads took exactly the whole input.
func (c *Cursor) Done() bool { return !c.short && len(c.rest) == 0 }

// Rest returns what has not been read.
func (c *Cursor) Rest() []byte { return c.rest }

// Bytes reads n bytes, without copying.
func (c *Cursor) Bytes(n uint32) []byte {
	if uint64(n) > uint64(len(c.rest)) {
		c.rest, c.short = nil, true
		return nil
	}
	b := c.rest[:n:n]
	c.rest = c.rest[n:]
	return b
}

// Bytes16 reads a 16-bit length and that many bytes.
func (c *Cursor) Bytes16() []byte { return c.Bytes(uint32(c.U16())) }

// Bytes32 reads a 32-bit length and that many bytes.
func (c *Cursor) Bytes32() []byte { return c.Bytes(c.U32()) }

var zeros [8]byte

func (c *Cursor) fixed(n uint32) []byte {
	if b := c.Bytes(n); !c.short {
		return b
	}
	return zeros[:n]
}

// U8 reads one byte.
func (c *Cursor) U8() uint8 { return c.fixed(1)[0] }

// U16 reads a 16-bit integer.
func (c *Cursor) U16() uint16 { return c.order.Uint16(c.fixed(2)) }

// U32 reads a 32-bit integer.
func (c *Cursor) U32() uint32 { return c.order.Uint32(c.fixed(4)) }

// U64 reads a 64-bit integer.
func (c *Cursor) U64() uint64 { return c.order.Uint64(c.fixed(8)) }

// All reports whether b holds no byte other than fill.
func All(b []byte, fill byte) bool {
	for _, x := range b {
		if x != fill {
			return false
		}
	}
	return true
}
