//go:build linux && amd64

package guest

import (
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// scratchDisk is the host's blank disk.
const scratchDisk = "/dev/vdb"

// loadScratchDriver must run before the kernel is locked, when the manifest is
// not yet known. A host that attaches a disk unasked gains only an idle driver.
func loadScratchDriver() error {
	modules, _ := filepath.Glob("/modules/nbd/*.ko")
	if unix.Access(scratchDisk, unix.F_OK) != nil {
		modules = nil
	}
	for _, name := range modules {
		image, err := os.ReadFile(name)
		if err != nil {
			return err
		}
		if err := unix.InitModule(image, "nbds_max=1 max_part=0"); err != nil {
			return &os.PathError{Op: "load", Path: name, Err: err}
		}
	}
	return nil
}
