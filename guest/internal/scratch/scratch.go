//go:build linux && amd64

// Package scratch keeps files on the host's disk, where the host can neither read
// them, change them nor put back older ones:
//
//	ext4 -> /dev/nbd0 -> the server, which encrypts -> the host's disk
//
// The server is a process of its own. The kernel waits for it to free memory and
// to execute programs, so it must never wait for the agent's runtime, and it
// allocates nothing once it has started.
package scratch

import (
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"runtime/debug"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/guest/internal/sys"
)

const (
	serverName = "cloister-scratch"
	device     = "/dev/nbd0"

	// The server's descriptors.
	socketFD, diskFD, faultFD = 3, 4, 5

	// grace is the time in which to tell the owner of a fault. No block is served in it.
	grace = 3 * time.Second
)

// ErrTampered means that the host returned something other than what was last written.
var ErrTampered = errors.New("a block of the scratch disk is not the one that the guest wrote, so the guest stopped")

// Mount mounts on dir a new file system, with room for size bytes, that is kept
// on disk. At any fault of the disk, it calls failed and stops the guest.
func Mount(disk, dir string, size int64, failed func(error)) error {
	// The agent holds both ends for good. If the server's were ever closed, the
	// kernel would fail the requests, and the host could choose which.
	sockets, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	faults, err := startServer(disk, sockets[1], size)
	if err != nil {
		return fmt.Errorf("start the scratch disk's server: %w", err)
	}
	go func() {
		text := make([]byte, 512)
		n, _ := faults.Read(text)
		go failed(parseFault(string(text[:n])))
		stopGuest()
	}()
	if err := attach(sockets[0], plan(size).blocks); err != nil {
		return fmt.Errorf("attach the scratch disk: %w", err)
	}
	return sys.MountFrom(device, "ext4", dir, unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOATIME, "errors=panic,noauto_da_alloc,no_prefetch_block_bitmaps")
}

func parseFault(text string) error {
	switch text {
	case ErrTampered.Error():
		return ErrTampered
	case "":
		text = "its server ended"
	}
	return errors.New("the scratch disk failed, so the guest stopped (is the host's disk full?): " + text)
}

func stopGuest() {
	time.Sleep(grace)
	_ = unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART)
	os.Exit(1)
}

func startServer(path string, socket int, size int64) (faults io.Reader, err error) {
	// Direct, or each block would take up memory a second time.
	disk, err := os.OpenFile(path, os.O_RDWR|unix.O_DIRECT, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = disk.Close() }()
	faults, report, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer func() { _ = report.Close() }()
	_, err = syscall.ForkExec("/proc/self/exe", []string{serverName, strconv.FormatInt(size, 10)}, &syscall.ProcAttr{
		// GODEBUG comes from the measured command line.
		Env:   []string{"GOMAXPROCS=1", "GODEBUG=" + os.Getenv("GODEBUG")},
		Files: []uintptr{0, 1, 2, socketFD: uintptr(socket), diskFD: disk.Fd(), faultFD: report.Fd()},
	})
	return faults, err
}

// RunStage returns only if this process is not the server.
func RunStage() {
	if os.Args[0] != serverName || len(os.Args) != 2 || os.Getppid() != 1 {
		return
	}
	_, _ = unix.Write(faultFD, []byte(runServer().Error()))
	stopGuest()
}

// runServer returns only at a fault, and leaves that request unanswered.
func runServer() error {
	runtime.LockOSThread()
	debug.SetGCPercent(-1)
	size, err := strconv.ParseInt(os.Args[1], 10, 64)
	// What the kernel allocates for an I/O flusher never waits for I/O.
	err = errors.Join(err, unix.Prctl(unix.PR_SET_IO_FLUSHER, 1, 0, 0, 0), sys.Set("/proc/self/oom_score_adj", "-1000"))
	if err != nil {
		return err
	}
	layout := plan(size)
	s, err := newStore(os.NewFile(diskFD, "the host's disk"), layout.blocks)
	if err != nil {
		return err
	}
	if err := layout.format(s.write); err != nil {
		return err
	}
	return serve(os.NewFile(socketFD, "socket"), s)
}
