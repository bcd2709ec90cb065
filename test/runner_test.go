package test

import (
	"bufio"
	"bytes"
	"cmp"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

// A runnerProcess is "cloister serve", with nothing in common with its clients.
type runnerProcess struct {
	root, config, address string
	cmd                   *exec.Cmd
	env                   []string
}

func (r *runnerProcess) command(args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(binDir, "cloister"), args...)
	cmd.Dir, cmd.Env = r.root, []string{"PATH=" + os.Getenv("PATH"), "HOME=" + r.root, "TMPDIR=" + r.root, "CLOISTER_HOME=" + r.root}
	cmd.Env = append(cmd.Env, r.env...)
	return cmd
}

func (r *runnerProcess) log() []byte {
	text, _ := os.ReadFile(filepath.Join(r.root, "serve.log"))
	return text
}

// inspectable is the environment that lets this user read a runner in /proc. One that
// shares its user with confined VMMs hides from all but root.
func inspectable() []string {
	if os.Geteuid() == 0 {
		return nil
	}
	return []string{"CLOISTER_CONFINE=off"}
}

func startRunner(t testing.TB, flags ...string) *runnerProcess {
	return startRunnerWith(t, nil, flags...)
}

func startRunnerWith(t testing.TB, env []string, flags ...string) *runnerProcess {
	r := &runnerProcess{root: t.TempDir(), env: env}
	config, err := r.command("serve", "init").Output()
	check(t, err)
	r.config = strings.TrimSpace(string(config))
	r.serve(t, flags...)
	return r
}

// serve starts the process, with an empty log, on the address that it had if it has had one.
func (r *runnerProcess) serve(t testing.TB, flags ...string) {
	log, err := os.Create(filepath.Join(r.root, "serve.log"))
	check(t, err)
	cmd := r.command(append([]string{"serve", "--simulate", "--accel", "tcg", "--listen", cmp.Or(r.address, "127.0.0.1:0")}, flags...)...)
	r.cmd, cmd.Stdout, cmd.Stderr = cmd, log, log
	check(t, errors.Join(cmd.Start(), log.Close()))
	t.Cleanup(func() {
		_, _, _ = cmd.Process.Kill(), cmd.Wait(), r.command("serve", "end-kept").Run()
		if !eventually(func() bool { return len(r.holders()) == 0 }) {
			t.Error("a VM has outlived the test")
		}
	})
	eventually(func() bool { return bytes.Contains(r.log(), []byte("\n")) })
	var first struct{ URL string }
	if err := json.NewDecoder(bytes.NewReader(r.log())).Decode(&first); err != nil {
		t.Fatalf("the runner said %q", r.log())
	}
	if r.address == "" { // or else a wiretap may be reading it
		r.address = strings.TrimPrefix(first.URL, "https://")
	}
}

// run is "cloister run" by an owner who reaches the runner at address.
func (r *runnerProcess) run(t testing.TB, address string, args ...string) *exec.Cmd {
	cmd := runCommand(t)
	cmd.Args = slices.Concat([]string{cmd.Path, "run", "--kernel", "stock", "--host", address, "--host-token-file", r.config}, args)
	return cmd
}

// A wiretap has the runner's key, as its operator does. It records the wire, and
// what is inside the runner's TLS, in one file for each direction of a connection.
type wiretap struct {
	dir, address string
	mu           sync.Mutex
	conns        []net.Conn
}

type tappedConn struct {
	net.Conn
	in, out io.Writer
}

func (c tappedConn) Read(p []byte) (int, error) { return io.TeeReader(c.Conn, c.in).Read(p) }

func (c tappedConn) Write(p []byte) (int, error) { return io.MultiWriter(c.out, c.Conn).Write(p) }

