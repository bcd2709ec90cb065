package attest_test

import (
	"bytes"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/collateral"
	"github.com/cloister/cloister/attest/internal/mint"
	"github.com/cloister/cloister/attest/internal/vendortest"
)

func listen(t *testing.T, handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

func down() string {
	server := httptest.NewServer(nil)
	server.Close()
	return server.URL
}

func relayed(t *testing.T, s attest.Sample, files vendortest.Files) *attest.Evidence {
	e := attest.MustParse(t, s.Evidence)
	if err := e.AttachRelayed(slices.Collect(maps.Values(files))); err != nil {
		t.Fatal(err)
	}
	return e
}

func outages(r *attest.Result) string {
	var names []string
	for _, c := range r.Checks {
		if c.Outage != nil {
			names = append(names, c.Name)
		}
	}
	return strings.Join(names, " ")
}

// The service answers none until it has been asked for all.
func TestFetchesRunSideBySide(t *testing.T) {
	tdx, _ := attest.GeneratedTDX(t)
	for n, s := range map[int32]attest.Sample{4: tdx, 2: attest.GeneratedSNP("Milan", 3)} {
		var asked atomic.Int32
		all := make(chan struct{})
		url := listen(t, func(w http.ResponseWriter, r *http.Request) {
			if asked.Add(1) == n {
				close(all)
			}
			select {
			case <-all:
				s.Files.ServeHTTP(w, r)
			case <-time.After(5 * time.Second):
				http.NotFound(w, r)
			}
		})
		attest.WantOutcome(t, attest.MustVerify(t, fetching(t, s, url, ""), attest.MustParse(t, s.Evidence)), "", "")
	}
}

func TestAnOutageLeavesChecksUndecided(t *testing.T) {
	tdx, _ := attest.GeneratedTDX(t)
	snp, other := attest.GeneratedSNP("Milan", 3), attest.GeneratedSNP("Genoa", 3)
	noChain := maps.Clone(snp.Files)
	delete(noChain, "cert_chain.pem")
	busy := listen(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Retry-After", "600")
		w.WriteHeader(http.StatusTooManyRequests)
	})
	portal := listen(t, func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write([]byte("<p>Sign in.</p>")) })
	for name, c := range map[string]struct {
		sample          attest.Sample
		brought         vendortest.Files
		monthsLater     int
		offline, online string
	}{
		"a bare quote":           {tdx, nil, 0, "tcb_info? qe_identity? crl_present? tcb_level?", "tcb_info? qe_identity? crl_present? tcb_level?"},
		"a bare report":          {snp, nil, 0, "signature?", "signature?"},
		"expired collateral":     {tdx, tdx.Files, 2, "tcb_info qe_identity crl_valid tcb_level?", "tcb_info? qe_identity? crl_valid? tcb_level?"},
		"another chip's VCEK":    {snp, other.Files, 0, "signature chain", "signature?"},
		"an expired VCEK":        {snp, snp.Files, 600, "cert_validity crl_valid", "signature?"},
		"an issuer not yet seen": {snp, noChain, 0, "chain", "chain?"},
		"all that a quote needs": {tdx, tdx.Files, 0, "", ""},
		"all that a report does": {snp, snp.Files, 0, "", ""},
	} {
		for _, url := range []string{"", down(), busy, portal} {
			v := fetching(t, c.sample, url, "")
			at := v.Now().AddDate(0, c.monthsLater, 0)
			v.Now = func() time.Time { return at }
			r := attest.MustVerify(t, v, relayed(t, c.sample, c.brought))
			want, wantOutages := c.online, strings.ReplaceAll(strings.TrimSuffix(c.online, " tcb_level?"), "?", "")
			if url == "" {
				want, wantOutages = c.offline, ""
			}
			if got := attest.Outcome(r); got != want || outages(r) != wantOutages {
				t.Errorf("%s, from %q: not OK: %q, want %q; outages: %q", name, url, got, want, outages(r))
			}
		}
	}
	r := attest.MustVerify(t, fetching(t, snp, newMirror(t, nil).url, ""), attest.MustParse(t, snp.Evidence))
	if outages(r) != "" {
		t.Error("a chip that AMD does not know counts as an outage")
	}
}

