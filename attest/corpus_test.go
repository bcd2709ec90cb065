package attest

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/attest/internal/pki"
)

const corpusDir = "../../shared/evidence"

// A capture is evidence from a real machine, with values found by other tools.
type capture struct {
	name, dir string

	Platform   Platform
	Product    string
	Version    int
	Signer     string
	At         time.Time
	Window     []time.Time `json:"valid_window"`
	Genuine    bool
	Fields     map[string]json.RawMessage
	Status     TCBStatus `json:"tcb_status"`
	Advisories []string  `json:"advisory_ids"`
	Parts      *TCBParts `json:"tcb_parts"`
	Evaluation int       `json:"tcb_evaluation_data_number"`
	SHA256     Hex       `json:"evidence_sha256"`
}

func loadCapture(t testing.TB, name string) *capture {
	t.Helper()
	if _, err := os.Stat(corpusDir); err != nil {
		t.Skip("the captures from real hardware are not here")
	}
	c := &capture{name: name, dir: filepath.Join(corpusDir, name)}
	if err := json.Unmarshal(c.file("case.json"), c); err != nil {
		t.Fatal(err)
	}
	return c
}

func eachCapture(t *testing.T, test func(*testing.T, *capture)) {
	loadCapture(t, "snp-milan-v3")
	for _, path := range must(filepath.Glob(corpusDir + "/*/case.json")) {
		name := filepath.Base(filepath.Dir(path))
		t.Run(name, func(t *testing.T) { test(t, loadCapture(t, name)) })
	}
}

func (c *capture) file(name string) []byte { return must(os.ReadFile(filepath.Join(c.dir, name))) }

func (c *capture) verifier() *Verifier {
	v := &Verifier{Now: func() time.Time { return c.At }}
	if c.Platform == TPM && c.Genuine {
		v.TPMRoots = must(pki.DecodePEM(c.file("cert_chain.pem")))[1:]
	}
	return v
}

func (c *capture) evidence(t testing.TB) *Evidence {
	t.Helper()
	e := parse(t, c.file("evidence.bin"))
	if err := e.AttachDir(c.dir); err != nil {
		t.Fatal(err)
	}
	return e
}

// notOK lists the captures with a check that is not OK; see outcome.
var notOK = map[string]string{
	"snp-milan-v3-vlek":        "crl_present?",
	"snp-siena-v5-json":        "crl_present?",
	"snp-turin-v5":             "crl_present?",
	"snp-milan-v4-nocert":      "signature?",
	"snp-v2-certtable-nocert":  "signature?",
	"tdx-v4-ccel-nocollateral": "tcb_info? qe_identity? crl_present? tcb_level?",
	"tdx-v4-no-tcb-level":      "tcb_level",
	"tdx-v5-no-tcb-level":      "tcb_level",
	"tpm-gce-windows-sha1":     "chain?",
}

func TestCapturesGiveTheirVerdictAndFields(t *testing.T) {
	eachCapture(t, func(t *testing.T, c *capture) {
		r := verify(t, c.verifier(), c.evidence(t))
		wantOutcome(t, r, notOK[c.name], "")
		got := r.Claims
		if r.Genuine != c.Genuine || r.Simulated || r.Platform != c.Platform || got.Version != c.Version || got.Signer != c.Signer {
			t.Errorf("genuine %v, simulated %v, %s version %d by %s", r.Genuine, r.Simulated, r.Platform, got.Version, got.Signer)
		}
		if c.Platform != TPM && got.Product != strings.TrimPrefix(c.Product, "unknown") {
			t.Errorf("product %q, want %q", got.Product, c.Product)
		}
		if got.TCBStatus != c.Status || !slices.Equal(got.Advisories, c.Advisories) {
			t.Errorf("status %s %v, want %s %v", got.TCBStatus, got.Advisories, c.Status, c.Advisories)
		}
		if x := got.TDX; x != nil && (!reflect.DeepEqual(x.TCBParts, c.Parts) || x.TCBEvaluationDataNumber != c.Evaluation) {
			t.Errorf("parts %v at %d, want %v at %d", x.TCBParts, x.TCBEvaluationDataNumber, c.Parts, c.Evaluation)
		}
		fields := flatten(t, got)
		for name, want := range c.Fields {
			if name == "ccel_used_bytes" || name == "ccel_padding_bytes" || name == "cert_table" {
				continue // about the file, not the guest
			}
			if canonical(t, fields[name]) != canonical(t, want) {
				t.Errorf("%s = %s, want %s", name, fields[name], want)
			}
		}
	})
}

