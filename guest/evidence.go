//go:build linux && amd64

package guest

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"

	"github.com/google/go-configfs-tsm/configfs/linuxtsm"
	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/internal/sys"
	"github.com/cloister/cloister/guest/internal/tee"
	"github.com/cloister/cloister/guest/wire"
)

// A platform says where evidence comes from.
type platform struct {
	name string
	// openRoot is nil if the platform is simulated. open leaves its result in root.
	openRoot func() (*tee.Root, error)
	root     *tee.Root
	// digestAt is the offset of HOST_DATA or MRCONFIGID in simulated evidence.
	digestAt int
	// console says that the host can read what the kernel prints.
	console bool
}

var platforms = map[string]platform{
	"snp":     {openRoot: func() (*tee.Root, error) { return openHardware("/dev/sev-guest", tee.OpenSNP) }},
	"tdx":     {openRoot: func() (*tee.Root, error) { return openHardware("/dev/tdx_guest", tee.OpenTDX) }},
	"tpm":     {openRoot: openTPM},
	"sim-snp": {digestAt: 0xc0},
	"sim-tdx": {digestAt: 48 + 184},
}

func (p platform) simulated() bool { return p.openRoot == nil }

func measuredPlatform() (platform, error) {
	cmdline, err := os.ReadFile("/proc/cmdline")
	if err != nil {
		return platform{}, err
	}
	return platformOf(string(cmdline))
}

// platformOf reads the platform from the measured command line. Were it guessed
// from devices, a host could put a real TEE into simulation.
func platformOf(cmdline string) (platform, error) {
	var names []string
	var console bool
	for _, word := range strings.Fields(cmdline) {
		if name, ok := strings.CutPrefix(word, "cloister.platform="); ok {
			names = append(names, name)
		}
		console = console || strings.HasPrefix(word, "console=") && word != "console=null"
	}
	if len(names) != 1 {
		return platform{}, errors.New("the kernel's command line must name exactly one cloister.platform")
	}
	p, ok := platforms[names[0]]
	if !ok {
		return platform{}, fmt.Errorf("this agent cannot attest on platform %q", names[0])
	}
	p.name, p.console = names[0], console
	return p, nil
}

// open learns from the root of trust which manifest this VM is for. A guest that
// lacks the root which its command line names stops here.
func (p *platform) open() error {
	if p.simulated() {
		return nil
	}
	err := loadModules(p.name)
	if err == nil {
		p.root, err = p.openRoot()
	}
	if err != nil {
		return fmt.Errorf("this VM was told that it runs on %s, and cannot attest there: %w", p.name, err)
	}
	return nil
}

// openHardware mounts configfs where only the agent sees it. Whoever can reach it,
// or the device, can attest anything in this VM's name.
func openHardware(device string, open func(tee.Kernel) (*tee.Root, error)) (*tee.Root, error) {
	// A driver that is built in has no module whose loading could have failed.
	if _, err := os.Stat(device); err != nil {
		return nil, err
	}
	if err := mountKernelFS("configfs", "config"); err != nil {
		return open(tee.NewKernel(nil))
	}
	tsm, _ := linuxtsm.MakeClient() // nil if the kernel has only the device
	return open(tee.NewKernel(tsm))
}

func openTPM() (*tee.Root, error) {
	tpm, err := os.OpenFile("/dev/tpm0", os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	if err := mountKernelFS("securityfs", "security"); err != nil {
		return nil, err
	}
	eventLog, err := os.ReadFile("/sys/kernel/security/tpm0/binary_bios_measurements")
	if err != nil {
		return nil, err
	}
	return tee.OpenTPM(tpm, eventLog)
}

func mountKernelFS(fstype, name string) error {
	return sys.Mount(fstype, "/sys/kernel/"+name, noPrivilege|unix.MS_NOEXEC, "")
}

// An attester returns evidence over reportData, and the manifest digest that it binds.
type attester func(reportData [64]byte) (evidence []byte, digest manifest.Bytes32, err error)

func (p platform) attester(dialHost func() (net.Conn, error)) attester {
	return func(reportData [64]byte) (evidence []byte, digest manifest.Bytes32, err error) {
		if !p.simulated() {
			evidence, err = p.root.Attest(reportData)
		} else {
			evidence, err = askSimulator(dialHost, reportData)
		}
		switch {
		case err != nil:
			return nil, digest, fmt.Errorf("get evidence: %w", err)
		case len(evidence) < p.digestAt+len(digest) || len(evidence) > wire.MaxEvidence:
			return nil, digest, fmt.Errorf("get evidence: got %d bytes", len(evidence))
		case !p.simulated():
			return evidence, p.root.Manifest, nil
		}
		return evidence, manifest.Bytes32(evidence[p.digestAt:]), nil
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
