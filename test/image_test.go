package test

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/rand"
	"io"
	"log"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/cloister/cloister/launcher/image"
)

type member struct {
	tar.Header
	data string
}

func layer(t *testing.T, members ...member) v1.Layer {
	var buf bytes.Buffer
	w := tar.NewWriter(&buf)
	for _, m := range members {
		m.Size, m.Mode = int64(len(m.data)), 0o755
		check(t, w.WriteHeader(&m.Header))
		_, err := io.WriteString(w, m.data)
		check(t, err)
	}
	check(t, w.Close())
	return static.NewLayer(buf.Bytes(), types.DockerUncompressedLayer)
}

// publishProbe serves an image on loopback, and returns its reference and the
// content of its /app/data, which no other image has.
func publishProbe(t *testing.T) (ref, data string) {
	program := filepath.Join(t.TempDir(), "probe")
	check(t, goBuild(program, "./testdata/probe"))
	probe, err := os.ReadFile(program)
	check(t, err)
	data = rand.Text() + strings.Repeat(".", 1<<20)
	link := func(kind byte, name, target string) member {
		return member{Header: tar.Header{Typeflag: kind, Name: name, Linkname: target}}
	}
	img, err := mutate.AppendLayers(empty.Image,
		layer(t,
			member{tar.Header{Name: "bin/probe"}, string(probe)},
			member{tar.Header{Name: "app/data", Uid: 33}, data},
			member{tar.Header{Name: "app/deleted"}, "old"},
			link(tar.TypeLink, "app/hard", "app/data"),
			link(tar.TypeSymlink, "app/soft", "/app/data"),
			// The agent mounts on these, and writes the last, as root.
			link(tar.TypeSymlink, "out", "/"), link(tar.TypeSymlink, "run", "/proc"), link(tar.TypeSymlink, "proc", "../dev"),
			link(tar.TypeSymlink, "etc/hosts", "/init"),
		),
		layer(t, member{Header: tar.Header{Name: "app/.wh.deleted"}}),
	)
	check(t, err)
	config, err := img.ConfigFile()
	check(t, err)
	config.OS, config.Architecture = "linux", "amd64"
	config.Config = v1.Config{
		Entrypoint: []string{"probe"}, Cmd: []string{"data", "hard", "soft", "deleted", "/etc/hosts"},
		Env: []string{"GREETING=hello"}, WorkingDir: "/app", User: "4242",
	}
	img, err = mutate.ConfigFile(img, config)
	check(t, err)

	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	t.Cleanup(server.Close)
	ref = server.Listener.Addr().String() + "/probe:latest"
	tag, err := name.NewTag(ref)
	check(t, err)
	check(t, remote.Write(tag, img))
	return ref, data
}

// convert returns the image's disk, which leaves the shared cache with the test.
func convert(t *testing.T, ref string) *image.Disk {
	store := &image.Store{Dir: newClient(t).Dirs.Images()}
	disk, err := store.Get(t.Context(), ref)
	check(t, err)
	t.Cleanup(func() { _ = os.Remove(disk.Path) })
	return disk
}

// outcome runs cmd to its end.
func outcome(t *testing.T, cmd *exec.Cmd) (status int, stdout, stderr string) {
	var out, errOut strings.Builder
	cmd.Stdout, cmd.Stderr = &out, &errOut
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return cmd.ProcessState.ExitCode(), out.String(), errOut.String()
}

func TestImageFromARegistry(t *testing.T) {
	needVM(t)
	t.Parallel()
	ref, data := publishProbe(t)
	disk := convert(t, ref)

	report := filepath.Join(t.TempDir(), "report.json")
	status, stdout, stderr := outcome(t, runCommand(t, "--image", ref, "--report", report))
	want := strings.ReplaceAll(`[probe data hard soft deleted /etc/hosts] /app 4242 hello
data: owner 33, 2 links, DATA
hard: owner 33, 2 links, DATA
soft: owner 33, 2 links, DATA
open deleted: no such file or directory
/etc/hosts: owner 0, 1 links, 127.0.0.1 localhost `+"\n", "DATA", data[:20])
	if status != 0 || stdout != want {
		t.Errorf("status %d, stderr %q, stdout:\n%swant:\n%s", status, stderr, stdout, want)
	}

	// A reviewer, on another installation and with no QEMU, gets the run's root hash.
	hash := exec.Command(filepath.Join(binDir, "cloister"), "image", "hash", ref)
	hash.Env = []string{"CLOISTER_HOME=" + t.TempDir()}
	_, stdout, stderr = outcome(t, hash)
	reported, err := os.ReadFile(report)
	if err != nil || len(stdout) != 65 || !bytes.Contains(reported, []byte(`"root_hash": "`+strings.TrimSpace(stdout)+`"`)) {
		t.Errorf("image hash printed %q, %q, and the report has %s", stdout, stderr, reported)
	}

	if status, _, stderr := outcome(t, runCommand(t, "--image", ref+"-typo")); status != 125 || !strings.Contains(stderr, "latest-typo") {
		t.Errorf("an unknown image: status %d, %q", status, stderr)
	}

	// One bit, in the middle of a file that the workload reads.
	content, err := os.ReadFile(disk.Path)
	check(t, err)
	content[bytes.Index(content, []byte(data[:100]))+len(data)/2] ^= 1
	check(t, os.Remove(disk.Path))
	check(t, os.WriteFile(disk.Path, content, 0o644))
	status, stdout, stderr = outcome(t, runCommand(t, "--image", ref))
	if status != 123 || strings.Contains(stdout, "data:") || !strings.Contains(stderr, "failed check: root_disk\n    expected  "+disk.RootHash.String()) {
		t.Errorf("a flipped bit: status %d, stdout %q, stderr %q", status, stdout, stderr)
	}
}

func TestOnlyARunTakesATagsLastImage(t *testing.T) {
	needVM(t)
	t.Parallel()
	var ref string
	t.Run("while the registry answers", func(t *testing.T) {
		ref, _ = publishProbe(t)
		if status, _, stderr := outcome(t, commandIn(t, t.TempDir(), "policy", "init", "--simulate", "--image", ref, "--", "data")); status != 0 {
			t.Errorf("policy init: status %d, %s", status, stderr)
		}
	})
	t.Cleanup(func() { _, _ = (&image.Store{Dir: newClient(t).Dirs.Images()}).Remove(context.Background(), ref) })
	if status, stdout, stderr := outcome(t, commandIn(t, t.TempDir(), "policy", "init", "--simulate", "--image", ref, "--", "data")); status == 0 || stdout != "" {
		t.Errorf("policy init: status %d, %s", status, stderr)
	}
	if status, _, stderr := outcome(t, runCommand(t, "--image", ref)); status != 0 || !strings.Contains(stderr, "may be out of date") {
		t.Errorf("run: status %d, %s", status, stderr)
	}
}
