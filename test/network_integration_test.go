//go:build integration

package test

import (
	"crypto/rand"
	"encoding/binary"
	"io"
	"net"
	"net/http"
	"net/http/cgi"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
)

// None of these programs is told of a proxy, and the last two would not listen.
func TestIntegrationNetworkClients(t *testing.T) {
	t.Parallel()
	needVM(t)
	u, password, repos := startUpstreams(t), rand.Text(), t.TempDir()
	git := func(args ...string) string {
		out, err := exec.Command("git", append([]string{"-C", repos}, args...)...).CombinedOutput()
		if err != nil {
			t.Fatalf("git: %v\n%s", err, out)
		}
		return string(out)
	}
	git("init", "--bare", "--initial-branch=main", "repo.git")
	backend := &cgi.Handler{
		Path: filepath.Join(strings.TrimSpace(git("--exec-path")), "git-http-backend"), Root: "/git",
		Env: []string{"GIT_PROJECT_ROOT=" + repos, "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=test"},
	}
	u.HandleFunc("/git/", func(w http.ResponseWriter, r *http.Request) {
		if _, given, _ := r.BasicAuth(); given != password {
			http.Error(w, "wrong password", http.StatusUnauthorized)
			return
		}
		backend.ServeHTTP(w, r)
	})
	stdout, stderr, _ := runOnline(t, slices.Concat(
		u.flags(map[string]string{"open.test:443 api.test:443": u.https, "plain.test:80": u.plain, "db.test:5432": startPostgres(t)}),
		allowFlags("open.test", "api.test", "http://plain.test", "tcp://db.test:5432"),
		[]string{"--secret", "GIT_TOKEN=@" + savedFile(t, []byte("test:"+password)), "--credential", "GIT_TOKEN=api.test,scheme=Basic",
			"--image", clientsImage(t),
			"--in", "testdata/network/clients.sh", "sh", "clients.sh"})...)
	want := `no proxy variables
hello from open.test over HTTP/2.0, got 0
hello from plain.test over HTTP/1.1, got 0
hello from open.test over HTTP/2.0, got 5
Basic ` + strings.Repeat("*", 44) + `
hello from open.test over HTTP/1.1, got 0
hello from open.test:443 over HTTP/2.0, got 0
2
42
`
	if stdout != want || !strings.Contains(stderr, "read a credential back") {
		t.Errorf("got\n%s\nwant\n%s\nand a denial, for the echo, in\n%s", stdout, want, stderr)
	}
	if got := git("--git-dir=repo.git", "log", "--format=%s"); got != "from the guest\n" {
		t.Errorf("after the push, the log is %q", got)
	}
}

// The client is gRPC's own. It sends each message only once the last is answered.
func TestIntegrationGRPCStreams(t *testing.T) {
	t.Parallel()
	needVM(t)
	u := startUpstreams(t)
	u.HandleFunc("/test.Echo/Chat", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/grpc")
		for prefix := make([]byte, 5); ; {
			if _, err := io.ReadFull(r.Body, prefix); err != nil {
				break
			}
			message, _ := io.ReadAll(io.LimitReader(r.Body, int64(binary.BigEndian.Uint32(prefix[1:]))))
			message = append(message, r.Header.Get("Authorization")...)
			_, _ = w.Write(append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), message...))
			_ = http.NewResponseController(w).Flush()
		}
		w.Header().Set(http.TrailerPrefix+"Grpc-Status", "5")
	})
	output, _, _ := runOnline(t, slices.Concat(
		u.flags(map[string]string{"open.test:443 api.test:443": u.https}), allowFlags("open.test", "api.test"),
		[]string{"--secret", "token=@" + savedFile(t, []byte("0123456789")), "--credential", "token=api.test",
			"--image", clientsImage(t), "--in", "testdata/network/grpc_client.py", "python3", "grpc_client.py"})...)
	requireAll(t, "the client's output", output, "open.test 1 b''\nopen.test 1000000 b''\nopen.test NOT_FOUND\n",
		"api.test 1 b'Bearer **********'\napi.test 1000000 b'Bearer **********'\napi.test NOT_FOUND\n")
}

func clientsImage(t *testing.T) string {
	return debianImage(t, "ca-certificates", "curl", "git", "nodejs", "postgresql-client-17", "python3-grpcio")
}

// startPostgres returns the address of a server on loopback.
func startPostgres(t *testing.T) string {
	servers, _ := filepath.Glob("/usr/lib/postgresql/*/bin")
	if len(servers) == 0 {
		t.Fatal("install postgresql")
	}
	dir, err := os.MkdirTemp("/tmp", "cloister-") // which another user can reach
	check(t, err)
	t.Cleanup(func() { check(t, os.RemoveAll(dir)) })
	attr := new(syscall.SysProcAttr)
	if os.Getuid() == 0 { // as whom PostgreSQL will not run
		attr.Credential = &syscall.Credential{Uid: 65534, Gid: 65534}
		check(t, os.Chown(dir, 65534, 65534))
	}
	run := func(name string, args ...string) {
		cmd := exec.Command(filepath.Join(slices.Max(servers), name), append(args, "-D", dir+"/data")...)
		cmd.Dir, cmd.SysProcAttr = dir, attr
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%s: %v\n%s", name, err, out)
		}
	}
	free, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	check(t, free.Close())
	_, port, _ := net.SplitHostPort(free.Addr().String())
	run("initdb", "--no-sync", "--auth=trust", "--username=test", "--no-locale")
	run("pg_ctl", "start", "-l", dir+"/log", "-o", "-h 127.0.0.1 -k "+dir+" -p "+port)
	t.Cleanup(func() { run("pg_ctl", "stop", "-m", "immediate") })
	return free.Addr().String()
}
