package capacity

import (
	"strings"
	"testing"
	"testing/fstest"

	"github.com/cloister/cloister/attest"
)

// kernel takes the process's cgroups, and files below /sys/fs/cgroup as NAME=TEXT.
func kernel(cgroups string, files ...string) Kernel {
	all := fstest.MapFS{
		"proc/meminfo":     {Data: []byte("MemTotal:  100 kB\nMemFree: 1 kB\nMemAvailable:   80 kB\n")},
		"proc/self/cgroup": {Data: []byte(cgroups + "\n")},
	}
	for _, file := range files {
		name, text, _ := strings.Cut(file, "=")
		all["sys/fs/cgroup/"+name] = &fstest.MapFile{Data: []byte(text + "\n")}
	}
	return Kernel{Files: all, CPUID: func(uint32) (_, _, _, edx uint32) { return 0, 0, 0, 200 }}
}

func TestMemory(t *testing.T) {
	elsewhere := kernel("0::/own", "own/memory.max=10", "vms/memory.max=5000")
	elsewhere.Cgroup = "/sys/fs/cgroup/vms"
	for name, test := range map[string]struct {
		Kernel
		total, available int64
	}{
		"no limit":    {kernel("0::/a", "a/memory.max=max", "a/memory.current=5"), 100 << 10, 80 << 10},
		"a container": {kernel("0::/", "memory.max=4000", "memory.current=3000", "memory.stat=anon 1\ninactive_file 700\nactive_file 200\nslab_reclaimable 100"), 4000, 2000},
		"a unit":      {kernel("0::/unit/main", "unit/main/memory.max=max", "unit/memory.max=4000", "unit/memory.current=1000"), 4000, 3000},
		"cgroup v1": {kernel("4:memory:/docker/a\n0::/", "memory/memory.limit_in_bytes=4000", "memory/memory.usage_in_bytes=3000",
			"memory/memory.stat=inactive_file 1\ntotal_inactive_file 500"), 4000, 1500},
		"cgroup v1 with no limit": {kernel("4:memory:/", "memory/memory.limit_in_bytes=9223372036854771712"), 100 << 10, 80 << 10},
		"VMs in another cgroup":   {elsewhere, 5000, 5000},
	} {
		if total, available, err := test.Memory(); total != test.total || available != test.available || err != nil {
			t.Errorf("%s: got %d, %d and %v, want %d and %d", name, total, available, err, test.total, test.available)
		}
	}
}

func TestKeys(t *testing.T) {
	amd := kernel("0::/a", "misc.capacity=sev 410\nsev_es 99", "misc.current=sev 7\nsev_es 9", "a/misc.max=sev max\nsev_es max")
	for name, test := range map[string]struct {
		Kernel
		platform    attest.Platform
		total, free int64
	}{
		"SEV-SNP":          {amd, attest.SNP, 99, 90},
		"simulated":        {amd, attest.SimSNP, Unlimited, Unlimited},
		"TDX":              {kernel("0::/", "misc.capacity=tdx 32", "misc.current=tdx 32"), attest.TDX, 32, 0},
		"a container":      {kernel("0::/", "misc.max=tdx 4", "misc.current=tdx 1"), attest.TDX, 4, 3},
		"cgroup v1":        {kernel("3:misc:/", "misc/misc.capacity=tdx 32"), attest.TDX, 32, 32},
		"only CPUID tells": {kernel("0::/"), attest.SNP, 199, 199},
		"nothing is told":  {kernel("0::/"), attest.TDX, Unlimited, Unlimited},
	} {
		if total, free := test.Keys(test.platform); total != test.total || free != test.free {
			t.Errorf("%s: got %d and %d, want %d and %d", name, total, free, test.total, test.free)
		}
	}
}
