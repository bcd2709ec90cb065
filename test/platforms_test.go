package test

import (
	"bytes"
	"context"
	"crypto/sha512"
	"crypto/tls"
	"encoding/binary"
	"encoding/json"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/collateral"
	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/policies"
)

// TestPlatformScripts runs the scripts that name a platform of their own.
func TestPlatformScripts(t *testing.T) {
	needVM(t)
	t.Parallel()
	testscript.Run(t, platformScripts(t))
}

func platformScripts(t *testing.T, env ...string) testscript.Params {
	repo, err := filepath.Abs("..")
	check(t, err)
	for _, name := range []string{"CLOISTER_DEBIAN_MIRROR", "HTTPS_PROXY", "https_proxy", "SSL_CERT_FILE"} {
		env = append(env, name+"="+os.Getenv(name))
	}
	params := scriptParams(t, "testdata/platforms")
	setup := params.Setup
	params.Setup = func(e *testscript.Env) error {
		e.Vars = append(append(e.Vars, env...), "REPO="+repo)
		return setup(e)
	}
	return params
}

// Here the measurements are OVMF's and the kernel's, and the signature is swtpm's.
func TestOVMFMeasuresAChangedInitrd(t *testing.T) {
	needVM(t)
	needFirmware(t, attest.TPM)
	t.Parallel()
	var booted host.Spec
	var evidence []byte
	h := &hostileHost{change: func(spec *host.Spec) {
		data, err := os.ReadFile(spec.Initrd)
		check(t, err)
		spec.Initrd = filepath.Join(t.TempDir(), "initrd")
		check(t, os.WriteFile(spec.Initrd, append(data, 0, 0, 0, 0), 0o644))
		booted = *spec
	}}
	h.intercept = func(owner net.Conn, vm host.VM) {
		if conn, hello, err := greet(vm, newKey()); err == nil {
			evidence = hello.Evidence
			_ = conn.Send(hello) // not a job, so the agent turns to the next caller
		}
		h.relay(owner, vm)
	}
	job, _ := canaryJob(t)
	job.Platform = attest.TPM
	result, err := h.run(t, job)
	wantRefused(t, result, err, "measurement")
	for _, c := range result.Attestation.Checks {
		if !c.OK && (!strings.HasPrefix(c.Actual, "pcr9=") || strings.Contains(c.Actual, " ")) {
			t.Errorf("failed: %+v; want only PCR 9 to differ", c)
		}
	}

	// TDX has the same firmware, which then sends these events to its RTMRs.
	var saved struct {
		Log []byte `json:"event_log"`
	}
	check(t, json.Unmarshal(evidence, &saved))
	want, err := measure.TDX(measure.Boot{Firmware: booted.Firmware, Kernel: booted.Kernel, Initrd: booted.Initrd, Cmdline: booted.Cmdline})
	check(t, err)
	if rtmr1, rtmr2 := asRTMRs(saved.Log); !bytes.Equal(rtmr1, want.RTMRs[1]) || !bytes.Equal(rtmr2, want.RTMRs[2]) {
		t.Errorf("the log gives %x and %x, and the prediction %x", rtmr1, rtmr2, want.RTMRs[1:])
	}
}

// asRTMRs replays a TPM's log of the SHA-384 bank, with the PCRs mapped as edk2
// maps them. A register gets one separator, however many PCRs it stands for.
func asRTMRs(log []byte) (rtmr1, rtmr2 []byte) {
	const separator = 4
	u32 := binary.LittleEndian.Uint32
	extend := func(register, digest []byte) []byte { return new(sha512.Sum384(slices.Concat(register, digest)))[:] }
	rtmr1, rtmr2 = make([]byte, 48), make([]byte, 48)
	for log = log[32+u32(log[28:]):]; len(log) > 0; log = log[66+u32(log[62:]):] {
		switch pcr, kind, digest := u32(log), u32(log[4:]), log[14:62]; {
		case pcr >= 8:
			rtmr2 = extend(rtmr2, digest)
		case pcr >= 2 && pcr <= 6 && (kind != separator || pcr == 2):
			rtmr1 = extend(rtmr1, digest)
		}
	}
	return rtmr1, rtmr2
}

// The simulator is at hand and would answer, but the agent does not ask it.
func TestAGuestWithoutItsPlatformStops(t *testing.T) {
	needVM(t)
	t.Parallel()
	h := &hostileHost{change: func(spec *host.Spec) { spec.Cmdline = strings.Replace(spec.Cmdline, "=sim-snp", "=snp", 1) }}
	job, _ := canaryJob(t)
	result, err := h.run(t, job)
	if result.ExitStatus != 125 || !strings.Contains(result.Detail, "told that it runs on snp, and cannot attest there") || h.fromOwner.Len() > 0 {
		t.Errorf("got status %d and %v, after sending %d bytes", result.ExitStatus, err, h.fromOwner.Len())
	}
}

