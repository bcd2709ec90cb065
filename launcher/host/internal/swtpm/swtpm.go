// Package swtpm gives one VM a TPM of its own. The TPM's state is in memory and
// its socket has no name, so nothing is left however this process ends.
package swtpm

import (
	"cmp"
	"context"
	"crypto"
	"fmt"
	"os"
	"os/exec"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/launcher/host/internal/jail"
	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// A TPM is a running swtpm.
type TPM struct {
	*vmm.Process
	// Socket is for the VMM to inherit, and for the caller to close.
	Socket *os.File
}

// A Certifier returns a certificate, in DER, for a new attestation key.
type Certifier func(crypto.PublicKey) ([]byte, error)

// Find returns the path of swtpm.
func Find() (string, error) {
	path, err := exec.LookPath("swtpm")
	if err != nil {
		return "", &vmm.SetupError{Problem: "swtpm was not found", Cure: `install it with "sudo apt-get install swtpm"`}
	}
	return path, nil
}

// Start makes a TPM that holds a certified attestation key and the manifest's
// digest, and leaves it powered off for QEMU's tpm-emulator backend.
func Start(ctx context.Context, digest manifest.Bytes32, certify Certifier) (*TPM, error) {
	state, err := memoryFile()
	if err != nil {
		return nil, err
	}
	defer func() { _ = state.Close() }()
	factory, err := spawn(state, "--fd", "3", "--flags", "not-need-init,startup-clear")
	if err != nil {
		return nil, err
	}
	defer func() { _ = factory.Socket.Close() }()
	defer context.AfterFunc(ctx, factory.Kill)()
	if err = manufacture(factory.Socket, digest, certify); err != nil {
		err = cmp.Or(context.Cause(ctx), factory.Failure(), fmt.Errorf("prepare the TPM: %w", err))
	}
	if factory.Kill(); err != nil {
		return nil, err
	}
	return spawn(state, "--ctrl", "type=unixio,clientfd=3")
}

func spawn(state *os.File, channel ...string) (*TPM, error) {
	path, err := Find()
	if err != nil {
		return nil, err
	}
	ours, theirs, err := socketPair()
	if err != nil {
		return nil, err
	}
	defer func() { _ = theirs.Close() }()
	cmd := exec.Command(path, append([]string{"socket", "--tpm2", "--tpmstate", "backend-uri=file:///proc/self/fd/4"}, channel...)...)
	cmd.ExtraFiles = []*os.File{theirs, state}
	process, err := vmm.Spawn("swtpm", cmd, jail.Cell{User: jail.NewUser(), Memory: 256 << 20})
	if err != nil {
		_ = ours.Close()
		return nil, err
	}
	return &TPM{process, ours}, nil
}
