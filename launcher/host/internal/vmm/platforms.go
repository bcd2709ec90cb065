package vmm

import "github.com/cloister/cloister/attest"

// A Platform is what a kind of VM needs of its host, whichever VMM runs it.
type Platform struct {
	// Devices are what the VMM opens besides KVM's.
	Devices []string
	// QuoteService says that the VMM connects to QuoteSocket.
	QuoteService bool
	SoftwareTPM  bool
	// KeyResource is the name under which the misc cgroup controller counts the guests' memory keys.
	KeyResource string
}

// SEVKeys is the KeyResource of SEV-SNP's address-space ids.
const SEVKeys = "sev_es"

// Platforms has no entry for a simulated platform, which needs nothing.
var Platforms = map[attest.Platform]Platform{
	attest.SNP: {Devices: []string{SEVDevice}, KeyResource: SEVKeys},
	attest.TDX: {QuoteService: true, KeyResource: "tdx"},
	attest.TPM: {SoftwareTPM: true},
}