func TestRelayedCollateralHidesNothingAndIsNotKept(t *testing.T) {
	s, revoking := attest.GeneratedTDX(t)
	cache, m := t.TempDir(), newMirror(t, s.Files)
	outcome := func(files vendortest.Files, url, want string) {
		t.Helper()
		attest.WantOutcome(t, attest.MustVerify(t, fetching(t, s, url, cache), relayed(t, s, files)), want, "")
	}
	outcome(s.Files, down(), "")
	outcome(nil, "", "tcb_info? qe_identity? crl_present? tcb_level?")
	forged := maps.Clone(s.Files)
	forged["tcb_info.json"] = bytes.ReplaceAll(s.Files["tcb_info.json"], []byte("OutOfDate"), []byte("UpToDate"))
	outcome(forged, "", "tcb_info tcb_level?")

	m.set("pck_crl.der", revoking)
	outcome(s.Files, m.url, "not_revoked")
	outcome(s.Files, down(), "not_revoked")

	err := attest.MustParse(t, s.Evidence).AttachRelayed(slices.Repeat([][]byte{revoking}, 65))
	if err == nil || !strings.Contains(err.Error(), "too many") {
		t.Errorf("65 lists give %v", err)
	}
}

func TestAnOutageRevivesNoEarlierEvaluation(t *testing.T) {
	sample, _ := attest.GeneratedTDX(t)
	now := sample.NewVerifier().Now()
	for evaluation, want := range map[int]string{1: "", 99: "tcb_info? qe_identity? tcb_level?"} {
		offline := strings.Replace(want, "?", "", 2)
		s, seen := attest.TDXWithOtherDocuments(t, evaluation, mint.Period{From: now.AddDate(0, 0, -9), Until: now.Add(-time.Hour)})
		cache := t.TempDir()
		before := fetching(t, s, newMirror(t, seen).url, cache)
		before.TCBUpdate, before.Now = attest.EarlyUpdate, func() time.Time { return now.AddDate(0, 0, -1) }
		attest.WantOutcome(t, attest.MustVerify(t, before, attest.MustParse(t, s.Evidence)), "", "")

		for url, want := range map[string]string{down(): want, "": offline} {
			v := fetching(t, s, url, cache)
			v.TCBUpdate = attest.EarlyUpdate
			attest.WantOutcome(t, attest.MustVerify(t, v, relayed(t, s, s.Files)), want, "")
		}
	}
}

func withEvaluation99(t *testing.T) (attest.Sample, vendortest.Files) {
	sample, _ := attest.GeneratedTDX(t)
	now := sample.NewVerifier().Now()
	return attest.TDXWithOtherDocuments(t, 99, mint.Period{From: now.AddDate(0, 0, -9), Until: now.Add(time.Hour)})
}

func TestAMirrorThatLagsReplacesNothing(t *testing.T) {
	s, later := withEvaluation99(t)
	for _, c := range []struct{ cached, served vendortest.Files }{{later, s.Files}, {s.Files, later}} {
		cache := t.TempDir()
		evaluation := func(url string) int {
			source, err := collateral.New(collateral.Options{PCS: url, CacheDir: cache, Patient: true})
			if err != nil {
				t.Fatal(err)
			}
			v := s.NewVerifier()
			v.Source = source
			return attest.MustVerify(t, v, attest.MustParse(t, s.Evidence)).Claims.TDX.TCBEvaluationDataNumber
		}
		evaluation(newMirror(t, c.cached).url)
		paths, _ := filepath.Glob(filepath.Join(cache, "*.json")) // the pattern is valid
		for _, path := range paths {
			entry, err := os.ReadFile(path)
			if err != nil || os.WriteFile(path, bytes.Replace(entry, []byte(`"fetched":"2`), []byte(`"fetched":"1`), 1), 0o600) != nil {
				t.Fatal("cannot age", path)
			}
		}
		if with, after := evaluation(newMirror(t, c.served).url), evaluation(""); with != 99 || after != 99 {
			t.Errorf("the evaluation is %d, and afterwards %d", with, after)
		}
	}
}

func TestTheLatestEvaluationCountsWhoeverHasIt(t *testing.T) {
	s, later := withEvaluation99(t)
	for _, c := range []struct{ cached, relayed vendortest.Files }{{later, s.Files}, {s.Files, later}} {
		cache := t.TempDir()
		evaluation := func(url string, files vendortest.Files) int {
			return attest.MustVerify(t, fetching(t, s, url, cache), relayed(t, s, files)).Claims.TDX.TCBEvaluationDataNumber
		}
		own := evaluation(newMirror(t, c.cached).url, nil)
		if with, after := evaluation(down(), c.relayed), evaluation("", nil); with != 99 || after != own {
			t.Errorf("the cache had %d; with the relayed ones it is %d, and afterwards %d", own, with, after)
		}
	}
}
