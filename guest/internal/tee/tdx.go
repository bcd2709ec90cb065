//go:build linux && amd64

package tee

import (
	"errors"
	"slices"

	"github.com/google/go-configfs-tsm/report"

	"github.com/cloister/cloister/attest/manifest"
)

const (
	tdxDevice = "/dev/tdx_guest"
	// tdMRConfigID is the offset in a TD report.
	tdMRConfigID = 512 + 64
)

// OpenTDX reads MRCONFIGID from a TD report, which the TDX module writes straight
// into private memory. A quote would not do: it comes from the host, and the
// agent does not verify it, so the host could name any manifest there.
func OpenTDX(k Kernel) (*Root, error) {
	r, err := k.tdReport([64]byte{})
	if err != nil {
		return nil, err
	}
	id := r[tdMRConfigID:][:48]
	if slices.Max(id[32:]) != 0 {
		return nil, errors.New("MRCONFIGID is not a manifest's digest followed by zeros")
	}
	return &Root{Manifest: manifest.Bytes32(id), Attest: k.tdxEvidence}, nil
}

func (k Kernel) tdxEvidence(reportData [64]byte) ([]byte, error) {
	get := k.tdxViaTSM
	if k.TSM == nil {
		get = k.tdxViaDevice
	}
	quote, err := get(reportData)
	if err == nil && len(quote) == 0 {
		err = errors.New("the quote is empty")
	}
	if err != nil {
		return nil, errors.Join(err, errors.New(`the host's quote service may be down or lack its certificates: run "cloister doctor" there`))
	}
	return quote, nil
}

func (k Kernel) tdxViaTSM(reportData [64]byte) ([]byte, error) {
	got, err := k.viaTSM("tdx_guest", report.Request{InBlob: reportData[:]})
	if err != nil {
		return nil, err
	}
	return got.OutBlob, nil
}
