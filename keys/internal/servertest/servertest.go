//go:build linux

// Package servertest starts real servers for tests, on Unix sockets.
package servertest

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
)

// Start runs cmd until the test ends, and waits until ready says that it serves.
func Start(tb testing.TB, cmd *exec.Cmd, stop os.Signal, ready func() error) {
	tb.Helper()
	log, err := os.Create(filepath.Join(tb.TempDir(), "log"))
	check(tb, err)
	cmd.Stdout, cmd.Stderr = log, log
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = new(syscall.SysProcAttr)
	}
	cmd.SysProcAttr.Pdeathsig = syscall.SIGQUIT
	check(tb, cmd.Start())
	check(tb, log.Close())
	tb.Cleanup(func() {
		_ = cmd.Process.Signal(stop) // unless the test has ended it
		_ = cmd.Wait()               // reports the signal
	})
	for start := time.Now(); ; time.Sleep(20 * time.Millisecond) {
		if err = ready(); err == nil {
			return
		} else if time.Since(start) > time.Minute {
			said, _ := os.ReadFile(log.Name())
			tb.Fatalf("%s is not ready: %v\n%s", cmd.Path, err, said)
		}
	}
}

// shortDir has room in its path for a socket's name, and other users can reach it.
func shortDir(tb testing.TB) string {
	dir, err := os.MkdirTemp("/tmp", "cloister-")
	check(tb, err)
	tb.Cleanup(func() { check(tb, os.RemoveAll(dir)) })
	return dir
}

// Postgres starts a server, and returns a function that gives an empty database's URL.
func Postgres(tb testing.TB) func(testing.TB) string {
	tb.Helper()
	if testing.Short() {
		tb.Skip("runs PostgreSQL")
	}
	initdb, err := exec.LookPath("initdb")
	if debian, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb"); len(debian) > 0 {
		initdb = slices.Max(debian)
	} else if err != nil {
		tb.Fatalf("install postgresql: %v", err)
	}
	dir := shortDir(tb)
	var user *syscall.Credential
	if os.Getuid() == 0 { // as whom PostgreSQL will not run
		const nobody = 65534
		user = &syscall.Credential{Uid: nobody, Gid: nobody}
		check(tb, os.Chown(dir, nobody, nobody))
	}
	command := func(name string, args ...string) *exec.Cmd {
		cmd := exec.Command(filepath.Join(filepath.Dir(initdb), name), append(args, "-D", filepath.Join(dir, "data"))...)
		cmd.Dir, cmd.SysProcAttr = dir, &syscall.SysProcAttr{Credential: user}
		return cmd
	}
	if out, err := command("initdb", "--no-sync", "--auth=trust", "--username=broker", "--no-locale").CombinedOutput(); err != nil {
		tb.Fatalf("initdb: %v\n%s", err, out)
	}
	url := func(database string) string { return "postgres://broker@/" + database + "?port=5432&host=" + dir }
	run := func(tb testing.TB, sql string) error {
		conn, err := pgx.Connect(tb.Context(), url("postgres"))
		if err != nil {
			return err
		}
		defer func() { check(tb, conn.Close(tb.Context())) }()
		_, err = conn.Exec(tb.Context(), sql)
		return err
	}
	Start(tb, command("postgres", "-k", dir, "-p", "5432", "-c", "listen_addresses="), syscall.SIGQUIT, func() error { return run(tb, "SELECT") })
	var count atomic.Int32
	return func(tb testing.TB) string {
		name := fmt.Sprint("test", count.Add(1))
		check(tb, run(tb, "CREATE DATABASE "+name))
		return url(name)
	}
}

// TPM starts a swtpm with its state in a folder, and returns its socket.
func TPM(tb testing.TB, state string) string {
	tb.Helper()
	socket := filepath.Join(shortDir(tb), "tpm")
	cmd := exec.Command("swtpm", "socket", "--tpm2", "--tpmstate", "dir="+state, "--flags", "not-need-init,startup-clear",
		"--server", "type=unixio,path="+socket)
	Start(tb, cmd, os.Kill, func() error {
		_, err := os.Stat(socket)
		return err
	})
	return socket
}

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}
