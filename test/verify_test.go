package test

import (
	"bytes"
	"crypto/ed25519"
	"crypto/x509"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/sim"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/policies"
)

// TestReviewScript runs the scripts of the reviewer's commands that need
// evidence. Each finds the files of generatedEvidence in its folder.
func TestReviewScript(t *testing.T) {
	home := t.TempDir()
	files := generatedEvidence(t, launcher.Dirs{State: filepath.Join(home, "state")}.Simulator())
	params := scriptParams(t, "testdata/review")
	setup := params.Setup
	params.Setup = func(env *testscript.Env) error {
		errs := []error{setup(env)}
		env.Setenv("CLOISTER_HOME", home)
		errs = append(errs, os.CopyFS(env.WorkDir, os.DirFS("testdata/receipts")))
		for name, data := range files {
			errs = append(errs, os.WriteFile(filepath.Join(env.WorkDir, name), data, 0o600))
		}
		return errors.Join(errs...)
	}
	testscript.Run(t, params)
}

// TestPolicyInitThenRun needs the guest bundle and a VM.
func TestPolicyInitThenRun(t *testing.T) {
	if testing.Short() {
		t.Skip("boots VMs")
	}
	testscript.Run(t, scriptParams(t, "testdata/review/vm"))
}

// generatedEvidence signs for a guest whose measurement is aa..., whose RTMRs
// are 10..., 11... and 12..., whose host data is dd... and whose nonce is c0ffee.
func generatedEvidence(t *testing.T, simulator string) map[string][]byte {
	authority, err := sim.Open(simulator)
	if err != nil {
		t.Fatal(err)
	}
	register := func(b byte) []byte { return bytes.Repeat([]byte{b}, 48) }
	files := map[string][]byte{}
	for name, platform := range map[string]attest.Platform{"snp": attest.SimSNP, "tdx": attest.SimTDX} {
		for _, fault := range []string{"", "-debug", "-old", "-other"} {
			g := sim.Guest{Platform: platform, Measurement: register(0xaa), HostData: register(0xdd)[:32], Debug: fault == "-debug", OldTCB: fault == "-old"}
			if fault == "-other" {
				g.Measurement = register(0xbb)
			}
			if platform == attest.SimTDX {
				g.RTMRs = [][]byte{register(0x10), register(0x11), register(0x12)}
			}
			if files[name+fault+".bin"], err = authority.Attest(g, [64]byte{0xc0, 0xff, 0xee}); err != nil {
				t.Fatal(err)
			}
		}
		good := files[name+".bin"]
		evidence, err := attest.Parse(good)
		if err != nil {
			t.Fatal(err)
		}
		files[name+"-bare.bin"] = evidence.Bytes()
		files[name+"-forged.bin"] = bytes.Replace(files[name+"-other.bin"], register(0xbb), register(0xaa), 1)
		files[name+"-tail.bin"] = append(evidence.Bytes(), "a remark"...)
		files[name+"-cut.bin"] = good[:700]
		files[name+".hex"] = []byte("\ufeff0x" + strings.ToUpper(hex.EncodeToString(good)) + "\r\n")
		files[name+".json"] = fmt.Appendf(nil, `{"report": %q}`, base64.StdEncoding.EncodeToString(good))
	}
	key, err := x509.MarshalPKCS8PrivateKey(ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)))
	if err != nil {
		t.Fatal(err)
	}
	files["key.pem"] = pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})
	roots, err := sim.Roots(simulator)
	if err != nil {
		t.Fatal(err)
	}
	files["roots.yaml"] = []byte(anyGuest("manifest: any\nsimulator_roots:"))
	for _, root := range roots {
		files["roots.yaml"] = fmt.Appendf(files["roots.yaml"], "  - %q\n", pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: root.Raw}))
	}
	return files
}

// A capture is evidence from real hardware, with what is known of it.
type capture struct {
	dir       string
	Platform  attest.Platform `json:"platform"`
	At        string          `json:"at"`
	Genuine   bool            `json:"genuine"`
	Complete  bool            `json:"complete"`
	TCBStatus string          `json:"tcb_status"`
	Fields    struct {
		Measurement string `json:"measurement"`
		MRTD        string `json:"mrtd"`
		RTMR2       string `json:"rtmr2"`
		ReportData  string `json:"report_data"`
		Nonce       string `json:"nonce"`
		HostData    string `json:"host_data"`
		MRConfigID  string `json:"mrconfigid"`
		Bank        string `json:"bank"`
		Debug       bool   `json:"debug"`
	} `json:"fields"`
}

