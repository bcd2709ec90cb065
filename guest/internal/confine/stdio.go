//go:build linux && amd64

package confine

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/guest/wire"
)

// openStdio keeps the agent's ends in p and returns the workload's three.
func (p *Process) openStdio(spec Spec) (stdio [3]*os.File, err error) {
	if spec.Terminal {
		slave, err := p.openTerminal(spec.Size)
		return [3]*os.File{slave, slave, slave}, err
	}
	var feed, stdout, stderr *os.File
	var errs [3]error
	if spec.Stdin {
		stdio[0], feed, errs[0] = p.pipe()
		p.Stdin = feed
	} else {
		stdio[0], errs[0] = os.Open(p.box.spec.Root + "/dev/null")
	}
	stdout, stdio[1], errs[1] = p.pipe()
	stderr, stdio[2], errs[2] = p.pipe()
	p.Stdout, p.Stderr = p.newOutput(stdout), p.newOutput(stderr)
	return stdio, errors.Join(errs[:]...)
}

// pipe belongs to the workload, which could not otherwise open /dev/stdout.
func (p *Process) pipe() (r, w *os.File, err error) {
	if r, w, err = os.Pipe(); err != nil {
		return nil, nil, err
	}
	return r, w, r.Chown(p.box.spec.UID, p.box.spec.GID)
}

func (p *Process) openTerminal(size wire.Resize) (slave *os.File, err error) {
	master, err := os.OpenFile(p.box.spec.Root+"/dev/pts/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	err = control(master, func(fd int) error {
		if err := unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0); err != nil {
			return err
		}
		peer, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.TIOCGPTPEER, unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC)
		if errno != 0 {
			return errno
		}
		slave = os.NewFile(peer, "terminal")
		return slave.Chown(p.box.spec.UID, p.box.spec.GID)
	})
	if err != nil {
		return nil, fmt.Errorf("open a terminal: %w", err)
	}
	p.terminal, p.slave, p.Stdin, p.Stdout = master, slave, keyboard{master}, p.newOutput(master)
	p.Resize(size)
	return slave, nil
}

// control gives f the file's descriptor without making it block, as File.Fd would.
func control(file *os.File, f func(fd int) error) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	if closed := raw.Control(func(fd uintptr) { err = f(int(fd)) }); closed != nil {
		return closed
	}
	return err
}

// A keyboard ends its input by typing Ctrl-D, since the terminal must stay open.
type keyboard struct{ *os.File }

func (k keyboard) Close() error {
	// After an unfinished line, the first only sends that line.
	_, err := k.WriteString("\x04\x04")
	return err
}

// Resize sets the size of the command's terminal, if it has one.
func (p *Process) Resize(size wire.Resize) {
	_ = control(p.terminal, func(fd int) error {
		return unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: size.Rows, Col: size.Columns})
	})
}

// CloseStream makes the command's next write to wire.Stdout or wire.Stderr fail.
func (p *Process) CloseStream(which wire.Type) {
	if o, ok := map[wire.Type]io.Reader{wire.Stdout: p.Stdout, wire.Stderr: p.Stderr}[which].(*output); ok {
		_ = o.file.Close()
	}
}

// closeStdio also releases whoever is blocked on one of the streams.
func (p *Process) closeStdio() {
	for _, o := range p.outputs {
		o.mu.Lock()
		if !o.ended {
			_ = o.file.SetDeadline(time.Unix(1, 0))
		}
		o.mu.Unlock()
	}
	if p.terminal != nil {
		_ = p.slave.Close()
	} else if p.Stdin != nil {
		_ = p.Stdin.Close()
	}
}

// maxPipe is the most that an unprivileged process can make a pipe hold.
const maxPipe = 1 << 20

// An output reads a pipe or terminal. Once its deadline has passed, it gives what
// is waiting there and ends.
type output struct {
	file *os.File
	left int // of what may be waiting

	mu    sync.Mutex
	ended bool // written only by the reader
}

func (p *Process) newOutput(file *os.File) *output {
	o := &output{file: file, left: maxPipe}
	p.outputs = append(p.outputs, o)
	return o
}

func (o *output) Read(buf []byte) (int, error) {
	if o.ended {
		return 0, io.EOF
	}
	n, err := o.file.Read(buf)
	if errors.Is(err, os.ErrDeadlineExceeded) && o.left > 0 {
		err = control(o.file, func(fd int) (err error) { n, err = unix.Read(fd, buf); return err })
		o.left -= n
	}
	if err == nil && (n > 0 || len(buf) == 0) {
		return n, nil
	}
	o.mu.Lock()
	o.ended = true
	o.mu.Unlock()
	go func() {
		// A child in the background must neither block nor get SIGPIPE.
		_ = o.file.SetReadDeadline(time.Time{})
		_, _ = io.Copy(io.Discard, struct{ io.Reader }{o.file})
		_ = o.file.Close()
	}()
	return 0, io.EOF
}
