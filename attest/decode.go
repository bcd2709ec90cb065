package attest

import (
	"bytes"
	"fmt"

	"github.com/cloister/cloister/attest/internal/cursor"
)

// Decode reads evidence as Cloister's agent sends it: an SEV-SNP report or a TDX quote in
// binary with its collateral behind it, or a TPM's quote in one JSON object. It removes no
// encoding, so use it for bytes from the network. [Parse] is for files that people saved.
func Decode(data []byte) (e *Evidence, err error) {
	if len(data) > MaxSize {
		return nil, errTooLarge
	}
	if data = bytes.Clone(data); bytes.HasPrefix(data, []byte("{")) {
		e, err = decodeTPM(data)
	} else {
		e, err = decodeBinary(data)
	}
	switch {
	case err != nil:
		return nil, err
	case e == nil:
		return nil, errNoEvidence
	case e.with.count() > maxCarried:
		return nil, errTooMany(maxCarried)
	}
	return e, nil
}

var (
	errTooLarge   = fmt.Errorf("input is larger than the limit of %d MiB", MaxSize>>20)
	errNoEvidence = fmt.Errorf("%w: no SEV-SNP report, TDX quote or TPM quote found", ErrUnrecognized)
)

func errTooMany(limit int) error {
	return fmt.Errorf("input holds too many certificates and other items; the limit is %d", limit)
}

// decodeBinary reads the part that b starts with, and what follows it. It returns nil if there is
// no part. The form that it sets describes only what follows.
func decodeBinary(b []byte) (*Evidence, error) {
	p, err := parsePart(b)
	if p == nil {
		return nil, err
	}
	e, rest := &Evidence{parts: []part{p}}, b[len(p.raw()):]
	if len(rest) == 0 {
		return e, nil
	} else if cursor.All(rest, 0) {
		e.form = "padded with zeros"
	} else if taken, err := e.with.takeTable(rest); taken || err != nil {
		e.form = "with a certificate table"
		return e, err
	} else if e.with.takePEM(bytes.TrimLeft(rest, "\x00\r\n")) {
		e.form = "with collateral"
	} else {
		e.form, e.ignored = fmt.Sprintf("followed by %d unsigned bytes, which are ignored", len(rest)), len(rest)
	}
	return e, nil
}

// decodeCollateral passes over files that hold none.
func decodeCollateral(files [][]byte) (companions, error) {
	var found companions
	for _, file := range files {
		if len(file) > MaxSize {
			return companions{}, errTooLarge
		}
		if file = bytes.Clone(file); !found.takePEM(bytes.TrimSpace(file)) {
			found.takeCollateral(file)
		}
		if found.count() > maxCarried {
			return companions{}, errTooMany(maxCarried)
		}
	}
	return found.collateral(), nil
}