func loadCaptures(t *testing.T, pattern string) []capture {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join("..", "..", "shared", "evidence", pattern, "case.json"))
	if err != nil || len(paths) == 0 {
		t.Skip("no captures from hardware are at hand")
	}
	var captures []capture
	for _, path := range paths {
		c := capture{dir: filepath.Dir(path)}
		if err := json.Unmarshal(c.read(t, "case.json"), &c); err != nil {
			t.Fatal(err)
		}
		if c.At == "" {
			c.At = "2026-01-01"
		}
		captures = append(captures, c)
	}
	return captures
}

func (c capture) path(name string) string { return filepath.Join(c.dir, name) }

func (c capture) read(t *testing.T, name string) []byte {
	t.Helper()
	data, err := os.ReadFile(c.path(name))
	if err != nil {
		t.Error(err)
	}
	return data
}

func (c capture) has(name string) bool {
	_, err := os.Stat(c.path(name))
	return err == nil
}

func (c capture) flags() []string { return []string{"--offline", "--collateral", c.dir, "--at", c.At} }

// baselineStatus works out from the case alone how verify should exit.
func (c capture) baselineStatus() int {
	switch {
	case c.Fields.Debug, c.TCBStatus != "" && c.TCBStatus != "UpToDate", c.Fields.Bank == "sha1":
		return 1
	case !c.Complete, c.Platform == attest.TPM, c.Platform == attest.SNP && !c.has("crl.der"):
		return 2
	}
	return 0
}

// review runs a reviewer's command with home as its only state.
func review(t *testing.T, home string, args ...string) (stdout, stderr string, status int) {
	t.Helper()
	var out, errOut strings.Builder
	cmd := exec.CommandContext(t.Context(), filepath.Join(binDir, "cloister"), args...)
	cmd.Env, cmd.Stdout, cmd.Stderr = []string{"CLOISTER_HOME=" + home}, &out, &errOut
	if err := cmd.Run(); err != nil && cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return out.String(), errOut.String(), cmd.ProcessState.ExitCode()
}

func reviewJSON(t *testing.T, home string, wantStatus int, args ...string) policies.Verdict {
	t.Helper()
	stdout, stderr, status := review(t, home, append(args, "--json")...)
	var v policies.Verdict
	if err := json.Unmarshal([]byte(stdout), &v); err != nil || status != wantStatus {
		t.Fatalf("%v: exit status %d, want %d; %v\n%s%s", args, status, wantStatus, err, stdout, stderr)
	}
	return v
}

func TestVerifyCaptures(t *testing.T) {
	for _, c := range loadCaptures(t, "*") {
		originals, _ := filepath.Glob(c.path("original.*")) // the pattern is valid
		for _, path := range append(originals, c.path("evidence.bin")) {
			t.Run(filepath.Base(c.dir)+"/"+filepath.Base(path), func(t *testing.T) {
				home, f := t.TempDir(), c.Fields
				v := reviewJSON(t, home, c.baselineStatus(), append([]string{"verify", path}, c.flags()...)...)
				// A TPM is genuine only under a root that a policy names.
				if v.Accepted != (c.baselineStatus() == 0) || v.Genuine != (c.Genuine && c.Platform != attest.TPM) ||
					v.Simulated || v.Platform != c.Platform || string(v.Claims.TCBStatus) != c.TCBStatus {
					t.Errorf("got %+v", v)
				}
				for _, claims := range []attest.Claims{v.Claims, reviewJSON(t, home, 0, "inspect", path).Claims} {
					if claims.ReportData.String() != f.ReportData+f.Nonce || claims.HostData.String() != f.HostData+f.MRConfigID || claims.Debug != f.Debug ||
						c.Platform != attest.TPM && claims.Measurement.String() != f.Measurement+f.MRTD ||
						c.Platform == attest.TDX && claims.RTMRs[2].String() != f.RTMR2 {
						t.Errorf("got claims %+v, want %+v", claims, f)
					}
				}
			})
		}
	}
}

