package firecracker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"
	openapi "github.com/go-openapi/runtime/client"
	"github.com/go-openapi/strfmt"

	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// cleanReset has the guest end by the keyboard controller. Later releases of
// Firecracker take the triple fault of "reboot=t" for a crash of their own.
const cleanReset = " reboot=k"

// cannotRestore is the release whose guests are never saved, and so always boot. After
// a restore it may ignore what a guest sends on its vsock (pull request 5958 of Firecracker).
const cannotRestore = "1.16.0"

// configure describes the VM and starts it, through the SDK's client alone. Its
// Machine would shuffle the measured command line, and catch the signals that
// belong to the workload.
func (m *machine) configure(ctx context.Context, socket string, c vmm.Config) error {
	connections := m.connect(socket)
	defer connections.CloseIdleConnections()
	var err error
	if c.From != nil {
		err = load(ctx, connections)
	} else {
		transport := openapi.New("localhost", "/", []string{"http"})
		transport.Debug = false // or $DEBUG would turn it on
		transport.Transport = connections
		err = describe(ctx, operations.New(transport, strfmt.Default), c)
	}
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if _, broken := errors.AsType[net.Error](err); broken {
		return cmp.Or(m.Failure(), err)
	}
	return err
}

func (m *machine) connect(socket string) *http.Transport {
	return &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) { return m.dial(ctx, socket) }}
}

// dial waits for Firecracker to make its socket.
func (m *machine) dial(ctx context.Context, socket string) (net.Conn, error) {
	for {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
		if err == nil {
			return conn, nil
		}
		select {
		case <-time.After(2 * time.Millisecond):
		case <-ctx.Done():
			return nil, err
		case <-m.Done():
			return nil, errors.New("the process ended before it served its API")
		}
	}
}

func describe(ctx context.Context, api *operations.Client, c vmm.Config) error {
	answer, err := api.GetFirecrackerVersion(operations.NewGetFirecrackerVersionParamsWithContext(ctx))
	if err != nil {
		return refusal("tell its version", err)
	}
	var version vmm.Version
	if text := answer.Payload.FirecrackerVersion; text != nil {
		if version = vmm.ParseVersion(*text); c.Template && strings.HasPrefix(*text, cannotRestore) {
			return fmt.Errorf("a guest that Firecracker %s restores may never reach its host", cannotRestore)
		}
	}
	if version.Before(vmm.MinFirecracker) {
		return fmt.Errorf("this is Firecracker %v, and %v or later is needed: %s", version, vmm.MinFirecracker, vmm.FirecrackerCure)
	}
	if _, err := api.PutMachineConfiguration(operations.NewPutMachineConfigurationParamsWithContext(ctx).WithBody(&models.MachineConfiguration{
		VcpuCount: new(int64(c.CPUs)), MemSizeMib: new(c.Memory >> 20),
	})); err != nil {
		return refusal("size the VM", err)
	}
	if _, err := api.PutGuestBootSource(operations.NewPutGuestBootSourceParamsWithContext(ctx).WithBody(&models.BootSource{
		KernelImagePath: new(kernelName), InitrdPath: initrdName, BootArgs: c.Cmdline + cleanReset,
	})); err != nil {
		return refusal("take the kernel", err)
	}
	// For a root device it would add "root=" to the command line.
	if _, err := api.PutGuestDriveByID(operations.NewPutGuestDriveByIDParamsWithContext(ctx).WithDriveID("root").WithBody(&models.Drive{
		DriveID: new("root"), PathOnHost: new(diskName), IsReadOnly: new(true), IsRootDevice: new(false),
	})); err != nil {
		return refusal("take the disk", err)
	}
	if c.Scratch > 0 {
		if _, err := api.PutGuestDriveByID(operations.NewPutGuestDriveByIDParamsWithContext(ctx).WithDriveID("scratch").WithBody(&models.Drive{
			DriveID: new("scratch"), PathOnHost: new(scratchName), IsReadOnly: new(false), IsRootDevice: new(false),
		})); err != nil {
			return refusal("take the scratch disk", err)
		}
	}
	if _, err := api.PutGuestVsock(operations.NewPutGuestVsockParamsWithContext(ctx).WithBody(&models.Vsock{
		GuestCid: new(int64(guestCID)), UdsPath: new(vsockName),
	})); err != nil {
		return refusal("add the link", err)
	}
	if _, err := api.CreateSyncAction(operations.NewCreateSyncActionParamsWithContext(ctx).WithInfo(&models.InstanceActionInfo{
		ActionType: new(models.InstanceActionInfoActionTypeInstanceStart),
	})); err != nil {
		return refusal("start the VM", err)
	}
	return nil
}

// A fault is one of the SDK's errors for a request that was refused.
type fault interface {
	error
	GetPayload() *models.Error
}

func refusal(what string, err error) error {
	if f, ok := errors.AsType[fault](err); ok && f.GetPayload() != nil {
		err = errors.New(f.GetPayload().FaultMessage)
	}
	return fmt.Errorf("ask Firecracker to %s: %w", what, err)
}
