package unwrap

import "encoding/binary"

// A Field is one field of a protocol buffer.
type Field struct {
	Number uint64
	Int    uint64 // of a varint
	Bytes  []byte // of a length-delimited field
}

// Protobuf returns the fields of b, or nil unless all of b reads as a message.
func Protobuf(b []byte) []Field {
	const maxFields = 256
	var fields []Field
	for len(b) > 0 {
		tag, n := binary.Uvarint(b)
		if n <= 0 || tag>>3 == 0 || len(fields) == maxFields {
			return nil
		}
		b = b[n:]
		f, size := Field{Number: tag >> 3}, uint64(0)
		switch wire := tag & 7; wire {
		case 0, 2:
			if f.Int, n = binary.Uvarint(b); n <= 0 {
				return nil
			}
			if b = b[n:]; wire == 2 {
				f.Int, size = 0, f.Int
			}
		case 1:
			size = 8
		case 5:
			size = 4
		default:
			return nil
		}
		if size > uint64(len(b)) {
			return nil
		}
		f.Bytes, b = b[:size], b[size:]
		fields = append(fields, f)
	}
	return fields
}
