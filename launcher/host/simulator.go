package host

import (
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"

	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/attest/sim"
	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// A Fault makes the simulator give the evidence that a bad host or guest would,
// so that users can test a refusal. The verifier is not told of it.
type Fault string

// The faults.
const (
	FaultMeasurement Fault = "measurement" // other boot files
	FaultSignature   Fault = "signature"   // a forged report
	FaultDebug       Fault = "debug"       // a guest whose memory the host can read
	FaultOldTCB      Fault = "old-tcb"     // unpatched firmware
	FaultStaleNonce  Fault = "stale-nonce" // a report made for another connection
	FaultManifest    Fault = "manifest"    // a VM launched for another job
)

func (f Fault) check() error {
	known := []Fault{FaultMeasurement, FaultSignature, FaultDebug, FaultOldTCB, FaultStaleNonce, FaultManifest}
	if f != "" && !slices.Contains(known, f) {
		return fmt.Errorf("unknown fault %q: use one of %v", f, known)
	}
	return nil
}

// A simulator plays the secure processor of one VM.
type simulator struct {
	authority *sim.Authority
	guest     sim.Guest
	fault     Fault
}

// background starts f, and returns a function that waits for its result.
func background[T any](f func() (T, error)) func() (T, error) {
	result := sync.OnceValues(f)
	go func() { _, _ = result() }()
	return result
}

// startMeasuring measures the very files that the VMM is given, while it boots them.
func startMeasuring(c vmm.Config) func() (measure.Measurement, error) {
	return background(func() (measure.Measurement, error) {
		return measure.For(string(c.Platform), measure.Boot{Firmware: c.Firmware, Kernel: c.Kernel, Initrd: c.Initrd, Cmdline: c.Cmdline, CPUs: c.CPUs})
	})
}

func newSimulator(spec Spec, authority func() (*sim.Authority, error), measured func() (measure.Measurement, error)) (*simulator, error) {
	m, err := measured()
	if err != nil {
		return nil, fmt.Errorf("measure the boot files: %w", err)
	}
	switch spec.Fault {
	case FaultMeasurement:
		_, _ = rand.Read(m.Digest)
	case FaultManifest:
		_, _ = rand.Read(spec.Manifest[:])
	}
	s := &simulator{fault: spec.Fault, guest: sim.Guest{
		Platform: spec.Platform, Measurement: m.Digest, RTMRs: m.RTMRs, HostData: spec.Manifest[:],
		Debug: spec.Fault == FaultDebug, OldTCB: spec.Fault == FaultOldTCB, BadSignature: spec.Fault == FaultSignature,
	}}
	s.authority, err = authority()
	return s, err
}

func (s *simulator) answer(conn net.Conn) error {
	var reportData [64]byte
	if _, err := io.ReadFull(conn, reportData[:]); err != nil {
		return err
	}
	if s.fault == FaultStaleNonce {
		_, _ = rand.Read(reportData[:])
	}
	evidence, err := s.authority.Attest(s.guest, reportData)
	if err != nil {
		return err
	}
	_, err = conn.Write(evidence)
	return err
}
