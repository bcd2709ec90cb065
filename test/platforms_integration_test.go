//go:build integration

package test

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"
)

// A current QEMU hands over the kernel in another way, and must give the same PCRs.
func TestIntegrationTPMOnACurrentQEMU(t *testing.T) {
	unpack := exec.Command("./qemu.sh", filepath.Join(sharedHome(t), "qemu"))
	unpack.Stderr = t.Output()
	qemu, err := unpack.Output()
	check(t, err)
	params := platformScripts(t, "CLOISTER_QEMU="+strings.TrimSpace(string(qemu)))
	params.Dir, params.Files = "", []string{filepath.Join(params.Dir, "run_tpm.txtar")}
	testscript.Run(t, params)
}
