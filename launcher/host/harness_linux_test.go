package host_test

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/bundle/bundletest"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/launcher/host/internal/jail"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// build compiles a program as "make build" would.
func build(t *testing.T, output, pkg, ldflags string, more ...string) string {
	cmd := exec.Command("go", slices.Concat([]string{"build", "-trimpath", "-buildvcs=false", "-ldflags=" + ldflags, "-o", output}, more, []string{pkg})...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("build %s: %v\n%s", pkg, err, out)
	}
	return output
}

// realGuest uses the home that all tests share, so Debian's packages are fetched once.
func realGuest(t *testing.T) (*launcher.Client, host.Spec) {
	cache, err := os.UserCacheDir()
	check(t, err)
	home := filepath.Join(cache, "cloister-test")
	client := &launcher.Client{Dirs: launcher.Dirs{Cache: filepath.Join(home, "cache"), State: filepath.Join(home, "state")}}
	if os.Getenv("CLOISTER_GUEST") == "" {
		client.Agent = build(t, filepath.Join(t.TempDir(), "cloister-guest"), "../../cmd/cloister-guest", "-s -w")
	}
	options, err := client.BundleOptions(t.Context(), attest.SimSNP)
	check(t, err)
	bundle := bundletest.Need(t, options)
	boot := bundle.Boot(string(attest.SimSNP), 1)
	return client, host.Spec{
		Platform: attest.SimSNP, CPUs: 1, Memory: 256 << 20,
		Firmware: boot.Firmware, Kernel: boot.Kernel, Initrd: boot.Initrd, Cmdline: boot.Cmdline, RootDisk: bundle.Image.Path,
	}
}

func needVsock(t *testing.T) {
	if os.Getenv("CLOISTER_TEST_VSOCK") == "" {
		t.Skip(`needs KVM and vsock: "make test-kvm" runs it, as does CLOISTER_TEST_VSOCK=1 on a machine that has both`)
	}
	t.Setenv("CLOISTER_VSOCK", "on")
}

func needFirecracker(t *testing.T) {
	if _, err := exec.LookPath("firecracker"); err != nil && os.Getenv("CLOISTER_FIRECRACKER") == "" {
		t.Skip("firecracker is not on the PATH, and CLOISTER_FIRECRACKER is not set")
	}
}

func useStandin(t *testing.T, jailed bool) {
	if jailed && os.Geteuid() != 0 {
		t.Skip("only root can use a jailer")
	} else if jailed && exec.Command("unshare", "--pid", "--net", "--ipc", "true").Run() != nil {
		t.Skip("this root may not make namespaces, which a jailer needs")
	}
	ldflags := "-s -w"
	// A confined program can read only what is beside it.
	dir := t.TempDir()
	if spec, err := os.ReadFile(cmp.Or(os.Getenv("CLOISTER_FIRECRACKER_API"), "../../../shared/platforms/firecracker.yaml")); err == nil {
		check(t, os.WriteFile(filepath.Join(dir, "api.yaml"), spec, 0o644))
		ldflags += " -X 'main.specFile=" + filepath.Join(dir, "api.yaml") + "'"
	} else {
		t.Log("requests go unchecked: Firecracker's API description is not here")
	}
	t.Setenv("CLOISTER_FIRECRACKER", build(t, filepath.Join(dir, "firecracker"), "./internal/standin", ldflags))
	if t.Setenv("CLOISTER_JAILER", "off"); jailed {
		check(t, os.Link(filepath.Join(dir, "firecracker"), filepath.Join(dir, "jailer")))
		t.Setenv("CLOISTER_JAILER", "")
	}
	host.PretendKVM(t)
}

func procFile(pid int, name string) string {
	data, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name))
	return string(data)
}

func descendants(ancestor int) (found []int) {
	dirs, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range dirs {
		pid, _ := strconv.Atoi(filepath.Base(dir))
		if strings.Contains(procFile(pid, "status"), fmt.Sprintf("\nPPid:\t%d\n", ancestor)) {
			found = append(append(found, pid), descendants(pid)...)
		}
	}
	return found
}

