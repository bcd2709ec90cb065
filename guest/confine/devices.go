//go:build linux && amd64

package confine

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/guest/internal/sys"
	"github.com/cloister/cloister/guest/wire"
)

// mountDev makes a /dev with no disk, no link to the host and no attestation device.
func mountDev(dev string) error {
	if err := sys.Mount("tmpfs", dev, unix.MS_NOSUID|unix.MS_NOEXEC, "mode=755,size=64k"); err != nil {
		return err
	}
	var errs []error
	for name, number := range map[string]uint64{
		"null": unix.Mkdev(1, 3), "zero": unix.Mkdev(1, 5), "full": unix.Mkdev(1, 7),
		"random": unix.Mkdev(1, 8), "urandom": unix.Mkdev(1, 9), "tty": unix.Mkdev(5, 0),
	} {
		errs = append(errs, unix.Mknod(dev+"/"+name, unix.S_IFCHR, int(number)), os.Chmod(dev+"/"+name, 0o666))
	}
	for name, target := range map[string]string{
		"fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2", "ptmx": "pts/ptmx",
	} {
		errs = append(errs, os.Symlink(target, dev+"/"+name))
	}
	return errors.Join(append(errs,
		sys.Mount("devpts", dev+"/pts", unix.MS_NOSUID|unix.MS_NOEXEC, "ptmxmode=666,mode=600"),
		// Shared memory counts as the workload's memory, not as its disk.
		sys.Mount("tmpfs", dev+"/shm", unix.MS_NOSUID|unix.MS_NODEV, "mode=1777"),
	)...)
}

// openStdio keeps the agent's ends in p and returns the workload's three.
func (p *Process) openStdio(spec Spec) ([]*os.File, error) {
	if spec.Terminal {
		return p.openTerminal(spec)
	}
	stdin, feed, inErr := pipe(spec)
	stdout, toStdout, outErr := pipe(spec)
	stderr, toStderr, errErr := pipe(spec)
	if err := errors.Join(inErr, outErr, errErr); err != nil {
		return nil, err
	}
	p.Stdout, p.Stderr = stdout, stderr
	if spec.Stdin {
		p.Stdin = feed
		return []*os.File{stdin, toStdout, toStderr}, nil
	}
	null, err := os.Open(spec.Root + "/dev/null")
	return []*os.File{null, toStdout, toStderr}, errors.Join(err, stdin.Close(), feed.Close())
}

// pipe belongs to the workload, which could not otherwise open /dev/stdout.
func pipe(spec Spec) (r, w *os.File, err error) {
	if r, w, err = os.Pipe(); err != nil {
		return nil, nil, err
	}
	return r, w, r.Chown(spec.UID, spec.GID)
}

func (p *Process) openTerminal(spec Spec) ([]*os.File, error) {
	master, err := os.OpenFile(spec.Root+"/dev/pts/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	if err := unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0); err != nil {
		return nil, fmt.Errorf("unlock the terminal: %w", err)
	}
	// The first terminal of a new devpts is number 0.
	slave, err := os.OpenFile(spec.Root+"/dev/pts/0", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	p.terminal, p.Stdin, p.Stdout = master, keyboard{master}, master
	p.Resize(spec.Size)
	return []*os.File{slave, slave, slave}, slave.Chown(spec.UID, spec.GID)
}

// A keyboard ends its input by typing Ctrl-D, since the terminal must stay open.
type keyboard struct{ *os.File }

func (k keyboard) Close() error {
	// After an unfinished line, the first only sends that line.
	_, err := k.WriteString("\x04\x04")
	return err
}

// Resize sets the size of the workload's terminal.
func (p *Process) Resize(size wire.Resize) {
	_ = unix.IoctlSetWinsize(int(p.terminal.Fd()), unix.TIOCSWINSZ, &unix.Winsize{Row: size.Rows, Col: size.Columns})
}
