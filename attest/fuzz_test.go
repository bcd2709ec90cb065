package attest

import (
	"bytes"
	"crypto"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"testing"

	"github.com/cloister/cloister/attest/internal/eventlog"
	"github.com/cloister/cloister/attest/internal/mint"
	"github.com/cloister/cloister/attest/internal/snp"
	"github.com/cloister/cloister/attest/internal/tdx"
	"github.com/cloister/cloister/attest/internal/tpm"
	"github.com/cloister/cloister/test/fuzztest"
)

// A specimen is evidence with all the files that it needs, and what they verify as.
type specimen struct {
	verifier *Verifier
	evidence *Evidence
	files    [][]byte
	result   *Result
}

func newSpecimen(f *testing.F, v *Verifier, notOK string, evidence []byte, files [][]byte) specimen {
	s := specimen{verifier: v, evidence: parse(f, evidence, files...), files: files}
	s.result = verify(f, v, s.evidence)
	wantOutcome(f, s.result, notOK, "")
	return s
}

func soundSpecimens(f *testing.F) []specimen {
	amd, intel, intel5, chip := newSNPMachine(snp.Milan, snp.VCEK), newTDXMachine(), newTDXMachine(), newTPMMachine()
	intel.booted(boot...)
	intel5.version5(tdx.BodyTDX15Ex)
	intel5.platform = mint.Platform(mint.PlatformSVN - 1) // out of date, which its collateral must go on saying
	var tpmFiles [][]byte
	chip.after = func(files map[string][]byte, _ *x509.Certificate) {
		for _, name := range slices.Sorted(maps.Keys(files)) {
			tpmFiles = append(tpmFiles, files[name])
		}
	}
	tpmQuote := chip.evidence(f).Bytes()
	report, amdFiles := amd.sign()
	quote, intelFiles := intel.sign()
	quote5, intel5Files := intel5.sign()
	return []specimen{
		newSpecimen(f, trusting(amd.amd.ARK.Cert), "", report, amdFiles),
		newSpecimen(f, trusting(intel.intel.Root.Cert), "", quote, intelFiles),
		newSpecimen(f, trusting(intel5.intel.Root.Cert), "", quote5, intel5Files),
		newSpecimen(f, chip.verifier(), "", tpmQuote, tpmFiles),
	}
}

func signedPart(e *Evidence) []byte {
	switch p := e.parts[0].(type) {
	case snpPart:
		return p.Bytes(snp.Signed)
	case tdxPart:
		return slices.Concat(p.Signed, p.AttestationKey, p.QE, p.QEAuthData, p.PCK.RawTBSCertificate)
	}
	return e.Bytes()
}

// However it was wrapped, evidence is the same once it is bare.
func FuzzEvidence(f *testing.F) {
	all := soundSpecimens(f)
	for _, s := range all {
		f.Add(s.evidence.Bytes())
	}
	for _, text := range slices.Sorted(maps.Keys(savedForms(all[3].evidence.Bytes()))) {
		f.Add([]byte(text))
	}
	report := all[0].evidence.Bytes()
	f.Add(slices.Concat(report, must(mint.Table(snp.Entry{GUID: snp.GUIDVCEK, Data: all[0].files[0]}))))
	f.Add(slices.Concat([]byte("HCLA"), make([]byte, 28), report))
	f.Add(fmt.Appendf(nil, `{"version":3,"policy":196608,"sig_algo":1,"current":{"major":1,"minor":55,"build":40},"reported_tcb":{"fmc":2,"snp":24},`+
		`"measurement":%s,"chip_id":%s,"signature":{"r":%[3]s,"s":%[3]s}}`, byteArray(report[:48]), byteArray(report[:64]), byteArray(report[:72])))
	f.Fuzz(func(t *testing.T, data []byte) {
		var e *Evidence
		var err error
		fuzztest.Allocates(t, 32*MaxSize, func() { e, err = Decode(data) })
		if err == nil && data[0] != '{' && !bytes.HasPrefix(data, e.Bytes()) {
			t.Fatal("Decode found evidence inside something else")
		}
		fuzztest.Allocates(t, 32*MaxSize, func() { e, err = Parse(data) })
		if err != nil {
			return
		}
		bare := parse(t, e.Bytes())
		bare.with = e.with
		if !bytes.Equal(bare.Bytes(), e.Bytes()) || bare.Platform() != e.Platform() || bare.Ignored() != 0 || !reflect.DeepEqual(bare.Claims(), e.Claims()) {
			t.Fatalf("as %s it claims %+v, and bare %+v", e.Form(), e.Claims(), bare.Claims())
		}
	})
}

