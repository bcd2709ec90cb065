package main

import (
	"bytes"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/shared/smallfile"
)

// readSimulatorRoots reads the PEM in path, however an editor saved it, for a policy for platform.
func readSimulatorRoots(cmd *cobra.Command, path string, platform attest.Platform) ([]*x509.Certificate, error) {
	if platform.Confidential() {
		return nil, fmt.Errorf("a policy for %s trusts only the vendor's roots", platform)
	}
	data, err := readAtMost(cmd, path, 1<<20)
	if err != nil {
		return nil, err
	}
	var roots []*x509.Certificate
	for block, rest := pem.Decode(smallfile.Text(data)); block != nil; block, rest = pem.Decode(rest) {
		if root, err := x509.ParseCertificate(block.Bytes); err == nil {
			roots = append(roots, root)
		}
	}
	if len(roots) == 0 || len(roots) != bytes.Count(data, []byte("-----BEGIN")) {
		return nil, fmt.Errorf(`%s is not whole PEM certificates, as "cloister serve roots" prints them`, inputName(path))
	} else if platform.PolicyNamesRoot() && len(roots) > 1 {
		return nil, errors.New(`a runner has one root for its TPMs, which "cloister serve roots --platform tpm" prints`)
	}
	return roots, nil
}

func appendSimulatorRoots(policy []byte, roots []*x509.Certificate) []byte {
	policy = append(policy, "\n# Whoever has the keys of these roots can simulate any guest.\nsimulator_roots: |\n"...)
	for _, root := range roots {
		for line := range bytes.Lines(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: root.Raw})) {
			policy = append(append(policy, "  "...), line...)
		}
	}
	return policy
}
