package swtpm

import (
	"bytes"
	"crypto"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/google/go-tpm/legacy/tpm2"
	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// control sends one of swtpm's control commands, as QEMU would.
func control(t *testing.T, tpm *TPM, rights []byte, command ...byte) {
	t.Helper()
	must(t, unix.Sendmsg(int(tpm.Socket.Fd()), command, rights, nil, 0))
	var result uint32
	if err := binary.Read(tpm.Socket, binary.BigEndian, &result); err != nil || result != 0 {
		t.Fatalf("control command %x: result %#x, %v", command, result, err)
	}
}

func TestAGuestCannotHideARestart(t *testing.T) {
	var certified crypto.PublicKey
	digest := manifest.Bytes32{1, 2, 3}
	tpm, err := Start(t.Context(), digest, func(key crypto.PublicKey) ([]byte, error) { certified = key; return []byte("certificate"), nil })
	must(t, err)
	defer tpm.Kill()
	guest, theirs, err := socketPair()
	must(t, err)
	defer func() { must(t, errors.Join(guest.Close(), theirs.Close(), tpm.Socket.Close())) }()
	control(t, tpm, unix.UnixRights(int(theirs.Fd())), 0, 0, 0, 0x10)
	boot := func() (resets uint32) {
		control(t, tpm, nil, 0, 0, 0, 2, 0, 0, 0, 0)
		must(t, tpm2.Startup(guest, tpm2.StartupClear))
		quote, _, err := tpm2.QuoteRaw(guest, wire.TPMKey, "", "", nil, tpm2.PCRSelection{Hash: tpm2.AlgSHA384, PCRs: []int{0}}, tpm2.AlgNull)
		must(t, err)
		decoded, err := tpm2.DecodeAttestationData(quote)
		must(t, err)
		return decoded.ClockInfo.ResetCount
	}
	if first, second := boot(), boot(); first != 1 || second != 2 {
		t.Errorf("two boots quote %d and %d resets, want 1 and 2", first, second)
	}
	if got, err := tpm2.NVReadEx(guest, wire.TPMManifest, wire.TPMManifest, "", 0); err != nil || !bytes.Equal(got, digest[:]) {
		t.Errorf("the digest is %x, %v", got, err)
	}
	if err := tpm2.PCRReset(guest, manifest.PCR); err == nil || !strings.Contains(err.Error(), "bad locality") {
		t.Errorf("resetting the manifest's PCR: %v", err)
	}

	// Clearing zeroes the count, and the key cannot then be had again.
	public, _, _, err := tpm2.ReadPublic(guest, wire.TPMKey)
	must(t, err)
	must(t, tpm2.Clear(guest, tpm2.HandleLockout, noPassword))
	if _, _, _, err := tpm2.ReadPublic(guest, wire.TPMKey); err == nil || !strings.Contains(err.Error(), "handle") {
		t.Errorf("reading the key of a cleared TPM: %v", err)
	}
	for _, unique := range []tpm2.ECPoint{public.ECCParameters.Point, {}, {XRaw: make([]byte, 48)}} {
		public.ECCParameters.Point = unique
		handle, key, err := tpm2.CreatePrimary(guest, tpm2.HandleEndorsement, tpm2.PCRSelection{}, "", "", public)
		must(t, errors.Join(err, tpm2.FlushContext(guest, handle)))
		if certified.(interface{ Equal(crypto.PublicKey) bool }).Equal(key) {
			t.Error("a guest can make the certified key again")
		}
	}
}

func TestStartFails(t *testing.T) {
	refuse := func(crypto.PublicKey) ([]byte, error) { return nil, io.ErrClosedPipe }
	if _, err := Start(t.Context(), manifest.Bytes32{}, refuse); !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("with no certificate: %v", err)
	}
	dir := t.TempDir()
	t.Setenv("PATH", dir)
	if _, err := Start(t.Context(), manifest.Bytes32{}, refuse); err == nil || !strings.Contains(err.Error(), "apt-get install swtpm") {
		t.Errorf("with no swtpm: %v", err)
	}
	must(t, os.WriteFile(dir+"/swtpm", []byte("#!/bin/sh\necho unknown option >&2; exit 1"), 0o755))
	if _, err := Start(t.Context(), manifest.Bytes32{}, refuse); err == nil || !strings.Contains(err.Error(), "swtpm failed (exit status 1): unknown option") {
		t.Errorf("with a swtpm that fails: %v", err)
	}
}
