package keys

import (
	"context"
	"errors"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/collateral"
	"github.com/cloister/cloister/attest/sim"
)

// An emptySource has nothing, and notes what it was asked for.
type emptySource []attest.Kind

func (s *emptySource) Fetch(_ context.Context, r attest.Request, _ func([][]byte) bool) ([][]byte, error) {
	if r.Kind == attest.KindVCEK { // the others are asked for at the same time
		*s = append(*s, r.Kind)
	}
	return nil, fs.ErrNotExist
}

func TestBrokerAsksItsSource(t *testing.T) {
	var asked emptySource
	s := serve(t, newHome(t, ""), Options{Source: &asked})
	c := s.client(t, "", ScopeAdmin)
	putSecret(t, c, "salt", "one", []byte("version: 1\nplatforms: {snp: {measurements: any, products: any}}\nmanifest: any\nrelease: {allow: any_code}"))
	report := make([]byte, 1184)
	// Version, policy, algorithm, the CPUID of a Milan, and a chip id.
	report[0], report[0x0a], report[0x34], report[0x188], report[0x189], report[0x1a0] = 3, 3, 1, 0x19, 1, 0xc1
	r := newGuest(c.Key(), "salt").request(c)
	r.Evidence = report
	_, err := c.Release(t.Context(), r)
	if s.stop(); !failed(err, "report_data") || !slices.Contains(asked, attest.KindVCEK) {
		t.Errorf("got %v, after asking for %v", err, asked)
	}
}

// asHardware makes a simulated report one that needs AMD's certificate.
func asHardware(r Request) Request {
	r.Evidence = slices.Clone(r.Evidence[:1184])
	r.Evidence[0x1a0] ^= 1
	return r
}

func TestAnOutageIsNoRefusal(t *testing.T) {
	t.Parallel()
	var status atomic.Int32
	var retryAfter atomic.Value
	kds := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Retry-After", retryAfter.Load().(string))
		w.WriteHeader(int(status.Load()))
	}))
	defer kds.Close()
	open := func(answer int32, after string) *Client {
		status.Store(answer)
		retryAfter.Store(after)
		c := serve(t, newHome(t, ""), Options{Source: must(collateral.New(collateral.Options{KDS: kds.URL}))}).client(t, "", ScopeAdmin)
		putSecret(t, c, "salt", "one", []byte("version: 1\nplatforms: {snp: {measurements: any, products: any}}\nmanifest: any\nrelease: {max: 1, allow: any_code}"))
		return c
	}

	c := open(http.StatusTooManyRequests, "600")
	r, last := asHardware(newGuest(c.Key(), "salt").request(c)), lastEntry(t, c)
	for range 2 { // with one nonce
		_, err := c.Release(t.Context(), r)
		if e, ok := errors.AsType[*Error](err); !ok || e.Code != VendorOutage || e.RetryAfter < 500 {
			t.Fatalf("got %#v", err)
		}
	}
	if lastEntry(t, c).Index != last.Index {
		t.Errorf("the log has %+v", lastEntry(t, c))
	}
	r.Evidence[0x50] ^= 1
	if _, err := c.Release(t.Context(), r); !failed(err, "report_data") {
		t.Errorf("evidence that is wrong in any case gives %v", err)
	}

	// The client tries again when told to, and by then AMD says that it has no such chip.
	c = open(http.StatusForbidden, "")
	start := time.Now()
	time.AfterFunc(minRetryAfter/2, func() { status.Store(http.StatusNotFound) })
	_, err := c.Release(t.Context(), asHardware(newGuest(c.Key(), "salt").request(c)))
	if !failed(err, attest.CheckSignature) || time.Since(start) < minRetryAfter {
		t.Errorf("after %v: %v", time.Since(start), err)
	}
}

func TestAStoreThatFailsRefusesNothing(t *testing.T) {
	s := serve(t, newHome(t, ""), Options{})
	c := s.client(t, "", ScopeAdmin)
	putSecret(t, c, "salt", "one", anyJob())
	r := newGuest(c.Key(), "salt").request(c)
	check(t, s.core.records.Close())
	for _, err := range []error{only(c.Challenge(t.Context())), only(c.Needs(t.Context(), r.Job)), only(c.Release(t.Context(), r))} {
		wantError(t, err, Unavailable, "the broker failed")
	}
}

func TestTheOwnersCollateralIsVerified(t *testing.T) {
	c := serve(t, newHome(t, ""), Options{}).client(t, "", ScopeAdmin)
	putSecret(t, c, "salt", "one", anyJob())
	g := newGuest(c.Key(), "salt")
	verifier := attest.Verifier{SimRoots: must(sim.Roots(simDir))}
	var files [][]byte
	for _, f := range must(verifier.Verify(t.Context(), must(attest.Parse(g.request(c).Evidence)))).Collateral {
		files = append(files, f.Data)
	}
	release := func(files ...[]byte) error {
		r := g.request(c)
		r.Evidence, r.Collateral = r.Evidence[:1184], files
		return only(c.Release(t.Context(), r))
	}
	check(t, release(files...))
	if err := release(); !failed(err, attest.CheckSignature) {
		t.Errorf("with none, after an owner has sent some: %v", err)
	}
	wantError(t, release(slices.Repeat(files, maxCollateralFiles)...), TooLarge, "more collateral")
	wantError(t, release(make([]byte, maxCollateralBytes+1)), TooLarge, "more collateral")
	files[0][len(files[0])-1] ^= 1
	if err := release(files...); !failed(err, attest.CheckChain) {
		t.Errorf("with a forged certificate: %v", err)
	}
}
