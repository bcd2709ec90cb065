//go:build linux && amd64

package guest

import (
	"crypto/ed25519"
	"crypto/tls"
	"errors"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/internal/confine"
	"github.com/cloister/cloister/guest/internal/sys"
	"github.com/cloister/cloister/guest/wire"
)

// An emulator spends most of a short run translating code that it meets for the first
// time. So a simulated guest that is to wait in a pool goes through a run beforehand.
//
// That happens in a child with namespaces of its own, before the agent has any key.
// It plays both owner and agent, with an empty image and a command that is not there.
// It is given no link and mounts no disk, so the host can only ask for it.

const rehearsalName = "cloister-rehearsal"

// rehearse returns when the child and all that it made are gone.
func rehearse() error {
	child, err := os.StartProcess("/init", []string{rehearsalName}, &os.ProcAttr{
		Files: []*os.File{os.Stdin, os.Stdout, os.Stderr},
		Sys:   &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWPID},
	})
	if err != nil {
		return err
	}
	if state, err := child.Wait(); err != nil || !state.Success() {
		return errors.Join(errors.New("the rehearsal failed"), err)
	}
	return nil
}

// runRehearsalStage returns only if this process is not that child.
func runRehearsalStage() {
	if os.Args[0] != rehearsalName || os.Getpid() != 1 {
		return
	} else if playBothParts() != nil {
		os.Exit(1)
	}
	os.Exit(0)
}

func playBothParts() error {
	var digest manifest.Bytes32
	a, err := newAgent(func([64]byte) ([]byte, manifest.Bytes32, error) { return []byte("no evidence"), digest, nil })
	if err := errors.Join(err, sys.Mount("proc", "/proc", 0, ""), confine.PrepareAnother()); err != nil {
		return err
	}
	a.dialHost = func() (net.Conn, error) { return nil, net.ErrClosed }
	a.mountImage = func(manifest.Image) (wire.ImageConfig, error) {
		if err := errors.Join(
			sys.Mount("tmpfs", imageDir, 0, ""), os.MkdirAll(imageDir+"/"+wire.DiskRoot+"/etc", 0o755),
			os.WriteFile(imageDir+"/"+wire.DiskRoot+"/etc/hosts", nil, 0o644), os.WriteFile(imageDir+"/"+wire.DiskConfig, []byte("{}"), 0o644),
		); err != nil {
			return wire.ImageConfig{}, err
		}
		return readConfig(imageDir)
	}
	key := manifest.Bytes32(a.signing.Public().(ed25519.PublicKey))
	m := manifest.Manifest{
		Version: manifest.Version, Interactive: true, Owner: key, Nonce: key, Image: manifest.Image{RootHash: key, Blocks: 1},
		Limits: manifest.Limits{CPUs: 1, Memory: 1 << 30, Disk: 1 << 20, PIDs: 8},
	}
	encoded, err := m.Encode()
	if err != nil {
		return err
	}
	digest = manifest.Digest(encoded)

	near, far := net.Pipe()
	go func() {
		if s := a.greet(far, nil); s != nil {
			if _, err := s.run(); err != nil {
				os.Exit(1)
			}
		}
	}()
	return playOwner(tls.Client(near, a.tls), encoded)
}

func playOwner(secure *tls.Conn, encoded []byte) error {
	conn := wire.NewConn(secure)
	if err := errors.Join(
		conn.Receive(new(wire.Hello)), conn.Send(&wire.Job{Manifest: encoded, Mode: wire.Sandbox}),
		conn.Send(new(wire.Begin)), conn.Receive(new(wire.Started)),
	); err != nil {
		return err
	}
	mux, err := wire.Multiplex(secure, true)
	if err != nil {
		return err
	}
	ask := func(request wire.Request, answers ...wire.Message) error {
		stream, err := mux.Open()
		if err != nil {
			return err
		}
		conn := wire.NewConn(stream)
		err = conn.Send(&request)
		for _, answer := range answers {
			err = errors.Join(err, conn.Receive(answer))
		}
		return errors.Join(err, stream.Close())
	}
	return errors.Join(
		ask(wire.Request{Exec: &wire.Exec{Args: []string{"absent"}, Entrypoint: true}}, new(wire.Started), new(wire.Exit)),
		ask(wire.Request{Finish: true}, new(wire.Started), new(wire.Exit), new(wire.Account)),
	)
}
