package measure

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
)

const vectorDir = "../../../shared/platforms/vectors"

func loadVectors[T any](t *testing.T, name string, into *T) {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(vectorDir, name))
	if errors.Is(err, fs.ErrNotExist) {
		t.Skip("the vectors of other predictors are not on this machine")
	}
	if err != nil {
		t.Fatal(err)
	}
	if err := json.Unmarshal(data, into); err != nil {
		t.Fatal(err)
	}
}

// external names files of Debian's that the vectors mention but do not include.
// A case runs if its file is in the folder $CLOISTER_TEST_BOOT_FILES, under any name.
type external map[string]struct{ SHA256 string }

func (e external) path(t *testing.T, name string) string {
	t.Helper()
	want, ok := e[name]
	if name == "" {
		return ""
	} else if !ok {
		return filepath.Join(vectorDir, name)
	}
	dir := os.Getenv("CLOISTER_TEST_BOOT_FILES")
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		data, _ := os.ReadFile(path)
		if sum := sha256.Sum256(data); hex.EncodeToString(sum[:]) == want.SHA256 {
			return path
		}
	}
	t.Skipf("%s is not in $CLOISTER_TEST_BOOT_FILES", name)
	return ""
}

func wantHex(t *testing.T, what string, got []byte, want string) {
	t.Helper()
	if hex.EncodeToString(got) != want {
		t.Errorf("%s = %x, want %s", what, got, want)
	}
}

func wantError(t *testing.T, err error, reason string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), reason) {
		t.Errorf("error = %v, want one that says %q", err, reason)
	}
}

func must[T any](v T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return v
	}
}

func TestSNPVectors(t *testing.T) {
	var v struct {
		External external
		Cases    []struct {
			Name, Firmware, Kernel, Initrd, Cmdline, Digest, Error string
			VCPUs                                                  int
			Type                                                   string `json:"vcpu_type"`
			Features                                               string `json:"guest_features"`
		}
	}
	loadVectors(t, "snp.json", &v)
	if len(v.Cases) == 0 {
		t.Fatal("no cases")
	}
	for _, c := range v.Cases {
		t.Run(c.Name, func(t *testing.T) {
			m, err := SNP(Boot{
				Firmware: v.External.path(t, c.Firmware), Kernel: v.External.path(t, c.Kernel), Initrd: v.External.path(t, c.Initrd),
				Cmdline: c.Cmdline, CPUs: c.VCPUs, CPUType: c.Type, GuestFeatures: must(strconv.ParseUint(c.Features, 0, 64))(t),
			})
			if c.Error != "" {
				wantError(t, err, strings.TrimPrefix(c.Error, "firmware has "))
				return
			}
			wantHex(t, "digest", must(m, err)(t).Digest, c.Digest)
		})
	}
}

func TestTDXVectors(t *testing.T) {
	var v struct {
		External external
		MRTD     []struct {
			Firmware string
			Want     string `json:"single_pass"`
			TwoPass  string `json:"two_pass"`
		}
		RTMR1 []struct {
			Kernel, RTMR1 string
			InitrdSize    int64 `json:"initrd_size"`
			MemoryMiB     int64 `json:"memory_mib"` // given if the header is patched
		}
		RTMR2 []struct {
			Cmdline, Initrd, RTMR2 string
			Word                   string `json:"initrd_word"`
		}
	}
	loadVectors(t, "tdx.json", &v)
	if len(v.MRTD) == 0 || len(v.RTMR1) == 0 || len(v.RTMR2) == 0 {
		t.Fatal("no cases")
	}
	predict := func(t *testing.T, change func(*Boot)) Measurement {
		b := Boot{Firmware: v.External.path(t, "tdvf_small.bin"), Kernel: v.External.path(t, "kernel.bin"), Initrd: v.External.path(t, "initrd.bin"), Cmdline: "quiet"}
		change(&b)
		return must(TDX(b))(t)
	}
	for _, c := range v.MRTD {
		t.Run("MRTD/"+c.Firmware, func(t *testing.T) {
			wantHex(t, "MRTD", predict(t, func(b *Boot) { b.Firmware = v.External.path(t, c.Firmware) }).Digest, c.Want)
			wantHex(t, "MRTD in two passes", predict(t, func(b *Boot) { b.Firmware, b.TwoPass = v.External.path(t, c.Firmware), true }).Digest, c.TwoPass)
		})
	}
	for _, c := range v.RTMR1 {
		t.Run("RTMR1/"+c.Kernel, func(t *testing.T) {
			initrd := filepath.Join(t.TempDir(), "initrd")
			if err := os.WriteFile(initrd, make([]byte, c.InitrdSize), 0o644); err != nil {
				t.Fatal(err)
			}
			m := predict(t, func(b *Boot) {
				b.Kernel, b.Initrd, b.PatchedForMemory = v.External.path(t, c.Kernel), initrd, c.MemoryMiB<<20
			})
			wantHex(t, "RTMR1", m.RTMRs[1], c.RTMR1)
		})
	}
	for _, c := range v.RTMR2 {
		t.Run("RTMR2/"+c.Word, func(t *testing.T) {
			m := predict(t, func(b *Boot) {
				b.Initrd, b.Cmdline, b.InitrdWordFirst = v.External.path(t, c.Initrd), c.Cmdline, c.Word == "prefix"
			})
			wantHex(t, "RTMR2", m.RTMRs[2], c.RTMR2)
		})
	}
}
