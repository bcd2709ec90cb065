package test

import (
	"errors"
	"net"
	"path/filepath"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/mcp"
)

func TestMCPLosesNoResults(t *testing.T) {
	needVM(t)
	t.Parallel()
	client := newClient(t)
	client.Unclaimed = t.TempDir()
	server := &mcp.Server{Client: client, Job: launcher.Job{Platform: attest.SimSNP, Limits: launcher.Limits{Memory: 256 << 20, Disk: 8 << 20}}}
	near, far := net.Pipe()
	done := make(chan error, 1)
	go func() { done <- server.ServeStdio(t.Context(), far, far) }()
	m := connectModel(t, &sdk.IOTransport{Reader: near, Writer: near}, "")

	id := m.must("create_sandbox").Sandbox
	m.sh(id, "echo r >/out/kept; truncate -s 9M /out/vast")
	m.refused("remove files from /out", "destroy_sandbox", "sandbox", id)
	m.sh(id, "rm /out/vast")
	check(t, errors.Join(m.Close(), <-done))
	if saved, _ := filepath.Glob(filepath.Join(client.Unclaimed, "*", "kept")); len(saved) != 1 {
		t.Errorf("with no OutDir, %q was saved", saved)
	}
}
