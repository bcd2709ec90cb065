package sim_test

import (
	"bytes"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/sim"
)

// The fixture is an authority of the first stored version. Its keys are public.
const fixture = "testdata/v1"

var fixtureTime = time.Date(2027, 1, 1, 0, 0, 0, 0, time.UTC)

func ok(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openFixture(t testing.TB) (*sim.Authority, string) {
	dir := t.TempDir()
	ok(t, os.CopyFS(dir, os.DirFS(fixture)))
	a, err := sim.Open(dir)
	ok(t, err)
	return a, dir
}

var reportData = [64]byte{0: 0xda, 63: 0x7a}

func guest(p attest.Platform) sim.Guest {
	g := sim.Guest{Platform: p, Measurement: bytes.Repeat([]byte{1}, 48), HostData: bytes.Repeat([]byte{2}, 32)}
	if p == attest.SimTDX {
		g.RTMRs = [][]byte{bytes.Repeat([]byte{3}, 48), bytes.Repeat([]byte{4}, 48), bytes.Repeat([]byte{5}, 48)}
	}
	return g
}

// judge returns g's evidence, its result, and the checks that are not OK.
func judge(t testing.TB, a *sim.Authority, g sim.Guest, v *attest.Verifier) ([]byte, *attest.Result, []string) {
	data, err := a.Attest(g, reportData)
	ok(t, err)
	e, err := attest.Parse(data)
	ok(t, err)
	r, err := v.Verify(t.Context(), e)
	ok(t, err)
	if r.Genuine || !r.Simulated || r.Platform != g.Platform {
		t.Errorf("%s: genuine %v, simulated %v", r.Platform, r.Genuine, r.Simulated)
	}
	var notOK []string
	for _, c := range r.Checks {
		if !c.OK {
			notOK = append(notOK, fmt.Sprintf("%s undecided=%v", c.Name, c.Undecided))
		}
	}
	return data, r, notOK
}

func verifier(roots []*x509.Certificate) *attest.Verifier {
	return &attest.Verifier{SimRoots: roots, Now: func() time.Time { return fixtureTime }}
}

func TestEvidenceSaysWhatWasAsked(t *testing.T) {
	a, _ := openFixture(t)
	for _, p := range []attest.Platform{attest.SimSNP, attest.SimTDX} {
		for _, fault := range []struct{ debug, old bool }{{}, {debug: true}, {old: true}} {
			g := guest(p)
			g.Debug, g.OldTCB = fault.debug, fault.old
			data, r, notOK := judge(t, a, g, verifier(a.Roots()))
			c := r.Claims
			if notOK != nil || !bytes.Equal(c.Measurement, g.Measurement) || !bytes.Equal(c.ReportData, reportData[:]) || c.Debug != g.Debug {
				t.Errorf("%s %+v: not OK %v, %+v", p, fault, notOK, c)
			}
			// The guest agent reads the host data at its offset.
			if p == attest.SimSNP {
				if c.Product != sim.SNPProduct || !bytes.Equal(data[0xc0:0xe0], g.HostData) ||
					c.SNP.ReportedTCB.AtLeast(sim.SNPTCB()) == g.OldTCB || c.SNP.LaunchTCB != c.SNP.ReportedTCB {
					t.Errorf("%+v: %+v", fault, c.SNP)
				}
				continue
			}
			want := map[bool]attest.TCBStatus{false: attest.UpToDate, true: attest.OutOfDate}[g.OldTCB]
			if c.Product != sim.TDXProduct || c.TCBStatus != want || c.TDX.TCBEvaluationDataNumber != sim.TDXEvaluationNumber ||
				!bytes.Equal(data[48+184:48+232], append(g.HostData, make([]byte, 16)...)) ||
				!bytes.Equal(slices.Concat(c.RTMRs...), append(slices.Concat(g.RTMRs...), make([]byte, 48)...)) {
				t.Errorf("%+v: %+v", fault, c)
			}
		}
	}
}

func TestFirstUseAtOnceMakesOneAuthority(t *testing.T) {
	if testing.Short() {
		t.Skip("makes two RSA keys of 4096 bits")
	}
	dir := filepath.Join(t.TempDir(), "state", "sim")
	authorities := make([]*sim.Authority, 6)
	errs := make([]error, len(authorities))
	var group sync.WaitGroup
	for i := range authorities {
		group.Go(func() { authorities[i], errs[i] = sim.Open(dir) })
	}
	group.Wait()
	ok(t, errors.Join(errs...))
	roots, err := sim.Roots(dir)
	ok(t, err)
	other, _ := openFixture(t)
	for _, p := range []attest.Platform{attest.SimSNP, attest.SimTDX} {
		for _, a := range authorities {
			if _, _, notOK := judge(t, a, guest(p), &attest.Verifier{SimRoots: roots}); notOK != nil {
				t.Errorf("%s: %v", p, notOK)
			}
		}
		if _, _, notOK := judge(t, other, guest(p), verifier(roots)); !slices.Equal(notOK, []string{"chain undecided=false"}) {
			t.Errorf("%s of another installation: %v", p, notOK)
		}
	}
	crossCheck(t, authorities[0], time.Now())
	info, err := os.Stat(filepath.Join(dir, "authority.json"))
	ok(t, err)
	if runtime.GOOS != "windows" && info.Mode().Perm() != 0o600 {
		t.Errorf("the keys have mode %v", info.Mode())
	}
}

func TestWithoutRootsEvidenceIsStillSimulated(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "absent")
	roots, err := sim.Roots(dir)
	if _, statErr := os.Stat(dir); roots != nil || err != nil || !errors.Is(statErr, fs.ErrNotExist) {
		t.Errorf("%v, %v, %v", roots, err, statErr)
	}
	a, _ := openFixture(t)
	for _, p := range []attest.Platform{attest.SimSNP, attest.SimTDX} {
		if _, _, notOK := judge(t, a, guest(p), verifier(nil)); !slices.Equal(notOK, []string{"chain undecided=false"}) {
			t.Errorf("%s: %v", p, notOK)
		}
	}
}

