//go:build linux

package main

import (
	"encoding/json"
	"errors"
	"io"
	"os"
)

// QEMU cannot save a vhost-user vsock, so the stand-in saves no real memory. Its
// memory file holds the kernel and the initrd. To restore, it boots those as far as
// the agent's first word, which nobody hears, and then resets the connection, as
// Firecracker does. The agent and the host can see no difference but the time taken.

type snapshotRequest struct {
	State   string `json:"snapshot_path"`
	Memory  string `json:"mem_file_path"`
	Backend struct {
		Path string `json:"backend_path"`
	} `json:"mem_backend"`
	Resume bool `json:"resume_vm"`
}

type savedVM struct {
	VM                     vm
	KernelSize, InitrdSize int64
}

func (v *vm) save(r snapshotRequest) error {
	if v.State != "Paused" {
		return errors.New("the VM is not paused")
	}
	kernel, kernelErr := os.ReadFile(v.Kernel)
	initrd, initrdErr := os.ReadFile(v.Initrd)
	state, err := json.Marshal(savedVM{*v, int64(len(kernel)), int64(len(initrd))})
	memory, createErr := os.OpenFile(r.Memory, os.O_WRONLY|os.O_CREATE, 0o600)
	if err := errors.Join(kernelErr, initrdErr, err, createErr, os.WriteFile(r.State, state, 0o600)); err != nil {
		return err
	}
	_, err = memory.Write(append(kernel, initrd...))
	// Firecracker sizes the open file too. A confined VMM may not do so by path.
	return errors.Join(err, memory.Truncate(int64(v.Memory)<<20), memory.Close())
}

func (v *vm) load(r snapshotRequest) error {
	if v.CPUs != 0 || v.Drives != nil || v.Kernel != "" || !r.Resume {
		return errors.New("only a VM that has not been configured can be restored, and the stand-in only resumes it")
	}
	var saved savedVM
	state, err := os.ReadFile(r.State)
	if err := errors.Join(err, json.Unmarshal(state, &saved)); err != nil {
		return err
	}
	memory, err := os.Open(r.Backend.Path)
	if err != nil {
		return err
	}
	defer func() { _ = memory.Close() }()
	kernel, kernelErr := io.ReadAll(io.LimitReader(memory, saved.KernelSize))
	initrd, initrdErr := io.ReadAll(io.LimitReader(memory, saved.InitrdSize))
	*v = saved.VM
	if err := errors.Join(kernelErr, initrdErr, os.WriteFile(v.Kernel, kernel, 0o600), os.WriteFile(v.Initrd, initrd, 0o600)); err != nil {
		return err
	}
	return v.start(true)
}
