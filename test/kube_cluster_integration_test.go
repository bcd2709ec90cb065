//go:build integration

package test

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

// A cluster is a real control plane on loopback, with no scheduler and no kubelet.
type cluster struct{ programs, dir string }

func (c *cluster) command(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(c.programs, program), args...)
	cmd.Env = []string{"HOME=" + c.dir, "KUBECONFIG=" + filepath.Join(c.dir, "config")}
	return cmd
}

// kubectl takes manifests, if any, as the file "-".
func (c *cluster) kubectl(manifests string, args ...string) *exec.Cmd {
	cmd := c.command("kubectl", args...)
	cmd.Stdin = strings.NewReader(manifests)
	return cmd
}

// get decodes what "kubectl get ARGS..." prints.
func get[T any](t *testing.T, c *cluster, args ...string) (value T) {
	t.Helper()
	check(t, json.Unmarshal([]byte(succeed(t, c.kubectl("", append([]string{"get", "-o", "json"}, args...)...))), &value))
	return value
}

// daemon runs cmd until the test ends, and shows the end of its output if that fails.
func daemon(t *testing.T, cmd *exec.Cmd) *transcript {
	said := new(transcript)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = said, said, time.Second
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	}
	check(t, cmd.Start())
	t.Cleanup(func() {
		if _, _ = cmd.Process.Kill(), cmd.Wait(); t.Failed() {
			text := said.String()
			t.Logf("%s said:\n%s", cmd.Path, text[max(0, len(text)-1500):])
		}
	})
	return said
}

// await is eventually for a condition that costs a process to test.
func await(t *testing.T, what string, condition func() bool) {
	t.Helper()
	if !condition() && !eventually(func() bool { time.Sleep(200 * time.Millisecond); return condition() }) {
		t.Fatalf("still not so: %s", what)
	}
}

func freePort(t *testing.T) string {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	check(t, l.Close())
	return strconv.Itoa(l.Addr().(*net.TCPAddr).Port)
}

