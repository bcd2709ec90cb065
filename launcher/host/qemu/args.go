// Package qemu starts one confined QEMU process for one VM.
package qemu

import (
	"fmt"
	"strconv"
	"strings"
)

// The accelerators.
const (
	KVM = "kvm"
	TCG = "tcg"
)

// A Config describes a VM.
type Config struct {
	Accel                              string
	CPUs                               int
	Memory                             int64
	Firmware, Kernel, Initrd, RootDisk string
	Cmdline                            string
}

// linkFD is where QEMU finds its end of the link.
const linkFD = 3

// emulatedCPU lacks features that software prefers and TCG runs slowly: a fifth
// level of page tables, copying by "rep movsb", and carry-less multiplication,
// without which TLS picks ChaCha20 over AES-GCM.
const emulatedCPU = "max,la57=off,erms=off,fsrm=off,pclmulqdq=off"

// args gives the guest a disk and one serial port. There is no NIC, display,
// console or monitor, and QEMU creates no file.
func (c Config) args() []string {
	cpu := "host"
	if c.Accel == TCG {
		cpu = emulatedCPU
	}
	const virtio = ",disable-legacy=on,romfile="
	return []string{
		"-nodefaults", "-no-user-config", "-display", "none", "-no-reboot",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
		"-accel", c.Accel, "-cpu", cpu, "-smp", strconv.Itoa(c.CPUs), "-m", fmt.Sprintf("%dM", c.Memory>>20),
		"-machine", "q35,sata=off,smbus=off,usb=off,i8042=off,vmport=off,smm=off,dump-guest-core=off,mem-merge=off",
		"-bios", c.Firmware, "-kernel", c.Kernel, "-initrd", c.Initrd, "-append", c.Cmdline,
		// A doubled comma is a comma, and not the start of another option.
		"-blockdev", "driver=file,node-name=root,read-only=on,locking=off,filename=" + strings.ReplaceAll(c.RootDisk, ",", ",,"),
		"-device", "virtio-blk-pci,drive=root" + virtio,
		"-chardev", fmt.Sprintf("socket,id=link,fd=%d", linkFD),
		"-device", "virtio-serial-pci,max_ports=2" + virtio,
		"-device", "virtserialport,chardev=link,nr=1",
	}
}
