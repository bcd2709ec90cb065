package host

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"

	"github.com/cloister/cloister/launcher/host/qemu"
	"github.com/cloister/cloister/launcher/internal/cache"
)

// An accelMemo is the path of a file that holds the accelerator which worked.
// Its name changes with the kernel, the processor and QEMU, so a cache that is
// moved to another machine does not bring a wrong answer with it.
type accelMemo string

func newAccelMemo(dir string) accelMemo {
	return accelMemo(filepath.Join(dir, fmt.Sprintf("%.8x", sha256.Sum256([]byte(qemu.HostIdentity())))))
}

func (m accelMemo) recall() string {
	data, _ := os.ReadFile(string(m))
	if accel := string(data); accel == qemu.KVM || accel == qemu.TCG {
		return accel
	}
	return ""
}

// remember does its best: failing costs only another probe.
func (m accelMemo) remember(accel string) {
	if os.MkdirAll(filepath.Dir(string(m)), 0o755) == nil {
		_ = cache.WriteFile(string(m), []byte(accel), 0o644)
	}
}
