package test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"filippo.io/age"
)

// pastALimit has a command's words, its status and what it must say. ENDLESS stands for
// a file of 64G, and then for /dev/zero. The other names are those of excessiveFiles.
var pastALimit = []struct {
	command string
	status  int
	says    string
}{
	{"verify ENDLESS", 2, "limit of 4 MiB"},
	{"verify bomb.gz", 2, "unfolds into too much"},
	{"verify onion.gz", 2, "no SEV-SNP report"},
	{"verify onion.gz --policy ENDLESS", 2, "larger than 1M"},
	{"collateral fetch ENDLESS --out folder", 2, "limit of 4 MiB"},
	{"policy check ENDLESS", 1, "larger than 1M"},
	{"policy check deep.yaml", 1, "32"},
	{"policy check aliases.yaml", 1, "alias"},
	{"policy check rules.yaml", 1, "100"},
	{"policy check rule.yaml", 1, "4,?096"},
	{"policy init --simulate --evidence ENDLESS", 2, "limit of 4 MiB"},
	{"policy init --simulate --simulator-roots ENDLESS", 2, "larger than 1M"},
	{"policy init --simulate --release . --release-key ENDLESS", 2, "larger than"},
	{"run --config ENDLESS", 125, "larger than 1M"},
	{"run --config deep.yaml", 125, "32"},
	{"run --simulate --config argument.yaml", 125, "128K"},
	{"run --simulate --config recipients.yaml", 125, "64"},
	{"run --simulate --config hosts.yaml", 125, "256"},
	{"run --simulate --env-file ENDLESS true", 125, "larger than 1M"},
	{"run --simulate --env-file variable.env true", 125, "128K"},
	{"run --simulate --secret a=@ENDLESS true", 125, "larger than 4M"},
	{"run --simulate --secret a=@three --secret b=@three true", 125, "4M"},
	{"run --simulate --in ENDLESS true", 125, "raise --disk|not a regular file"},
	{"run --simulate --pool 65 true", 125, "64"},
	{"run --simulate --allow a.example --trust-root ENDLESS true", 125, "larger than 1M"},
	{"run --simulate --packages pip --package-lock ENDLESS true", 125, "larger than 32M"},
	{"run --simulate --host ENDLESS true", 125, "larger than"},
	{"run --simulate --broker https://127.0.0.1:1 --broker-token-file ENDLESS --secret a true", 125, "larger than"},
	{"image hash ENDLESS", 125, "holds no image|not a regular file"},
	{"image hash layers.tar", 125, "256"},
	{"image build --requirements ENDLESS", 125, "larger than 32M"},
	{"keys put a --policy any.yaml --file ENDLESS", 2, "larger than 1M"},
	{"keys put a --policy ENDLESS --random 8", 2, "larger than 1M"},
	{"keys put " + strings.Repeat("n", 129) + " --policy any.yaml --random 8", 2, "128"},
	{"keys ls --master-key file:ENDLESS", 2, "larger than"},
	{"keys log verify ENDLESS", 1, "longer than 4M"},
	{"keys log verify --checkpoint ENDLESS", 2, "larger than 1M"},
	{"keys restore ENDLESS --dir other", 2, "longer than 16M"},
	{"seal --key @ENDLESS three", 2, "larger than"},
	{"unseal ENDLESS -o plain", 2, "not an age file"},
	{"unseal three --identity ENDLESS -o plain", 2, "larger than"},
	{"mcp --simulate --listen 127.0.0.1:0 --token-file ENDLESS", 125, "larger than"},
	{"mcp --simulate --listen 127.0.0.1:0 --tls-cert ENDLESS --tls-key ENDLESS", 125, "larger than 1M"},
	{"mcp wrap --simulate --pins ENDLESS --tool a -- true", 125, "larger than 64M"},
	{"measure --platform snp --firmware ENDLESS --kernel three --initrd three --cmdline a", 125, "at most 64 MiB"},
	{"setup --lock ENDLESS", 125, "larger than"},
}

