// Package doctor finds out what a machine can launch, and what it lacks for the rest.
package doctor

import (
	"fmt"
	"os"
	"strings"

	"github.com/cloister/cloister/attest"
)

// Require reports what this machine lacks for a platform that needs hardware.
func Require(platform attest.Platform) error {
	name, ok := map[attest.Platform]string{
		attest.SNP: "/sys/module/kvm_amd/parameters/sev_snp",
		attest.TDX: "/sys/module/kvm_intel/parameters/tdx",
	}[platform]
	if value, _ := os.ReadFile(name); ok && strings.TrimSpace(string(value)) != "Y" {
		return fmt.Errorf("this machine cannot launch %s: %s does not read Y", platform, name)
	}
	return nil
}