// A policy drafted from a capture, with what it leaves to a person done, accepts
// that capture unless the baseline refuses it, and never its neighbour.
func TestPolicyFromCaptures(t *testing.T) {
	captures := slices.DeleteFunc(loadCaptures(t, "*"), func(c capture) bool { return !c.Complete || c.TCBStatus == "NoMatchingLevel" })
	for i, c := range captures {
		t.Run(filepath.Base(c.dir), func(t *testing.T) {
			home := t.TempDir()
			text, stderr, status := review(t, home, append([]string{"policy", "init", "--evidence", c.path("evidence.bin")}, c.flags()...)...)
			if status != 0 || !strings.Contains(stderr, "trusts what it saw") {
				t.Fatalf("exit status %d: %s", status, stderr)
			}
			text = strings.Replace(text, "# allow:", "allow:", 1)
			if c.Platform == attest.TPM {
				chain := string(c.read(t, "cert_chain.pem"))
				text = strings.Replace(text, "roots: FILL-IN", fmt.Sprintf("roots: %q", chain[strings.LastIndex(chain, "-----BEGIN"):]), 1)
			}
			policy := filepath.Join(home, "policy.yaml")
			if err := os.WriteFile(policy, []byte(text), 0o600); err != nil {
				t.Fatal(err)
			}
			for _, try := range []struct {
				capture
				status int
			}{{c, c.baselineStatus() % 2}, {captures[(i+1)%len(captures)], 1}} {
				v := reviewJSON(t, home, try.status, append([]string{"verify", try.path("evidence.bin"), "--policy", policy}, try.flags()...)...)
				if try.dir == c.dir && !v.Genuine {
					t.Errorf("not genuine: %+v", v.Checks)
				}
			}
		})
	}
}

// mirror serves a capture's collateral at the vendors' paths.
func (c capture) mirror(t *testing.T, requests *atomic.Int32) string {
	mux := http.NewServeMux()
	for path, parts := range map[string][3]string{
		"/vcek/v1/Milan/{chip}":             {"vcek.der"},
		"/vcek/v1/Milan/cert_chain":         {"cert_chain.pem"},
		"/vcek/v1/Milan/crl":                {"crl.der"},
		"/IntelSGXRootCA.der":               {"root_crl.der"},
		"/tdx/certification/v4/tcb":         {"tcb_info.json", "TCB-Info-Issuer-Chain", "tcb_info_issuer_chain.pem"},
		"/tdx/certification/v4/qe/identity": {"qe_identity.json", "SGX-Enclave-Identity-Issuer-Chain", "qe_identity_issuer_chain.pem"},
		"/sgx/certification/v4/pckcrl":      {"pck_crl.der", "SGX-PCK-CRL-Issuer-Chain", "pck_crl_issuer_chain.pem"},
	} {
		mux.HandleFunc(path, func(w http.ResponseWriter, r *http.Request) {
			requests.Add(1)
			if parts[1] != "" {
				w.Header().Set(parts[1], url.PathEscape(string(c.read(t, parts[2]))))
			}
			http.ServeFile(w, r, c.path(parts[0]))
		})
	}
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	return server.URL
}

// The help shows the defaults. A fetch would, on failure, go to the vendors.
func TestVerifyUsesTheSameMirrorsAsRun(t *testing.T) {
	cmd := exec.CommandContext(t.Context(), filepath.Join(binDir, "cloister"), "verify", "--help")
	cmd.Env = []string{"CLOISTER_KDS_URL=http://127.0.0.1:1/amd", "CLOISTER_PCS_URL=http://127.0.0.1:1/intel"}
	if out, err := cmd.Output(); err != nil || !strings.Contains(string(out), ":1/amd") || !strings.Contains(string(out), ":1/intel") {
		t.Errorf("the mirrors are not the defaults: %v\n%s", err, out)
	}
}

func TestCollateralForAnAirGappedReview(t *testing.T) {
	for _, c := range append(loadCaptures(t, "snp-milan-v3"), loadCaptures(t, "tdx-v4-uptodate")...) {
		t.Run(string(c.Platform), func(t *testing.T) {
			var requests atomic.Int32
			mirror, connected, airGapped, folder := c.mirror(t, &requests), t.TempDir(), t.TempDir(), filepath.Join(t.TempDir(), "für später")
			args := func(first ...string) []string {
				return append(first, c.path("evidence.bin"), "--at", c.At, "--kds-url", mirror, "--pcs-url", mirror)
			}
			reviewJSON(t, airGapped, 2, args("verify", "--offline")...)
			if n := requests.Load(); n != 0 {
				t.Fatalf("--offline made %d requests", n)
			}
			if stdout, stderr, status := review(t, connected, args("collateral", "fetch", "--out", folder)...); status != 0 || !strings.Contains(stdout, "crl") {
				t.Fatalf("exit status %d\n%s%s", status, stdout, stderr)
			}
			fetched := requests.Load()
			reviewJSON(t, airGapped, 0, args("verify", "--offline", "--collateral", folder)...)
			reviewJSON(t, connected, 0, args("verify")...)
			if n := requests.Load(); n != fetched {
				t.Errorf("with a folder or a cache, verify made %d requests", n-fetched)
			}
			_, stderr, status := review(t, connected, append(args("collateral", "fetch", "--out", folder), "--at", "2029-01-01")...)
			if status != 2 || !strings.Contains(stderr, "crl_valid") {
				t.Errorf("stale collateral gives exit status %d: %s", status, stderr)
			}
		})
	}
}
