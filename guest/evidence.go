//go:build linux && amd64

package guest

import (
	"errors"
	"fmt"
	"io"
	"net"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// A platform says where evidence comes from and how to read it.
type platform struct {
	// digestAt is the offset of HOST_DATA in a report, or MRCONFIGID in a quote.
	digestAt int
}

var platforms = map[string]platform{
	"sim-snp": {digestAt: 0xc0},
	"sim-tdx": {digestAt: 48 + 184},
}

// platformOf reads the platform from the measured command line. Were it guessed
// from devices, a host could put a real TEE into simulation.
func platformOf(cmdline string) (platform, error) {
	var names []string
	for _, word := range strings.Fields(cmdline) {
		if name, ok := strings.CutPrefix(word, "cloister.platform="); ok {
			names = append(names, name)
		}
	}
	if len(names) != 1 {
		return platform{}, errors.New("the kernel's command line must name exactly one cloister.platform")
	}
	p, ok := platforms[names[0]]
	if !ok {
		return platform{}, fmt.Errorf("this agent cannot attest on platform %q", names[0])
	}
	return p, nil
}

// An attester returns evidence over reportData, and the manifest digest in it.
type attester func(reportData [64]byte) (evidence []byte, digest manifest.Bytes32, err error)

func (p platform) attester(dialHost func() (net.Conn, error)) attester {
	return func(reportData [64]byte) ([]byte, manifest.Bytes32, error) {
		var digest manifest.Bytes32
		evidence, err := askSimulator(dialHost, reportData)
		if err != nil {
			return nil, digest, fmt.Errorf("get evidence: %w", err)
		}
		if len(evidence) < p.digestAt+len(digest) || len(evidence) > wire.MaxEvidence {
			return nil, digest, fmt.Errorf("get evidence: got %d bytes", len(evidence))
		}
		copy(digest[:], evidence[p.digestAt:])
		return evidence, digest, nil
	}
}

func askSimulator(dialHost func() (net.Conn, error), reportData [64]byte) ([]byte, error) {
	conn, err := dialHost()
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.Close() }()
	if _, err := conn.Write(append([]byte{wire.ServiceSimulator}, reportData[:]...)); err != nil {
		return nil, err
	}
	return io.ReadAll(io.LimitReader(conn, wire.MaxEvidence+1))
}
