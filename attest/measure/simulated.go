package measure

// A simulated VM boots a plain BIOS, which has neither SEV nor TDVF metadata.
// The values in this file stand in for it. Policies pin the results, so they
// must never change.

// SimulatedSNP is [SNP] with a fixed stand-in for the firmware's metadata: a
// secrets page at 0x80d000, a CPUID page at 0x80e000, a kernel-hashes page at
// 0x810000 with the table at 0x810c00, and further vCPUs starting at 0x80b004.
func SimulatedSNP(b Boot) (Measurement, error) {
	afterFirmware, err := b.require(firmwarePages)
	if err != nil {
		return Measurement{}, err
	}
	return sevLayout{
		sections: []sevSection{
			{0x80d000, pageSize, sectionSecrets},
			{0x80e000, pageSize, sectionCPUID},
			{0x810000, pageSize, sectionHashes},
		},
		hashesGPA: 0x810c00,
		apStart:   0x80b004,
	}.measure(b, afterFirmware)
}

// SimulatedTDX is [TDX] with a fixed stand-in for the firmware's metadata: one
// measured section that holds the whole file and ends at 4 GiB. RTMR0 has one
// event, the SHA-384 of "cloister simulated RTMR0".
func SimulatedTDX(b Boot) (Measurement, error) {
	mrtd, err := b.require(simulatedMRTD)
	if err != nil {
		return Measurement{}, err
	}
	return b.withRTMRs(mrtd, replay(sha384([]byte("cloister simulated RTMR0"))))
}

func (fw firmware) simulatedMRTD() []byte {
	return mrtd([]tdvfSection{{gpa: fw.base(), size: uint64(len(fw)), added: true, measured: fw}}, false)
}