func guestCIDs(processes []int) (cids []string) {
	for _, pid := range processes {
		cids = append(cids, regexp.MustCompile(`guest-cid=\d+`).FindAllString(procFile(pid, "cmdline"), 1)...)
	}
	return cids
}

// eventually's limit only keeps a broken test from hanging.
func eventually(condition func() bool) bool {
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		if condition() {
			return true
		}
	}
	return false
}

// awaitVMM returns the descendants of owner once one of them is booting a guest.
func (s subject) awaitVMM(owner int) (processes []int) {
	booting := func(pid int) bool {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/comm", pid))
		return strings.Contains(procFile(pid, "cmdline"), "\x00-accel\x00") || slices.ContainsFunc(threads, func(thread string) bool {
			name, _ := os.ReadFile(thread)
			return strings.HasPrefix(string(name), "fc_vcpu")
		})
	}
	if !eventually(func() bool { processes = descendants(owner); return slices.ContainsFunc(processes, booting) }) {
		s.Fatal("no VMM started")
	}
	return processes
}

// wantItsKind keeps a target from passing by way of a fallback.
func (s subject) wantItsKind(processes []int) {
	if vsock := len(guestCIDs(processes)) > 0; vsock != strings.Contains(s.Name(), "/qemu-kvm-vsock/") {
		s.Errorf("vhost-vsock in use: %v", vsock)
	}
	last := processes[len(processes)-1]
	if !strings.Contains(s.Name(), "-jailed/") {
		s.wantConfined(last)
		return
	}
	ours, _ := os.Readlink("/proc/self/ns/net")
	theirs, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/net", processes[0]))
	if status := procFile(last, "status"); strings.Contains(status, "\nUid:\t0\t") || ours == theirs {
		s.Errorf("the VMM is in %s, and we are in %s:\n%s", theirs, ours, status)
	}
}

func (s subject) wantConfined(pid int) {
	layers := jail.Examine()
	status := procFile(pid, "status")
	if !strings.Contains(status, "\nNoNewPrivs:\t1") || strings.Contains(status, "\nUid:\t0\t") != layers.Root {
		s.Errorf("the VMM is not confined:\n%s", status)
	}
	if layers.Cgroup == "" {
		return
	}
	dir := filepath.Join(layers.Cgroup, filepath.Base(strings.TrimSpace(procFile(pid, "cgroup"))))
	s.Cleanup(func() {
		if _, err := os.Stat(dir); err == nil {
			s.Errorf("%s is left", dir)
		}
	})
	for _, name := range []string{"memory.max", "pids.max"} {
		if limit, err := os.ReadFile(filepath.Join(dir, name)); err != nil || string(limit) == "max\n" {
			s.Errorf("the VMM's %s is %q: %v", name, limit, err)
		}
	}
}

// files lists all that a VM has made.
func (s subject) files() (names []string) {
	entries, _ := os.ReadDir(s.local.CacheDir)
	for _, entry := range entries {
		if entry.IsDir() && entry.Name() != "snapshots" { // the one file is the memory of KVM
			names = append(names, entry.Name())
		}
	}
	entries, _ = os.ReadDir(filepath.Join(s.local.CacheDir, "snapshots"))
	for _, entry := range entries {
		if entry.Name() != "lock" && filepath.Ext(entry.Name()) != ".snapshot" {
			names = append(names, entry.Name())
		}
	}
	return names
}

func (s subject) wantGone(processes []int) {
	s.Helper()
	// An orphan that is dead but not yet reaped has no command line.
	alive := func(pid int) bool { return procFile(pid, "cmdline") != "" }
	if !eventually(func() bool { return !slices.ContainsFunc(processes, alive) && len(s.files()) == 0 }) {
		s.Errorf("files left: %v; any of the processes %v left: %v", s.files(), processes, slices.ContainsFunc(processes, alive))
	}
}
