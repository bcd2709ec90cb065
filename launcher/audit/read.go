package audit

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/cloister/cloister/attest/receipt"
	"github.com/cloister/cloister/attest/shared/smallfile"
)

// IsReceipt reports whether a file that starts with these bytes is meant as a
// receipt. Any one of several marks will do, so that an edited one is still known.
func IsReceipt(start []byte) bool {
	text := smallfile.Text(start)
	// The last is how a statement starts, in base64.
	for _, mark := range []string{`"payloadType"`, "application/vnd.in-toto+json", `"eyJfdHlwZSI6`} {
		if bytes.Contains(text, []byte(mark)) {
			return true
		}
	}
	return false
}

// ReadDisclosure reads a disclosure file, or the account.json of sealed output.
func ReadDisclosure(name string) (*receipt.Disclosure, error) {
	data, err := smallfile.ReadText(name, receipt.MaxSize)
	if err != nil {
		return nil, err
	}
	d := new(receipt.Disclosure)
	if err = json.Unmarshal(data, d); err == nil && d.Version == 0 {
		err = errors.New("it has no version")
	}
	if err != nil {
		return nil, fmt.Errorf("%s is not a disclosure file: %w", name, err)
	} else if d.Version != receipt.DisclosureVersion {
		return nil, fmt.Errorf("%s has version %d, and this program reads version %d", name, d.Version, receipt.DisclosureVersion)
	}
	return d, nil
}
