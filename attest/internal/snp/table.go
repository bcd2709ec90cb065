package snp

import (
	"encoding/hex"
	"errors"
	"fmt"

	"github.com/cloister/cloister/attest/internal/cursor"
)

// The GUIDs of a certificate table, as the hex of their bytes.
const (
	GUIDVCEK = "63da758de6644564adc5f4b93be8accd"
	GUIDVLEK = "a8074bc2a25a483eaae639c045a0b8a1"
	GUIDASK  = "4ab7b379bbac4fe4a02f05aef327c782"
	GUIDARK  = "c0b406a4a803495297433fb6014cd0ae"
	GUIDCRL  = "92f81bc358114d3d97ffd19f88dc67ea"
)

// EntrySize is the length of a table's entry: a GUID, an offset and a length.
const EntrySize = 24

// An Entry is one certificate or revocation list of a table.
type Entry struct {
	GUID string
	Data []byte
}

func knownGUID(guid string) bool {
	return guid == GUIDVCEK || guid == GUIDVLEK || guid == GUIDASK || guid == GUIDARK || guid == GUIDCRL
}

// ParseTable returns the entries with known GUIDs of the table in b. Bytes that
// are not a table give neither entries nor an error.
func ParseTable(b []byte) ([]Entry, error) {
	const maxEntries = 32
	var entries []Entry
	var total uint64
	c := cursor.Little(b)
	for range maxEntries {
		id, offset, length := c.Bytes(16), uint64(c.U32()), uint64(c.U32())
		if c.Short() {
			break
		}
		if cursor.All(id, 0) {
			return entries, nil
		}
		guid := hex.EncodeToString(id)
		if !knownGUID(guid) || length == 0 {
			continue
		}
		if offset+length > uint64(len(b)) {
			return nil, fmt.Errorf("certificate table: entry %s ends at byte %d of %d", guid, offset+length, len(b))
		}
		if total += length; total > uint64(len(b)) {
			return nil, errors.New("certificate table: its entries overlap")
		}
		entries = append(entries, Entry{guid, b[offset : offset+length]})
	}
	if entries != nil {
		return nil, errors.New("certificate table: no closing entry")
	}
	return nil, nil
}