// saveKeyPair writes a certificate for localhost and its key into dir, and returns their paths and their root's.
func saveKeyPair(t *testing.T, dir string) (root, cert, key string) {
	authority := issueCertificate(t, nil, nil, time.Hour)
	leaf := issueCertificate(t, authority, []string{"localhost"}, time.Hour)
	der, err := x509.MarshalPKCS8PrivateKey(leaf.PrivateKey)
	check(t, err)
	save := func(name, kind string, der []byte) string {
		check(t, os.WriteFile(filepath.Join(dir, name), pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
		return filepath.Join(dir, name)
	}
	first := func(c *tls.Certificate) []byte { return c.Certificate[0] }
	return save("ca.crt", "CERTIFICATE", first(authority)), save("tls.crt", "CERTIFICATE", first(leaf)), save("tls.key", "PRIVATE KEY", der)
}

func startCluster(t *testing.T) *cluster {
	c := &cluster{condaPrograms(t, "kubernetes", "kubernetes-server=1.34", "kubernetes-client=1.34", "kubernetes-helm=4", "etcd"), t.TempDir()}
	root, cert, key := saveKeyPair(t, c.dir)
	store, peers, port, token := "http://127.0.0.1:"+freePort(t), "http://127.0.0.1:"+freePort(t), freePort(t), rand.Text()
	check(t, errors.Join(
		os.WriteFile(filepath.Join(c.dir, "tokens"), []byte(token+",admin,admin,system:masters\n"), 0o600),
		os.WriteFile(filepath.Join(c.dir, "config"), fmt.Appendf(nil, `{"apiVersion": "v1", "kind": "Config", "current-context": "c",
			"clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:%s", "tls-server-name": "localhost", "certificate-authority": %q}}],
			"users": [{"name": "c", "user": {"token": %q}}],
			"contexts": [{"name": "c", "context": {"cluster": "c", "user": "c", "namespace": "cloister"}}]}`, port, root, token), 0o600)))
	daemon(t, c.command("etcd", "--data-dir", filepath.Join(c.dir, "etcd"), "--unsafe-no-fsync", "--listen-client-urls", store, "--advertise-client-urls", store,
		"--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers, "--initial-cluster", "default="+peers))
	daemon(t, c.command("kube-apiserver", "--etcd-servers", store, "--bind-address", "127.0.0.1", "--advertise-address", "127.0.0.1", "--secure-port", port,
		"--endpoint-reconciler-type", "none", "--service-cluster-ip-range", "198.51.100.0/24", "--token-auth-file", filepath.Join(c.dir, "tokens"),
		"--tls-cert-file", cert, "--tls-private-key-file", key, "--service-account-issuer", "test", "--service-account-key-file", cert, "--service-account-signing-key-file", key))
	await(t, "the API server is ready", func() bool { return c.kubectl("", "get", "--raw", "/readyz").Run() == nil })
	daemon(t, c.command("kube-controller-manager", "--kubeconfig", filepath.Join(c.dir, "config"), "--secure-port", "0", "--leader-elect=false",
		"--controllers", "statefulset,deployment,replicaset,endpointslice,disruption"))
	return c
}

// namespace makes one that enforces a level of Pod Security.
func (c *cluster) namespace(t *testing.T, name, level string) {
	succeed(t, c.kubectl(fmt.Sprintf(`{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": %q,
		"labels": {"pod-security.kubernetes.io/enforce": %q, "pod-security.kubernetes.io/warn": %[2]q}}}`, name, level), "create", "-f", "-"))
}

// secret makes or replaces one, as docs/how-to/kubernetes.md does.
func (c *cluster) secret(t *testing.T, name, from string) {
	succeed(t, c.kubectl(succeed(t, c.kubectl("", "create", "secret", "generic", name, from, "--dry-run=client", "-o", "yaml")), "apply", "--server-side", "-f", "-"))
}

// publicDir is one that other users can reach.
func publicDir(t *testing.T) string {
	dir, err := os.MkdirTemp("", "cloister-kube-")
	check(t, errors.Join(err, os.Chmod(dir, 0o755)))
	t.Cleanup(func() { check(t, os.RemoveAll(dir)) })
	return dir
}

// startGuardedPostgres returns the URL of a database that wants TLS and a password, and the root of its certificate.
func startGuardedPostgres(t *testing.T) (url, password, root string) {
	root, cert, key := saveKeyPair(t, publicDir(t))
	if os.Getuid() == 0 {
		postgres, err := user.Lookup("postgres")
		check(t, err)
		uid, _ := strconv.Atoi(postgres.Uid)
		check(t, errors.Join(os.Chown(cert, uid, -1), os.Chown(key, uid, -1)))
	}
	cmd := exec.Command("pg_virtualenv", "-t", "-o", "ssl=on", "-o", "ssl_cert_file="+cert, "-o", "ssl_key_file="+key,
		"sh", "-c", `echo "postgres://$PGUSER@localhost:$PGPORT/postgres?sslmode=verify-full $PGPASSWORD"; read end || true`)
	var stderr bytes.Buffer
	cmd.Env, cmd.Dir, cmd.Stderr = append(os.Environ(), "PGPORT="+freePort(t)), "/", &stderr
	stdin, err := cmd.StdinPipe()
	check(t, err)
	stdout, err := cmd.StdoutPipe()
	check(t, errors.Join(err, cmd.Start()))
	t.Cleanup(func() { check(t, errors.Join(stdin.Close(), cmd.Wait())) })
	for lines := bufio.NewScanner(stdout); lines.Scan(); {
		if url, password, _ = strings.Cut(lines.Text(), " "); strings.HasPrefix(url, "postgres://") {
			return url, password, root
		}
	}
	t.Fatalf("PostgreSQL did not start: %s", &stderr)
	return "", "", ""
}
