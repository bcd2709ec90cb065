package slim

import (
	"encoding/binary"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cloister/cloister/launcher/bundle/internal/debiantest"
)

var must, wantError = debiantest.Must, debiantest.WantError

// Build holds the real configuration to each line of ours, so these lists are
// what an edit of that file must keep.
func TestConfigKeepsItsPromises(t *testing.T) {
	options := parseConfig(config)
	for want, names := range map[string]string{
		"y": `AMD_MEM_ENCRYPT SEV_GUEST CRYPTO_GCM INTEL_TDX_GUEST TDX_GUEST_DRIVER TSM_REPORTS UNACCEPTED_MEMORY X86_X2APIC
			EFI_STUB ACPI TCG_CRB SECURITYFS PVH KVM_GUEST SMP KERNEL_ZSTD VIRTIO_PCI VIRTIO_MMIO VIRTIO_BLK VIRTIO_CONSOLE
			VIRTIO_VSOCKETS VMGENID DEVTMPFS BLK_DEV_INITRD DM_VERITY DM_CRYPT EROFS_FS OVERLAY_FS TMPFS CFS_BANDWIDTH MEMCG
			CGROUP_PIDS PID_NS NET_NS IPC_NS UTS_NS SECCOMP_FILTER SECURITY_LANDLOCK SECURITY_YAMA UNIX98_PTYS INET IPV6
			LOCK_DOWN_KERNEL_FORCE_CONFIDENTIALITY RANDOMIZE_BASE STACKPROTECTOR_STRONG FORTIFY_SOURCE HARDENED_USERCOPY
			INIT_ON_ALLOC_DEFAULT_ON PANIC_ON_OOPS CPU_MITIGATIONS`,
		"n": `MODULES KEXEC KEXEC_FILE DEVMEM DEBUG_FS BPF_SYSCALL IO_URING USER_NS IA32_EMULATION X86_X32_ABI MSDOS_PARTITION
			EFI_PARTITION PSTORE FW_CFG_SYSFS INPUT VT USB_SUPPORT ETHERNET VIRTIO_NET ACPI_TABLE_UPGRADE ACPI_PRMT ACPI_APEI`,
	} {
		for name := range strings.FieldsSeq(names) {
			if got := options["CONFIG_"+name]; got != want {
				t.Errorf("CONFIG_%s = %q, want %q", name, got, want)
			}
		}
	}
	if lines := strings.Count(string(config), "CONFIG_"); lines != len(options) {
		t.Errorf("%d lines set %d options: one is malformed or repeated", lines, len(options))
	}
}

func TestCheckConfig(t *testing.T) {
	const asked = "# A comment.\nCONFIG_A=y\nCONFIG_S=\"a=b\"\n# CONFIG_B is not set\n# CONFIG_HIDDEN is not set\n"
	const good = "CONFIG_A=y\nCONFIG_S=\"a=b\"\n# CONFIG_B is not set\nCONFIG_SELECTED=y\n"
	must(t, checkConfig([]byte(asked), []byte(good)))
	for _, c := range [][3]string{
		{"CONFIG_A=y\n", "", "CONFIG_A is n, not y"},
		{"CONFIG_A=y", "CONFIG_A=m", "CONFIG_A is m, not y"},
		{"a=b", "a=c", `CONFIG_S is "a=c", not "a=b"`},
		{"# CONFIG_B is not set", "CONFIG_B=y", "CONFIG_B is y, not n"},
		{"SELECTED", "HIDDEN", "CONFIG_HIDDEN is y, not n"},
	} {
		wantError(t, checkConfig([]byte(asked), []byte(strings.Replace(good, c[0], c[1], 1))), c[2])
	}
}

