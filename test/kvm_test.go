//go:build kvm

package test

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/cloister/cloister/attest"
)

// TestKVM runs kvm_init.sh in an emulated machine whose processor has AMD-V. KVM
// and vsock are real there, and none of this machine's are touched.
func TestKVM(t *testing.T) {
	client := newClient(t)
	client.Kernel = "stock" // it has the modules for a host
	needVM(t)
	bundle, err := client.Bundle(t.Context(), attest.SimSNP)
	check(t, err)
	l := lab{t, t.TempDir()}
	l.addPrograms()
	l.addModules(filepath.Join(client.Dirs.Cache, "bundle", "packages"), bundle.KernelVersion)

	// The guests need the bundle, and making the simulator's keys there would be slow.
	const home = "root/.cache/cloister-test"
	files, _ := filepath.Glob(filepath.Join(client.Dirs.Cache, "bundle", "chosen-*"))
	for _, dir := range []string{filepath.Dir(bundle.Kernel), filepath.Dir(bundle.Initrd), client.Dirs.Simulator()} {
		more, _ := filepath.Glob(filepath.Join(dir, "*"))
		files = append(files, more...)
	}
	for _, file := range files {
		if info, err := os.Stat(file); err == nil && !info.IsDir() {
			l.copy(file, home+strings.TrimPrefix(file, sharedHome(t)))
		}
	}

	initrd := filepath.Join(t.TempDir(), "initrd")
	l.run("sh", "-c", `mkdir -p dev proc sys tmp busybox && chmod 755 . && find . | cpio --quiet -o -H newc -R 0:0 >"$0"`, initrd)
	machine := exec.CommandContext(t.Context(), "qemu-system-x86_64", "-nodefaults", "-no-user-config", "-display", "none", "-no-reboot",
		"-accel", "tcg", "-cpu", "max,la57=off", "-m", "3G", "-serial", "stdio",
		"-kernel", bundle.Kernel, "-initrd", initrd, "-append", "console=ttyS0 quiet panic=-1")
	console, err := machine.StdoutPipe()
	check(t, err)
	machine.Stderr = machine.Stdout
	check(t, machine.Start())
	var log strings.Builder
	for lines := bufio.NewScanner(console); lines.Scan(); {
		t.Log(lines.Text())
		log.WriteString(lines.Text() + "\n")
	}
	check(t, machine.Wait())
	for _, step := range []string{"doctor", "probe", "vsock", "fallback", "link", "conformance", "restored"} {
		if !strings.Contains(log.String(), "STEP "+step+" ended with 0 ") {
			t.Errorf("the step %s did not pass", step)
		}
	}
	if strings.Contains(log.String(), "--- SKIP") || strings.Contains(log.String(), "no tests to run") {
		t.Error("a test was left out")
	}
}

// A lab is the root file system of that machine.
type lab struct {
	*testing.T
	root string
}

func (l lab) run(program string, args ...string) string {
	l.Helper()
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Stderr = l.root, os.Stderr
	out, err := cmd.Output()
	if err != nil {
		l.Fatalf("%v: %v", cmd, err)
	}
	return string(out)
}

func (l lab) copy(from, to string) {
	from, err := filepath.Abs(from)
	check(l, err)
	l.run("install", "-D", from, "./"+to)
}

func (l lab) addPrograms() {
	l.copy("kvm_init.sh", "init")
	for _, name := range []string{"cloister", "cloister-guest"} {
		l.copy(filepath.Join(binDir, name), "cloister/"+name)
	}
	tests := exec.Command("go", "test", "-c", "-ldflags=-s -w", "-o", filepath.Join(l.root, "cloister")+"/", "../launcher/host", "../launcher/host/qemu")
	tests.Env, tests.Stderr = append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
	check(l, tests.Run())

	for name, to := range map[string]string{"busybox": "bin/", "qemu-system-x86_64": "usr/bin/"} {
		path, err := exec.LookPath(name)
		check(l, err)
		l.copy(path, to+name)
		libraries, _ := exec.Command("ldd", path).Output() // it fails on a static program
		for _, library := range regexp.MustCompile(`/\S+`).FindAllString(string(libraries), -1) {
			l.copy(library, library)
		}
	}
	// QEMU's ROMs, and its emulator where that is a module.
	for _, pattern := range []string{"/usr/share/qemu/kvmvapic.bin", "/usr/share/qemu/linuxboot*.bin", "/usr/lib/*/qemu/accel-tcg-x86_64.so"} {
		files, _ := filepath.Glob(pattern)
		for _, file := range files {
			l.copy(file, file)
		}
	}
}

// addModules numbers each group's modules, so that each follows what it needs.
func (l lab) addModules(packages, version string) {
	debs, _ := filepath.Glob(filepath.Join(packages, "linux-image-"+version+"_*.deb"))
	if len(debs) == 0 {
		l.Fatalf("%s has no package of kernel %s", packages, version)
	}
	unpacked := l.TempDir()
	l.run("dpkg-deb", "-x", debs[0], unpacked)
	added := make(map[string]bool)
	var add func(group, name string)
	add = func(group, name string) {
		if added[name] {
			return
		}
		module := l.run("find", unpacked, "-name", name+".ko.xz", "-exec", "xz", "-dc", "{}", ";")
		depends := regexp.MustCompile("\x00depends=([^\x00]*)").FindStringSubmatch(module)
		if depends == nil {
			l.Fatalf("the kernel has no module %s", name)
		}
		for _, other := range strings.FieldsFunc(depends[1], func(r rune) bool { return r == ',' }) {
			add(group, other)
		}
		added[name] = true
		dir := filepath.Join(l.root, "modules", group)
		check(l, os.MkdirAll(dir, 0o755))
		check(l, os.WriteFile(filepath.Join(dir, fmt.Sprintf("%02d-%s.ko", len(added), name)), []byte(module), 0o644))
	}
	add("kvm", "kvm-amd")
	add("vsock", "vhost_vsock")
	add("vsock", "vsock_loopback")
}
