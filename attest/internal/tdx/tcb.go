package tdx

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/internal/cursor"
)

// Two statuses that no policy may accept.
const (
	Revoked         = "Revoked"
	NoMatchingLevel = "NoMatchingLevel"
)

// What a status says is wrong, so that statuses can be merged.
const (
	needsHardening = 1 << iota
	needsConfiguration
	needsUpdate
)

var faults = map[string]int{
	"UpToDate":                          0,
	"SWHardeningNeeded":                 needsHardening,
	"ConfigurationNeeded":               needsConfiguration,
	"ConfigurationAndSWHardeningNeeded": needsConfiguration | needsHardening,
	"OutOfDate":                         needsUpdate,
	"OutOfDateConfigurationNeeded":      needsUpdate | needsConfiguration,
}

// A Verdict is a status with its advisories. The zero Verdict says nothing.
type Verdict struct {
	Status     string
	Advisories []string
}

// Merge returns the verdict on a whole of which a and b judge parts.
func Merge(a, b Verdict) Verdict {
	v := Verdict{Advisories: slices.Compact(slices.Sorted(slices.Values(slices.Concat(a.Advisories, b.Advisories))))}
	switch {
	case a.Status == "" || b.Status == "":
		v.Status = a.Status + b.Status
	case a.Status == Revoked || b.Status == Revoked:
		v.Status = Revoked
	case a.Status == NoMatchingLevel || b.Status == NoMatchingLevel:
		v.Status = NoMatchingLevel
	default:
		sum := faults[a.Status] | faults[b.Status]
		if sum&needsUpdate != 0 {
			sum &^= needsHardening
		}
		for status, f := range faults {
			if f == sum {
				v.Status = status
			}
		}
	}
	return v
}

// Validate refuses a document whose meaning is not certain.
func (d *Document) Validate() error {
	if d.Err != nil {
		return d.Err
	}
	if d.Kind == KindTCBInfo && (d.Version < 3 || d.TCBType != 0) || d.Kind == KindQEIdentity && d.Version < 2 {
		return fmt.Errorf("version %d with TCB type %d is not supported", d.Version, d.TCBType)
	}
	levels := slices.Clip(d.Levels)
	for _, l := range levels {
		if d.Kind == KindTCBInfo && (len(l.TCB.SGX) != 16 || len(l.TCB.TDX) != 16) {
			return fmt.Errorf("a level has %d SGX and %d TDX components, not 16 of each", len(l.TCB.SGX), len(l.TCB.TDX))
		}
	}
	for _, m := range d.Modules {
		levels = append(levels, m.Levels...)
	}
	for _, l := range levels {
		if _, ok := faults[l.Status]; !ok && l.Status != Revoked {
			return fmt.Errorf("TCB status %q is not known", l.Status)
		}
	}
	return nil
}

// highest is the verdict of the highest level that is met, whatever the order
// in which the levels are listed.
func highest(levels []Level, met func(LevelTCB) bool) Verdict {
	bySVN := func(a, b Component) int { return cmp.Compare(a.SVN, b.SVN) }
	var best *Level
	for i := range levels {
		l := &levels[i]
		if met(l.TCB) && (best == nil || cmp.Or(
			cmp.Compare(l.TCB.SVN, best.TCB.SVN), slices.CompareFunc(l.TCB.SGX, best.TCB.SGX, bySVN),
			cmp.Compare(l.TCB.PCESVN, best.TCB.PCESVN), slices.CompareFunc(l.TCB.TDX, best.TCB.TDX, bySVN)) > 0) {
			best = l
		}
	}
	if best == nil {
		return Verdict{Status: NoMatchingLevel}
	}
	return Verdict{best.Status, best.Advisories}
}

