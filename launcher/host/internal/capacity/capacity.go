// Package capacity reads how much memory, and how many keys for encrypted guests, the
// kernel allows the VMs of this process. In a container that is less than the machine has.
package capacity

import (
	"errors"
	"io/fs"
	"math"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher/host/internal/cpuid"
	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// Unlimited is an amount of which the kernel tells no limit.
const Unlimited = math.MaxInt64

const cgroupRoot = "sys/fs/cgroup"

// A Kernel is what one process sees of it.
type Kernel struct {
	// Files is the root of the file system.
	Files fs.FS
	// Cgroup is the folder below which VMs run, if that is not the process's own.
	Cgroup string
	CPUID  func(leaf uint32) (eax, ebx, ecx, edx uint32)
}

// ThisKernel returns the real one.
func ThisKernel() Kernel {
	return Kernel{Files: os.DirFS("/"), Cgroup: os.Getenv("CLOISTER_CGROUP"), CPUID: cpuid.Leaf}
}

// Memory returns how many bytes there are, and how many of those are available.
func (k Kernel) Memory() (total, available int64, err error) {
	total, known := k.field("proc/meminfo", "MemTotal:")
	if !known {
		return 0, 0, errors.New("/proc/meminfo does not say how much memory there is")
	}
	available, _ = k.field("proc/meminfo", "MemAvailable:")
	total, available = total<<10, available<<10
	for _, dir := range k.cgroups("memory") {
		// The names are those of cgroup v2, and of v1.
		for _, f := range []struct{ limit, used, stat string }{{"memory.max", "memory.current", ""}, {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_"}} {
			limit, limited := k.field(dir+"/"+f.limit, "")
			if !limited {
				continue
			}
			used, _ := k.field(dir+"/"+f.used, "")
			// Cached files and their names give way to a guest.
			active, _ := k.field(dir+"/memory.stat", f.stat+"active_file")
			inactive, _ := k.field(dir+"/memory.stat", f.stat+"inactive_file")
			names, _ := k.field(dir+"/memory.stat", "slab_reclaimable")
			total, available = min(total, limit), min(available, limit-max(0, used-active-inactive-names))
		}
	}
	return total, available, nil
}

// Keys returns how many guests of a platform can exist at once, and how many more can
// now, whoever has the others.
func (k Kernel) Keys(platform attest.Platform) (total, free int64) {
	total, free = Unlimited, Unlimited
	name := vmm.Platforms[platform].KeyResource
	if name == "" {
		return total, free
	}
	// A container does not see the root's capacity. SEV-SNP has the ids from 1 to below this one.
	if _, _, _, firstPlain := k.CPUID(0x8000001f); name == vmm.SEVKeys && firstPlain > 1 {
		total = int64(firstPlain) - 1
	}
	for _, dir := range k.cgroups("misc") {
		// Only the root has a capacity, and only the others a maximum.
		for _, file := range []string{"/misc.capacity", "/misc.max"} {
			if limit, limited := k.field(dir+file, name); limited {
				used, _ := k.field(dir+"/misc.current", name)
				total, free = min(total, limit), min(free, limit-used)
			}
		}
	}
	return total, min(total, free)
}

// cgroups returns the folders whose limits of one controller bind the VMs. Some may
// not exist: a container can have its own cgroup mounted as the root.
func (k Kernel) cgroups(controller string) (dirs []string) {
	root, own := cgroupRoot, "/"
	text, _ := fs.ReadFile(k.Files, "proc/self/cgroup")
	for line := range strings.Lines(string(text)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) < 3 {
			continue
		} else if slices.Contains(strings.Split(fields[1], ","), controller) {
			root, own = cgroupRoot+"/"+fields[1], fields[2]
			break
		} else if fields[1] == "" {
			own = fields[2]
		}
	}
	if chosen, ok := strings.CutPrefix(k.Cgroup, "/"+cgroupRoot+"/"); ok && root == cgroupRoot {
		own = chosen
	}
	for own = path.Clean("/" + own); own != "/"; own = path.Dir(own) {
		dirs = append(dirs, root+own)
	}
	return append(dirs, root)
}

// field returns the number that follows key in a file, or with no key the first one.
// A limit of "max" is not a number.
func (k Kernel) field(file, key string) (int64, bool) {
	text, _ := fs.ReadFile(k.Files, file)
	for line := range strings.Lines(string(text)) {
		words := strings.Fields(line)
		if key == "" {
			words = append([]string{""}, words...)
		}
		if len(words) > 1 && words[0] == key {
			n, err := strconv.ParseInt(words[1], 10, 64)
			return n, err == nil
		}
	}
	return 0, false
}
