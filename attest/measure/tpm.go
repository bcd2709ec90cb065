package measure

import (
	"crypto/sha512"
	"errors"
	"maps"
	"slices"
)

// TPM predicts what OVMF and the kernel leave in a TPM's SHA-384 bank. PCR 0
// covers the firmware, PCR 2 that no option ROM ran, PCR 4 the kernel, and PCR 9
// the command line and the initrd. The events are those of RTMR1 and RTMR2.
func TPM(b Boot) (Measurement, error) {
	kernel, err := b.loadedKernel()
	if err != nil {
		return Measurement{}, err
	}
	pcr9, err := b.rtmr2()
	if err != nil {
		return Measurement{}, err
	}
	pcrs := map[int][]byte{2: replay(separatorEvent), 4: replay(kernel, callingEvent, separatorEvent), 9: pcr9}
	if b.PCR0 != nil {
		if pcrs[0] = b.PCR0; len(b.PCR0) != sha512.Size384 {
			return Measurement{}, errors.New("PCR 0 is not 48 bytes")
		}
	}
	var all []byte
	for _, n := range slices.Sorted(maps.Keys(pcrs)) {
		all = append(all, pcrs[n]...)
	}
	return Measurement{Digest: sha384(all), PCRs: pcrs}, nil
}
