//go:build linux && amd64

package confine

import (
	"errors"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/guest/internal/sys"
)

const (
	cgroupRoot = "/cgroup"
	cgroupDir  = cgroupRoot + "/workload"

	// agentReserve is kept from the workload, so that the agent can outlive it.
	agentReserve = 24 << 20
	minMemory    = 8 << 20
)

// makeCgroup gives the workload what memory is left now that its inputs are in.
func makeCgroup(pids int) (*os.File, error) {
	memory := countIn("/proc/meminfo", "MemAvailable:")<<10 - agentReserve
	if memory < minMemory {
		return nil, errors.New("the guest has no memory left for the workload: raise --memory")
	}
	if err := sys.Mount("cgroup2", cgroupRoot, unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return nil, err
	}
	err := errors.Join(
		// With cpu on, the agent competes with the workload as a whole.
		sys.Set(cgroupRoot+"/cgroup.subtree_control", "+cpu +memory +pids"),
		os.Mkdir(cgroupDir, 0o755),
		sys.Set(cgroupDir+"/memory.max", strconv.FormatInt(memory, 10)),
		sys.Set(cgroupDir+"/memory.oom.group", "1"),
		sys.Set(cgroupDir+"/pids.max", strconv.Itoa(pids)),
	)
	if err != nil {
		return nil, err
	}
	return os.Open(cgroupDir)
}

func cgroupCount(file, key string) int64 { return countIn(cgroupDir+"/"+file, key) }

// countIn returns the number that follows key in a file of the kernel's, or the
// file's first number if key is empty. It returns 0 if there is none.
func countIn(file, key string) int64 {
	data, _ := os.ReadFile(file)
	previous := ""
	for word := range strings.FieldsSeq(string(data)) {
		if previous == key {
			n, _ := strconv.ParseInt(word, 10, 64)
			return n
		}
		previous = word
	}
	return 0
}
