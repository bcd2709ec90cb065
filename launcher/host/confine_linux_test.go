package host

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher/host/internal/jail"
	"github.com/cloister/cloister/launcher/host/internal/vmm"
	"github.com/cloister/cloister/launcher/host/qemu"
)

// Under this name the test's program stands in for a QEMU that a guest has taken over.
const intruderName = "intruder"

func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) == intruderName {
		intrude()
		return
	}
	m.Run()
}

// targets are all made by the test. Their modes let anyone in.
type targets struct {
	Dir, TCP, UDP          string
	Owner, Pipe, Inherited int
}

// intrude finds its targets in the memory that it is to restore, and prints
// what it managed.
func intrude() {
	var to targets
	data := make([]byte, 1000)
	n, _ := os.Stdin.ReadAt(data, 0)
	_ = json.NewDecoder(strings.NewReader(string(data[:n]))).Decode(&to)
	open := func(path string, flags int) error {
		_, err := unix.Open(path, flags, 0o600)
		return err
	}
	dial := func(network, address string) error {
		_, err := net.Dial(network, address)
		return err
	}
	unless := func(ok bool) error { return map[bool]error{false: errors.ErrUnsupported}[ok] }
	snapshot, _ := unix.Open("/proc/self/fd/0", unix.O_RDWR, 0) // as QEMU does
	_, sharedErr := unix.Mmap(snapshot, 0, 4096, unix.PROT_WRITE, unix.MAP_SHARED)
	_, privateErr := unix.Mmap(snapshot, 0, 4096, unix.PROT_WRITE, unix.MAP_PRIVATE)
	noNewPrivs, _ := unix.PrctlRetInt(unix.PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0)
	pipe := errors.ErrUnsupported
	for thread := range 500 {
		for _, id := range []int{to.Owner + thread, os.Getpid() - thread} {
			if open(fmt.Sprintf("/proc/%d/task/%d/fd/%d", to.Owner, id, to.Pipe), unix.O_WRONLY) == nil {
				pipe = nil
			}
		}
	}
	n, _ = unix.Pread(to.Inherited, data, 0)
	inherited := string(data[:max(n, 0)])
	var managed []string
	for name, err := range map[string]error{
		"read-firmware":  open(os.Args[slices.Index(os.Args, "-bios")+1], unix.O_RDONLY),
		"map-snapshot":   privateErr,
		"write-mapping":  sharedErr,
		"gain-privilege": unless(noNewPrivs == 0),
		"be-root":        unless(os.Geteuid() == 0),
		"read":           open(to.Dir+"/secret", unix.O_RDONLY),
		"list":           open(to.Dir, unix.O_RDONLY),
		"write":          open(to.Dir+"/secret", unix.O_WRONLY),
		"create":         open(to.Dir+"/new", unix.O_WRONLY|unix.O_CREAT),
		"remove":         os.Remove(to.Dir + "/spare"),
		"chmod":          os.Chmod(to.Dir+"/secret", 0o666),
		"write-firmware": open(to.Dir+"/firmware", unix.O_WRONLY),
		"write-snapshot": open("/proc/self/fd/0", unix.O_WRONLY),
		"tcp":            dial("tcp", to.TCP),
		"udp":            dial("udp", to.UDP),
		"unix":           dial("unix", to.Dir+"/socket"),
		"quote":          dial("unix", to.Dir+"/qgs/socket"),
		"owner-environ":  open(fmt.Sprintf("/proc/%d/environ", to.Owner), unix.O_RDONLY),
		"inherited":      unless(inherited == "x"),
		"owner-pipe":     pipe,
	} {
		if err == nil {
			managed = append(managed, name)
		}
	}
	slices.Sort(managed)
	fmt.Print(managed)
	os.Exit(1)
}

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// openDir returns a folder that every user can use.
func openDir(t *testing.T) string {
	dir, err := os.MkdirTemp("", "cloister-test-")
	must(t, err, os.Chmod(dir, 0o777))
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// install copies this program into dir.
func install(t *testing.T, dir, name string) string {
	program, err := os.ReadFile("/proc/self/exe")
	path := filepath.Join(dir, name)
	// A fork elsewhere in this process would hold the file open for writing.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	must(t, err, os.WriteFile(path, program, 0o755), os.Chmod(path, 0o755))
	return path
}

// intrusion starts the intruder as QEMU is started, and returns what it managed.
func intrusion(t *testing.T, platform attest.Platform) string {
	to := targets{Dir: openDir(t), Owner: os.Getpid()}
	tcp, tcpErr := net.Listen("tcp", "127.0.0.1:0")
	udp, udpErr := net.ListenPacket("udp", "127.0.0.1:0")
	socket, socketErr := net.Listen("unix", to.Dir+"/socket")
	must(t, os.Mkdir(to.Dir+"/qgs", 0o700)) // as root's alone as it can be
	quotes, quotesErr := net.Listen("unix", to.Dir+"/qgs/socket")
	r, w, pipeErr := os.Pipe()
	must(t, tcpErr, udpErr, socketErr, quotesErr, pipeErr, os.Chmod(to.Dir+"/socket", 0o777))
	defer func() { must(t, tcp.Close(), udp.Close(), socket.Close(), quotes.Close(), r.Close(), w.Close()) }()
	t.Setenv("CLOISTER_QGS", to.Dir+"/qgs/socket")
	to.TCP, to.UDP, to.Pipe = tcp.Addr().String(), udp.LocalAddr().String(), int(w.Fd())

	// As a shell leaves a file open to what it starts.
	left, err := vmm.MemoryFile("left", 0)
	must(t, err)
	_, writeErr := left.WriteString("x")
	to.Inherited, err = unix.FcntlInt(left.Fd(), unix.F_DUPFD, 100)
	must(t, writeErr, err, left.Close())
	defer func() { must(t, unix.Close(to.Inherited)) }()

	order, err := json.Marshal(to)
	for _, name := range []string{"secret", "spare", "firmware", "snapshot"} {
		must(t, err, os.WriteFile(to.Dir+"/"+name, order, 0o666), os.Chmod(to.Dir+"/"+name, 0o666))
	}
	memory, err := os.Open(to.Dir + "/snapshot")
	must(t, err)
	defer func() { must(t, memory.Close()) }()
	_, err = qemu.VMM{}.Start(t.Context(), vmm.Config{
		Platform: platform, Accel: vmm.TCG, Firmware: to.Dir + "/firmware", RootDisk: os.DevNull, From: &vmm.Saved{Memory: memory},
	})
	_, managed, ok := strings.Cut(fmt.Sprint(err), "(exit status 1): ")
	if !ok {
		t.Fatal(err)
	}
	return managed
}

func TestTheVMMIsConfined(t *testing.T) {
	layers := jail.Examine()
	if layers.Landlock == 0 && os.Getenv("CI") == "" {
		t.Skip("this kernel has no Landlock")
	}
	programs := openDir(t)
	intruder := install(t, programs, intruderName)
	t.Setenv("CLOISTER_QEMU", intruder)
	t.Setenv("CLOISTER_CONFINE", "")
	want := func(t *testing.T, platform attest.Platform, more map[string]bool) {
		t.Helper()
		more["map-snapshot"], more["read-firmware"] = true, true
		maps.DeleteFunc(more, func(_ string, managed bool) bool { return !managed })
		if got, want := intrusion(t, platform), fmt.Sprint(slices.Sorted(maps.Keys(more))); got != want {
			t.Errorf("the VMM managed %s, want %s", got, want)
		}
	}

	t.Run("control", func(t *testing.T) {
		t.Setenv("CLOISTER_CONFINE", "off")
		// Once confined VMMs have run, /proc shows this process only to root.
		must(t, unix.Prctl(unix.PR_SET_DUMPABLE, 1, 0, 0, 0))
		all := map[string]bool{"be-root": os.Geteuid() == 0}
		for name := range strings.FieldsSeq("read list write create remove chmod write-firmware write-snapshot tcp udp unix quote owner-environ owner-pipe inherited") {
			all[name] = true
		}
		want(t, attest.SimSNP, all)
	})
	t.Run("confined", func(t *testing.T) { want(t, attest.SimSNP, map[string]bool{"be-root": layers.Root}) })
	t.Run("TDX reaches its quote service", func(t *testing.T) {
		want(t, attest.TDX, map[string]bool{"be-root": layers.Root, "quote": true, "unix": layers.Landlock < 9})
	})
	t.Run("a program that only its owner can reach", func(t *testing.T) {
		must(t, os.Chmod(programs, 0o700))
		defer func() { must(t, os.Chmod(programs, 0o777)) }()
		want(t, attest.SimSNP, map[string]bool{"be-root": layers.Root})
	})
	if user := jail.NewUser(); user != 0 {
		t.Run("not as root", func(t *testing.T) {
			again := exec.Command(install(t, programs, "test"), "-test.run=^TestTheVMMIsConfined$")
			again.Dir, again.SysProcAttr = "/", &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uint32(user), Gid: uint32(user)}}
			again.Env = append(os.Environ(), "CLOISTER_CGROUP=")
			if out, err := again.CombinedOutput(); err != nil {
				t.Errorf("%v: %s", err, out)
			}
		})
	}
}
