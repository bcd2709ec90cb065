package test

import (
	"crypto/rand"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"filippo.io/age"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/keys/seal"
)

// sealingKeys returns a public sealing key, its age recipient, and a file of its identity.
func sealingKeys(b *testing.B) (key, recipient, identityFile string) {
	identity, err := age.GenerateX25519Identity()
	check(b, err)
	identityFile = filepath.Join(b.TempDir(), "key.txt")
	check(b, os.WriteFile(identityFile, []byte(identity.String()), 0o600))
	public := seal.Key{KeyID: seal.KeyID{Broker: manifest.Bytes32{1}, Name: "k", Version: 1}, Recipient: identity.Recipient()}
	return public.String(), public.Recipient.String(), identityFile
}

// BenchmarkSeal runs the two programs by turns on one file of 512M. Cloister flushes
// a file that it names to the disk and age does not, so there "sync" follows age.
func BenchmarkSeal(b *testing.B) {
	const size = 512 << 20
	key, recipient, identity := sealingKeys(b)
	dir, cloister := b.TempDir(), filepath.Join(binDir, "cloister")
	f, err := os.Create(filepath.Join(dir, "plain"))
	check(b, err)
	_, err = io.CopyN(f, rand.Reader, size)
	check(b, err)
	check(b, f.Close())
	timed := func(b *testing.B, commands ...[]string) time.Duration {
		_ = os.Remove(filepath.Join(dir, "out"))
		start := time.Now()
		for _, words := range commands {
			cmd, stderr := exec.CommandContext(b.Context(), words[0], words[1:]...), new(strings.Builder)
			if cmd.Dir, cmd.Stderr = dir, stderr; cmd.Run() != nil {
				b.Fatalf("%s failed: %s", cmd, stderr)
			}
		}
		return time.Since(start)
	}
	timed(b, []string{cloister, "seal", "--key", key, "plain"})
	for _, c := range []struct {
		name   string
		ours   []string
		theirs [][]string
	}{
		{"stream", []string{cloister, "seal", "--key", key, "-o", "-", "plain"}, [][]string{{"age", "-r", recipient, "plain"}}},
		{"file", []string{cloister, "seal", "--key", key, "-o", "out", "plain"}, [][]string{{"age", "-r", recipient, "-o", "out", "plain"}, {"sync", "out"}}},
		{"unseal", []string{cloister, "unseal", "-i", identity, "-o", "-", "plain.age"}, [][]string{{"age", "-d", "-i", identity, "plain.age"}}},
	} {
		b.Run(c.name, func(b *testing.B) {
			var ours, theirs time.Duration
			for range b.N {
				ours, theirs = ours+timed(b, c.ours), theirs+timed(b, c.theirs...)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(b.N)*size/1e6/ours.Seconds(), "MB/s")
			b.ReportMetric(float64(b.N)*size/1e6/theirs.Seconds(), "age-MB/s")
			b.ReportMetric(theirs.Seconds()/ours.Seconds(), "of-age")
		})
	}
}

// BenchmarkSealMemory pipes seal into unseal, and reports the peak memory of each.
func BenchmarkSealMemory(b *testing.B) {
	key, _, identity := sealingKeys(b)
	for _, c := range []struct {
		name string
		size int64
	}{{"20M", 20 << 20}, {"2G", 2 << 30}} {
		b.Run(c.name, func(b *testing.B) {
			plain, cloister := filepath.Join(b.TempDir(), "plain"), filepath.Join(binDir, "cloister")
			check(b, os.WriteFile(plain, nil, 0o600))
			check(b, os.Truncate(plain, c.size))
			for range b.N {
				sealing := exec.CommandContext(b.Context(), cloister, "seal", "--key", key, "-o", "-", plain)
				opening := exec.CommandContext(b.Context(), cloister, "unseal", "-i", identity)
				var err error
				opening.Stdin, err = sealing.StdoutPipe()
				check(b, err)
				check(b, sealing.Start())
				check(b, opening.Run())
				check(b, sealing.Wait())
				for unit, cmd := range map[string]*exec.Cmd{"seal-MiB": sealing, "unseal-MiB": opening} {
					b.ReportMetric(float64(cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss)/1024, unit)
				}
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}
