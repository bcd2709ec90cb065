package firecracker

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"syscall"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"

	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// The SDK's requests for snapshots are those of an API that has since changed.

type (
	createRequest struct {
		Type   string `json:"snapshot_type"`
		State  string `json:"snapshot_path"`
		Memory string `json:"mem_file_path"`
	}
	loadRequest struct {
		State  string        `json:"snapshot_path"`
		Memory memoryBackend `json:"mem_backend"`
		Resume bool          `json:"resume_vm"`
	}
	memoryBackend struct {
		Type string `json:"backend_type"`
		Path string `json:"backend_path"`
	}
)

func (m *machine) Save(ctx context.Context) (*vmm.Saved, error) {
	api := m.connect(m.dir.short(apiName))
	defer api.CloseIdleConnections()
	if err := request(ctx, api, http.MethodPatch, "/vm", models.VM{State: new(models.VMStatePaused)}); err != nil {
		return nil, refusal("pause the VM", err)
	}
	if err := request(ctx, api, http.MethodPut, "/snapshot/create", createRequest{Type: "Full", State: stateName, Memory: memoryName}); err != nil {
		return nil, refusal("save the VM", err)
	}
	state, err := m.dir.collect(stateName)
	if err != nil {
		return nil, err
	}
	defer func() { _ = state.Close() }()
	saved := new(vmm.Saved)
	if saved.State, err = io.ReadAll(io.LimitReader(state, vmm.MaxState)); err != nil {
		return nil, err
	}
	saved.Memory, err = m.dir.collect(memoryName)
	return saved, err
}

// collect opens a file that Firecracker made, and nothing that it points to.
func (f *folder) collect(name string) (*os.File, error) {
	return os.OpenFile(f.short(name), os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
}

// load resumes a copy. The state names its disks and its vsock relative to the folder.
func load(ctx context.Context, api *http.Transport) error {
	body := loadRequest{State: stateName, Memory: memoryBackend{Type: "File", Path: memoryName}, Resume: true}
	if err := request(ctx, api, http.MethodPut, "/snapshot/load", body); err != nil {
		return refusal("restore the VM", err)
	}
	return nil
}

func request[Body models.VM | createRequest | loadRequest](ctx context.Context, api *http.Transport, method, path string, body Body) error {
	data, err := json.Marshal(body)
	if err != nil {
		return err
	}
	r, err := http.NewRequestWithContext(ctx, method, "http://localhost"+path, bytes.NewReader(data))
	if err != nil {
		return err
	}
	r.Header.Set("Content-Type", "application/json")
	response, err := api.RoundTrip(r)
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode == http.StatusNoContent {
		return nil
	}
	var fault models.Error
	if json.NewDecoder(io.LimitReader(response.Body, 4096)).Decode(&fault) != nil {
		return fmt.Errorf("status %d", response.StatusCode)
	}
	return errors.New(fault.FaultMessage)
}
