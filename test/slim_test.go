//go:build slim && linux

package test

import (
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/klauspost/compress/zstd"

	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/bundle"
)

const (
	ovmfFile   = "/usr/share/ovmf/OVMF.fd"
	slimMemory = 512 << 20
)

var le = binary.LittleEndian

// kernelBundle never compiles: "cloister setup --kernel slim" must have been
// run in the shared home.
func kernelBundle(tb testing.TB, kernel string) *bundle.Bundle {
	b, err := bundle.Open(tb.Context(), bundle.Options{
		Dir: filepath.Join(sharedHome(tb), "cache", "bundle"), Agent: filepath.Join(binDir, "cloister-guest"), Kernel: kernel,
	})
	if err != nil {
		tb.Fatalf("with CLOISTER_HOME=%s: %v", sharedHome(tb), err)
	}
	return b
}

func scratchFile(tb testing.TB, data []byte) string {
	path := filepath.Join(tb.TempDir(), "file")
	check(tb, os.WriteFile(path, data, 0o644))
	return path
}

func fileText(tb testing.TB, path string) string {
	data, err := os.ReadFile(path)
	check(tb, err)
	return string(data)
}

// emulator returns a QEMU command, and the file that its serial console goes to.
func emulator(tb testing.TB, args ...string) (cmd *exec.Cmd, console string) {
	ctx, cancel := context.WithTimeout(tb.Context(), 3*time.Minute)
	tb.Cleanup(cancel)
	console = scratchFile(tb, nil)
	cmd = exec.CommandContext(ctx, "qemu-system-x86_64", append([]string{
		"-nodefaults", "-no-user-config", "-display", "none", "-no-reboot", "-accel", "tcg", "-cpu", "max,la57=off",
		"-m", fmt.Sprint(slimMemory >> 20), "-serial", "file:" + console,
	}, args...)...)
	cmd.Stderr = os.Stderr
	return cmd, console
}

// onQ35 returns the arguments for the machine that Cloister uses.
func onQ35(b *bundle.Bundle, firmware string) []string {
	return []string{"-machine", "q35,sata=off,smbus=off,usb=off,i8042=off,vmport=off,smm=off", "-bios", firmware, "-kernel", b.Kernel}
}

// bootAgent boots until the agent says that it is ready. The bus is "pci" or,
// for virtio-mmio, "device". It returns the console and QEMU's processor time.
func bootAgent(tb testing.TB, b *bundle.Bundle, bus, cmdline string, args ...string) (string, time.Duration) {
	socket := filepath.Join(tb.TempDir(), "link")
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket})
	check(tb, err)
	defer func() { _ = listener.Close() }()
	if bus == "pci" {
		bus += ",disable-legacy=on,romfile="
	}
	cmd, console := emulator(tb, append(args, "-initrd", b.Initrd, "-append", cmdline,
		"-blockdev", "driver=file,node-name=root,read-only=on,locking=off,filename="+b.Image.Path, "-device", "virtio-blk-"+bus+",drive=root",
		"-chardev", "socket,id=link,path="+socket, "-device", "virtio-serial-"+bus+",max_ports=2", "-device", "virtserialport,chardev=link,nr=1")...)
	check(tb, cmd.Start())
	check(tb, listener.SetDeadline(time.Now().Add(time.Minute)))
	link, err := listener.Accept()
	if err == nil {
		defer func() { _ = link.Close() }()
		err = wire.NewConn(link).Receive(&wire.Ready{})
	}
	_ = cmd.Process.Kill()
	_ = cmd.Wait()
	if err != nil {
		tb.Fatalf("the agent did not start: %v\n%s", err, fileText(tb, console))
	}
	return fileText(tb, console), cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
}

func extractELF(t *testing.T, bzImage string) string {
	image := []byte(fileText(t, bzImage))
	payload := image[(int(image[0x1f1])+1)*512+int(le.Uint32(image[0x248:])):][:le.Uint32(image[0x24c:])-4]
	z, err := zstd.NewReader(nil)
	check(t, err)
	defer z.Close()
	elf, err := z.DecodeAll(payload, nil)
	check(t, err)
	return scratchFile(t, elf)
}

