package launcher

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/launcher/bundle"
	"github.com/cloister/cloister/launcher/image"
)

func TestSimulatedStateNeverReachesHardware(t *testing.T) {
	for was, refused := range map[attest.Platform]bool{attest.SimSNP: true, attest.TPM: true, attest.TDX: false} {
		from := &Origin{parent: new(manifest.Manifest)}
		from.stub.Checkpoint.Platform = was
		p := &plan{job: Job{Platform: attest.SNP, From: from}, manifest: new(manifest.Manifest)}
		if err := p.describeOrigin(); (err != nil && strings.Contains(err.Error(), "cannot be restored on snp")) != refused {
			t.Errorf("from %s: %v", was, err)
		}
	}
}

func TestANewNetworkKeepsCapsAndDenials(t *testing.T) {
	network := func(upload, download int64, deny ...string) manifest.Network {
		return manifest.Network{MaxUpload: upload, MaxDownload: download, Packages: manifest.Packages{Pip: manifest.Index{URL: publicPip, Deny: deny}}}
	}
	for filesOnly, want := range map[bool]manifest.Network{false: network(1, 20, "a", "b"), true: network(0, 20, "b")} {
		from := &Origin{FilesOnly: filesOnly, parent: &manifest.Manifest{Network: network(1, 2, "a")}}
		p := &plan{job: Job{From: from}, manifest: &manifest.Manifest{Network: network(0, 20, "b")}}
		err := p.describeOrigin()
		if got := p.manifest.Network; err != nil || got.MaxUpload != want.MaxUpload || got.MaxDownload != want.MaxDownload || !slices.Equal(got.Packages.Pip.Deny, want.Packages.Pip.Deny) {
			t.Errorf("files only is %t: got %+v, %v", filesOnly, got, err)
		}
	}
}

func TestAnOlderCheckpointDoesNotPassForADamagedLatest(t *testing.T) {
	const sandbox, older, latest = "0123456789ab", "1111111111111111", "2222222222222222"
	c := &Client{Dirs: Dirs{Cache: t.TempDir(), State: t.TempDir()}}
	check(t, os.MkdirAll(c.Dirs.stubs().dir, 0o700))
	for i, id := range []string{older, latest} {
		s := stub{Version: stubVersion, Checkpoint: Checkpoint{ID: id, Sandbox: sandbox}, Described: manifest.Checkpoint{Version: uint64(i + 1)}}
		check(t, c.writeStub(s))
	}
	if k, err := c.FindCheckpoint(sandbox); err != nil || k.ID != latest {
		t.Errorf("got %q, %v", k.ID, err)
	}
	check(t, os.Truncate(c.Dirs.stubs().path(latest), 20))
	if k, err := c.FindCheckpoint(sandbox); err == nil || !strings.Contains(err.Error(), "is damaged") {
		t.Errorf("got %q, %v", k.ID, err)
	}
	if _, err := c.FindCheckpoint(older); err != nil {
		t.Errorf("by its own id: %v", err)
	}
}

func TestACheckpointOutlastsAnUpdateOfTheDefaultImage(t *testing.T) {
	c := &Client{Dirs: Dirs{Cache: t.TempDir(), State: t.TempDir()}}
	describe := func(job Job, version byte) *plan {
		disk := &image.Disk{Path: filepath.Join(t.TempDir(), "disk"), RootHash: manifest.Bytes32{version}, Blocks: 1}
		check(t, os.WriteFile(disk.Path, []byte{version}, 0o600))
		p, err := c.draft(job)
		check(t, err)
		p.bundle = &bundle.Bundle{Image: disk}
		check(t, p.complete(t.Context()))
		return p
	}
	for want, writable := range map[byte][]string{1: {"/etc"}, 2: nil} {
		first := describe(Job{Writable: writable}, 1)
		check(t, first.keepImage())
		check(t, os.Remove(first.disk.Path))

		described := manifest.Checkpoint{Sandbox: manifest.Bytes32{1}, Version: 1, SHA256: manifest.Bytes32{1}, Size: 1}
		saved := &taken{stub: stub{Manifest: first.encoded, Choices: first.choices, Described: described}}
		_, job, err := c.resolve(t.Context(), Job{From: &Origin{taken: saved}})
		check(t, err)
		if got, err := os.ReadFile(describe(job, 2).disk.Path); err != nil || got[0] != want {
			t.Errorf("with --writable %q the restore gets the image %v, want %d; error: %v", writable, got, want, err)
		}
	}
}
