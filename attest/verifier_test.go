package attest

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cloister/cloister/attest/internal/mint"
	"github.com/cloister/cloister/attest/internal/pki"
	"github.com/cloister/cloister/attest/internal/snp"
	"github.com/cloister/cloister/attest/internal/tdx"
)

func TestPinnedCertificates(t *testing.T) {
	var got []string
	for _, root := range slices.Concat(pki.AMD().Roots, pki.Intel().Roots) {
		got = append(got, fmt.Sprintf("%s %x", root.Subject.CommonName, sha256.Sum256(root.Raw)))
	}
	if want := []string{
		"ARK-Milan 69d063b45344d26a2e94e1f4210de49ef555308287d4c174445c95639a540bcd",
		"ARK-Genoa 4c6598d19c18719c5dfd4a7d335f674e5bfe1d8f800cea2cf270c10d103db2f1",
		"ARK-Turin 1f084161a44bb6d93778a904877d4819cafa5d05ef4193b2ded9dd9c73dd3f6a",
		"Intel SGX Root CA 44a0196b2b99f889b8e149e95b807a350e7424964399e885a7cbb8ccfab674d3",
	}; !slices.Equal(got, want) {
		t.Errorf("roots:\n%s", strings.Join(got, "\n"))
	}
	// Verify takes these on trust, so here is where their signatures are checked.
	for i, ca := range pki.AMD().Intermediates {
		if !new(pki.Memo).Issued(ca, pki.AMD().Roots[i/2]) {
			t.Errorf("%s is not signed by its root", ca.Subject.CommonName)
		}
	}
}

func TestSimulatedAndRealNeverChangePlaces(t *testing.T) {
	type machine struct {
		root           *x509.Certificate
		real, declared *Evidence
	}
	amd, intel := newSNPMachine(snp.Milan, snp.VCEK), newTDXMachine()
	machines := []machine{{root: amd.amd.ARK.Cert, real: amd.evidence(t)}, {root: intel.intel.Root.Cert, real: intel.evidence(t)}}
	copy(amd.leaf.HWID, snp.SimulatedChip)
	copy(amd.report.Bytes(snp.ChipID), snp.SimulatedChip)
	intel.quote.UserData = []byte(tdx.SimulatedUserData)
	machines[0].declared, machines[1].declared = amd.evidence(t), intel.evidence(t)

	for _, m := range machines {
		asVendor := trusting(m.root)
		asSimulator := &Verifier{Now: asVendor.Now, SimRoots: []*x509.Certificate{m.root}, TPMRoots: []*x509.Certificate{m.root}}
		for _, tc := range []struct {
			v                  *Verifier
			e                  *Evidence
			notOK              string
			genuine, simulated bool
		}{
			{asVendor, m.real, "", true, false},
			{asVendor, m.declared, "chain", false, true},
			{asSimulator, m.real, "chain", false, false},
			{asSimulator, m.declared, "", false, true},
		} {
			r := verify(t, tc.v, tc.e)
			if wantOutcome(t, r, tc.notOK, ""); r.Genuine != tc.genuine || r.Simulated != tc.simulated || r.Platform.Simulated() != tc.simulated {
				t.Errorf("%s: genuine %v, simulated %v", r.Platform, r.Genuine, r.Simulated)
			}
		}
	}
}

func TestAKnownChainStillAnswersToTimeAndRevocation(t *testing.T) {
	m := newTDXMachine()
	v := trusting(m.intel.Root.Cert)
	e := m.evidence(t)
	wantOutcome(t, verify(t, v, e), "", "")

	v.Now = func() time.Time { return always.Until.Add(time.Second) }
	wantOutcome(t, verify(t, v, e), "cert_validity tcb_info qe_identity crl_valid tcb_level?", "expired")

	v.Now = func() time.Time { return today }
	attach(t, e, must(m.intel.CA.CRL(current, e.quote().PCK.Certificate)))
	wantOutcome(t, verify(t, v, e), "not_revoked", "was revoked")
}