func excessiveFiles(t *testing.T) map[string]string {
	zipped := func(text string) string {
		var out bytes.Buffer
		z, _ := gzip.NewWriterLevel(&out, gzip.BestSpeed)
		_, err := z.Write([]byte(text))
		check(t, errors.Join(err, z.Close()))
		return out.String()
	}
	list := func(n int, item func(int) string) string {
		items := make([]string, n)
		for i := range items {
			items[i] = fmt.Sprintf("%q", item(i))
		}
		return "[" + strings.Join(items, ", ") + "]"
	}
	onion, aliases := "core", "version: 1\na0: &a0 [x]\n"
	for i := range 40 {
		onion = zipped(onion)
		aliases += fmt.Sprintf("a%d: &a%[1]d [*a%d, *a%[2]d, *a%[2]d]\n", i+1, i)
	}
	var image bytes.Buffer
	archive := tar.NewWriter(&image)
	for name, text := range map[string]string{
		"manifest.json": `[{"Config": "config", "Layers": ` + list(257, func(int) string { return "layer" }) + `}]`, "layer": "",
		"config": `{"os": "linux", "architecture": "amd64", "rootfs": {"diff_ids": ` + list(257, func(int) string { return "sha256:" + strings.Repeat("0", 64) }) + `}}`,
	} {
		check(t, archive.WriteHeader(&tar.Header{Name: name, Size: int64(len(text))}))
		_, err := archive.Write([]byte(text))
		check(t, err)
	}
	check(t, archive.Close())
	rules := func(n int, cel string) string {
		return anyGuest("manifest: {image: any, command: any, limits: any, rules: [" + strings.Repeat("{says: so, cel: '"+cel+"'}, ", n) + "]}")
	}
	const job = "version: 1\ncommand: [\"true\"]\n"
	return map[string]string{
		"bomb.gz": zipped(strings.Repeat("\x00", 16<<20)), "onion.gz": onion, "layers.tar": image.String(),
		"three": strings.Repeat("3", 3<<20), "variable.env": "A=" + strings.Repeat("a", 129<<10),
		"any.yaml": anyGuest("manifest: any\nrelease: {allow: any_code}"), "aliases.yaml": aliases, "deep.yaml": "version: 1\nrules: " + strings.Repeat("[", 1000) + strings.Repeat("]", 1000),
		"rules.yaml": rules(101, "true"), "rule.yaml": rules(1, strings.Repeat("true && ", 600)+"true"),
		"argument.yaml": "version: 1\ncommand: [echo, " + strings.Repeat("a", 129<<10) + "]",
		"hosts.yaml":    job + "allow: " + list(257, func(i int) string { return fmt.Sprint("host", i, ".example") }),
		"recipients.yaml": job + "out: folder\nrecipient: " + list(65, func(int) string {
			key, err := age.GenerateX25519Identity()
			check(t, err)
			return key.Recipient().String()
		}),
	}
}

// A program that read on would meet the cap on its memory, or never end.
func TestPastALimit(t *testing.T) {
	needVM(t)
	t.Parallel()
	dir := t.TempDir()
	for name, text := range excessiveFiles(t) {
		check(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	huge := filepath.Join(dir, "huge")
	check(t, errors.Join(os.WriteFile(huge, nil, 0o600), os.Truncate(huge, 64<<30), os.Symlink(filepath.Join(sharedHome(t), "cache"), filepath.Join(dir, "cache"))))
	cloister := func(command string) (int, []byte) {
		cmd := exec.CommandContext(t.Context(), "prlimit", append([]string{fmt.Sprint("--data=", 384<<20), "--cpu=30", filepath.Join(binDir, "cloister")}, strings.Fields(command)...)...)
		cmd.Dir, cmd.Env = dir, append(os.Environ(), "CLOISTER_HOME="+dir)
		said, _ := cmd.CombinedOutput()
		return cmd.ProcessState.ExitCode(), said
	}
	if status, said := cloister("keys init"); status != 0 {
		t.Fatalf("the cap leaves no room for ordinary work: %s", said)
	}
	for _, c := range pastALimit {
		for _, command := range slices.Compact([]string{strings.ReplaceAll(c.command, "ENDLESS", "huge"), strings.ReplaceAll(c.command, "ENDLESS", "/dev/zero")}) {
			if status, said := cloister(command); status != c.status || !regexp.MustCompile("(?m)^cloister: .*("+c.says+")").Match(said) {
				t.Errorf("%s: got %d and %.300q, want %d and %q", command, status, said, c.status, c.says)
			}
		}
	}
}
