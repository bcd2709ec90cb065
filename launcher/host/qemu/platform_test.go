package qemu

import (
	"encoding/json"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

func TestCBit(t *testing.T) {
	for highest, want := range map[uint32]uint32{0x8000_0028: 51, 0x8000_0008: 0} {
		got := cBit(func(leaf uint32) (eax, ebx, _, _ uint32) {
			if leaf == 0x8000_001f {
				return 0, 0x41b3, 0, 0 // bit 51, with six address bits lost
			}
			return highest, 0, 0, 0
		})
		if got != want {
			t.Errorf("with leaves up to %#x the C-bit is %d, want %d", highest, got, want)
		}
	}
}

// QEMU does not look at these values until it has hardware.
func TestConfidentialArguments(t *testing.T) {
	c := vmm.Config{Platform: attest.SNP, Manifest: manifest.Bytes32{0xff, 31: 0xff}, Accel: vmm.KVM, CPUs: 1, Memory: 1 << 30}
	line := strings.Join(args(c, safeThreads), " ")
	for _, want := range []string{
		"kernel-hashes=on,policy=0x30000,host-data=/wAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAP8= ",
		"-cpu EPYC-v4 ", "confidential-guest-support=guest", "iommu_platform=on", "-no-reboot", "-m 1092M ", "size=1092M ",
	} {
		if !strings.Contains(line, want) {
			t.Errorf("no %q in %s", want, line)
		}
	}

	const socket = `/run/a "b", c`
	t.Setenv("CLOISTER_QGS", socket)
	var guest struct {
		Attributes uint64
		MRConfigID []byte
		Socket     struct{ Path string } `json:"quote-generation-socket"`
	}
	c.Platform = attest.TDX
	err := json.Unmarshal([]byte(platformOf(c).guest), &guest)
	if err != nil || guest.Attributes != 0x1000_0000 || guest.Socket.Path != socket || !slices.Equal(guest.MRConfigID, append(c.Manifest[:], make([]byte, 16)...)) {
		t.Errorf("got %+v, %v", guest, err)
	}
}

func TestATDXGuestHasWholeLargePages(t *testing.T) {
	launched := func(platform attest.Platform, asked int) int {
		words := args(vmm.Config{Platform: platform, Accel: vmm.KVM, CPUs: 2, Memory: int64(asked) << 20}, safeThreads)
		size, err := strconv.Atoi(strings.TrimSuffix(words[slices.Index(words, "-m")+1], "M"))
		if err != nil || platform == attest.TDX && !strings.HasSuffix(words[1], ",size="+strconv.Itoa(size)+"M") {
			t.Fatalf("%v in %q", err, words)
		}
		return size
	}
	for asked := 192; asked < 20<<10; asked++ {
		least := asked + min(max(asked/15, 64), 1024)
		if got := launched(attest.TDX, asked); got%2 != 0 || got < least || got > least+1 {
			t.Fatalf("--memory %dM is launched with %dM", asked, got)
		}
	}
	if got := launched(attest.SimTDX, 1101); got != 1101 {
		t.Errorf("a plain guest of 1101M is launched with %dM", got)
	}
}

func TestEmulatedCPUsTakeTurnsOnlyInAnOldQEMU(t *testing.T) {
	for _, test := range []struct {
		accel, qemu, want string
	}{
		{vmm.TCG, "8.0.4", "tcg,thread=single"},
		{vmm.TCG, "unreadable", "tcg,thread=single"},
		{vmm.TCG, "8.1.0", "tcg"},
		{vmm.KVM, "7.2.22", "kvm"},
	} {
		words := args(vmm.Config{Platform: attest.SimSNP, Accel: test.accel, CPUs: 2}, vmm.ParseVersion(test.qemu))
		if got := words[slices.Index(words, "-accel")+1]; got != test.want {
			t.Errorf("QEMU %s gets -accel %s, want %s", test.qemu, got, test.want)
		}
	}
}
