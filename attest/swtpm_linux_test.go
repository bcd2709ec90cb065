package attest

import (
	"bytes"
	"crypto/sha256"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

// TestQuotesFromSwtpm reads the files of tpm2-tools just as they are written.
func TestQuotesFromSwtpm(t *testing.T) {
	if testing.Short() {
		t.Skip("runs swtpm")
	}
	t.Parallel()
	dir := t.TempDir()
	socket := filepath.Join(dir, "s")
	server := exec.Command("swtpm", "socket", "--tpm2", "--tpmstate", "dir="+dir, "--flags", "not-need-init,startup-clear",
		"--server", "type=unixio,path="+socket, "--ctrl", "type=unixio,path="+socket+".ctrl")
	if err := server.Start(); err != nil {
		t.Fatalf("install swtpm: %v", err)
	}
	t.Cleanup(func() {
		if err := server.Process.Kill(); err != nil {
			t.Error(err)
		}
		_ = server.Wait() // reports the kill
	})
	for start := time.Now(); len(must(filepath.Glob(socket+"*"))) < 2; time.Sleep(10 * time.Millisecond) {
		if time.Since(start) > time.Minute {
			t.Fatal("swtpm does not listen")
		}
	}
	tool := func(line string) []byte {
		t.Helper()
		words := strings.Fields(line)
		cmd := exec.Command(words[0], append(words[1:], "--tcti=swtpm:path="+socket)...)
		var stderr bytes.Buffer
		cmd.Dir, cmd.Stderr = dir, &stderr
		out, err := cmd.Output()
		if err != nil {
			t.Fatalf("%s (from tpm2-tools): %v\n%s", line, err, &stderr)
		}
		return out
	}
	file := func(name string) []byte { return must(os.ReadFile(filepath.Join(dir, name))) }

	tool("tpm2_pcrextend 9:sha256=" + strings.Repeat("ab", 32))
	want := sha256.Sum256(slices.Concat(make([]byte, 32), bytes.Repeat([]byte{0xab}, 32)))
	tool("tpm2_createek -G ecc -c ek.ctx")
	for _, key := range []struct{ kind, scheme, hash string }{{"rsa", "rsassa", "sha256"}, {"rsa", "rsapss", "sha256"}, {"ecc", "ecdsa", "sha384"}} {
		tool("tpm2_flushcontext -t")
		tool("tpm2_createak -C ek.ctx -c ak.ctx -u ak.pub -G " + key.kind + " -s " + key.scheme + " -g " + key.hash)
		tool("tpm2_flushcontext -t")
		printed := tool("tpm2_quote -c ak.ctx -l sha1:1,2+sha256:0,1,2,3,4,5,6,7,8,9,17 -q c0ffee -m quote -s signature -o pcrs --scheme " + key.scheme + " -g " + key.hash)
		for _, pcrs := range [][]byte{file("pcrs"), printed, tool("tpm2_pcrread")} {
			r := verify(t, new(Verifier), parse(t, file("quote"), file("signature"), file("ak.pub"), pcrs))
			wantOutcome(t, r, "chain?", "no certificate")
			if c := r.Claims; c.ReportData.String() != "c0ffee" || c.TPM.Bank != "sha256" || c.TPM.SignatureHash != key.hash || !bytes.Equal(c.TPM.PCRs[9], want[:]) {
				t.Errorf("%v: %+v %+v", key, c, c.TPM)
			}
		}
		quote := file("quote")
		wantOutcome(t, verify(t, new(Verifier), parse(t, flipped(quote, 44), file("signature"), file("ak.pub"), printed)), "signature", "not valid")
	}
}