// newWiretap also writes what clients send to requests, before it passes that on.
func newWiretap(t *testing.T, r *runnerProcess, requests io.Writer) *wiretap {
	text, err := os.ReadFile(filepath.Join(filepath.Dir(r.config), "identity.key"))
	check(t, err)
	block, _ := pem.Decode(text)
	key, err := x509.ParsePKCS8PrivateKey(block.Bytes)
	check(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	w := &wiretap{dir: t.TempDir(), address: listener.Addr().String()}
	record := func(conn net.Conn, layer string) net.Conn {
		in, _ := os.CreateTemp(w.dir, layer) // a failure ends the connection, and so the run
		out, _ := os.CreateTemp(w.dir, layer)
		return tappedConn{conn, in, out}
	}
	t.Cleanup(func() { _ = listener.Close(); w.cut() })
	go func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			far, err := tls.Dial("tcp", r.address, &tls.Config{InsecureSkipVerify: true})
			if err != nil {
				_ = near.Close()
				continue
			}
			identity := tls.Certificate{Certificate: [][]byte{far.ConnectionState().PeerCertificates[0].Raw}, PrivateKey: key}
			opened := record(tls.Server(record(near, "wire"), &tls.Config{Certificates: []tls.Certificate{identity}}), "opened")
			w.mu.Lock()
			w.conns = append(w.conns, near, far)
			w.mu.Unlock()
			go func() { _, _ = io.Copy(io.MultiWriter(requests, far), opened); _ = far.Close() }()
			go func() { _, _ = io.Copy(opened, far); _ = near.Close() }()
		}
	}()
	return w
}

func (w *wiretap) cut() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, conn := range w.conns {
		_ = conn.Close()
	}
}

// A search looks for texts as they are, in hex, and in base64 at any offset.
type search struct {
	spellings map[string][][]byte
	// found lists the texts that were seen in each kind of place.
	found map[string][]string
}

func newSearch(texts ...string) *search {
	s := &search{make(map[string][][]byte), make(map[string][]string)}
	for _, text := range texts {
		s.spellings[text] = [][]byte{[]byte(text), hex.AppendEncode(nil, []byte(text))}
		for skip := range 3 {
			rest := text[skip:]
			s.spellings[text] = append(s.spellings[text], base64.StdEncoding.AppendEncode(nil, []byte(rest[:len(rest)/3*3])))
		}
	}
	return s
}

func (s *search) read(place string, r io.Reader) error {
	const overlap = 256
	buf := make([]byte, overlap+256<<10)
	for {
		n, err := io.ReadFull(r, buf[overlap:])
		for text, spellings := range s.spellings {
			if !slices.Contains(s.found[place], text) && slices.ContainsFunc(spellings, func(b []byte) bool { return bytes.Contains(buf[:overlap+n], b) }) {
				s.found[place] = append(s.found[place], text)
			}
		}
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return nil
		} else if err != nil {
			return err
		}
		copy(buf, buf[n:])
	}
}

func (s *search) file(t *testing.T, place, path string) {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() || info.Size() == 0 {
		return
	}
	f, err := os.Open(path)
	check(t, err)
	check(t, errors.Join(s.read(place, f), f.Close()))
}

func (s *search) glob(t *testing.T, place, pattern string) {
	names, err := filepath.Glob(pattern)
	check(t, err)
	for _, name := range names {
		s.file(t, place, name)
	}
}

func (s *search) folder(t *testing.T, place, root string) {
	check(t, filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		s.file(t, place, path)
		return errors.Join(err, s.read(place, strings.NewReader(path)))
	}))
}

// memory reads the writable mappings, of the sizes that wanted likes, of a process that the test started.
func (s *search) memory(t *testing.T, place string, pid int, wanted func(size int64) bool) {
	mem, err := os.Open(fmt.Sprintf("/proc/%d/mem", pid))
	check(t, err)
	defer func() { _ = mem.Close() }()
	for line := range strings.Lines(procFile(pid, "maps")) {
		var from, to int64
		var access string
		if _, err := fmt.Sscanf(line, "%x-%x %s", &from, &to, &access); err == nil && strings.HasPrefix(access, "rw") && wanted(to-from) {
			check(t, s.read(place, io.NewSectionReader(mem, from, to-from)))
		}
	}
}

