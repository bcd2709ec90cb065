package jail

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	// resolveUnix is the right to connect to a socket by its path.
	resolveUnix = unix.LANDLOCK_ACCESS_FS_RESOLVE_UNIX

	read    = unix.LANDLOCK_ACCESS_FS_READ_FILE | unix.LANDLOCK_ACCESS_FS_READ_DIR
	run     = read | unix.LANDLOCK_ACCESS_FS_EXECUTE
	device  = unix.LANDLOCK_ACCESS_FS_READ_FILE | unix.LANDLOCK_ACCESS_FS_WRITE_FILE | unix.LANDLOCK_ACCESS_FS_IOCTL_DEV
	work    = read | unix.LANDLOCK_ACCESS_FS_WRITE_FILE | unix.LANDLOCK_ACCESS_FS_TRUNCATE | unix.LANDLOCK_ACCESS_FS_MAKE_REG | unix.LANDLOCK_ACCESS_FS_MAKE_SOCK | resolveUnix
	forFile = device | unix.LANDLOCK_ACCESS_FS_EXECUTE | unix.LANDLOCK_ACCESS_FS_TRUNCATE | resolveUnix
)

// system is what any program may need, and holds nothing of a user's.
var system = map[string]uint64{
	"/usr": run, "/bin": run, "/lib": run, "/lib64": run, "/nix/store": run, "/gnu/store": run, "/etc/ld.so.cache": read,
	"/sys/devices/system": read, "/sys/kernel/mm": read, "/sys/module": read, "/proc/cpuinfo": read, "/proc/sys/crypto": read,
	"/dev/null": device, "/dev/urandom": read, "/dev/random": read,
}

// handled returns the rights that an ABI can deny. Each took the next bit.
func handled(abi int) (ruleset unix.LandlockRulesetAttr) {
	ruleset.Handled_access_fs = 1<<13 - 1
	for _, since := range []int{2, 3, 5, 9} {
		if abi >= since {
			ruleset.Handled_access_fs = ruleset.Handled_access_fs<<1 | 1
		}
	}
	if abi >= 6 {
		ruleset.Scoped = unix.LANDLOCK_SCOPE_ABSTRACT_UNIX_SOCKET | unix.LANDLOCK_SCOPE_SIGNAL
	}
	return ruleset
}

// restrictFiles makes its own system calls, since go-landlock restricts every thread.
func (c *Cell) restrictFiles(program string, abi int) error {
	attr := handled(abi)
	ruleset, err := createRuleset(&attr)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(ruleset) }()
	allowFile := func(fd int, access uint64) {
		var stat unix.Stat_t
		if unix.Fstat(fd, &stat) == nil && stat.Mode&unix.S_IFMT != unix.S_IFDIR {
			access &= forFile
		}
		// A file in memory needs no rule, and can have none.
		if access &= attr.Handled_access_fs; access != 0 {
			if failed := addRule(ruleset, fd, access); !errors.Is(failed, unix.EBADFD) {
				err = errors.Join(err, failed)
			}
		}
	}
	allow := func(path string, access uint64) {
		if fd, err := unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0); err == nil {
			allowFile(fd, access)
			_ = unix.Close(fd)
		}
	}
	for path, access := range system {
		allow(path, access)
	}
	for _, path := range installation(program) {
		allow(path, run)
	}
	for _, f := range c.Read {
		allowFile(int(f.Fd()), read)
	}
	for _, path := range c.Devices {
		allow(path, device)
	}
	allow(c.Folder, work)
	if c.Socket != "" {
		// Its service may restart, and make the socket anew.
		allow(filepath.Dir(c.Socket), resolveUnix)
	}
	if err != nil {
		return err
	}
	if _, _, errno := unix.Syscall(unix.SYS_LANDLOCK_RESTRICT_SELF, uintptr(ruleset), 0, 0); errno != 0 {
		return errno
	}
	return nil
}

// installation returns where a program outside /usr may keep its libraries and ROMs:
// its folder, or if that is a bin, the folders beside it.
func installation(program string) []string {
	program, err := filepath.EvalSymlinks(program)
	if err != nil {
		return nil
	}
	dir, _ := filepath.Abs(filepath.Dir(program))
	if prefix, ok := strings.CutSuffix(dir, "/bin"); ok {
		return []string{program, prefix + "/lib", prefix + "/lib64", prefix + "/share/qemu"}
	}
	home, _ := os.UserHomeDir()
	work, _ := os.Getwd()
	for _, private := range []string{home, work, os.TempDir()} {
		if strings.HasPrefix(private+"/", strings.TrimSuffix(dir, "/")+"/") {
			return []string{program}
		}
	}
	return []string{dir}
}
