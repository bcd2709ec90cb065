//go:build linux && amd64

package confine

import (
	"errors"
	"fmt"
	"math"
	"runtime"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/guest/internal/sys"
	"github.com/cloister/cloister/guest/wire"
)

// A Box holds commands that share their files, network and limits. A guest has
// at most one, so nothing is undone after an error in Open.
type Box struct {
	spec      Spec
	init      int       // its process id
	initFD    int       // its pidfd, which stands for the namespaces
	joined    []uintptr // a descriptor for each of namespaces
	ruleset   int
	forks     chan func() // run by the thread that is every command's parent
	lastCap   uint64
	watchers  sync.WaitGroup
	closeOnce sync.Once

	mu             sync.Mutex
	running        map[*Process]bool
	started        int
	leftovers      []cgroup // of commands whose children outlived them
	forksDenied    int64
	frozen, closed bool
}

// Open completes the confinement that Prepare began, and runs nothing in it.
func Open(spec Spec) (*Box, error) {
	b := &Box{spec: spec, running: map[*Process]bool{}, lastCap: uint64(countIn("/proc/sys/kernel/cap_last_cap", ""))}
	if err := setLimits(spec.PIDs); err != nil {
		return nil, fmt.Errorf("set limits: %w", err)
	}
	if err := sys.MountFrom(preparedDev, "", spec.Root+"/dev", unix.MS_MOVE, ""); err != nil {
		return nil, err
	}
	err := b.startInit()
	if err != nil {
		return nil, fmt.Errorf("make the namespaces: %w", err)
	}
	// Under Landlock a command may not reach them through init's pidfd.
	for _, name := range namespaces {
		fd, err := unix.Open(fmt.Sprintf("/proc/%d/ns/%s", b.init, name), unix.O_RDONLY|unix.O_CLOEXEC, 0)
		if err != nil {
			return nil, fmt.Errorf("open the %s namespace: %w", name, err)
		}
		b.joined = append(b.joined, uintptr(fd))
	}
	if b.ruleset, err = makeRuleset(fmt.Sprintf("/proc/%d/root", b.init), spec.Writable); err != nil {
		return nil, fmt.Errorf("set up Landlock: %w", err)
	}
	if spec.Network != nil {
		if err := b.within(unix.CLONE_NEWNET, spec.Network); err != nil {
			return nil, err
		}
	}
	if err := b.startForker(); err != nil {
		return nil, fmt.Errorf("apply Landlock: %w", err)
	}
	return b, b.watchLimits()
}

// startForker prepares what a command can only inherit: the PID namespace, and one
// Landlock domain for all, without which commands could not see each other.
func (b *Box) startForker() error {
	b.forks = make(chan func())
	ready := make(chan error, 2)
	go func() {
		ready <- b.within(unix.CLONE_NEWPID, func() error {
			if _, _, errno := unix.Syscall(unix.SYS_LANDLOCK_RESTRICT_SELF, uintptr(b.ruleset), 0, 0); errno != 0 {
				return errno
			}
			ready <- nil
			for fork := range b.forks {
				fork()
			}
			return nil
		})
	}()
	return <-ready
}

