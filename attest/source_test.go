package attest_test

import (
	"bytes"
	"encoding/hex"
	"encoding/pem"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/collateral"
	"github.com/cloister/cloister/attest/internal/vendortest"
)

var intelFiles = []string{"tcb_info.json", "tcb_info_issuer_chain.pem", "qe_identity.json", "qe_identity_issuer_chain.pem",
	"pck_crl.der", "pck_crl_issuer_chain.pem", "root_crl.der"}

// A mirror serves files on loopback, and notes what it is asked.
type mirror struct {
	url   string
	mu    sync.Mutex
	files vendortest.Files
	asked []string
}

func newMirror(t testing.TB, files vendortest.Files) *mirror {
	m := &mirror{files: maps.Clone(files)}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.asked = append(m.asked, r.URL.RequestURI())
		m.files.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	m.url = server.URL
	return m
}

func (m *mirror) set(name string, data []byte) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.files[name] = data
}

// requests returns those made since the last call.
func (m *mirror) requests() (asked []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	asked, m.asked = m.asked, nil
	return asked
}

func sameRequests(a, b []string) bool {
	return slices.Equal(slices.Sorted(slices.Values(a)), slices.Sorted(slices.Values(b)))
}

// fetching returns a new verifier with a new client, as a new process would have.
func fetching(t testing.TB, s attest.Sample, url, cacheDir string) *attest.Verifier {
	client, err := collateral.New(collateral.Options{KDS: url, PCS: url, CacheDir: cacheDir})
	if err != nil {
		t.Fatal(err)
	}
	v := s.NewVerifier()
	v.Source = client
	return v
}