// flatten puts the claims under the names that the captures use.
func flatten(t *testing.T, c Claims) map[string]json.RawMessage {
	members := func(raw []byte) (m map[string]json.RawMessage) {
		if err := json.Unmarshal(raw, &m); err != nil {
			t.Fatal(err)
		}
		return m
	}
	all := members(must(json.Marshal(c)))
	maps.Copy(all, members(slices.Concat(all["snp"], all["tdx"], all["tpm"])))
	all["mrtd"], all["mrconfigid"], all["nonce"] = all["measurement"], all["host_data"], all["report_data"]
	for i, rtmr := range c.RTMRs {
		all[fmt.Sprint("rtmr", i)] = must(json.Marshal(rtmr))
	}
	return all
}

// canonical sorts an object's members, and drops the FMC that only Turin has.
func canonical(t *testing.T, raw json.RawMessage) string {
	var members map[string]json.RawMessage
	if json.Unmarshal(raw, &members) == nil {
		if string(members["fmc"]) == "0" {
			delete(members, "fmc")
		}
		return string(must(json.Marshal(members)))
	}
	return string(must(json.Marshal(raw)))
}

func TestCapturesAsPublished(t *testing.T) {
	eachCapture(t, func(t *testing.T, c *capture) {
		for _, path := range append(must(filepath.Glob(c.dir+"/original.*")), c.dir+"/evidence.bin") {
			e := parse(t, must(os.ReadFile(path)))
			if sum := sha256.Sum256(e.Bytes()); !bytes.Equal(sum[:], c.SHA256) {
				t.Errorf("%s, read as %q, gives other bytes", path, e.Form())
			}
		}
	})
}

func TestCapturesThatCarryTheirCertificates(t *testing.T) {
	for name, file := range map[string]string{"snp-siena-v5-json": "original.json", "tpm-gce-cos85": "original.pb"} {
		c := loadCapture(t, name)
		e := parse(t, c.file(file))
		if c.Platform == TPM {
			attach(t, e, c.file("cert_chain.pem"))
		}
		if r := verify(t, c.verifier(), e); !r.Genuine {
			t.Errorf("%s: %+v", name, r.Checks)
		}
	}
}

func TestCapturesVerifyFromTheCollateralThatWasUsed(t *testing.T) {
	eachCapture(t, func(t *testing.T, c *capture) {
		first := verify(t, c.verifier(), c.evidence(t))
		e := parse(t, c.file("evidence.bin"))
		for _, f := range first.Collateral {
			attach(t, e, f.Data)
		}
		again := verify(t, c.verifier(), e)
		if outcome(again) != outcome(first) || again.Genuine != first.Genuine || !reflect.DeepEqual(again.Claims, first.Claims) {
			t.Errorf("got %+v, want %+v", again, first)
		}
	})
}

func TestCapturesOnlyWithinTheirWindow(t *testing.T) {
	eachCapture(t, func(t *testing.T, c *capture) {
		if len(c.Window) != 2 {
			return
		}
		v, e := c.verifier(), c.evidence(t) // one verifier, so its memory is on trial too
		for _, edge := range []struct {
			at time.Time
			ok bool
		}{{c.Window[0], true}, {c.Window[1], true}, {c.Window[0].Add(-time.Second), false}, {c.Window[1].Add(time.Second), false}} {
			c.At = edge.at
			if got := outcome(verify(t, v, e)); (got == notOK[c.name]) != edge.ok {
				t.Errorf("at %s: not OK: %q", edge.at, got)
			}
		}
	})
}

func TestCaptureWithTheWrongEventLog(t *testing.T) {
	c := loadCapture(t, "tdx-v4-ccel-nocollateral")
	e := parse(t, c.file("evidence.bin"))
	attach(t, e, c.file("ccel_mismatch.bin"))
	wantOutcome(t, verify(t, c.verifier(), e), notOK[c.name]+" event_log", "it gives RTMR2")
}

func TestCaptureWithUnsignedMembersInItsTCBInfo(t *testing.T) {
	c := loadCapture(t, "tdx-v5-outofdate")
	signed := c.file("tcb_info.json")
	var members map[string]json.RawMessage
	if err := json.Unmarshal(bytes.ReplaceAll(signed, []byte("OutOfDate"), []byte("UpToDate")), &members); err != nil {
		t.Fatal(err)
	}
	for member, want := range map[string]TCBStatus{"TCBINFO": OutOfDate, "tcbInfo": ""} {
		e := c.evidence(t)
		e.with.documents = nil
		attach(t, e, c.file("qe_identity.json"), fmt.Appendf(nil, "%s,%q:%s}", bytes.TrimSuffix(bytes.TrimSpace(signed), []byte("}")), member, members["tcbInfo"]))
		if got := verify(t, c.verifier(), e).Claims.TCBStatus; got != want {
			t.Errorf("with an unsigned %s: status %q, want %q", member, got, want)
		}
	}
}

func TestCapturesAreRefusedWithAnySignedByteChanged(t *testing.T) {
	eachCapture(t, func(t *testing.T, c *capture) {
		if c.Genuine || c.Platform == TPM {
			t.Parallel()
			refusesEveryChange(t, c.verifier(), c.evidence(t), notOK[c.name])
		}
	})
}