func TestTheSearchSeesThroughEncodings(t *testing.T) {
	const text = "PLANTED0123456789"
	for i, hiding := range []string{
		strings.Repeat(" ", 256<<10-5) + text, hex.EncodeToString([]byte(text)), base64.StdEncoding.EncodeToString([]byte(text)),
		base64.StdEncoding.EncodeToString([]byte("a" + text)), base64.StdEncoding.EncodeToString([]byte("ab" + text + "c")),
	} {
		s := newSearch(text)
		if check(t, s.read("", strings.NewReader(hiding))); len(s.found) == 0 {
			t.Errorf("case %d was missed", i)
		}
	}
}

// TestARunnerRelaysOnlyCiphertext plants one mark in all that is private to a job,
// and looks for it wherever the runner's operator could without opening the guest.
// The control is a second mark, in an egress rule, which a host is meant to learn.
func TestARunnerRelaysOnlyCiphertext(t *testing.T) {
	needVM(t)
	t.Parallel()
	r := startRunnerWith(t, inspectable())
	tap, dir := newWiretap(t, r, io.Discard), t.TempDir()
	planted, public := "P"+rand.Text(), "v"+strings.ToLower(rand.Text())
	const vmmOption, inImage = "-no-user-config", "Python Software Foundation"
	check(t, os.WriteFile(filepath.Join(dir, planted+".csv"), []byte(strings.Repeat(planted+"-input\n", 1000)), 0o600))
	check(t, os.WriteFile(filepath.Join(dir, "secret"), []byte(planted+"-secret\n"), 0o600))
	cmd := r.run(t, tap.address, "--simulate", "-i", "--memory", "384M", "--disk", "200M", "--allow", public+".invalid", "--out", "result",
		"--in", planted+".csv", "--secret", planted+"=@secret", "-e", "V="+planted+"-variable", "--label", "case="+planted, "--", "sh", "-c",
		`read line; cat *.csv /run/secrets/* > /out/`+planted+`; sync; echo $V >&2; echo $line; read line; echo $line; cat /run/secrets/*`)
	var stderr bytes.Buffer
	cmd.Dir, cmd.Stderr = dir, &stderr
	stdin, err := cmd.StdinPipe()
	check(t, err)
	pipe, err := cmd.StdoutPipe()
	check(t, errors.Join(err, cmd.Start()))
	stdout := bufio.NewReader(pipe)
	_, _ = fmt.Fprintln(stdin, planted+"-stdin")
	if line, _ := stdout.ReadString('\n'); line != planted+"-stdin\n" {
		t.Fatalf("got %q, %v\n%s", line, cmd.Wait(), &stderr)
	}

	// While the workload waits.
	s, server := newSearch(planted, public, vmmOption, inImage), r.cmd.Process.Pid
	vmm, holder := childRunning(server, "qemu"), cmp.Or(r.holders()...)
	for _, pid := range []int{server, holder, vmm} {
		check(t, s.read("arguments", strings.NewReader(procFile(pid, "cmdline")+procFile(pid, "environ"))))
		s.glob(t, "open files", fmt.Sprintf("/proc/%d/fd/*", pid)) // the scratch disk has no name
	}
	s.memory(t, "the runner's memory", server, func(int64) bool { return true })
	s.memory(t, "the holder's memory", holder, func(int64) bool { return true })
	s.memory(t, "the guest's memory", vmm, func(size int64) bool { return size == 384<<20 })

	// The run also survives the loss of its connections.
	tap.cut()
	_, _ = fmt.Fprintln(stdin, "again")
	rest, _ := io.ReadAll(stdout)
	if err := cmd.Wait(); err != nil || string(rest) != "again\n"+planted+"-secret\n" || !strings.Contains(stderr.String(), "connected to the runner again") {
		t.Fatalf("got %q, %v\n%s", rest, err, &stderr)
	}
	if out, err := os.ReadFile(filepath.Join(dir, "result", planted)); err != nil || bytes.Count(out, []byte(planted)) != 1001 || !strings.Contains(stderr.String(), planted+"-variable") {
		t.Errorf("the job did not handle what was planted: %v\n%s", err, &stderr)
	}
	check(t, errors.Join(r.cmd.Process.Signal(syscall.SIGTERM), r.cmd.Wait()))
	s.glob(t, "the wire", filepath.Join(tap.dir, "wire*"))
	s.glob(t, "the runner's side of its TLS", filepath.Join(tap.dir, "opened*"))
	s.folder(t, "files and logs", r.root)

	for place, control := range map[string]string{
		"arguments": vmmOption, "open files": inImage, "files and logs": inImage, "the runner's memory": public, "the runner's side of its TLS": public,
		"the holder's memory": public,
	} {
		if slices.Contains(s.found[place], planted) {
			t.Errorf("the job's private data is in %s", place)
		}
		if !slices.Contains(s.found[place], control) {
			t.Errorf("the search misses %q in %s", control, place)
		}
	}
	if len(s.found["the wire"]) > 0 {
		t.Errorf("the wire shows %q", s.found["the wire"])
	}
	// Only hardware hides that.
	if !slices.Contains(s.found["the guest's memory"], planted) {
		t.Error("the search misses what was planted, in the memory of a simulated guest")
	}
}

