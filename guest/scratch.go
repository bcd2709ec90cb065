//go:build linux && amd64

package guest

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/guest/internal/scratch"
	"github.com/cloister/cloister/guest/internal/sys"
	"github.com/cloister/cloister/guest/wire"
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

// mountScratch mounts the one file system that holds all that is writable.
func (s *session) mountScratch() error {
	limits := s.manifest.Limits
	if limits.Scratch() == 0 {
		return sys.Mount("tmpfs", scratchDir, noPrivilege, fmt.Sprintf("mode=755,size=%d,nr_inodes=%d", limits.Disk, wire.MaxEntries(limits.Disk)))
	}
	// With few pages waiting to be written, there are always others to reclaim.
	err := errors.Join(
		sys.Set("/proc/sys/vm/dirty_bytes", strconv.FormatInt(limits.Memory/16, 10)),
		sys.Set("/proc/sys/vm/dirty_background_bytes", strconv.FormatInt(limits.Memory/64, 10)),
	)
	if err != nil {
		return err
	}
	return scratch.Mount(scratchDisk, scratchDir, limits.Disk, func(err error) {
		if s.tell(wire.ServiceDiskFailed); !s.multiplexed.Load() {
			_ = s.conn.Send(&wire.Failure{Message: err.Error(), Refused: errors.Is(err, scratch.ErrTampered)})
		}
	})
}
