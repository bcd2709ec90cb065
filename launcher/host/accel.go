package host

import (
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"

	"github.com/cloister/cloister/launcher/host/internal/vmm"
	"github.com/cloister/cloister/launcher/host/qemu"
	"github.com/cloister/cloister/launcher/internal/cache"
)

// An accelMemo is the path of a file that holds the accelerator which worked.
// Its name changes with the kernel, the processor and QEMU, so a cache that is
// moved to another machine does not bring a wrong answer with it.
type accelMemo string

func newAccelMemo(dir string) accelMemo {
	return accelMemo(filepath.Join(dir, fmt.Sprintf("%.8x", sha256.Sum256([]byte(hostIdentity())))))
}

// hostIdentity describes what decides whether KVM works: kernel, processor and QEMU.
func hostIdentity() string {
	kernel, _ := os.ReadFile("/proc/version")
	identity := string(kernel)
	if f, err := os.Open("/proc/cpuinfo"); err == nil {
		first, _ := io.ReadAll(io.LimitReader(f, 4096))
		_ = f.Close()
		identity += string(regexp.MustCompile(`(?m)^flags.*`).Find(first))
	}
	path, _ := qemu.Find()
	if info, err := os.Stat(path); err == nil {
		identity += fmt.Sprint(path, info.Size(), info.ModTime().Unix())
	}
	return identity
}

func (m accelMemo) recall() string {
	data, _ := os.ReadFile(string(m))
	if accel := string(data); accel == vmm.KVM || accel == vmm.TCG {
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
