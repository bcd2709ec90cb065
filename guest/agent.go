//go:build linux && amd64

// Package guest is the agent: PID 1 of the VM, and the only program in it that
// an owner trusts. It proves what it is, accepts the one manifest that the VM
// was launched for, runs that workload confined, and ends the VM.
package guest

import (
	"crypto/ed25519"
	"crypto/hpke"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime/debug"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/internal/scratch"
	"github.com/cloister/cloister/guest/internal/sys"
	"github.com/cloister/cloister/guest/wire"
)

// Main runs the agent, or the scratch or egress server or a rehearsal if that is
// what this process was started as. It does not return.
func Main() {
	scratch.RunStage()
	runEgressStage()
	runRehearsalStage()
	if os.Getpid() != 1 || os.Args[0] != "/init" {
		_, _ = fmt.Fprintln(os.Stderr, `cloister-guest runs only inside a guest: use "cloister run"`)
		os.Exit(2)
	}
	// Whoever may know of an error has been told of it.
	if err := run(); err != nil {
		_ = os.WriteFile(kernelLog, fmt.Appendf(nil, "<2>cloister: the agent ends: %.500v\n", err), 0)
	}
	// A reset ends the VM under every VMM. Firecracker has no way to power off.
	_ = unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART)
	os.Exit(1) // the kernel panics, which also ends the VM
}

func run() error {
	link, platform, err := start()
	if err != nil {
		return err
	}
	logCrashes()
	mux, err := wire.Multiplex(link, false)
	if err != nil {
		return err
	}
	a, err := newAgent(platform.attester(mux.Open))
	if err != nil {
		return err
	}
	a.console = platform.console
	// The goodbye tells the host that this end is no failure.
	a.platform, a.dialHost, a.halt = platform.name, mux.Open, func() error { return errors.Join(mux.GoAway(), mux.Close()) }
	return a.serve(mux)
}

// kernelLog stays in the guest's memory, and the workload cannot read it.
const kernelLog = "/dev/kmsg"

// logCrashes has a panic of the agent's written beside the kernel's own.
func logCrashes() {
	if log, err := os.OpenFile(kernelLog, os.O_WRONLY, 0); err == nil {
		_ = sys.Set("/proc/sys/kernel/printk_devkmsg", "on\n") // or else it keeps only ten writes
		_, _ = debug.SetCrashOutput(log, debug.CrashOptions{}), log.Close()
	}
}

// start returns when this process may make keys that no other VM has.
func start() (*os.File, platform, error) {
	if len(os.Args) == 3 && os.Args[1] == restoredArg {
		return resume(os.Args[2])
	}
	link, err := openLink()
	if err != nil {
		return nil, platform{}, err
	}
	host := wire.NewConn(link)
	p, err := boot()
	if err != nil {
		// Nothing private is in the guest yet, so the host may hear why.
		_ = host.Send(failure(err))
		_, _ = host.Next() // until the host has read that and hangs up
		return nil, p, err
	}
	if err = host.Send(&wire.Ready{Version: wire.Version}); err == nil && p.simulated() {
		link, err = awaitStart(link)
	}
	return link, p, err
}

// An agent's keys are made after boot and never leave its memory.
type agent struct {
	platform   string
	console    bool
	attester   attester
	dialHost   func() (net.Conn, error)
	halt       func() error // ends the VM
	mountImage func(manifest.Image) (wire.ImageConfig, error)
	tls        *tls.Config
	signing    ed25519.PrivateKey
	encryption hpke.PrivateKey
	public     wire.Keys
	clock      clock
	// greeting counts the connections that are being attested.
	greeting atomic.Int32
}

func newAgent(attester attester) (*agent, error) {
	public, signing, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	// TLS 1.3 starts what it signs with 64 spaces, and no label of ours does.
	config, err := wire.TLSConfig(signing)
	if err != nil {
		return nil, err
	}
	encryption, err := wire.NewEncryptionKey()
	if err != nil {
		return nil, err
	}
	keys := wire.Keys{Signing: manifest.Bytes32(public), Encryption: encryption.PublicKey().Bytes()}
	return &agent{attester: attester, mountImage: mountImage, tls: config, signing: signing, encryption: encryption, public: keys}, nil
}
