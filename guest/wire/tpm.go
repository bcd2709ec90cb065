package wire

// Where a host leaves, in a new TPM, what the agent needs to quote.
const (
	// TPMKey is the persistent handle of the attestation key.
	TPMKey = 0x8101_0002
	// TPMCertificate is the NV index of that key's certificate.
	TPMCertificate = 0x0180_0001
	// TPMManifest is the NV index of the manifest's digest.
	TPMManifest = 0x0180_0002
)