// Nothing is genuine but what was signed.
func FuzzVerify(f *testing.F) {
	all := soundSpecimens(f)
	for i := range all {
		for _, script := range fuzztest.Scripts() {
			f.Add(uint8(i), script)
		}
	}
	f.Fuzz(func(t *testing.T, which uint8, script []byte) {
		s := all[int(which)%len(all)]
		e, err := Parse(fuzztest.Edit(s.evidence.Bytes(), script))
		if err != nil {
			return
		}
		e.with = e.with.plus(s.evidence.with)
		r := verify(t, s.verifier, e)
		if r.Genuine && (!bytes.Equal(signedPart(e), signedPart(s.evidence)) || !reflect.DeepEqual(r.Claims, s.result.Claims)) {
			t.Fatalf("changed evidence is genuine: %+v", r.Claims)
		}
		if !r.Genuine && (outcome(r) == "" || bytes.Equal(e.Bytes(), s.evidence.Bytes()) && e.with.count() == s.evidence.with.count()) {
			t.Fatalf("not genuine, and not OK: %q", outcome(r))
		}
	})
}

// No change to one file of collateral alters what accepted evidence claims, or
// has a revoked key accepted.
func FuzzCollateral(f *testing.F) {
	amd, intel := newSNPMachine(snp.Genoa, snp.VLEK), newTDXMachine()
	amd.listing(current, amd.amd.ASK.Cert)
	intel.revokePCK = true
	report, amdFiles := amd.sign()
	quote, intelFiles := intel.sign()
	all := append(soundSpecimens(f), newSpecimen(f, trusting(amd.amd.ARK.Cert), CheckNotRevoked, report, amdFiles),
		newSpecimen(f, trusting(intel.intel.Root.Cert), CheckNotRevoked, quote, intelFiles))
	type choice struct {
		specimen
		file   []byte
		others *Evidence
	}
	var choices []choice
	for _, s := range all {
		for i, file := range s.files {
			f.Add(uint8(len(choices)), fuzztest.Scripts()[len(choices)%len(fuzztest.Scripts())])
			choices = append(choices, choice{s, file, parse(f, s.evidence.Bytes(), slices.Concat(s.files[:i], s.files[i+1:])...)})
		}
	}
	f.Fuzz(func(t *testing.T, which uint8, script []byte) {
		c := choices[int(which)%len(choices)]
		e := *c.others
		if e.Attach(fuzztest.Edit(c.file, script)) != nil {
			return
		}
		r := verify(t, c.verifier, &e)
		if outcome(r) != "" {
			return
		}
		if outcome(c.result) != "" {
			t.Fatal("a revoked key is accepted")
		}
		if got, want := signedClaims(r), signedClaims(c.result); got != want {
			t.Fatalf("accepted with claims\n%s\nwant\n%s", got, want)
		}
	})
}

// signedClaims leaves out what describes the event log, which is not signed and may be absent.
func signedClaims(r *Result) string {
	c := r.Claims
	if c.TDX != nil {
		c.TDX = new(*c.TDX)
		c.TDX.Events = 0
	}
	if c.TPM != nil {
		c.TPM = new(*c.TPM)
		c.TPM.Events, c.TPM.PCRsInLog = 0, nil
	}
	return string(must(json.Marshal(c)))
}

