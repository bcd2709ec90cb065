package test

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

// onFullDisk runs a script in a folder whose "small" is a file system of 1 MiB.
// "fill" uses up what is left of that, and "fails N TEXT COMMAND..." requires a status and a cause.
func onFullDisk(t *testing.T, script string) {
	dir := t.TempDir()
	cmd := exec.CommandContext(t.Context(), "bwrap", "--dev-bind", "/", "/", "--size", "1048576", "--tmpfs", filepath.Join(dir, "small"), "bash", "-euxc", `
fill() { cat /dev/zero >small/filler || true; }
fails() { local want=$1 cause=$2 got=0; shift 2; "$@" 2>said || got=$?; cat said; test $got = "$want"; grep -q "$cause" said; }
`+script)
	cmd.Dir, cmd.Env = dir, []string{"PATH=" + binDir + string(filepath.ListSeparator) + os.Getenv("PATH"), "CLOISTER_HOME=" + ownHome(t, t.TempDir())}
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}

func TestAFullDisk(t *testing.T) {
	needVM(t)
	t.Parallel()
	for name, script := range map[string]string{
		"under the results": `
fails 125 'could not save "/out/big".*no space' cloister run --simulate --out small -- sh -c 'head -c 2M /dev/zero >/out/big; echo kept >/out/little'
test "$(ls -A small | xargs) $(cat small/little)" = "little kept"
fails 125 'no space' cloister run --simulate --out small --overwrite -- sh -c 'head -c 2M /dev/zero >/out/little'
test "$(ls -A small | xargs) $(cat small/little)" = "little kept"`,

		"under the receipt": `
fill
fails 125 'no space' cloister run --simulate --receipt small/receipt.json --out result -- sh -c 'echo kept >/out/file'
test "$(ls -A small)" = filler`,

		"under the state": `
ln -s $CLOISTER_HOME/cache small/cache; export CLOISTER_HOME=$PWD/small
fill
fails 125 'no space' cloister run --simulate true
rm small/filler
cloister run --simulate true`,

		"under a broker": `
cloister policy init --simulate --waive any_code >policy.yaml
export CLOISTER_HOME=$PWD/small
cloister keys init
cloister keys put kept --random 32 --policy policy.yaml
fill
head -c 500K /dev/zero | fails 2 'no space' cloister keys put lost --policy policy.yaml
rm small/filler
cloister keys put later --random 32 --policy policy.yaml
test "$(cloister keys ls --json | grep -oE '"(kept|lost|later)"' | xargs)" = "kept later"
cloister keys log verify`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			onFullDisk(t, script)
		})
	}
}