func TestAKilledRunLeavesNoTPM(t *testing.T) {
	needVM(t)
	needFirmware(t, attest.TPM)
	t.Parallel()
	temp := t.TempDir()
	cmd := runCommand(t)
	cmd.Args, cmd.Dir, cmd.Env = []string{cmd.Path, "run", "--platform", "tpm", "--kernel", "stock", "--accel", "tcg", "true"}, temp, append(cmd.Env, "TMPDIR="+temp)
	check(t, cmd.Start())
	var children []int
	if !eventually(func() bool {
		children = []int{childRunning(cmd.Process.Pid, "clientfd"), childRunning(cmd.Process.Pid, "tpm-crb")}
		return slices.Min(children) > 0
	}) {
		t.Errorf("swtpm and QEMU are %v", children)
	}
	check(t, cmd.Process.Signal(syscall.SIGKILL))
	_ = cmd.Wait()
	for _, pid := range children {
		if !eventually(func() bool { return procFile(pid, "cmdline") == "" }) {
			t.Errorf("still running: %q", procFile(pid, "cmdline"))
		}
	}
	if left, _ := os.ReadDir(temp); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

// A reportOnly host answers with a report that needs AMD's certificates.
type reportOnly struct {
	spec host.Spec
}

func (r *reportOnly) Launch(_ context.Context, spec host.Spec) (host.VM, error) {
	r.spec = spec
	return r, nil
}

func (*reportOnly) VMM() string   { return "none" }
func (*reportOnly) Accel() string { return "none" }
func (*reportOnly) Destroy()      {}

func (r *reportOnly) Dial() (net.Conn, error) {
	report := make([]byte, 1184)
	// Version, policy, algorithm, the CPUID of a Milan, and a chip id.
	report[0], report[0x0a], report[0x34], report[0x188], report[0x189], report[0x1a0] = 3, 3, 1, 0x19, 1, 0xc1
	near, far := net.Pipe()
	go func() {
		// Nothing but the signature is left to find fault with.
		secure, hello := tls.Server(far, tlsConfig(newKey())), wire.Hello{Evidence: report}
		if secure.Handshake() == nil {
			bound, _ := hello.Keys.BindChannel(secure.ConnectionState())
			copy(report[0x50:], bound[:])
			copy(report[0xc0:], r.spec.Manifest[:])
			_ = wire.NewConn(secure).Send(&hello)
			_, _ = secure.Read(make([]byte, 1))
		}
	}()
	return near, nil
}

func TestAVendorsOutageFailsARunAndRefusesNothing(t *testing.T) {
	needVM(t)
	mirror := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) }))
	defer mirror.Close()
	source, err := collateral.New(collateral.Options{KDS: mirror.URL})
	check(t, err)
	policy, err := policies.Parse("p", []byte("version: 1\nmanifest: any\nplatforms: {snp: {products: any, measurements: any, allow: [stock_kernel]}}"))
	check(t, err)
	client := newClient(t)
	client.Kernel, client.Runner, client.Collateral = "stock", new(reportOnly), source
	result, err := client.Run(t.Context(), launcher.Job{Platform: attest.SNP, Policy: policy, Command: []string{"true"}})
	_, refused := errors.AsType[*launcher.RefusedError](err)
	if _, outage := errors.AsType[*attest.Outage](err); refused || !outage || result.ExitStatus != 125 {
		t.Errorf("status %d: %v", result.ExitStatus, err)
	}
}

func TestARunOnHardwareAsksForCollateral(t *testing.T) {
	needVM(t)
	needFirmware(t, attest.SNP)
	var asked atomic.Bool
	mirror := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		asked.CompareAndSwap(false, strings.HasPrefix(r.URL.Path, "/vcek/v1/Milan/c100"))
		http.NotFound(w, r)
	}))
	defer mirror.Close()
	t.Setenv("CLOISTER_KDS_URL", mirror.URL)
	t.Setenv("CLOISTER_PCS_URL", mirror.URL)
	policy, err := policies.Parse("p", []byte("version: 1\nmanifest: any\nplatforms: {snp: {products: any, measurements: any, allow: [stock_kernel]}}"))
	check(t, err)
	client, runner := newClient(t), new(reportOnly)
	client.Kernel, client.Runner = "stock", runner
	result, err := client.Run(t.Context(), launcher.Job{Platform: attest.SNP, Policy: policy, Command: []string{"true"}})
	wantRefused(t, result, err, "signature")
	if !asked.Load() || !strings.HasSuffix(runner.spec.Cmdline, "cloister.platform=snp") || !strings.Contains(runner.spec.Firmware, "ovmf") {
		t.Errorf("asked for the VCEK: %v; launched %+v", asked.Load(), runner.spec)
	}
}
