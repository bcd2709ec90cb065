package policies

import (
	"bytes"
	"crypto/x509"
	"encoding/json"
	"errors"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/measure"
)

// An origin holds the arguments that a Policy was made from. One field is set.
type origin struct {
	Text     []byte    `json:"text,omitempty"`
	Pinned   *pin      `json:"pinned,omitempty"`
	Baseline *baseline `json:"baseline,omitempty"`
}

type pin struct {
	Platform attest.Platform `json:"platform"`
	Digest   []byte          `json:"measurement,omitempty"`
	RTMRs    [][]byte        `json:"rtmrs,omitempty"`
	PCRs     map[int][]byte  `json:"pcrs,omitempty"`
	Root     []byte          `json:"tpm_root,omitempty"`
}

type baseline struct {
	AllowSimulated bool `json:"allow_simulated"`
}

func pinOrigin(platform attest.Platform, m measure.Measurement, root *x509.Certificate) origin {
	p := &pin{Platform: platform, Digest: bytes.Clone(m.Digest), PCRs: map[int][]byte{}}
	if root != nil {
		p.Root = root.Raw
	}
	for _, r := range m.RTMRs {
		p.RTMRs = append(p.RTMRs, bytes.Clone(r))
	}
	for n, value := range m.PCRs {
		p.PCRs[n] = bytes.Clone(value)
	}
	return origin{Pinned: p}
}

// MarshalJSON writes what p was made from, for a later process to make it again.
func (p *Policy) MarshalJSON() ([]byte, error) { return json.Marshal(p.origin) }

// UnmarshalJSON reads what MarshalJSON wrote. p must be new.
func (p *Policy) UnmarshalJSON(data []byte) error {
	var o origin
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&o); err != nil {
		return err
	}
	made, err := o.policy()
	if err == nil {
		*p = *made
	}
	return err
}

func (o origin) policy() (*Policy, error) {
	switch {
	case o.Text != nil && o.Pinned == nil && o.Baseline == nil:
		return Parse("the stored policy", o.Text)
	case o.Text == nil && o.Pinned != nil && o.Baseline == nil:
		return o.Pinned.policy()
	case o.Text == nil && o.Pinned == nil && o.Baseline != nil:
		return Baseline(o.Baseline.AllowSimulated), nil
	}
	return nil, errors.New(`a stored policy needs exactly one of "text", "pinned" and "baseline"`)
}

func (p *pin) policy() (*Policy, error) {
	m := measure.Measurement{Digest: p.Digest, RTMRs: p.RTMRs, PCRs: p.PCRs}
	if p.Root == nil {
		return Pin(p.Platform, m, nil)
	}
	root, err := x509.ParseCertificate(p.Root)
	if err != nil {
		return nil, err
	}
	return Pin(p.Platform, m, root)
}
