package qemu

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// emulatedCPU lacks features that software prefers and TCG runs slowly: a fifth
// level of page tables, copying by "rep movsb", and carry-less multiplication,
// without which TLS picks ChaCha20 over AES-GCM.
const emulatedCPU = "max,la57=off,erms=off,fsrm=off,pclmulqdq=off"

// args gives the guest a disk, to which the link is added. There is no NIC,
// display, console or monitor, and QEMU creates no file.
func args(c vmm.Config) []string {
	cpu := "host"
	if c.Accel == vmm.TCG {
		cpu = emulatedCPU
	}
	return []string{
		"-nodefaults", "-no-user-config", "-display", "none", "-no-reboot",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
		"-accel", c.Accel, "-cpu", cpu, "-smp", strconv.Itoa(c.CPUs), "-m", fmt.Sprintf("%dM", c.Memory>>20),
		"-machine", "q35,sata=off,smbus=off,usb=off,i8042=off,vmport=off,smm=off,dump-guest-core=off,mem-merge=off",
		"-bios", c.Firmware, "-kernel", c.Kernel, "-initrd", c.Initrd, "-append", c.Cmdline,
		// A doubled comma is a comma, and not the start of another option.
		"-blockdev", "driver=file,node-name=root,read-only=on,locking=off,filename=" + strings.ReplaceAll(c.RootDisk, ",", ",,"),
		"-device", "virtio-blk-pci,drive=root" + virtioOptions(c),
	}
}

// virtioOptions ends every virtio device, the link's too.
func virtioOptions(vmm.Config) string { return ",disable-legacy=on,romfile=" }
