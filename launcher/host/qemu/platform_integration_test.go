//go:build integration && linux

package qemu

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/bundle"
	"github.com/cloister/cloister/launcher/bundle/bundletest"
	"github.com/cloister/cloister/launcher/host/internal/doctor"
	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// A lab has a QEMU that knows SEV-SNP and TDX, and the real bundle.
type lab struct {
	t           *testing.T
	qemu, cache string
	agent       string
}

func newLab(t *testing.T) *lab {
	l := &lab{t: t, agent: filepath.Join(t.TempDir(), "cloister-guest")}
	cache, err := os.UserCacheDir()
	l.check(err)
	home := filepath.Join(cache, "cloister-test")
	l.cache = filepath.Join(home, "cache", "bundle")
	l.qemu = l.output("../../../test/qemu.sh", filepath.Join(home, "qemu"))
	l.output("env", "CGO_ENABLED=0", "go", "build", "-trimpath", "-buildvcs=false", "-ldflags=-s -w", "-o", l.agent, "../../../cmd/cloister-guest")
	t.Setenv("CLOISTER_QGS", filepath.Join(t.TempDir(), "qgs.socket"))
	return l
}

func (l *lab) check(err error) {
	l.t.Helper()
	if err != nil {
		l.t.Fatal(err)
	}
}

func (l *lab) output(program string, args ...string) string {
	cmd := exec.Command(program, args...)
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	l.check(err)
	return strings.TrimSpace(string(out))
}

func (l *lab) config(platform attest.Platform, accel string) vmm.Config {
	b := bundletest.Need(l.t, bundle.Options{Dir: l.cache, Agent: l.agent, Platform: string(platform), Kernel: os.Getenv("CLOISTER_KERNEL")})
	// This checks what the recipe records of the firmware.
	_, err := b.Measurement(string(platform), 2)
	l.check(err)
	boot := b.Boot(string(platform), 2)
	return vmm.Config{
		Platform: platform, Accel: accel, CPUs: boot.CPUs, Memory: 1 << 30,
		Firmware: boot.Firmware, Kernel: boot.Kernel, Initrd: boot.Initrd, Cmdline: boot.Cmdline, RootDisk: b.Image.Path,
	}
}

// start returns a channel that tells the agent's first word, or why QEMU ended.
func (l *lab) start(c vmm.Config, arguments []string) <-chan string {
	link, err := serialLink()
	l.check(err)
	cmd := exec.Command(l.qemu, append(arguments, link.args(virtioOptions(c))...)...)
	cmd.ExtraFiles = []*os.File{link.file}
	cell := cellFor(c)
	cell.Folder = filepath.Dir(l.t.TempDir()) // the files that tests change
	l.check(os.Chmod(cell.Folder, 0o755))     // under root, QEMU is another user
	for _, path := range []string{c.Firmware, c.Kernel, c.Initrd, c.RootDisk} {
		f, err := os.Open(path)
		l.check(err)
		defer func() { _ = f.Close() }()
		cell.Read = append(cell.Read, f)
	}
	process, err := vmm.Spawn("QEMU", cmd, cell)
	l.check(errors.Join(err, link.file.Close()))
	l.t.Cleanup(func() { process.Kill(); link.close() })
	conn, err := link.connect(process.Done())
	l.check(err)
	heard := make(chan string, 1)
	go func() {
		err := wire.NewConn(conn).Receive(new(wire.Ready))
		if _, fromAgent := errors.AsType[*wire.Failure](err); err != nil && !fromAgent {
			err = errors.Join(err, process.Failure())
		}
		process.Kill()
		heard <- fmt.Sprint(err)
	}()
	return heard
}

// emulate starts c with all but the object that needs hardware.
func (l *lab) emulate(c vmm.Config, more ...string) <-chan string {
	p := platformOf(c)
	p.guest = ""
	return l.start(c, append(p.args(c, safeThreads), more...))
}

