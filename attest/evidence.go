package attest

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/internal/cursor"
	"github.com/cloister/cloister/attest/internal/snp"
	"github.com/cloister/cloister/attest/internal/tdx"
	"github.com/cloister/cloister/attest/internal/tpm"
	"github.com/cloister/cloister/attest/internal/unwrap"
)

// MaxSize is the largest input, in bytes, that Parse and Attach take.
const MaxSize = 4 << 20

// These bound the number of items in one input, and so the work that it can ask
// for. Evidence comes from a hostile party, and attachments from the reviewer.
const (
	maxCarried  = 64
	maxAttached = 1024
)

// ErrUnrecognized is wrapped by Parse when the input holds no evidence, and by
// Attach when it holds nothing of use.
var ErrUnrecognized = errors.New("unrecognized content")

// Evidence is a report or quote with whatever came with it. Once nothing more
// is being attached, it is safe for concurrent use.
type Evidence struct {
	// Exactly one of these is set.
	report *snp.Report
	quote  *tdx.Quote
	tpm    *tpm.Quote

	form    string
	ignored int
	with    companions
	// attached is the part of with that the caller supplied, and not the evidence's host.
	attached companions
}

// Parse reads an SEV-SNP report, a TDX quote or a TPM 2.0 quote, and any
// certificates, collateral and event log saved with it. The form is recognised
// by content: binary, hex, base64, PEM, JSON, gzip and more, in any nesting.
func Parse(data []byte) (*Evidence, error) {
	f := finder{limit: maxCarried}
	if err := f.search(data); err != nil {
		return nil, err
	}
	if f.malformed != nil {
		return nil, f.malformed
	}
	e, err := f.choose()
	if err != nil {
		return nil, err
	}
	e.with = e.with.plus(f.with)
	return e, nil
}

// Platform is the platform that the evidence claims to come from. A simulated
// one is declared inside the signed bytes.
func (e *Evidence) Platform() Platform {
	switch {
	case e.report != nil && bytes.HasPrefix(e.report.Bytes(snp.ChipID), []byte(snp.SimulatedChip)):
		return SimSNP
	case e.report != nil:
		return SNP
	case e.quote != nil && string(e.quote.UserData) == tdx.SimulatedUserData:
		return SimTDX
	case e.quote != nil:
		return TDX
	case e.tpm != nil:
		return TPM
	}
	return ""
}

// Claims returns what the evidence says, unverified.
func (e *Evidence) Claims() Claims {
	switch {
	case e.report != nil:
		leaves := e.with.leaves()
		if i := slices.IndexFunc(leaves, func(l *snp.Leaf) bool { return fits(e.report, l) }); i >= 0 {
			return snpClaims(e.report, leaves[i])
		}
		return snpClaims(e.report, nil)
	case e.quote != nil:
		return tdxClaims(e.quote)
	case e.tpm != nil:
		values, _ := e.with.quotedPCRs(e.tpm)
		return tpmClaims(e.tpm, values)
	}
	return Claims{}
}

// Bytes returns the bare report or quote, without wrapper or padding. ECDSA
// signatures are malleable, so its digest is no defence against replay.
func (e *Evidence) Bytes() []byte {
	switch {
	case e.report != nil:
		return bytes.Clone(e.report[:])
	case e.quote != nil:
		return bytes.Clone(e.quote.Raw)
	case e.tpm != nil:
		return bytes.Clone(e.tpm.Raw)
	}
	return nil
}

// Form describes how the evidence was saved, for a person: "raw binary", or
// "JSON, base64, with a certificate table".
func (e *Evidence) Form() string { return e.form }

// Ignored counts the bytes after the report or quote that are neither padding
// nor collateral. No signature covers them, and no check reads them.
func (e *Evidence) Ignored() int { return e.ignored }

// A finder collects what one input holds.
type finder struct {
	limit         int
	hardware, tpm []*Evidence
	with          companions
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
		return fmt.Errorf("input is larger than the limit of %d MiB", MaxSize>>20)
	}
	return unwrap.Walk(bytes.Clone(data), MaxSize, func(p unwrap.Part) (bool, error) {
		taken := f.take(p)
		if len(f.hardware)+len(f.tpm)+f.with.count() > f.limit {
			return false, fmt.Errorf("input holds too many certificates and other items; the limit is %d", f.limit)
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

	e := new(Evidence)
	var rest []byte
	var err error
	if e.quote, err = tdx.Parse(b); e.quote != nil {
		rest = b[len(e.quote.Raw):]
	} else if err == nil {
		e.report, rest, err = snp.Parse(b)
	}
	if e.Platform() == "" && err == nil {
		e.tpm, err = tpm.ParseQuote(b)
	}
	if e.Platform() == "" {
		return false, err
	}

	if len(form) == 0 {
		form = []string{"raw binary"}
	}
	note, err := f.takeTrailer(e, rest)
	if note != "" {
		form = append(form, note)
	}
	e.form = strings.Join(form, ", ")
	if e.tpm != nil {
		f.tpm = append(f.tpm, e)
	} else {
		f.hardware = append(f.hardware, e)
	}
	return true, err
}

// takeTrailer reads what follows a report or quote, and describes it.
func (f *finder) takeTrailer(e *Evidence, rest []byte) (string, error) {
	if len(rest) == 0 {
		return "", nil
	}
	if cursor.All(rest, 0) {
		return "padded with zeros", nil
	}
	if taken, err := f.with.takeTable(rest); taken || err != nil {
		return "with a certificate table", err
	}
	if text := bytes.TrimLeft(rest, "\x00\r\n"); bytes.HasPrefix(text, []byte("-----BEGIN ")) {
		return "with collateral", unwrap.Walk(text, len(text), func(p unwrap.Part) (bool, error) { return f.with.take(p), nil })
	}
	e.ignored = len(rest)
	return fmt.Sprintf("followed by %d unsigned bytes, which are ignored", len(rest)), nil
}

// choose picks the evidence to judge. A TPM quote beside hardware evidence is
// the lesser claim, and of a TPM's quotes of several banks SHA-256 is the one
// that firmware logs most reliably.
func (f *finder) choose() (*Evidence, error) {
	switch {
	case len(f.hardware) > 0:
		first := f.hardware[0]
		if slices.ContainsFunc(f.hardware, func(e *Evidence) bool { return !bytes.Equal(e.Bytes(), first.Bytes()) }) {
			return nil, fmt.Errorf("input holds %d reports or quotes that differ; give one at a time", len(f.hardware))
		}
		return first, nil
	case f.hclTDX:
		return nil, errors.New("this Azure HCL structure holds a TD report, which only its own machine can check; give the TDX quote")
	case len(f.tpm) > 0:
		return slices.MaxFunc(f.tpm, func(a, b *Evidence) int { return bankRank(a.tpm) - bankRank(b.tpm) }), nil
	case f.otherTPM != nil:
		return nil, f.otherTPM
	case f.with.count() > 0:
		return nil, fmt.Errorf("%w: this is a certificate, collateral or a log, not a report or quote", ErrUnrecognized)
	}
	return nil, fmt.Errorf("%w: no SEV-SNP report, TDX quote or TPM quote found", ErrUnrecognized)
}
