package tpm

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"

	"github.com/cloister/cloister/attest/internal/cursor"
	"github.com/cloister/cloister/attest/internal/eventlog"
	"github.com/cloister/cloister/attest/internal/unwrap"
)

// PCR values are only hints, which count once they give a quote's digest. So
// the readers here are lenient, and take a value's bank from its length.

func put(values eventlog.Values, index int, value []byte) {
	if bank := hashOfSize(len(value)); bank != 0 && index >= 0 && index < eventlog.Registers {
		values[eventlog.Register{Bank: bank, Index: index}] = value
	}
}

// putText takes a decimal index and a value in hex or base64.
func putText(values eventlog.Values, index, value string) {
	i, err := strconv.Atoi(strings.TrimSpace(index))
	if err != nil {
		return
	}
	value = strings.TrimPrefix(strings.TrimSpace(value), "0x")
	if b, err := hex.DecodeString(value); err == nil {
		put(values, i, b)
	} else if b, err := base64.StdEncoding.DecodeString(value); err == nil {
		put(values, i, b)
	}
}

// PCRsFromJSON reads an object from index to value. It may return none.
func PCRsFromJSON(members map[string]json.RawMessage) eventlog.Values {
	values := eventlog.Values{}
	for index, raw := range members {
		if len(index) <= 2 {
			putText(values, index, strings.Trim(string(raw), `"`))
		}
	}
	return values
}

// PCRsFromList reads a JSON array that starts at PCR 0. It may return none.
func PCRsFromList(raw json.RawMessage) eventlog.Values {
	var list []json.RawMessage
	if raw == nil || json.Unmarshal(raw, &list) != nil {
		return nil
	}
	values := eventlog.Values{}
	for i, element := range list[:min(len(list), eventlog.Registers)] {
		var value []byte
		if element[0] == '[' && json.Unmarshal(element, &value) == nil {
			put(values, i, value)
		} else {
			putText(values, strconv.Itoa(i), strings.Trim(string(element), `"`))
		}
	}
	return values
}

// PCRsFromText reads what tpm2_pcrread and tpm2_quote print. It may return none.
func PCRsFromText(text []byte) eventlog.Values {
	values := eventlog.Values{}
	for line := range bytes.Lines(text) {
		if index, value, ok := bytes.Cut(line, []byte(": 0x")); ok {
			putText(values, string(index), string(value))
		}
	}
	return values
}

// FormatPCRs writes the given registers as PCRsFromText reads them.
func FormatPCRs(registers []eventlog.Register, values eventlog.Values) []byte {
	var b []byte
	for _, r := range registers {
		b = fmt.Appendf(b, "%-2d: 0x%X\n", r.Index, values[r])
	}
	return b
}

// PCRsFromBinary reads the file of "tpm2_quote --pcr" and the PCRs message of
// go-tpm-tools. It may return none.
func PCRsFromBinary(b []byte) eventlog.Values {
	if values := fromTools(b); len(values) > 0 {
		return values
	}
	values := eventlog.Values{}
	fields := unwrap.Protobuf(b)
	if len(fields) < 2 || fields[0].Number != 1 || eventlog.Hash(uint16(fields[0].Int)) == 0 {
		return nil
	}
	for _, entry := range fields[1:] {
		var index uint64
		for _, f := range unwrap.Protobuf(entry.Bytes) {
			if f.Number == 1 {
				index = f.Int
			} else {
				put(values, int(min(index, eventlog.Registers)), f.Bytes)
			}
		}
	}
	return values
}

// fromTools reads C structures as tpm2-tools dumps them: a TPML_PCR_SELECTION
// with room for 16 banks, a count, and that many TPML_DIGESTs with room for 8.
func fromTools(b []byte) eventlog.Values {
	const headSize, listSize = 4 + 16*8 + 4, 4 + 8*66
	if len(b) < headSize || (len(b)-headSize)%listSize != 0 {
		return nil
	}
	c := cursor.Little(b)
	var registers []eventlog.Register
	banks := c.U32()
	for i := range uint32(16) {
		id, size, bitmap := c.U16(), c.U8(), c.Bytes(5)
		if i < banks && size <= 4 {
			registers = append(registers, selected(id, bitmap[:size])...)
		}
	}
	if lists := c.U32(); int(lists) != len(c.Rest())/listSize {
		return nil
	}
	values := eventlog.Values{}
	for len(c.Rest()) > 0 {
		count := c.U32()
		for i := range uint32(8) {
			size, digest := c.U16(), c.Bytes(64)
			if i < count && size <= 64 && len(registers) > 0 {
				put(values, registers[0].Index, digest[:size])
				registers = registers[1:]
			}
		}
	}
	return values
}