// Judge applies a valid TCB info to q. The error says that q's module is not
// one that the document describes.
//
// After an update of the module under a running guest, TEE_TCB_SVN is the
// version at launch and TEE_TCB_SVN2 the present one. Both count.
func (d *Document) Judge(q *Quote) (platform, module Verdict, err error) {
	versions := [][]byte{q.TEETCBSVN}
	if !cursor.All(q.TEETCBSVN2, 0) {
		versions = append(versions, q.TEETCBSVN2)
	}
	for _, svn := range versions {
		m, err := d.module(q, svn[1])
		if err != nil {
			return Verdict{}, Verdict{}, err
		}
		// From major version 1, bytes 0 and 1 belong to the module's own levels.
		first := 0
		if svn[1] > 0 {
			first = 2
			module = Merge(module, highest(m.Levels, func(l LevelTCB) bool { return int(svn[0]) >= l.SVN }))
		}
		platform = Merge(platform, highest(d.Levels, func(l LevelTCB) bool {
			for i := range 16 {
				if q.PCK.Components[i] < l.SGX[i].SVN || i >= first && int(svn[i]) < l.TDX[i].SVN {
					return false
				}
			}
			return q.PCK.PCESVN >= l.PCESVN
		}))
	}
	return platform, module, nil
}

func (d *Document) module(q *Quote, major byte) (*Module, error) {
	m, id := d.Module, fmt.Sprintf("TDX_%02X", major)
	if major > 0 {
		m = nil
		if i := slices.IndexFunc(d.Modules, func(m Module) bool { return strings.EqualFold(m.ID, id) }); i >= 0 {
			m = &d.Modules[i]
		}
	}
	switch {
	case m == nil:
		return nil, fmt.Errorf("module %s is not listed", id)
	case !bytes.Equal(q.MRSignerSeam, m.MRSigner):
		return nil, fmt.Errorf("MRSIGNERSEAM is %x, not %x", q.MRSignerSeam, m.MRSigner)
	case !cursor.All(q.SeamAttributes, 0) || !bytes.Equal(q.SeamAttributes, m.Attributes):
		return nil, fmt.Errorf("SEAMATTRIBUTES is %x, not %x and zero", q.SeamAttributes, m.Attributes)
	}
	return m, nil
}

// JudgeQE applies a valid QE identity to the enclave's version.
func (d *Document) JudgeQE(r QEReport) Verdict {
	return highest(d.Levels, func(l LevelTCB) bool { return r.SVN() >= l.SVN })
}

// IntelQE is the identity that Intel publishes for its TD quoting enclave. A
// platform certifies the key of any enclave that its host lets ask, so without
// this a quote could not be called genuine when no QE identity is at hand.
func IntelQE() Enclave {
	return Enclave{
		MiscSelect: make(Hex, 4), MiscSelectMask: bytes.Repeat([]byte{0xff}, 4),
		Attributes:     append(Hex{0x11}, make(Hex, 15)...),
		AttributesMask: append(Hex("\xfb\xff\xff\xff\xff\xff\xff\xff"), make(Hex, 8)...),
		MRSigner: Hex("\xdc\x9e\x2a\x7c\x6f\x94\x8f\x17\x47\x4e\x34\xa7\xfc\x43\xed\x03" +
			"\x0f\x7c\x15\x63\xf1\xba\xbd\xdf\x63\x40\xc8\x2e\x0e\x54\xa8\xc5"),
		ProductID: 2,
	}
}

// Match says how r differs from the enclave that e identifies.
func (e Enclave) Match(r QEReport) error {
	switch {
	case !bytes.Equal(r.MRSigner(), e.MRSigner):
		return fmt.Errorf("MRSIGNER is %x, not %x", r.MRSigner(), e.MRSigner)
	case r.ProductID() != e.ProductID:
		return fmt.Errorf("ISVPRODID is %d, not %d", r.ProductID(), e.ProductID)
	case !maskedEqual(r.MiscSelect(), e.MiscSelectMask, e.MiscSelect):
		return fmt.Errorf("MISCSELECT is %x, not %x under mask %x", r.MiscSelect(), e.MiscSelect, e.MiscSelectMask)
	case !maskedEqual(r.Attributes(), e.AttributesMask, e.Attributes):
		return fmt.Errorf("ATTRIBUTES is %x, not %x under mask %x", r.Attributes(), e.Attributes, e.AttributesMask)
	}
	return nil
}

func maskedEqual(value, mask, want []byte) bool {
	if len(mask) != len(value) || len(want) != len(value) {
		return false
	}
	for i := range value {
		if value[i]&mask[i] != want[i] {
			return false
		}
	}
	return true
}
