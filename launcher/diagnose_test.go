package launcher

import (
	"os"
	"strings"
	"testing"

	"github.com/cloister/cloister/launcher/host"
)

func TestDiagnosisOfTheGuest(t *testing.T) {
	for _, name := range []string{"PATH", "CLOISTER_GUEST", "CLOISTER_KERNEL"} {
		t.Setenv(name, "")
	}
	for _, test := range []struct{ agent, name, lacking, want string }{
		{"", "sim-snp", "", "CLOISTER_GUEST"},
		{"", "kvm", "", ""},
		{os.Args[0], "sim-snp", "", ""},
		{os.Args[0], "snp", "", "cloister setup --platform snp"},
		{os.Args[0], "tdx", "bios", "cloister setup --platform tdx"},
		{os.Args[0], "snp", "cpu", ""},
	} {
		c := host.Capability{Name: test.name, Available: test.lacking == ""}
		if test.lacking != "" {
			c.Missing = []host.Lack{{Piece: test.lacking}}
		}
		(&Client{Agent: test.agent, Dirs: Dirs{Cache: t.TempDir(), State: t.TempDir()}}).diagnoseGuest(&c)
		var cures string
		for _, lack := range c.Missing {
			cures += lack.Cure
		}
		if !strings.Contains(cures, test.want) || test.want == "" && cures != "" || c.Available != (len(c.Missing) == 0) {
			t.Errorf("%+v: got %+v", test, c)
		}
	}
}
