package initrd

import (
	"bytes"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/cloister/cloister/launcher/bundle/internal/debiantest"
)

func TestModules(t *testing.T) {
	module := func(depends string) []byte { return debiantest.Object(t, "license=GPL\x00depends="+depends+"\x00") }
	files := map[string][]byte{
		"m/modules.builtin": []byte("kernel/crypto/sha256_generic.ko\n"),
		"m/dm-verity.ko.xz": debiantest.XZ(t, module("dm-bufio,dm_mod,sha256-generic")),
		"m/dm-bufio.ko":     module("dm-mod"),
		"m/dm-mod.ko":       module(""),
		"m/erofs.ko":        append(module(""), "~Module signature appended~\n"...),
		"m/orphan.ko":       module("absent"),
		"m/loop.ko":         module("loop"),
		"m/text.ko":         []byte("This is not an object file."),
	}
	resolve := func(wanted ...string) ([]Module, error) {
		return Modules(wanted, slices.Sorted(maps.Keys(files)), func(name string) ([]byte, error) { return files[name], nil })
	}
	got, err := resolve("sha256_generic", "erofs", "dm_verity", "dm-mod")
	debiantest.Must(t, err)
	want := []Module{{"erofs", module("")}, {"dm_mod", module("")}, {"dm_bufio", module("dm-mod")}, {"dm_verity", module("dm-bufio,dm_mod,sha256-generic")}}
	if !slices.EqualFunc(got, want, func(a, b Module) bool { return a.Name == b.Name && bytes.Equal(a.Data, b.Data) }) {
		t.Errorf("modules = %q", got)
	}
	for name, refusal := range map[string]string{"orphan": "no module absent", "loop": "depends on itself", "text": "bad magic"} {
		_, err := resolve(name)
		debiantest.WantError(t, err, refusal)
	}
}

func TestCpioReadsTheInitrd(t *testing.T) {
	base, err := Base(map[string][]Module{"root": {{"z", []byte("1")}, {"a", []byte("22")}}})
	debiantest.Must(t, err)
	cpio := func(args ...string) string {
		cmd := exec.Command("cpio", append(args, "--quiet")...)
		cmd.Stdin, cmd.Env = bytes.NewReader(WithAgent(base, []byte("agent"))), []string{"TZ=UTC"}
		out, err := cmd.CombinedOutput()
		if err != nil {
			t.Fatalf("cpio, from the package of that name: %v: %s", err, out)
		}
		return strings.Join(strings.Fields(string(out)), " ")
	}
	want := strings.Join([]string{
		"drwxr-xr-x 1 0 0 0 Jan 1 1970 dev",
		"crw------- 1 0 0 5, 1 Jan 1 1970 dev/console",
		"crw-rw-rw- 1 0 0 1, 3 Jan 1 1970 dev/null",
		"drwxr-xr-x 1 0 0 0 Jan 1 1970 modules",
		"drwxr-xr-x 1 0 0 0 Jan 1 1970 modules/root",
		"-rw-r--r-- 1 0 0 1 Jan 1 1970 modules/root/00-z.ko",
		"-rw-r--r-- 1 0 0 2 Jan 1 1970 modules/root/01-a.ko",
		"-rwxr-xr-x 1 0 0 5 Jan 1 1970 init",
	}, " ")
	if got := cpio("-tvn"); got != want {
		t.Errorf("listing = %s\nwant      %s", got, want)
	}
	if got := cpio("-i", "--to-stdout"); got != "122agent" {
		t.Errorf("contents = %q", got)
	}
	_, err = Base(map[string][]Module{"root": make([]Module, 101)})
	debiantest.WantError(t, err, "too many")
}