// startInit makes the namespaces. The workload is not their PID 1, so that
// signals affect it as they do any other process.
func (b *Box) startInit() error {
	network, err := unix.Open(preparedNetwork, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer closeFD(network)
	var s script
	proc, here, top := s.text("proc"), s.text("."), s.text("/")
	s.must("enter the network", unix.SYS_SETNS, firstExtraFD, unix.CLONE_NEWNET)
	s.must("enter the root", unix.SYS_CHDIR, s.text(b.spec.Root))
	// hidepid keeps init, which is root's, out of the workload's sight.
	s.must("mount /proc", unix.SYS_MOUNT, proc, proc, proc, unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, s.text("hidepid=invisible"))
	// pivot_root refuses an initramfs. Moving the mount over it leaves no way
	// back either, where chroot alone would.
	s.must("move the root", unix.SYS_MOUNT, here, top, 0, unix.MS_MOVE)
	s.must("change the root", unix.SYS_CHROOT, here)
	s.must("name the host", unix.SYS_SETHOSTNAME, s.text(Hostname), uint64(len(Hostname)))
	const ignore = 1 // and so the kernel reaps orphans by itself
	s.must("ignore SIGCHLD", unix.SYS_RT_SIGACTION, uint64(unix.SIGCHLD), s.words(ignore, 0, 0, 0), 0, 8)
	s.must("close descriptors", unix.SYS_CLOSE_RANGE, 0, math.MaxUint32)
	s.must("sleep", unix.SYS_PAUSE)

	const none = ^uintptr(0)
	pid, socket, err := s.start([3]uintptr{none, none, none}, []uintptr{uintptr(network)}, &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS | unix.CLONE_NEWPID,
		PidFD:      &b.initFD,
	})
	if err != nil {
		return err
	}
	b.init = pid
	failures, err := s.await(socket, closeFD)
	if len(failures) > 0 {
		return failures[0]
	}
	return err
}

// namespaces are those that a process can enter by itself.
var namespaces = [...]string{"mnt", "net", "ipc", "uts"}

// within calls f on a thread that has entered namespaces, and then ends that thread.
func (b *Box) within(kinds int, f func() error) error {
	return onOwnThread(func() error {
		if err := unix.Unshare(unix.CLONE_FS); err != nil {
			return err
		}
		if err := unix.Setns(b.initFD, kinds); err != nil {
			return err
		}
		return f()
	})
}

// onOwnThread calls f on a thread that ends with it.
func onOwnThread(f func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The first thread cannot end. While it is held, another must take the job.
			defer runtime.UnlockOSThread()
			done <- onOwnThread(f)
			return
		}
		done <- f()
	}()
	return <-done
}

// As calls f on a thread that has the workload's view of the files and its rights
// to them. Goroutines that f starts have the agent's.
func (b *Box) As(f func() error) error {
	return b.within(unix.CLONE_NEWNS, func() error {
		uid, gid := uintptr(b.spec.UID), uintptr(b.spec.GID)
		// Go's own wrappers would change every thread.
		for _, call := range [][4]uintptr{
			{unix.SYS_LANDLOCK_RESTRICT_SELF, uintptr(b.ruleset)},
			{unix.SYS_SETGROUPS},
			{unix.SYS_SETRESGID, gid, gid, gid},
			{unix.SYS_SETRESUID, uid, uid, uid},
		} {
			if _, _, errno := unix.Syscall(call[0], call[1], call[2], call[3]); errno != 0 {
				return fmt.Errorf("drop privilege: %w", errno)
			}
		}
		return f()
	})
}

// InMounts calls f as the agent, with the workload's view of the files. No process of the
// workload may be running, since it could lead f astray with links.
func (b *Box) InMounts(f func() error) error { return b.within(unix.CLONE_NEWNS, f) }

var errClosed = errors.New("the sandbox has ended")

// Close returns once no process is left, with what all of them used.
func (b *Box) Close() (wire.Exit, error) {
	var err error
	b.closeOnce.Do(func() {
		b.mu.Lock()
		b.closed = true
		close(b.forks)
		b.mu.Unlock()
		// The kernel lets init be reaped only when its namespace is empty.
		if err = unix.PidfdSendSignal(b.initFD, unix.SIGKILL, nil, 0); err == nil {
			_, err = reap(b.init)
			b.watchers.Wait()
		}
	})
	return wire.Exit{
		Outcome: wire.Exited, CPUMicros: workload.cpuTime().Microseconds(), PeakMemory: workload.count("memory.peak", ""),
	}, err
}

func reap(pid int) (status unix.WaitStatus, err error) {
	for {
		if _, err = unix.Wait4(pid, &status, 0, nil); !errors.Is(err, unix.EINTR) {
			return status, err
		}
	}
}
