package test

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const vectorDir = "../../shared/platforms/vectors"

// A vector is a case of any of the lists.
type vector struct {
	Firmware, Kernel, Initrd, Cmdline string
	Digest, Error, RTMR1, RTMR2       string
	VCPUs                             int
	CPUType                           string `json:"vcpu_type"`
	Features                          string `json:"guest_features"`
	SinglePass                        string `json:"single_pass"`
	TwoPass                           string `json:"two_pass"`
	InitrdWord                        string `json:"initrd_word"`
	MemoryMiB                         int    `json:"memory_mib"`
}

// Package measure also tests the cases that need Debian's files.
func TestMeasureMatchesOtherPredictors(t *testing.T) {
	var v struct{ Cases, MRTD, RTMR1, RTMR2 []vector }
	for _, name := range []string{"snp.json", "tdx.json"} {
		data, err := os.ReadFile(filepath.Join(vectorDir, name))
		if errors.Is(err, fs.ErrNotExist) {
			t.Skip("the vectors of other predictors are not on this machine")
		}
		check(t, errors.Join(err, json.Unmarshal(data, &v)))
	}
	home, ran := t.TempDir(), 0
	try := func(c vector, want string, args ...string) {
		t.Helper()
		for flag, name := range map[string]string{"--firmware": c.Firmware, "--kernel": c.Kernel, "--initrd": c.Initrd} {
			if strings.HasPrefix(name, "debian-") {
				return
			} else if name != "" {
				args = append(args, flag, filepath.Join(vectorDir, name))
			}
		}
		ran++
		stdout, stderr, status := review(t, home, append([]string{"measure", "--cmdline", c.Cmdline}, args...)...)
		if c.Error != "" && (status != 125 || !strings.Contains(stderr, "no kernel-hashes section")) || c.Error == "" && !strings.Contains(stdout, want) {
			t.Errorf("%q: status %d, %s%s; want %s%s", args, status, stdout, stderr, want, c.Error)
		}
	}
	for _, c := range v.Cases {
		try(c, `"measurement": "`+c.Digest+`"`, "--json", "--cpus", fmt.Sprint(c.VCPUs), "--cpu-type", c.CPUType, "--guest-features", c.Features)
	}
	for _, c := range v.MRTD {
		try(c, `"measurement": "`+c.SinglePass+`"`, "--platform=tdx", "--json")
		try(c, "mrtd         "+c.TwoPass, "--platform=tdx", "--two-pass")
	}
	for _, c := range v.RTMR1 {
		args := []string{"--platform=tdx"}
		if c.Firmware = "tdvf_small.bin"; c.MemoryMiB > 0 {
			c.Initrd, c.Cmdline, args = "initrd.bin", "quiet", append(args, fmt.Sprintf("--patched-header=%dM", c.MemoryMiB))
		}
		try(c, "rtmr1        "+c.RTMR1, args...)
	}
	for _, c := range v.RTMR2 {
		c.Firmware, c.Kernel = "tdvf_small.bin", "kernel.bin"
		try(c, "rtmr2        "+c.RTMR2, "--platform=tdx", "--initrd-order", map[string]string{"prefix": "first", "suffix": "last"}[c.InitrdWord])
	}
	if left, _ := os.ReadDir(home); ran < 28 || len(left) > 0 {
		t.Errorf("ran %d cases, which left %v", ran, left)
	}
}