func softwareTPM(t *testing.T) []string {
	dir := t.TempDir()
	socket := filepath.Join(dir, "tpm")
	cmd := exec.CommandContext(t.Context(), "swtpm", "socket", "--tpm2", "--tpmstate", "dir="+dir, "--ctrl", "type=unixio,path="+socket)
	check(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		if _, err := os.Stat(socket); err == nil {
			break
		}
	}
	return []string{"-chardev", "socket,id=tpm,path=" + socket, "-tpmdev", "emulator,id=tpm,chardev=tpm", "-device", "tpm-crb,tpmdev=tpm"}
}

func TestSlimBoots(t *testing.T) {
	b := kernelBundle(t, "slim")
	boot := func(t *testing.T, bus string, args []string, want ...string) {
		cmdline := "console=ttyS0 panic=-1 reboot=t cloister.platform=sim-snp"
		if bus != "pci" {
			// An emulated microvm has no kvmclock, and on a busy host no timer to calibrate by.
			cmdline += " tsc_early_khz=2000000"
		}
		console, _ := bootAgent(t, b, bus, cmdline, append(args, "-smp", "2")...)
		for _, line := range append(want, "Linux version "+b.KernelVersion, "Brought up 1 node, 2 CPUs", "Kernel is locked down", "[vda]") {
			if !strings.Contains(console, line) {
				t.Errorf("the console lacks %q", line)
			}
		}
		for _, line := range []string{"ACPI fence", "ACPI Error", "WARNING:"} {
			if strings.Contains(console, line) {
				t.Errorf("an honest host caused %q", line)
			}
		}
		if t.Failed() {
			t.Log(console)
		}
	}
	t.Run("SeaBIOS", func(t *testing.T) { boot(t, "pci", append(onQ35(b, b.Firmware), "-device", "vmgenid")) })
	t.Run("OVMF with a TPM", func(t *testing.T) {
		boot(t, "pci", append(onQ35(b, ovmfFile), softwareTPM(t)...), "Measured initrd data into PCR 9", "TPMEventLog=")
	})
	t.Run("PVH with virtio-mmio", func(t *testing.T) {
		boot(t, "device", []string{"-machine", "microvm,acpi=on", "-global", "virtio-mmio.force-legacy=false", "-kernel", extractELF(t, b.Kernel)})
	})
}

// BenchmarkSlimBoot reports QEMU's processor time until the agent is ready,
// which other load on the machine disturbs less than it does the clock.
func BenchmarkSlimBoot(b *testing.B) {
	for _, firmware := range []string{"SeaBIOS", "OVMF"} {
		for _, kernel := range []string{"stock", "slim"} {
			b.Run(firmware+"/"+kernel, func(b *testing.B) {
				guest := kernelBundle(b, kernel)
				args := onQ35(guest, map[string]string{"SeaBIOS": guest.Firmware, "OVMF": ovmfFile}[firmware])
				var total time.Duration
				for b.Loop() {
					_, used := bootAgent(b, guest, "pci", guest.Boot("sim-snp", 1).Cmdline, args...)
					total += used
				}
				b.ReportMetric(total.Seconds()/float64(b.N), "cpu-s/op")
			})
		}
	}
}

// Places in RAM that a small guest does not use while it boots.
const (
	markerAt = 0x10000000
	victimAt = 0x10001000
	tableAt  = 0x10002000
	// firmwareAt is reserved under SeaBIOS, and ACPI NVS under OVMF.
	firmwareAt = slimMemory - 0x1000

	marker = "A-SECRET"
	victim = "UNHARMED"
)

// say is an AML method that writes a string to QEMU's debug port.
const say = `
	OperationRegion (PORT, SystemIO, 0xE9, 1)
	Field (PORT, ByteAcc, NoLock, Preserve) { OUT, 8 }
	Method (SAY, 1) {
		Local0 = ToBuffer (Arg0)
		For (Local1 = 0, Local1 < SizeOf (Local0), Local1++) { OUT = DerefOf (Local0[Local1]) }
	}`

