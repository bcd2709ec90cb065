package qemu

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// emulatedCPU lacks features that software prefers and TCG runs slowly: a fifth
// level of page tables, and copying by "rep movsb".
const emulatedCPU = "max,la57=off,erms=off,fsrm=off"

// safeThreads is the first QEMU that can give each emulated CPU a thread (its commit
// deba78709a). Before it, one CPU may keep its translation of code that another has just
// rewritten. A kernel rewrites itself often, and panics on a breakpoint that is long gone.
var safeThreads = vmm.Version{Major: 8, Minor: 1}

func emulatesSeveralCPUs(c vmm.Config) bool { return c.Accel == vmm.TCG && c.CPUs > 1 }

// args gives the guest its disks, to which the link is added. There is no NIC,
// display or console, and QEMU creates no file.
func args(c vmm.Config, qemu vmm.Version) []string { return platformOf(c).args(c, qemu) }

func (p platform) args(c vmm.Config, qemu vmm.Version) []string {
	accel := c.Accel
	if c.Accel == vmm.TCG {
		p.cpu = emulatedCPU
	}
	if emulatesSeveralCPUs(c) && qemu.Before(safeThreads) {
		accel += ",thread=single"
	}
	if c.Platform.Confidential() {
		c.Memory = encryptedSize(c.Memory)
	}
	var objects []string
	size := fmt.Sprintf("%dM", c.Memory>>20)
	if p.memory != "" {
		objects, p.machine = append(objects, "-object", p.memory+",id=ram,size="+size), p.machine+",memory-backend=ram"
	}
	if p.guest != "" {
		objects, p.machine = append(objects, "-object", p.guest), p.machine+",confidential-guest-support=guest"
	}
	args := append(objects,
		"-nodefaults", "-no-user-config", "-display", "none", "-no-reboot",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
		"-accel", accel, "-cpu", p.cpu, "-smp", strconv.Itoa(c.CPUs), "-m", size,
		"-machine", "q35,sata=off,smbus=off,usb=off,i8042=off,vmport=off,smm=off,dump-guest-core=off,mem-merge=off"+p.machine,
		"-bios", c.Firmware,
	)
	// A copy has booted already, and QEMU would read these for nothing.
	if c.From == nil {
		args = append(args, "-kernel", c.Kernel, "-initrd", c.Initrd, "-append", c.Cmdline)
	}
	return append(args, disks(c)...)
}

func disks(c vmm.Config) []string {
	root, scratch := "driver=file,locking=off,filename="+escape(c.RootDisk), "driver=file,locking=off,filename="+diskName(scratchSet)
	if c.Template {
		root = fmt.Sprintf("driver=null-co,read-zeroes=on,size=%d", vmm.TemplateDisk)
		scratch = root
	}
	args := []string{"-blockdev", "node-name=root,read-only=on," + root, "-device", "virtio-blk-pci,drive=root" + virtioOptions(c)}
	if c.Scratch == 0 {
		return args
	}
	return append(args, "-blockdev", "node-name=scratch,cache.no-flush=on,discard=unmap,"+scratch,
		// By default a full disk on the host would pause the guest for ever.
		"-device", "virtio-blk-pci,drive=scratch,werror=report"+virtioOptions(c))
}

// escape doubles each comma, which is then not the start of another option.
func escape(value string) string { return strings.ReplaceAll(value, ",", ",,") }

// virtioOptions ends every virtio device, the link's too. An option ROM would be
// measured, and a device can reach only the memory that an encrypted guest shares.
func virtioOptions(c vmm.Config) string {
	if c.Platform.Confidential() {
		return ",disable-legacy=on,iommu_platform=on,romfile="
	}
	return ",disable-legacy=on,romfile="
}
