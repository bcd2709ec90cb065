package bundle

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/launcher/bundle/internal/debian"
	"github.com/cloister/cloister/launcher/bundle/internal/debiantest"
)

var testOVMF = strings.Repeat("OVMF", 1024)

// newFirmwareFixture is for the tpm platform. It returns the firmware's package too.
func newFirmwareFixture(t *testing.T) (*fixture, []byte) {
	f := newFixture(t)
	p := debiantest.Package{Name: "ovmf", Version: "1", Files: map[string]string{"OVMF.fd": testOVMF}}
	f.mirror.Publish("testing", published, p)
	f.Platform, f.ovmf = "tpm", map[string]ovmf{"tpm": {PCR0: strings.Repeat("ab", 48), firmwareRecord: firmwareRecord{
		Package: debian.Package{Name: "ovmf", Version: "1", Suite: "testing", Path: "pool/main/ovmf_1_amd64.deb", Blob: debian.Sum(p.Deb(t))},
		Member:  "OVMF.fd", File: debian.Sum([]byte(testOVMF)), InitrdWordFirst: true,
	}}}
	return f, p.Deb(t)
}

func wantFirmware(t *testing.T, b *Bundle) {
	t.Helper()
	if boot := b.Boot("tpm", 1); string(readFile(t, boot.Firmware)) != testOVMF || !boot.InitrdWordFirst {
		t.Errorf("boot = %+v, which is not the platform's firmware", boot)
	}
}

func TestFirmwareIsFetchedOnFirstUse(t *testing.T) {
	f, _ := newFirmwareFixture(t)
	f.Platform = "sim-snp"
	simulated := f.open()
	if asked := strings.Join(f.mirror.Requests(), " "); strings.Contains(asked, "ovmf") {
		t.Errorf("a simulated platform asked for %s", asked)
	}
	f.Platform = "tpm"
	b := f.open()
	wantFirmware(t, b)
	if asked := f.mirror.Requests(); len(asked) != 1 || b.LockFile != simulated.LockFile {
		t.Errorf("asked for %v and got %s, want the package alone and the same bundle", asked, b.LockFile)
	}
	if !bytes.Contains(readFile(t, b.LockFile), []byte(f.ovmf["tpm"].File.SHA256)) {
		t.Error("the lock file does not name the firmware")
	}
	m, err := b.Measurement("tpm", 1)
	must(t, err)
	if !bytes.Equal(m.PCRs[0], bytes.Repeat([]byte{0xab}, 48)) {
		t.Errorf("PCR 0 = %x, want the table's", m.PCRs[0])
	}

	path := b.Boot("tpm", 1).Firmware
	damage(t, path)
	wantError(t, b.Check(), path+" has changed")
	wantFirmware(t, f.open())
	f.wantWarnings("repairing the guest bundle")
	f.mirror.Close()
	wantFirmware(t, f.open())
}

func TestFirmwareIsAcceptedByHashAlone(t *testing.T) {
	f, deb := newFirmwareFixture(t)
	f.mirror.Change("ovmf_1", flipBit)
	f.wantRefusal("refusing pool/main/ovmf_1", "expected SHA-256")
	f.mirror.Change("ovmf_1", func([]byte) []byte { return nil })
	f.wantRefusal("ovmf 1 is not on the mirror", "cloister setup --platform tpm --firmware FILE")

	f.Firmware = writeFile(t, flipBit([]byte(testOVMF)))
	f.wantRefusal("the one build accepted for tpm", "expected SHA-256 "+f.ovmf["tpm"].File.SHA256)
	f.Firmware = t.TempDir()
	f.wantRefusal("not a regular file")
	for _, supplied := range [][]byte{[]byte(testOVMF), deb} {
		g := f.elsewhere()
		g.Firmware = writeFile(t, supplied)
		wantFirmware(t, g.setup())
	}
	f.Platform = "sim-snp"
	f.wantRefusal("only for the platform snp, tdx or tpm")
}

func TestDroppedFirmwareComesFromTheSnapshotArchive(t *testing.T) {
	f, _ := newFirmwareFixture(t)
	f.mirror.Drop("ovmf", "1")
	wantFirmware(t, f.open())
	f.mirror.Change("/snapshot/file/", flipBit)
	_, err := f.elsewhere().store().open(t.Context())
	wantError(t, err, "snapshot archive", "expected SHA-256", "--firmware FILE")
}

func TestSavedPackagesIncludeFirmware(t *testing.T) {
	f, _ := newFirmwareFixture(t)
	f.open()
	f.Platform, f.Packages = "", filepath.Join(t.TempDir(), "saved")
	f.Lock = f.setup().LockFile
	f.mirror.Close()

	g := f.elsewhere()
	g.setup()
	must(t, os.RemoveAll(g.Packages))
	g.Platform, g.Lock, g.Packages = "tpm", "", ""
	wantFirmware(t, g.open())
}

// This test is not parallel, since it adds to the list.
func TestUnfitFirmwareIsNamed(t *testing.T) {
	const generic = "6a3e8f438ad7269f5dfd884647587b88391fb23965bb3aa7902b519438dba129"
	sum := debian.Sum([]byte(testOVMF)).SHA256
	unfitBuilds[sum] = unfitBuilds[generic]
	defer delete(unfitBuilds, sum)

	o := Options{Dir: t.TempDir(), Agent: "unused", Platform: "snp", Firmware: writeFile(t, []byte(testOVMF))}
	_, err := Open(t.Context(), o)
	wantError(t, err, "ovmf-generic", "does not enforce it", "snp needs usr/share/ovmf/OVMF.amdsev.fd")
	boot := measure.Boot{Firmware: o.Firmware}
	if known, err := Recognize("tdx", &boot); !known || err != nil || !boot.InitrdWordFirst {
		t.Errorf("for tdx: known = %v, error = %v, boot = %+v", known, err, boot)
	}
}