// What is found in a companion file is found again in the form in which a receipt keeps it.
func FuzzCompanions(f *testing.F) {
	all := soundSpecimens(f)
	for _, file := range slices.Concat(all[0].files, all[1].files, all[3].files) {
		f.Add(file)
	}
	value := bytes.Repeat([]byte{7}, 32)
	f.Add(fmt.Appendf(nil, "  sha256:\n    0 : 0x%X\n    23: 0x%[1]X\n", value))
	f.Add(fmt.Appendf(nil, `{"pcrs":["%x",%s]}`, value, byteArray(value)))
	f.Add(slices.Concat([]byte{0x08, 0x0b, 0x12, 36, 0x08, 4, 0x12, 32}, value))                                     // go-tpm-tools
	f.Add([]byte{0: 1, 4: 0x0b, 6: 3, 7: 1, 132: 1, 136: 1, 140: 32, 142: 7, 667: 0})                                // tpm2-tools
	f.Add(fmt.Appendf(nil, `{"tcb_info":%q,"tcb_info_signature":%s}`, `{"id":"TDX","version":3}`, byteArray(value))) // dcap-qvl
	f.Fuzz(func(t *testing.T, data []byte) {
		var c companions
		fuzztest.Allocates(t, 32*MaxSize, func() { c, _ = readCompanions(data) })
		for _, d := range c.documents {
			again, _ := readCompanions(d.Raw)
			if d.Err == nil && len(d.Signature) == 64 && !slices.ContainsFunc(again.documents, func(o *tdx.Document) bool { return reflect.DeepEqual(o, d) }) {
				t.Fatalf("the document %q is lost", d.Raw)
			}
		}
		for _, values := range c.pcrs {
			if text := tpm.FormatPCRs(slices.Collect(maps.Keys(values)), values); !reflect.DeepEqual(tpm.PCRsFromText(text), values) {
				t.Fatalf("%x is written as %s", values, text)
			}
		}
	})
}

// Behind Intel's signature, a document that is valid gives a status that a policy knows.
func FuzzTCBDocument(f *testing.F) {
	m := newTDXMachine()
	m.version5(tdx.BodyTDX15)
	raw, _ := m.sign()
	quote := must(tdx.Parse(raw))
	f.Add(true, must(json.Marshal(m.info)), []byte{mint.ModuleSVN, 1, 2, 16: mint.ModuleSVN - 1, 1, 2})
	f.Add(true, must(json.Marshal(m.info)), []byte{mint.ModuleSVN, 0, 2})
	f.Add(false, must(json.Marshal(m.identity)), []byte{})
	known := []TCBStatus{UpToDate, SWHardeningNeeded, ConfigurationNeeded, ConfigurationAndSWHardeningNeeded,
		OutOfDate, OutOfDateConfigurationNeeded, tdx.Revoked, tdx.NoMatchingLevel}
	f.Fuzz(func(t *testing.T, isInfo bool, body, versions []byte) {
		d := tdx.ParseDocument(nil, map[string]json.RawMessage{either(isInfo, tdx.KindTCBInfo, tdx.KindQEIdentity): body, "signature": []byte(`""`)})
		if d == nil || d.Validate() != nil {
			return
		}
		q, svns := *quote, make([]byte, 32)
		copy(svns, versions)
		q.TEETCBSVN, q.TEETCBSVN2 = svns[:16], svns[16:]
		verdict, err := d.JudgeQE(q.QE), d.Match(q.QE)
		if isInfo {
			var module tdx.Verdict
			verdict, module, err = d.Judge(&q)
			verdict = tdx.Merge(verdict, module)
		}
		listed := slices.ContainsFunc(d.Levels, func(l tdx.Level) bool { return l.Status == string(UpToDate) })
		if status := TCBStatus(verdict.Status); err == nil && (!slices.Contains(known, status) || status == UpToDate && !listed) {
			t.Fatalf("status %q", status)
		}
	})
}

// A log that replays gives only registers that a TPM has, and takes bytes for each event.
func FuzzEventLog(f *testing.F) {
	ccel, _ := agileLog(0x0c, crypto.SHA384, boot...)
	agile, _ := agileLog(0x0b, crypto.SHA256, tpmBoot...)
	f.Add(append(ccel, 0xff, 0xff))
	f.Add(agile)
	f.Add(bytes.Repeat([]byte{4: 8, 8: 1, 28: 1, 32: 'x'}, 3)) // the SHA-1 format
	f.Fuzz(func(t *testing.T, data []byte) {
		var l *eventlog.Log
		fuzztest.Allocates(t, 64*len(data), func() { l = eventlog.Parse(data) })
		if l == nil || l.Err != nil {
			return
		}
		for r, value := range l.Values {
			if r.Index < 0 || r.Index >= eventlog.Registers || len(value) != r.Bank.Size() {
				t.Fatalf("register %v holds %x", r, value)
			}
		}
		if l.Events*16 > len(data) || l.Events == 0 && len(l.Values) > 0 {
			t.Fatalf("%d events and %d registers in %d bytes", l.Events, len(l.Values), len(data))
		}
	})
}
