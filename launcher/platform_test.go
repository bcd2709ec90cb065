package launcher

import (
	"strings"
	"testing"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/policies"
)

// With a Runner of the caller's, nothing here asks whether there is hardware.
func TestHardwareNeedsAPolicyThatFitsItsKernel(t *testing.T) {
	t.Setenv("CLOISTER_KERNEL", "")
	const passed = "guest agent" // the next thing to fail
	for _, c := range []struct {
		kernel, allow string
		status        int
		reason        string
	}{
		{"", "no policy", 125, "cloister policy init --platform snp"},
		{"stock", "", 123, "the stock kernel lets the host"},
		{"stock", "stock_kernel", 125, passed},
		{"", "", 125, passed},
	} {
		job := Job{Platform: attest.SNP, Command: []string{"true"}}
		if c.allow != "no policy" {
			var err error
			if job.Policy, err = policies.Parse("p", []byte("version: 1\nmanifest: any\nplatforms: {snp: {products: any, measurements: any, allow: ["+c.allow+"]}}")); err != nil {
				t.Fatal(err)
			}
		}
		t.Setenv("PATH", "")
		t.Setenv("CLOISTER_GUEST", "")
		client := &Client{Dirs: Dirs{Cache: t.TempDir(), State: t.TempDir()}, Kernel: c.kernel, Runner: new(host.Local)}
		if result, _ := client.Run(t.Context(), job); result.ExitStatus != c.status || !strings.Contains(result.Detail, c.reason) || !result.Confidential {
			t.Errorf("%+v: got status %d: %s", c, result.ExitStatus, result.Detail)
		}
	}
}

func TestKernelFor(t *testing.T) {
	for _, c := range []struct {
		platform         attest.Platform
		env, named, want string
	}{
		{attest.SNP, "", "", "slim"}, {attest.TDX, "", "", "slim"}, {attest.TPM, "", "", "stock"}, {attest.SimSNP, "", "", "stock"},
		{attest.SimSNP, "slim", "", "slim"}, {attest.SNP, "slim", "stock", "stock"},
	} {
		t.Setenv("CLOISTER_KERNEL", c.env)
		if got := (&Client{Kernel: c.named}).KernelFor(c.platform); got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}