func (l *lab) want(heard <-chan string, text string) {
	l.t.Helper()
	select {
	case got := <-heard:
		if !strings.Contains(got, text) {
			l.t.Fatalf("got %q, want %q", got, text)
		}
	case <-time.After(10 * time.Minute):
		l.t.Fatalf("got nothing, want %q", text)
	}
}

// lengthen returns a copy of a file that differs and still boots.
func (l *lab) lengthen(path string) string {
	data, err := os.ReadFile(path)
	l.check(err)
	path = filepath.Join(l.t.TempDir(), "file")
	l.check(os.WriteFile(path, append(data, make([]byte, 8)...), 0o644))
	return path
}

func noDevice(platform attest.Platform) string {
	return "told that it runs on " + string(platform) + ", and cannot attest there"
}

// QEMU parses its objects and machine options before it asks for the hardware.
func TestIntegrationArgumentsParse(t *testing.T) {
	l := newLab(t)
	for platform, refusal := range map[attest.Platform]string{attest.SNP: "vm-type SEV-SNP not supported by KVM", attest.TDX: "vm-type TDX not supported by KVM"} {
		c := l.config(platform, vmm.KVM)
		if vmm.MayOpen("/dev/kvm") != nil || doctor.Require(platform) == nil {
			c.Accel, refusal = vmm.TCG, "-guest: KVM required"
		}
		l.want(l.start(c, args(c, safeThreads)), refusal)

		misspelt := args(c, safeThreads)
		i := slices.Index(misspelt, platformOf(c).guest)
		misspelt[i] = strings.NewReplacer("host-data", "misspelt", "mrconfigid", "misspelt").Replace(misspelt[i])
		l.want(l.start(c, misspelt), "'misspelt'")
	}
	if models := l.output(l.qemu, "-cpu", "help"); !strings.Contains(models, " "+snpCPU+" ") {
		t.Errorf("QEMU has no CPU %s", snpCPU)
	}
}

// The files are changed as in the next test, which shows that they can boot.
func TestIntegrationTDXFilesBoot(t *testing.T) {
	l := newLab(t)
	c := l.config(attest.TDX, vmm.TCG)
	c.Kernel, c.Initrd, c.Cmdline = l.lengthen(c.Kernel), l.lengthen(c.Initrd), c.Cmdline+" quiet"
	l.want(l.emulate(c), noDevice(attest.TDX))
}

// With hardware QEMU writes the table, and the launch digest covers it.
func TestIntegrationSNPFirmwareEnforcesHashes(t *testing.T) {
	l := newLab(t)
	c := l.config(attest.SNP, vmm.TCG)
	address, table, err := measure.KernelHashes(measure.Boot{Firmware: c.Firmware, Kernel: c.Kernel, Initrd: c.Initrd, Cmdline: c.Cmdline})
	l.check(err)
	file := filepath.Join(t.TempDir(), "table")
	l.check(os.WriteFile(file, table, 0o644))
	loader := []string{"-device", fmt.Sprintf("loader,file=%s,addr=%#x,force-raw=on", escape(file), address)}

	kernel, initrd, cmdline := c, c, c
	kernel.Kernel, initrd.Initrd, cmdline.Cmdline = l.lengthen(c.Kernel), l.lengthen(c.Initrd), c.Cmdline+" quiet"
	changed := map[string]<-chan string{
		"kernel": l.emulate(kernel, loader...), "initrd": l.emulate(initrd, loader...), "command line": l.emulate(cmdline, loader...),
	}
	began := time.Now()
	l.want(l.emulate(c, loader...), noDevice(attest.SNP))
	// The firmware refuses by spinning in silence. The others began first, and get
	// half as long again.
	time.Sleep(time.Since(began) / 2)
	for what, heard := range changed {
		select {
		case got := <-heard:
			t.Errorf("with a changed %s: %s", what, got)
		default:
		}
	}
}