func TestDamagedFiles(t *testing.T) {
	a, dir := openFixture(t)
	ok(t, os.WriteFile(filepath.Join(dir, "roots.pem"), []byte("oops"), 0o600))
	if _, err := sim.Roots(dir); err == nil || !strings.Contains(err.Error(), "does not hold certificates") {
		t.Errorf("got %v", err)
	}
	_, err := sim.Open(dir)
	ok(t, err)
	if roots, err := sim.Roots(dir); err != nil || !slices.EqualFunc(roots, a.Roots(), (*x509.Certificate).Equal) {
		t.Errorf("the roots were not written again: %v", err)
	}

	path := filepath.Join(dir, "authority.json")
	for content, want := range map[string]string{"": "is damaged", `{"version":1}`: "is damaged", `{"version":2}`: "needs a newer Cloister"} {
		ok(t, os.WriteFile(path, []byte(content), 0o600))
		if _, err := sim.Open(dir); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", content, err, want)
		}
		if kept, err := os.ReadFile(path); err != nil || string(kept) != content {
			t.Errorf("%q was replaced", content)
		}
	}
}

func TestBadGuests(t *testing.T) {
	a, _ := openFixture(t)
	for want, change := range map[string]func(*sim.Guest){
		`"tdx" is not simulated`:        func(g *sim.Guest) { g.Platform = attest.TDX },
		"measurement has 32 bytes":      func(g *sim.Guest) { g.Measurement = g.HostData },
		"host data has 0 bytes":         func(g *sim.Guest) { g.HostData = nil },
		"RTMR1 has 0 bytes":             func(g *sim.Guest) { g.RTMRs[1] = nil },
		"sim-tdx does not have 6 RTMRs": func(g *sim.Guest) { g.RTMRs = slices.Repeat(g.RTMRs, 2) },
		"sim-snp does not have 3 RTMRs": func(g *sim.Guest) { g.Platform = attest.SimSNP },
	} {
		g := guest(attest.SimTDX)
		change(&g)
		if _, err := a.Attest(g, reportData); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func BenchmarkOpen(b *testing.B) {
	_, dir := openFixture(b)
	for b.Loop() {
		_, err := sim.Open(dir)
		ok(b, err)
	}
}