// compileASL returns a table that runs each body at boot. Each has a device of
// its own, since a refusal ends the method that caused it.
func compileASL(t *testing.T, signature, prefix string, bodies ...string) []byte {
	text := fmt.Sprintf(`DefinitionBlock ("", %q, 2, "TEST", %q, 1) {`, signature, prefix)
	for i, body := range bodies {
		text += fmt.Sprintf("\nDevice (\\_SB.%s%02d) { Name (_HID, \"TEST0001\") %s\nMethod (_INI, 0, Serialized) { %s } }", prefix, i, say, body)
	}
	source := scratchFile(t, []byte(text+"}\n"))
	if out, err := exec.Command("iasl", "-p", source, source).CombinedOutput(); err != nil {
		t.Fatalf("iasl, from the package acpica-tools: %v\n%s", err, out)
	}
	return []byte(fileText(t, source+".aml"))
}

// dataTable returns an ACPI table with the given fields, by offset.
func dataTable(signature string, revision byte, size int, fields map[int][]byte) []byte {
	table := make([]byte, size)
	copy(table, append(le.AppendUint32([]byte(signature), uint32(size)), revision))
	for offset, value := range fields {
		copy(table[offset:], value)
	}
	var sum byte
	for _, b := range table {
		sum += b
	}
	table[9] = -sum
	return table
}

// A hostView is what a host sees of a guest that was given a table.
type hostView struct{ said, console, victim string }

// bootWithTable boots a kernel with no initrd, so that it ends by itself.
func bootWithTable(t *testing.T, b *bundle.Bundle, firmware string, table, inRAM []byte, cmdline string, args ...string) hostView {
	ram, err := os.Create(scratchFile(t, nil))
	check(t, err)
	defer func() { _ = ram.Close() }()
	check(t, ram.Truncate(slimMemory))
	for at, data := range map[int64][]byte{markerAt: []byte(marker), victimAt: []byte(victim), tableAt: inRAM} {
		_, err := ram.WriteAt(data, at)
		check(t, err)
	}
	said := scratchFile(t, nil)
	cmd, console := emulator(t, slices.Concat(onQ35(b, firmware), args, []string{
		"-object", fmt.Sprintf("memory-backend-file,id=ram,share=on,size=%d,mem-path=%s", slimMemory, ram.Name()), "-machine", "memory-backend=ram",
		"-debugcon", "file:" + said, "-acpitable", "file=" + scratchFile(t, table), "-append", "console=ttyS0 panic=-1 reboot=t nokaslr " + cmdline,
	})...)
	check(t, cmd.Run())
	after := make([]byte, len(victim))
	_, err = ram.ReadAt(after, victimAt)
	check(t, err)
	return hostView{fileText(t, said), fileText(t, console), string(after)}
}

func (o hostView) wantRefusal(t *testing.T, what string, at uint64) {
	t.Helper()
	if line := fmt.Sprintf("ACPI fence: refused %s at %#x", what, at); !strings.Contains(o.console, line) {
		t.Errorf("the console lacks %q:\n%s", line, o.console)
	}
}

func TestSlimFencesAML(t *testing.T) {
	stock, slim := kernelBundle(t, "stock"), kernelBundle(t, "slim")
	region := func(at uint64) string {
		return fmt.Sprintf("OperationRegion (MEM, SystemMemory, %#x, 0x800) Field (MEM, DWordAcc, NoLock, Preserve) { DATA, 64 } ", at)
	}
	ssdt := compileASL(t, "SSDT", "PR",
		region(0xfed00000)+`Local0 = DATA SAY ("a device")`, // the HPET
		region(markerAt)+`SAY (DATA)`,
		region(victimAt)+`DATA = 0 SAY ("a write")`,
		region(firmwareAt)+`Local0 = DATA SAY ("the firmware's memory")`,
		region(tableAt)+`Name (HNDL, 0) Load (MEM, HNDL) SAY ("a loaded table")`,
		`DataTableRegion (MEM, "FACP", "", "") Field (MEM, ByteAcc, NoLock, Preserve) { DATA, 32 } SAY (DATA)`)
	inRAM := compileASL(t, "SSDT", "LD")
	for name, firmware := range map[string]string{"SeaBIOS": slim.Firmware, "OVMF": ovmfFile} {
		t.Run(name, func(t *testing.T) {
			open, fenced := bootWithTable(t, stock, firmware, ssdt, inRAM, ""), bootWithTable(t, slim, firmware, ssdt, inRAM, "")
			for _, text := range []string{"a device", marker, "a write", "the firmware's memory", "a loaded table", "FACP"} {
				if !strings.Contains(open.said, text) {
					t.Errorf("under the stock kernel AML did not reach %q: it said %q", text, open.said)
				}
			}
			if fenced.said != "a device\x00" {
				t.Errorf("under the slim kernel AML said %q, and should reach only a device", fenced.said)
			}
			if open.victim == victim || fenced.victim != victim {
				t.Errorf("after a write, RAM holds %q under the stock kernel and %q under the slim one", open.victim, fenced.victim)
			}
			for _, at := range []uint64{markerAt, victimAt, firmwareAt, tableAt} {
				fenced.wantRefusal(t, "a register", at)
			}
		})
	}
}

