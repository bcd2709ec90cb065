package audit

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"unicode/utf16"

	"github.com/cloister/cloister/attest/receipt"
)

// IsReceipt reports whether a file that starts with these bytes is meant as a
// receipt. Any one of several marks will do, so that an edited one is still known.
func IsReceipt(start []byte) bool {
	text, _ := plainText(start)
	// The last is how a statement starts, in base64.
	for _, mark := range []string{`"payloadType"`, "application/vnd.in-toto+json", `"eyJfdHlwZSI6`} {
		if bytes.Contains(text, []byte(mark)) {
			return true
		}
	}
	return false
}

// plainText undoes what Windows' editors and shell do to a text file.
func plainText(data []byte) ([]byte, error) {
	if len(data) > receipt.MaxSize {
		return nil, fmt.Errorf("it is larger than the limit of %d MiB", receipt.MaxSize>>20)
	}
	for _, order := range []binary.ByteOrder{binary.LittleEndian, binary.BigEndian} {
		if len(data) >= 2 && len(data)%2 == 0 && (order.Uint16(data) == 0xfeff || order.Uint16(data) == '{') {
			units := make([]uint16, len(data)/2)
			for i := range units {
				units[i] = order.Uint16(data[2*i:])
			}
			data = []byte(string(utf16.Decode(units)))
			break
		}
	}
	return bytes.TrimPrefix(data, []byte("\ufeff")), nil
}

// ReadDisclosure reads a disclosure file, or the account.json of sealed output.
func ReadDisclosure(name string) (*receipt.Disclosure, error) {
	data, err := readBounded(name)
	if err != nil {
		return nil, err
	}
	d := new(receipt.Disclosure)
	if data, err = plainText(data); err == nil {
		err = json.Unmarshal(data, d)
	}
	if err == nil && d.Version == 0 {
		err = errors.New("it has no version")
	}
	if err != nil {
		return nil, fmt.Errorf("%s is not a disclosure file: %w", name, err)
	} else if d.Version != receipt.DisclosureVersion {
		return nil, fmt.Errorf("%s has version %d, and this program reads version %d", name, d.Version, receipt.DisclosureVersion)
	}
	return d, nil
}

func readBounded(name string) ([]byte, error) {
	f, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	return io.ReadAll(io.LimitReader(f, receipt.MaxSize+1))
}
