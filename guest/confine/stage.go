//go:build linux && amd64

package confine

import (
	"encoding/json"
	"fmt"
	"os"
	"runtime"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/guest/wire"
)

// A stage is told apart by its argv[0].
const (
	stageInit = "cloister-init"
	stageDrop = "cloister-drop"
)

// The descriptors that a stage gets after the workload's three.
const (
	controlFD = 3
	cgroupFD  = 4 // init only
)

// startStage runs this binary again, sends it spec, and closes files, which are
// the stage's descriptors without the control socket.
func startStage(stage string, spec Spec, files []*os.File, attr *syscall.SysProcAttr) (*os.Process, *os.File, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	control := os.NewFile(uintptr(pair[0]), "control")
	files = slices.Insert(files, controlFD, os.NewFile(uintptr(pair[1]), "control"))
	process, err := os.StartProcess("/proc/self/exe", []string{stage}, &os.ProcAttr{
		Env:   []string{"GOMAXPROCS=1", "GOGC=off"}, // few threads: drop's count towards the limit
		Files: files,
		Sys:   attr,
	})
	for _, f := range files {
		_ = f.Close()
	}
	if err != nil {
		return nil, nil, fmt.Errorf("start %s: %w", stage, err)
	}
	return process, control, json.NewEncoder(control).Encode(spec)
}

// RunStage returns only if this process is not a stage of the confinement.
func RunStage() {
	var stage func(Spec, *json.Decoder) (wire.Exit, error)
	switch os.Args[0] {
	case stageInit:
		stage = runInit
	case stageDrop:
		stage = runDrop
	default:
		return
	}
	// Capabilities, no_new_privs and seccomp belong to a thread.
	runtime.LockOSThread()
	unix.CloseOnExec(controlFD)
	control := os.NewFile(controlFD, "control")
	parent := json.NewDecoder(control)
	var spec Spec
	var r report
	err := parent.Decode(&spec)
	if err == nil {
		r.Exit, err = stage(spec, parent)
	}
	if err != nil {
		r.Error = err.Error()
	}
	_ = json.NewEncoder(control).Encode(r)
	os.Exit(0)
}