// These tables hold no code, only addresses that the kernel itself uses.
func TestSlimFencesAddresses(t *testing.T) {
	stock, slim := kernelBundle(t, "stock"), kernelBundle(t, "slim")
	inMemory := func(bits byte, at uint64) []byte { return le.AppendUint64([]byte{0, bits, 0, 0}, at) }
	// A second FADT replaces the first. Its registers are those of q35.
	fadt := func(offset int, value []byte) []byte {
		return dataTable("FACP", 3, 244, map[int][]byte{
			46: {9}, 56: {0, 6}, 64: {4, 6}, 76: {8, 6}, 88: {4, 2, 0, 4}, offset: value,
		})
	}

	for name, table := range map[string][]byte{
		"event registers in RAM": fadt(148, inMemory(32, victimAt)),
		"GPE block in RAM":       fadt(92, slices.Concat([]byte{8}, make([]byte, 220-93), inMemory(64, victimAt))),
	} {
		t.Run(name, func(t *testing.T) {
			open, fenced := bootWithTable(t, stock, slim.Firmware, table, nil, ""), bootWithTable(t, slim, slim.Firmware, table, nil, "")
			if open.victim == victim || fenced.victim != victim {
				t.Errorf("RAM holds %q under the stock kernel and %q under the slim one", open.victim, fenced.victim)
			}
			fenced.wantRefusal(t, "a register", victimAt)
		})
	}
	t.Run("address with a bit that page tables drop", func(t *testing.T) {
		const alias = 1<<52 | victimAt
		bootWithTable(t, slim, slim.Firmware, fadt(148, inMemory(32, alias)), nil, "").wantRefusal(t, "a register", alias)
	})
	t.Run("DSDT in RAM", func(t *testing.T) {
		table, dsdt := fadt(140, le.AppendUint64(nil, tableAt)), compileASL(t, "DSDT", "DS", `SAY ("ran")`)
		open, fenced := bootWithTable(t, stock, slim.Firmware, table, dsdt, ""), bootWithTable(t, slim, slim.Firmware, table, dsdt, "")
		if open.said != "ran\x00" || fenced.said != "" {
			t.Errorf("it said %q under the stock kernel and %q under the slim one", open.said, fenced.said)
		}
		fenced.wantRefusal(t, "a table", tableAt)
	})
	t.Run("wakeup mailbox in RAM", func(t *testing.T) {
		madt := dataTable("APIC", 5, 88, map[int][]byte{
			36: le.AppendUint32(nil, 0xfee00000),
			44: {0, 8, 0, 0, 1, 0, 0, 0, 0, 8, 1, 1, 1}, // two processors
			60: le.AppendUint32([]byte{1, 12, 0, 0}, 0xfec00000),
			72: le.AppendUint64([]byte{0x10, 16, 0, 0, 0, 0, 0, 0}, victimAt),
		})
		// The stock kernel has no twin here: it waits for ever for the mailbox to answer.
		fenced := bootWithTable(t, slim, slim.Firmware, madt, nil, "acpi_apic_instance=2", "-smp", "2")
		if fenced.victim != victim {
			t.Errorf("RAM holds %q", fenced.victim)
		}
		fenced.wantRefusal(t, "a wakeup mailbox", victimAt)
	})
	t.Run("HPET in the firmware's memory", func(t *testing.T) {
		hpet := dataTable("HPET", 1, 56, map[int][]byte{40: inMemory(64, firmwareAt)})
		bootWithTable(t, slim, ovmfFile, hpet, nil, "", "-machine", "hpet=off").wantRefusal(t, "a device", firmwareAt)
	})
}
