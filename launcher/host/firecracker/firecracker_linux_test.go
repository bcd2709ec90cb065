package firecracker

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/klauspost/compress/zstd"

	"github.com/cloister/cloister/launcher/host/internal/jail"
	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want an error with %q", err, want)
	}
}

func write(t *testing.T, data []byte, mode os.FileMode) string {
	path := filepath.Join(t.TempDir(), "file")
	check(t, errors.Join(os.WriteFile(path, data, mode), os.Chmod(path, mode)))
	return path
}

const kernel = "\x7fELF and the rest of a kernel"

// bzImage has one setup sector, and its payload 16 bytes after that.
func bzImage(content string, declared uint32) []byte {
	z, _ := zstd.NewWriter(nil)
	payload := binary.LittleEndian.AppendUint32(z.EncodeAll([]byte(content), nil), declared)
	image := make([]byte, 1024+16)
	image[0x1f1], image[0x248], image[0x24c] = 1, 16, byte(len(payload))
	copy(image[0x202:], "HdrS")
	return append(image, payload...)
}

var goodImage = bzImage(kernel, uint32(len(kernel)))

func TestExtractELF(t *testing.T) {
	extract := func(image []byte) (string, error) {
		f, err := os.Open(write(t, image, 0o644))
		check(t, err)
		defer func() { _ = f.Close() }()
		var out strings.Builder
		err = extractELF(&out, f)
		return out.String(), err
	}
	if got, err := extract(goodImage); got != kernel || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
	for want, image := range map[string][]byte{
		"not a bzImage":        []byte(kernel),
		"cut short":            goodImage[:len(goodImage)-1],
		"unpack it with zstd":  bytes.Replace(goodImage, []byte("\x28\xb5\x2f\xfd"), []byte("\xfd7zX"), 1),
		"holds no ELF":         bzImage("MZ and more", 11),
		"the 5 bytes that it":  bzImage(kernel, 5),
		"the 99 bytes that it": bzImage(kernel, 99),
		"the limit is":         bzImage(kernel, 1<<31),
	} {
		_, err := extract(image)
		wantError(t, err, want)
	}
}

func TestTheFolder(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0o077))
	parent := t.TempDir()
	stale, other := filepath.Join(parent, folderPrefix+"stale"), filepath.Join(parent, "other")
	for _, dir := range []string{stale, other} {
		check(t, errors.Join(os.Mkdir(dir, 0o700), os.Chtimes(dir, time.Time{}, time.Now().Add(-2*time.Hour))))
	}
	f, err := newFolder(parent)
	check(t, err)
	defer f.remove()
	root, err := f.enter("root")
	check(t, err)
	c := vmm.Config{Kernel: write(t, goodImage, 0o644), Initrd: write(t, []byte("private"), 0o600), RootDisk: write(t, []byte("writable"), 0o666)}
	check(t, f.furnish(c, -1))
	for name, want := range map[string]string{kernelName: kernel, initrdName: "private", diskName: "writable"} {
		data, _ := os.ReadFile(filepath.Join(root, name))
		if info, err := os.Stat(filepath.Join(root, name)); err != nil || info.Mode() != 0o444 || string(data) != want {
			t.Errorf("%s holds %q: %v, %v", name, data, info, err)
		}
	}
	if info, err := os.Stat(f.path); err != nil || info.Mode().Perm() != 0o700 {
		t.Errorf("others can enter the folder: %v, %v", info, err)
	}

	second, err := newFolder(parent)
	check(t, err)
	second.remove()
	if left, _ := filepath.Glob(parent + "/*"); fmt.Sprint(left) != fmt.Sprint([]string{f.path, other}) {
		t.Errorf("left: %v", left)
	}
}

func TestAProcessThatDoesNotServe(t *testing.T) {
	t.Setenv("CLOISTER_JAILER", "off")
	for script, want := range map[string]string{
		"echo no KVM here; exit 1": "Firecracker failed (exit status 1): no KVM here",
		"exec sleep 600":           "out of time",
	} {
		t.Setenv("CLOISTER_FIRECRACKER", write(t, []byte("#!/bin/sh\n"+script), 0o755))
		file := write(t, goodImage, 0o644)
		c := vmm.Config{Kernel: file, Initrd: file, RootDisk: file, TempDir: t.TempDir()}
		limit := map[bool]time.Duration{true: 100 * time.Millisecond, false: time.Minute}[want == "out of time"]
		ctx, cancel := context.WithTimeoutCause(t.Context(), limit, errors.New("out of time"))
		_, err := VMM{}.Start(ctx, c)
		cancel()
		wantError(t, err, want)
		if left, _ := os.ReadDir(c.TempDir); len(left) > 0 {
			t.Errorf("left: %v", left)
		}
	}
}

func TestAnswersOfTheAPI(t *testing.T) {
	process, err := vmm.Spawn("sleep", exec.Command("sleep", "600"), jail.Cell{})
	check(t, err)
	defer process.Kill()
	const cmdline = "z=1 a=2 a=3"
	for _, test := range []struct{ version, refused, want string }{
		{"1.16.1", "", "<nil>"},
		{"1.16.0", "", "a guest that Firecracker 1.16.0 restores"},
		{"1.9.0", "", "this is Firecracker 1.9, and 1.10 or later is needed"},
		{"1.10.0", "/boot-source", "ask Firecracker to take the kernel: not today"},
		{"1.10.0", "/actions", "ask Firecracker to start the VM: not today"},
	} {
		listener, err := net.Listen("unix", filepath.Join(t.TempDir(), "api"))
		check(t, err)
		go func() {
			_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				body, _ := io.ReadAll(r.Body)
				if r.URL.Path == "/boot-source" && !bytes.Contains(body, []byte(`"`+cmdline+` reboot=k"`)) {
					t.Errorf("the command line was changed: %s", body)
				}
				switch w.Header().Set("Content-Type", "application/json"); r.URL.Path {
				case "/version":
					_, _ = fmt.Fprintf(w, `{"firecracker_version":%q}`, test.version)
				case test.refused:
					w.WriteHeader(http.StatusBadRequest)
					_, _ = io.WriteString(w, `{"fault_message":"not today"}`)
				default:
					w.WriteHeader(http.StatusNoContent)
				}
			}))
		}()
		err = (&machine{Process: process}).configure(t.Context(), listener.Addr().String(), vmm.Config{CPUs: 1, Cmdline: cmdline, Template: true})
		if !strings.HasPrefix(fmt.Sprint(err), test.want) {
			t.Errorf("got %v, want %s", err, test.want)
		}
		check(t, listener.Close())
	}
}
