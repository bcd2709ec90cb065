package test

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/attest/manifest"
)

// scratchOf opens the file that a run's VMM keeps the scratch disk in, as its host could.
func scratchOf(t *testing.T, pid string, size int64) *os.File {
	names, _ := filepath.Glob("/proc/" + pid + "/fd/*")
	for _, name := range names {
		if info, err := os.Stat(name); err == nil && info.Mode().IsRegular() && info.Size() == size {
			if f, err := os.OpenFile(name, os.O_RDWR, 0); err == nil {
				t.Cleanup(func() { _ = f.Close() })
				return f
			}
		}
	}
	lists, _ := filepath.Glob("/proc/" + pid + "/task/*/children")
	for _, list := range lists {
		children, _ := os.ReadFile(list)
		for child := range strings.FieldsSeq(string(children)) {
			if f := scratchOf(t, child, size); f != nil {
				return f
			}
		}
	}
	return nil
}

// The workload writes a file twice in place, and reads it past the cache each time.
const rewrite = `
put() { yes "$1" | head -c 64K | dd of=file conv=notrunc,fsync status=none; }
get() { dd if=file iflag=direct bs=64K status=none | uniq; read _; }
put old-canary-data; get; put new-canary-data; get; get`

func TestScratchDiskDistrustsTheHost(t *testing.T) {
	needVM(t)
	t.Parallel()
	const slot = 4096 + 512
	for name, spoil := range map[string]func(old, now []byte) []byte{
		"replayed": func(old, _ []byte) []byte { return old },
		"changed":  func(_, now []byte) []byte { now[7] ^= 1; return now },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			// So small a guest keeps no more than 44M in memory.
			limits := manifest.Limits{Memory: 192 << 20, Disk: 48 << 20}
			cmd := runCommand(t, "--cold", "--memory", "192M", "--disk", "48M", "-i", "--", "sh", "-c", rewrite)
			var stderr strings.Builder
			cmd.Stderr = &stderr
			stdin, err := cmd.StdinPipe()
			check(t, err)
			pipe, err := cmd.StdoutPipe()
			check(t, err)
			check(t, cmd.Start())
			stdout := bufio.NewReader(pipe)
			var disk *os.File
			await := func(want string) []byte {
				if got, _ := stdout.ReadString('\n'); got != want+"\n" {
					_ = cmd.Process.Kill()
					t.Fatalf("read %q, want %q: %v\n%s", got, want, cmd.Wait(), &stderr)
				}
				if disk = scratchOf(t, fmt.Sprint(cmd.Process.Pid), limits.Scratch()); disk == nil {
					t.Fatal("no process of the run holds a scratch disk")
				}
				content, err := io.ReadAll(io.NewSectionReader(disk, 0, limits.Scratch()))
				check(t, err)
				if bytes.Contains(content, []byte("canary")) {
					t.Error("the host can read the file")
				}
				return content
			}
			old := await("old-canary-data")
			_, err = io.WriteString(stdin, "\n")
			check(t, err)
			now := await("new-canary-data")
			// The file's blocks are among those that were written again.
			for at, blank := 0, make([]byte, slot); at+slot <= len(now); at += slot {
				if before, after := old[at:][:slot], now[at:][:slot]; !bytes.Equal(before, after) && !bytes.Equal(before, blank) {
					_, err = disk.WriteAt(spoil(before, after), int64(at))
					check(t, err)
				}
			}
			_, err = io.WriteString(stdin, "\n\n")
			check(t, err)
			rest, _ := io.ReadAll(stdout)
			_ = cmd.Wait()
			if status := cmd.ProcessState.ExitCode(); status != 123 || len(rest) > 0 || !strings.Contains(stderr.String(), "not the one that the guest wrote") {
				t.Errorf("status %d after %q\n%s", status, rest, &stderr)
			}
		})
	}
}

// throughScratch writes a file whose every block differs, and reads it back.
func throughScratch(tb testing.TB, memory, disk string, mebibytes int) (write, read time.Duration) {
	out, err := runCommand(tb, "--memory", memory, "--disk", disk, "--in", "testdata/contain/through.py", "--", "python3", "through.py", fmt.Sprint(mebibytes)).CombinedOutput()
	_, times, _ := strings.Cut(string(out), "intact")
	if _, scanErr := fmt.Sscan(times, &write, &read); err != nil || scanErr != nil {
		tb.Fatalf("%v\n%s", err, out)
	}
	return write, read
}

// BenchmarkScratch passes 4 GiB through a guest of 512 MiB, beside a file that fits in its memory.
func BenchmarkScratch(b *testing.B) {
	needVM(b)
	for _, c := range []struct {
		name, disk string
		mebibytes  int
	}{{"memory", "256M", 200}, {"disk", "5G", 4096}} {
		b.Run(c.name, func(b *testing.B) {
			for b.Loop() {
				write, read := throughScratch(b, "512M", c.disk, c.mebibytes)
				b.ReportMetric(float64(c.mebibytes)/write.Seconds(), "write-MiB/s")
				b.ReportMetric(float64(c.mebibytes)/read.Seconds(), "read-MiB/s")
			}
		})
	}
}