// The owner has never seen the root of the runner's TPMs, and has no policy.
func TestARunnersTPMAndADetachedRun(t *testing.T) {
	needVM(t)
	needFirmware(t, "tpm")
	t.Parallel()
	r := startRunner(t, "--platform", "tpm")
	if out, _ := r.run(t, r.address, "--simulate", "true").CombinedOutput(); !bytes.Contains(out, []byte(`does not offer the platform "sim-snp"`)) {
		t.Errorf("a platform that is not offered: %s", out)
	}
	cmd := r.run(t, r.address, "--platform", "tpm", "--detach", "--", "sh", "-c", "echo later; exit 3")
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	id, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v\n%s", err, &stderr)
	}
	// It finds the runner and the token by what the run noted.
	wait := runCommand(t)
	wait.Args, wait.Stderr = []string{wait.Path, "wait", strings.TrimSpace(string(id)), "--out", filepath.Join(t.TempDir(), "out")}, &stderr
	if out, _ := wait.Output(); string(out) != "later\n" || wait.ProcessState.ExitCode() != 3 || !bytes.Contains(r.log(), []byte(`"reason":"removed"`)) {
		t.Errorf("got %q and %v\n%s%s", out, wait.ProcessState, &stderr, r.log())
	}
}

func TestThePrivateRunnerComesAndGoes(t *testing.T) {
	needVM(t)
	t.Parallel()
	mapped := strings.ToLower(rand.Text()) + ".invalid:443=127.0.0.1:1"
	cmd := runCommand(t, "--detach", "--allow-map", mapped, "-e", "PRIVATE", "true")
	pipe, inherited, err := os.Pipe()
	check(t, err)
	cmd.Env, cmd.ExtraFiles = slices.Concat(cmd.Env, inspectable(), []string{"PRIVATE=planted"}), []*os.File{inherited}
	id, err := cmd.Output()
	check(t, errors.Join(err, inherited.Close(), pipe.SetDeadline(time.Now().Add(time.Minute))))
	if _, err := io.ReadAll(pipe); err != nil {
		t.Errorf("the runner holds a pipe of its starter's: %v", err)
	}
	runner := cmp.Or(processes(func(pid int) bool {
		return strings.Contains(procFile(pid, "cmdline"), "--allow-map="+mapped) && !isHolder(pid)
	})...)
	if environment := procFile(runner, "environ"); !strings.Contains(environment, "PATH=") || strings.Contains(environment, "planted") {
		t.Errorf("the runner %d has the environment %q", runner, environment)
	}
	cancel := runCommand(t)
	cancel.Args = []string{cancel.Path, "wait", "--cancel", strings.TrimSpace(string(id))}
	check(t, cancel.Run())
	if !eventually(func() bool { return procFile(runner, "cmdline") == "" }) {
		t.Error("the runner stays")
	}
}
