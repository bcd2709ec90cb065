package host

import (
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/attest/sim"
)

// A Fault makes the simulator give the evidence that a bad host or guest would,
// so that users can rehearse a refusal. The verifier is not told of it.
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

var simulated = map[attest.Platform]struct {
	measure     func(measure.Boot) (measure.Measurement, error)
	signatureAt int // in the evidence
}{
	attest.SimSNP: {measure.SimulatedSNP, 0x2a0},
	attest.SimTDX: {measure.SimulatedTDX, 48 + 584 + 4},
}

// A simulator plays the secure processor of one VM.
type simulator struct {
	// ready waits until the boot files are measured and the keys are loaded.
	ready     func() error
	authority *sim.Authority
	guest     sim.Guest
	fault     Fault
}

// startSimulator measures the very files that the VMM is given, while it boots them.
func startSimulator(dir string, spec Spec) *simulator {
	s := &simulator{fault: spec.Fault}
	s.ready = sync.OnceValue(func() error {
		m, err := simulated[spec.Platform].measure(measure.Boot{
			Firmware: spec.Firmware, Kernel: spec.Kernel, Initrd: spec.Initrd, Cmdline: spec.Cmdline, CPUs: spec.CPUs,
		})
		if err != nil {
			return fmt.Errorf("measure the boot files: %w", err)
		}
		switch spec.Fault {
		case FaultMeasurement:
			_, _ = rand.Read(m.Digest)
		case FaultManifest:
			_, _ = rand.Read(spec.Manifest[:])
		}
		s.guest = sim.Guest{
			Platform: spec.Platform, Measurement: m.Digest, RTMRs: m.RTMRs, HostData: spec.Manifest[:],
			Debug: spec.Fault == FaultDebug, OldTCB: spec.Fault == FaultOldTCB,
		}
		s.authority, err = sim.Open(dir)
		return err
	})
	go func() { _ = s.ready() }()
	return s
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
	if s.fault == FaultSignature {
		evidence[simulated[s.guest.Platform].signatureAt+8] ^= 1
	}
	_, err = conn.Write(evidence)
	return err
}