func TestFetchOnceThenVerifyOffline(t *testing.T) {
	intelRoutes := func(fmspc string) []string {
		return []string{"/tdx/certification/v4/tcb?fmspc=" + fmspc, "/tdx/certification/v4/qe/identity",
			"/IntelSGXRootCA.der", "/sgx/certification/v4/pckcrl?ca=platform&encoding=der"}
	}
	const tcb = "blSPL=4&teeSPL=1&snpSPL=24&ucodeSPL=219"
	chip := strings.Repeat("07", 64)
	for name, tc := range map[string]struct {
		sample func(*testing.T) attest.Sample
		want   []string
	}{
		"Turin": {func(*testing.T) attest.Sample { return attest.GeneratedSNP("Turin", 5) },
			[]string{"/vcek/v1/Turin/" + chip[:16] + "?fmcSPL=2&" + tcb, "/vcek/v1/Turin/cert_chain", "/vcek/v1/Turin/crl"}},
		"Genoa, which a version 2 report does not name": {func(*testing.T) attest.Sample { return attest.GeneratedSNP("Genoa", 2) },
			[]string{"/vcek/v1/Milan/" + chip + "?" + tcb, "/vcek/v1/Genoa/" + chip + "?" + tcb, "/vcek/v1/Genoa/cert_chain", "/vcek/v1/Genoa/crl"}},
		"TDX": {func(t *testing.T) attest.Sample {
			s, _ := attest.GeneratedTDX(t)
			return s
		}, intelRoutes("00806f050000")},
		"captured TDX": {func(t *testing.T) attest.Sample { return attest.Captured(t, "tdx-v4-uptodate", intelFiles...) }, intelRoutes("b0c06f000000")},
	} {
		t.Run(name, func(t *testing.T) {
			s, cache := tc.sample(t), t.TempDir()
			m, e := newMirror(t, s.Files), attest.MustParse(t, s.Evidence)
			v := fetching(t, s, m.url, cache)
			var group sync.WaitGroup
			for range 16 {
				group.Go(func() {
					if r, err := v.Verify(t.Context(), e); err != nil || attest.Outcome(r) != "" || !r.Genuine {
						t.Errorf("%v, %+v", err, r)
					}
				})
			}
			group.Wait()
			if got := m.requests(); !sameRequests(got, tc.want) {
				t.Errorf("asked for\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(tc.want, "\n"))
			}

			attest.WantOutcome(t, attest.MustVerify(t, fetching(t, s, m.url, cache), e), "", "")
			r := attest.MustVerify(t, fetching(t, s, "", cache), e)
			attest.WantOutcome(t, r, "", "")

			folder := t.TempDir()
			if err := collateral.Save(folder, r.Collateral); err != nil {
				t.Fatal(err)
			}
			if err := e.AttachDir(folder); err != nil {
				t.Fatal(err)
			}
			attest.WantOutcome(t, attest.MustVerify(t, s.NewVerifier(), e), "", "")
			attest.WantOutcome(t, attest.MustVerify(t, fetching(t, s, m.url, ""), e), "", "")
			if got := m.requests(); got != nil {
				t.Errorf("with everything at hand, asked for %v", got)
			}
		})
	}
}

// The host chooses what comes with its evidence, and a list stays in date long after the next.
func TestAnOldListFromTheHostHidesNoNewerOne(t *testing.T) {
	for name, generate := range map[string]func(testing.TB) (attest.Sample, []byte){"pck_crl.der": attest.GeneratedTDX, "crl.der": attest.RevocableSNP} {
		s, revoking := generate(t)
		m, cache, bare := newMirror(t, s.Files), t.TempDir(), attest.MustParse(t, s.Evidence)
		carried, attached := s.Evidence, attest.MustParse(t, s.Evidence)
		for _, f := range attest.MustVerify(t, fetching(t, s, m.url, ""), bare).Collateral {
			if strings.HasSuffix(f.Name, ".pem") {
				carried = append(carried, f.Data...)
			} else {
				carried = append(carried, pem.EncodeToMemory(&pem.Block{Type: "COLLATERAL", Bytes: f.Data})...)
			}
			if err := attached.Attach(f.Data); err != nil {
				t.Fatal(err)
			}
		}
		outcome := func(e *attest.Evidence, url, want string) {
			t.Helper()
			attest.WantOutcome(t, attest.MustVerify(t, fetching(t, s, url, cache), e), want, "")
		}
		// With nothing newer to be had, the host's serves, and a bad answer is not kept.
		outcome(attest.MustParse(t, carried), "", "")
		m.set(name, []byte(strings.Repeat("<p>Sign in to use this network.</p>", 9)))
		outcome(attest.MustParse(t, carried), m.url, "")

		m.set(name, revoking)
		outcome(attest.MustParse(t, carried), m.url, "not_revoked")
		outcome(attest.MustParse(t, carried), "", "not_revoked")
		outcome(attached, "", "not_revoked")
	}
}

func TestOldDocumentsFromTheHostHideNoEarlyOnes(t *testing.T) {
	s, early := attest.TDXWithEarlyDocuments(t)
	m, e, cache := newMirror(t, s.Files), attest.MustParse(t, s.Evidence, slices.Collect(maps.Values(s.Files))...), t.TempDir()
	for name, data := range early {
		m.set(name, data)
	}
	for i, c := range []struct {
		url    string
		update attest.TCBUpdate
		want   attest.TCBStatus
	}{
		{"", attest.EarlyUpdate, attest.UpToDate},
		{m.url, attest.EarlyUpdate, attest.OutOfDate},
		{"", attest.EarlyUpdate, attest.OutOfDate},
		{m.url, attest.StandardUpdate, attest.UpToDate},
		{"", attest.StandardUpdate, attest.UpToDate},
	} {
		v := fetching(t, s, c.url, cache)
		v.TCBUpdate = c.update
		if got := attest.MustVerify(t, v, e).Claims.TCBStatus; got != c.want {
			t.Errorf("step %d: got %s, want %s", i, got, c.want)
		}
	}
	want := []string{"/tdx/certification/v4/tcb?fmspc=00806f050000&update=early", "/tdx/certification/v4/qe/identity?update=early"}
	if got := m.requests(); !sameRequests(got, want) {
		t.Errorf("asked for %v", got)
	}
}

func TestExpiryEndsACachedList(t *testing.T) {
	s, revoking := attest.GeneratedTDX(t)
	m, e, cache := newMirror(t, s.Files), attest.MustParse(t, s.Evidence), t.TempDir()
	attest.WantOutcome(t, attest.MustVerify(t, fetching(t, s, m.url, cache), e), "", "")
	m.set("pck_crl.der", revoking)
	later := func(url string) *attest.Result {
		v := fetching(t, s, url, cache)
		at := v.Now().AddDate(0, 2, 0)
		v.Now = func() time.Time { return at }
		return attest.MustVerify(t, v, e)
	}
	attest.WantOutcome(t, later(""), "tcb_info? qe_identity? crl_present? tcb_level?", "the cached one is not valid at that time")
	attest.WantOutcome(t, later(m.url), "tcb_info qe_identity crl_valid not_revoked tcb_level?", "was revoked")
}

// Were the list only absent, a policy that waives that would accept the key.
func TestAnExpiredCachedListStillRevokes(t *testing.T) {
	s, revoking := attest.GeneratedTDX(t)
	s.Files["pck_crl.der"] = revoking
	e, cache := attest.MustParse(t, s.Evidence), t.TempDir()
	attest.WantOutcome(t, attest.MustVerify(t, fetching(t, s, newMirror(t, s.Files).url, cache), e), "not_revoked", "")
	v := fetching(t, s, "", cache)
	at := v.Now().AddDate(0, 2, 0)
	v.Now = func() time.Time { return at }
	r := attest.MustVerify(t, v, e)
	if attest.WantOutcome(t, r, "tcb_info? qe_identity? crl_present? crl_valid not_revoked tcb_level?", "was revoked"); r.Genuine {
		t.Error("genuine")
	}
}

func TestCollateralIssuedDuringTheFetch(t *testing.T) {
	s, _ := attest.GeneratedTDX(t)
	m := newMirror(t, s.Files)
	v := fetching(t, s, m.url, "")
	issued := v.Now().AddDate(0, -1, 0)
	clock := issued.Add(-time.Second)
	var mu sync.Mutex
	v.Now = func() time.Time {
		mu.Lock()
		defer mu.Unlock()
		if m.requests() != nil {
			clock = issued
		}
		return clock
	}
	attest.WantOutcome(t, attest.MustVerify(t, v, attest.MustParse(t, s.Evidence)), "", "")
}

func TestABadMirrorCannotPoisonTheCache(t *testing.T) {
	s, _ := attest.GeneratedTDX(t)
	m, e, cache := newMirror(t, s.Files), attest.MustParse(t, s.Evidence), t.TempDir()
	m.set("tcb_info.json", bytes.ReplaceAll(s.Files["tcb_info.json"], []byte("OutOfDate"), []byte("UpToDate")))
	m.set("pck_crl.der", []byte(strings.Repeat("<p>Sign in to use this network.</p>", 9)))
	attest.WantOutcome(t, attest.MustVerify(t, fetching(t, s, m.url, cache), e), "tcb_info crl_present? tcb_level?", "what was fetched is something else")
	attest.WantOutcome(t, attest.MustVerify(t, fetching(t, s, "", cache), e), "tcb_info? crl_present? tcb_level?", "none is cached")
	attest.WantOutcome(t, attest.MustVerify(t, fetching(t, s, newMirror(t, s.Files).url, cache), e), "", "")
}

func TestRootListFromAPCCS(t *testing.T) {
	s, _ := attest.GeneratedTDX(t)
	m := newMirror(t, s.Files)
	m.set("root_crl.der", nil)
	m.set("/sgx/certification/v4/rootcacrl", []byte(hex.EncodeToString(s.Files["root_crl.der"])))
	attest.WantOutcome(t, attest.MustVerify(t, fetching(t, s, m.url, ""), attest.MustParse(t, s.Evidence)), "", "")
}

func TestAnUnknownChipIsUndecided(t *testing.T) {
	s := attest.GeneratedSNP("Milan", 3)
	r := attest.MustVerify(t, fetching(t, s, newMirror(t, nil).url, ""), attest.MustParse(t, s.Evidence))
	attest.WantOutcome(t, r, "signature?", "not found (status 404")
}

func TestALaterProcessorIsNamedAsTheCause(t *testing.T) {
	s := attest.GeneratedSNP("Turin", 5)
	s.Evidence[0x189] = 0x50
	r := attest.MustVerify(t, fetching(t, s, newMirror(t, nil).url, ""), attest.MustParse(t, s.Evidence))
	attest.WantOutcome(t, r, "signature?", "not found")
	if hint := r.Checks[len(r.Checks)-1].Hint; !strings.Contains(hint, "family 0x1a model 0x50 is not known") {
		t.Errorf("the hint is %q", hint)
	}
}

func TestCapturedReportNeedsOnlyItsVCEKAndList(t *testing.T) {
	s := attest.Captured(t, "snp-milan-v2-debug", "vcek.der", "crl.der")
	e := attest.MustParse(t, s.Evidence)
	route := "/vcek/v1/Milan/" + e.Claims().SNP.ChipID.String() + "?blSPL=2&teeSPL=0&snpSPL=5&ucodeSPL=68"
	m := newMirror(t, s.Files)
	m.set(route, s.Files["vcek.der"])
	attest.WantOutcome(t, attest.MustVerify(t, fetching(t, s, m.url, ""), e), "", "")
	if got := m.requests(); !sameRequests(got, []string{route, "/vcek/v1/Milan/crl"}) {
		t.Errorf("asked for %v", got)
	}
}

func TestNothingIsFetchedForSimulatedEvidence(t *testing.T) {
	s := attest.GeneratedSNP("Milan", 3)
	copy(s.Evidence[0x1a0:], "CLOISTER-SIMULATED")
	m := newMirror(t, s.Files)
	attest.WantOutcome(t, attest.MustVerify(t, fetching(t, s, m.url, ""), attest.MustParse(t, s.Evidence)), "signature?", "")
	if got := m.requests(); got != nil {
		t.Errorf("asked for %v", got)
	}
}
