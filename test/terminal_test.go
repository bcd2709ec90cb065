package test

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func openTerminal(t *testing.T) (master, slave *os.File) {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	check(t, err)
	t.Cleanup(func() { _ = master.Close() })
	check(t, unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(master.Fd()), unix.TIOCGPTN)
	check(t, err)
	slave, err = os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	check(t, err)
	t.Cleanup(func() { _ = slave.Close() })
	return master, slave
}

// onTerminal runs cmd, which must succeed, and returns all that a terminal got. That
// is cmd's stderr, and its stdout unless it has one.
func onTerminal(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	master, slave := openTerminal(t)
	var screen transcript
	go func() { _, _ = io.Copy(&screen, master) }()
	// Cloister draws no progress on a dumb terminal, so every escape is the workload's.
	if cmd.Env, cmd.Stderr = append(cmd.Env, "TERM=dumb"), slave; cmd.Stdout == nil {
		cmd.Stdout = slave
	}
	if err := cmd.Run(); err != nil {
		t.Fatalf("%v: %q", err, &screen)
	}
	const end = "the command has ended"
	_, _ = slave.WriteString(end)
	screen.await(t, end)
	return screen.String()
}

func TestATerminalGetsOnlyTextAndColours(t *testing.T) {
	needVM(t)
	t.Parallel()
	const (
		stdout = "\x1b]52;c;aGk=\a\x1b[1A\u009b\x1b[8;31mréd\x1b[0m\t1%\r2%\n\x1b"
		stderr = "[2J\x1bc\x1b[30;40mdark\x1b]0;never ended"
	)
	script := []string{"sh", "-c", `printf %s "$0"; printf %s "$1" >&2`, stdout, stderr}
	home := ownHome(t, t.TempDir())
	cloister := func(args ...string) *exec.Cmd {
		cmd := exec.Command(filepath.Join(binDir, "cloister"), args...) // t.Context ends before the cleanups
		cmd.Env = append(runCommand(t).Env, "CLOISTER_HOME="+home)
		return cmd
	}
	started := func(args ...string) string {
		id, err := cloister(args...).Output()
		check(t, err)
		return strings.TrimSpace(string(id))
	}
	detached := started(append([]string{"run", "--simulate", "--detach"}, script...)...)
	t.Cleanup(func() { _ = cloister("wait", "--cancel", detached).Run() })
	sandbox := started("sandbox", "create", "--simulate")
	t.Cleanup(func() { check(t, cloister("sandbox", "rm", "--discard", sandbox).Run()) })
	inSandbox := append([]string{"sandbox", "exec", sandbox, "--"}, script...)

	for _, cmd := range []*exec.Cmd{runCommand(t, script...), cloister("wait", detached), cloister(inSandbox...)} {
		screen := onTerminal(t, cmd)
		rest := screen
		for _, want := range []string{"\x1b[31mréd\x1b[0m\t1%\r2%\r\n", "[2J\x1b[30;40mdark\x1b[0m", "\x1b[30;40m0;never ended\x1b[0m"} {
			if !strings.Contains(rest, want) {
				t.Errorf("%s: no %q in %q", cmd.Args[1], want, screen)
			}
			rest = strings.Replace(rest, want, "", 1)
		}
		if strings.ContainsAny(rest, "\x1b\a\u009b") {
			t.Errorf("%s: the terminal got %q", cmd.Args[1], screen)
		}
	}

	var piped strings.Builder
	cmd := cloister(inSandbox...)
	cmd.Stdout = &piped
	if screen := onTerminal(t, cmd); piped.String() != stdout || strings.Contains(screen, "\x1bc") {
		t.Errorf("a pipe got %q, and the terminal beside it %q", &piped, screen)
	}
}