func TestConcurrentUse(t *testing.T) {
	m := newTDXMachine()
	v := trusting(m.intel.Root.Cert)
	good := m.evidence(t)
	m.revokePCK = true
	var group sync.WaitGroup
	for e, want := range map[*Evidence]string{good: "", m.evidence(t): "not_revoked"} {
		for range 8 {
			group.Go(func() {
				r, err := v.Verify(t.Context(), e)
				if err != nil || outcome(r) != want {
					t.Errorf("%v, %+v", err, r)
					return
				}
				// A caller may do as it likes with its result.
				clear(r.Claims.TDX.XFAM)
				clear(r.Collateral[0].Data)
			})
		}
	}
	group.Wait()
	wantOutcome(t, verify(t, v, good), "", "")
}

func TestVerifyErrors(t *testing.T) {
	for _, e := range []*Evidence{nil, {}} {
		if _, err := new(Verifier).Verify(t.Context(), e); err == nil || err.Error() != "no evidence to verify" {
			t.Errorf("got %v", err)
		}
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := new(Verifier).Verify(ctx, newTDXMachine().evidence(t)); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestClaimsSurviveJSON(t *testing.T) {
	m := newSNPMachine(snp.Turin, snp.VCEK)
	m.report.SetUint(snp.Version, 5)
	for _, e := range []*Evidence{m.evidence(t), newTDXMachine().evidence(t)} {
		var back Claims
		if err := json.Unmarshal(must(json.Marshal(e.Claims())), &back); err != nil || !reflect.DeepEqual(back, e.Claims()) {
			t.Errorf("%v\ngot  %+v\nwant %+v", err, back, e.Claims())
		}
	}
}

func TestEveryCheckIsDocumented(t *testing.T) {
	manual := string(must(os.ReadFile("../docs/reference/checks.md")))
	names := regexp.MustCompile(`Check\w+ += "(\w+)"`).FindAllStringSubmatch(string(must(os.ReadFile("result.go"))), -1)
	if len(names) == 0 {
		t.Fatal("no checks found")
	}
	for _, name := range names {
		if !strings.Contains(manual, "`"+name[1]+"`") {
			t.Errorf("docs/reference/checks.md does not describe %s", name[1])
		}
	}
}

// Allocations stand for signatures tried, and do not vary with the machine's load.
func TestHostileCertificatesDoNotMultiplyTheWork(t *testing.T) {
	for name, hostile := range map[string]func(n int) (*Verifier, [][]byte){
		"leaves, and forged issuers": func(n int) (*Verifier, [][]byte) {
			m := newSNPMachine(snp.Milan, snp.VCEK)
			v := trusting(m.amd.ARK.Cert)
			m.amd = must(mint.NewAMD(snp.Milan, snp.VCEK, "test", rsaKeys()[2], rsaKeys()[2], always))
			parts := [][]byte{m.evidence(t).Bytes()}
			for range n {
				parts = append(parts, must(m.amd.Leaf(m.leaf, always)).Cert.Raw, must(m.amd.ARK.Issue(m.amd.ASK.Cert, m.amd.ASK.Key, always)).Cert.Raw)
			}
			return v, parts
		},
		"forged documents, and copies of their signer": func(n int) (*Verifier, [][]byte) {
			m := newTDXMachine()
			quote, files := m.sign()
			forged := bytes.ReplaceAll(files[fileInfo], []byte("OutOfDate"), []byte("UpToDate"))
			return trusting(m.intel.Root.Cert), append(slices.Repeat([][]byte{forged, m.intel.TCBSigner.Cert.Raw}, n), quote)
		},
	} {
		work := func(n int) float64 {
			v, parts := hostile(n)
			e := parse(t, must(json.Marshal(parts)))
			return testing.AllocsPerRun(1, func() { verify(t, v, e) })
		}
		if few, many := work(4), work(16); many > 5*few {
			t.Errorf("%s: four times as many cost %.0f allocations, against %.0f", name, many, few)
		}
	}
}

func TestImportsNoOtherModuleAndNoHTTP(t *testing.T) {
	const ours = "github.com/cloister/cloister/attest"
	for path := range strings.FieldsSeq(string(must(exec.Command("go", "list", "-deps", ".").Output()))) {
		if first, _, _ := strings.Cut(path, "/"); path == "net/http" || strings.Contains(first, ".") && !strings.HasPrefix(path, ours) {
			t.Errorf("attest depends on %s", path)
		}
	}
}
