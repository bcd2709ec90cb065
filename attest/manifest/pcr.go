package manifest

import "crypto/sha512"

// PCR is the register that binds a manifest on a TPM, which has no HOST_DATA.
// Neither firmware nor kernel extends it, and only a restart resets it.
const PCR = 15

// PCREvent returns the one digest by which PCR is extended, in the SHA-384 bank.
func PCREvent(digest []byte) [48]byte {
	return sha512.Sum384(append([]byte("cloister manifest v1\x00"), digest...))
}