// The fixture is the patch's own context, so this catches a damaged patch, such
// as one that an editor has trimmed. Only Build can show that it fits Debian's source.
func TestPatchApplies(t *testing.T) {
	head, body, _ := strings.Cut(string(patch), "\n--- ")
	if !strings.HasPrefix(head, "SPDX-License-Identifier: GPL-2.0-only\n") {
		t.Error("the patch does not begin with its licence")
	}
	dir := t.TempDir()
	var files []string
	for diff := range strings.SplitSeq(body, "\n--- ") {
		lines := strings.Split(diff, "\n")
		file := filepath.Join(dir, strings.TrimPrefix(lines[0], "a/"))
		var before []string
		for _, line := range lines[2:] {
			var start int
			if _, err := fmt.Sscanf(line, "@@ -%d", &start); err == nil {
				before = append(before, slices.Repeat([]string{"other\n"}, max(0, start-1-len(before)))...)
			} else if strings.HasPrefix(line, " ") || strings.HasPrefix(line, "-") {
				before = append(before, line[1:]+"\n")
			}
		}
		if files = append(files, file); before != nil {
			must(t, os.MkdirAll(filepath.Dir(file), 0o755))
			must(t, os.WriteFile(file, []byte(strings.Join(before, "")), 0o644))
		}
	}
	cmd := exec.Command("sh", "-c", strings.Replace(patchStep, "/acpi-fence.patch", "-", 1))
	cmd.Dir, cmd.Stdin = dir, strings.NewReader(string(patch))
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: this test needs the package patch\n%s", err, out)
	}
	var after string
	for _, file := range files {
		data, err := os.ReadFile(file)
		must(t, err)
		after += string(data)
	}
	for _, check := range []string{"table", "register", "mapping"} {
		if !strings.Contains(after, "bool acpi_fence_"+check+"(") || !strings.Contains(after, "!acpi_fence_"+check+"(") {
			t.Errorf("acpi_fence_%s is not both defined and used", check)
		}
	}
}

func installFiles(t *testing.T, packages ...map[string]string) (string, error) {
	var debs []string
	for _, files := range packages {
		deb := filepath.Join(t.TempDir(), "p.deb")
		must(t, os.WriteFile(deb, debiantest.Package{Files: files}.Deb(t), 0o644))
		debs = append(debs, deb)
	}
	dir := t.TempDir()
	return dir, install(t.Context(), dir, debs, map[string][]byte{"config": []byte("options")})
}

func TestInstall(t *testing.T) {
	dir, err := installFiles(t, map[string]string{"usr/bin/": "", "usr/bin/mawk": "program", "usr/bin/twin": "=> usr/bin/mawk"})
	must(t, err)
	for name, want := range map[string]string{"usr/bin/awk": "program", "usr/bin/twin": "program", "config": "options"} {
		if got, err := os.ReadFile(filepath.Join(dir, name)); string(got) != want {
			t.Errorf("%s holds %q (%v), want %q", name, got, err, want)
		}
	}
	info, err := os.Stat(filepath.Join(dir, "usr/bin/mawk"))
	must(t, err)
	if info.Mode()&(os.ModeSetuid|0o100) != 0o100 {
		t.Errorf("a set-uid program was installed as %v", info.Mode())
	}
}

func TestInstallStaysInside(t *testing.T) {
	outside := t.TempDir()
	_, err := installFiles(t, map[string]string{"link": "-> " + outside}, map[string]string{"link/file": "data"})
	wantError(t, err, "link/file", "escapes")
	_, err = installFiles(t, map[string]string{"file": "-> " + outside + "/file"}, map[string]string{"file": "data"})
	wantError(t, err, "file exists")
	if left, _ := os.ReadDir(outside); len(left) > 0 {
		t.Errorf("wrote %v outside the root", left)
	}
}

func TestRelease(t *testing.T) {
	image := func(pointer uint16, text string) []byte {
		b := make([]byte, 0x300)
		copy(b[0x202:], "HdrS")
		binary.LittleEndian.PutUint16(b[0x20e:], pointer)
		return append(b, text...)
	}
	if got, err := Release(image(0x100, "6.12.1-cloister (cloister@cloister) #1")); got != "6.12.1-cloister" {
		t.Errorf("release = %q, %v", got, err)
	}
	for _, bad := range [][]byte{nil, make([]byte, 0x400)} {
		_, err := Release(bad)
		wantError(t, err, "not a bzImage")
	}
	for _, bad := range [][]byte{image(0, "6.12 "), image(0xffff, "6.12 "), image(0x100, "6.12")} {
		_, err := Release(bad)
		wantError(t, err, "has no version")
	}
}
