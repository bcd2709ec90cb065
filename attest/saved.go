package attest

import (
	"bytes"
	"crypto"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/internal/snp"
	"github.com/cloister/cloister/attest/internal/tdx"
	"github.com/cloister/cloister/attest/internal/tpm"
	"github.com/cloister/cloister/attest/internal/unwrap"
)

// Parse reads an SEV-SNP report, a TDX quote or a TPM 2.0 quote as a person or a tool saved
// it, with any certificates, collateral and event log. The form is recognised by content: binary, hex,
// base64, PEM, JSON, gzip and more, in any nesting. For bytes from the network, use [Decode].
func Parse(data []byte) (*Evidence, error) {
	f := finder{limit: maxCarried}
	if err := f.search(data); err != nil {
		return nil, err
	}
	if f.malformed != nil {
		return nil, f.malformed
	}
	return f.choose()
}

// A finder collects what one input holds.
type finder struct {
	limit int
	// found has one part in each element.
	found []*Evidence
	with  companions
	// malformed is about something that is evidence, but cannot be read.
	malformed error
	// otherTPM is about a TPM structure of a kind that cannot be judged. Those
	// come beside quotes, so it counts only if there is nothing else.
	otherTPM error
	// hclTDX notes an Azure structure whose TD report only its own host can check.
	hclTDX bool
}

func (f *finder) search(data []byte) error {
	if len(data) > MaxSize {
		return errTooLarge
	}
	return unwrap.Walk(bytes.Clone(data), MaxSize, func(p unwrap.Part) (bool, error) {
		taken := f.take(p)
		if len(f.found)+f.with.count() > f.limit {
			return false, errTooMany(f.limit)
		}
		return taken, nil
	})
}

func (f *finder) take(p unwrap.Part) bool {
	// Else a receipt that was edited beyond recognition would pass as the evidence in it.
	if p.Members["predicateType"] != nil || p.Members["evidence"] != nil && p.Members["manifest"] != nil && p.Members["command"] != nil {
		f.malformed = errors.New("this is a receipt, or a part of one, in a form that cannot be verified; give the file as it was written")
		return true
	}
	if p.Members != nil {
		if report := snp.FromJSON(p.Members); report != nil {
			p = unwrap.Part{Data: report[:], Form: append(slices.Clip(p.Form), "JSON fields")}
		}
	}
	if !p.Text {
		taken, err := f.takeEvidence(p.Data, slices.Clip(p.Form))
		if errors.Is(err, tpm.ErrUnsupported) {
			f.otherTPM = err
		} else if f.malformed == nil {
			f.malformed = err
		}
		if taken || err != nil {
			return true
		}
	}
	return f.with.take(p)
}

func (f *finder) takeEvidence(b []byte, form []string) (bool, error) {
	// Azure's paravisor puts a header before the report, and claims after it.
	// AMD's firmware answers with a header as long: no error, and a report's size.
	const header, firmwareAnswer = 32, "\x00\x00\x00\x00\xa0\x04\x00\x00"
	switch {
	case len(b) <= header:
	case bytes.HasPrefix(b, []byte("HCLA")) && b[header] == tdx.TEEType:
		f.hclTDX = true
		return true, nil
	case bytes.HasPrefix(b, []byte("HCLA")):
		b, form = b[header:min(len(b), header+snp.Size)], append(form, "Azure HCL")
	case bytes.HasPrefix(b, []byte(firmwareAnswer)):
		b, form = b[header:], append(form, "firmware response")
	}

	e, err := decodeBinary(b)
	if e == nil {
		return false, err
	} else if e.with.count() > f.limit {
		return true, errTooMany(f.limit)
	}
	if len(form) == 0 {
		form = []string{"raw binary"}
	}
	if e.form != "" {
		form = append(form, e.form)
	}
	e.form = strings.Join(form, ", ")
	f.found, f.with = append(f.found, e), f.with.plus(e.with)
	return true, err
}

// choose picks the evidence to judge. A TPM quote beside hardware evidence counts only where the
// two are the parts of one platform's evidence. Of a TPM's quotes of several banks, SHA-256
// is the one that firmware logs most reliably.
func (f *finder) choose() (*Evidence, error) {
	var hardware, quotes []*Evidence
	with := companions{}.plus(f.with)
	for _, e := range f.found {
		if e.with = with; e.parts[0].format() == tpmFormat {
			quotes = append(quotes, e)
		} else {
			hardware = append(hardware, e)
		}
	}
	slices.SortStableFunc(quotes, func(a, b *Evidence) int { return bankRank(b.parts[0]) - bankRank(a.parts[0]) })
	switch {
	case len(hardware) > 0:
		first := hardware[0]
		if slices.ContainsFunc(hardware, func(e *Evidence) bool { return !bytes.Equal(e.Bytes(), first.Bytes()) }) {
			return nil, fmt.Errorf("input holds %d reports or quotes that differ; give one at a time", len(hardware))
		}
		if both := *first; len(quotes) > 0 {
			if both.parts = slices.Concat(first.parts, quotes[0].parts); both.Platform() != "" {
				return &both, nil
			}
		}
		return first, nil
	case f.hclTDX:
		return nil, errors.New("this Azure HCL structure holds a TD report, which only its own machine can check; give the TDX quote")
	case len(quotes) > 0:
		return quotes[0], nil
	case f.otherTPM != nil:
		return nil, f.otherTPM
	case f.with.count() > 0:
		return nil, fmt.Errorf("%w: this is a certificate, collateral or a log, not a report or quote", ErrUnrecognized)
	}
	return nil, errNoEvidence
}

func bankRank(p part) int {
	quote, _ := p.(tpmPart)
	return slices.Index([]crypto.Hash{crypto.SHA1, crypto.SHA512, crypto.SHA384, crypto.SHA256}, quote.Bank())
}
