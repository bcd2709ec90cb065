package swtpm

import (
	"crypto/rand"
	"fmt"
	"io"

	"github.com/google/go-tpm/legacy/tpm2"
	"github.com/google/go-tpm/tpmutil"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// manufacture does what a TPM's maker would, before any guest exists.
func manufacture(tpm io.ReadWriter, digest manifest.Bytes32, certify Certifier) error {
	// Clearing zeroes the count of resets, so a quote shows whether the VM's boot
	// was the only one. To zero it again, a guest must destroy the key.
	if err := tpm2.Clear(tpm, tpm2.HandlePlatform, noPassword); err != nil {
		return fmt.Errorf("clear: %w", err)
	}
	if err := keepOneBank(tpm); err != nil {
		return fmt.Errorf("allocate the PCRs: %w", err)
	}
	key, public, err := tpm2.CreatePrimary(tpm, tpm2.HandleEndorsement, tpm2.PCRSelection{}, "", "", keyTemplate())
	if err == nil {
		err = tpm2.EvictControl(tpm, "", tpm2.HandleOwner, key, wire.TPMKey)
	}
	if err != nil {
		return fmt.Errorf("make the attestation key: %w", err)
	}
	certificate, err := certify(public)
	if err != nil {
		return err
	}
	for index, data := range map[tpmutil.Handle][]byte{wire.TPMCertificate: certificate, wire.TPMManifest: digest[:]} {
		err := tpm2.NVDefineSpace(tpm, tpm2.HandleOwner, index, "", "", nil, tpm2.AttrOwnerWrite|tpm2.AttrAuthRead|tpm2.AttrNoDA, uint16(len(data)))
		if err == nil {
			err = tpm2.NVWrite(tpm, tpm2.HandleOwner, index, "", data, 0)
		}
		if err != nil {
			return fmt.Errorf("write NV index %#x: %w", index, err)
		}
	}
	return tpm2.Shutdown(tpm, tpm2.StartupClear)
}

var noPassword = tpm2.AuthCommand{Session: tpm2.HandlePasswordSession, Attributes: tpm2.AttrContinueSession}

// keyTemplate describes a key that signs only what the TPM itself made. A primary
// key follows from its template, so a part of this one is random and forgotten.
func keyTemplate() tpm2.Public {
	unique := make([]byte, 48)
	_, _ = rand.Read(unique) // documented never to fail
	return tpm2.Public{
		Type: tpm2.AlgECC, NameAlg: tpm2.AlgSHA384, Attributes: tpm2.FlagSignerDefault | tpm2.FlagNoDA,
		ECCParameters: &tpm2.ECCParams{
			Sign: &tpm2.SigScheme{Alg: tpm2.AlgECDSA, Hash: tpm2.AlgSHA384}, CurveID: tpm2.CurveNISTP384, Point: tpm2.ECPoint{XRaw: unique},
		},
	}
}

// keepOneBank leaves SHA-384, which is TDX's hash. The firmware hashes the kernel
// and the initrd once for each bank, and under emulation that takes seconds.
// go-tpm does not have this command.
func keepOneBank(tpm io.ReadWriter) error {
	const pcrAllocate = 0x12b
	type selection struct {
		Bank tpm2.Algorithm
		Size byte
		PCRs [3]byte
	}
	session, err := tpmutil.Pack(noPassword)
	if err != nil {
		return err
	}
	_, code, err := tpmutil.RunCommand(tpm, tpm2.TagSessions, pcrAllocate, tpm2.HandlePlatform, tpmutil.U32Bytes(session), uint32(4),
		selection{Bank: tpm2.AlgSHA1, Size: 3}, selection{Bank: tpm2.AlgSHA256, Size: 3}, selection{Bank: tpm2.AlgSHA512, Size: 3},
		selection{tpm2.AlgSHA384, 3, [3]byte{0xff, 0xff, 0xff}})
	if err == nil && code != tpmutil.RCSuccess {
		err = fmt.Errorf("response code %#x", code)
	}
	return err
}
