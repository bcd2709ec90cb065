//go:build integration

package keys

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/rogpeppe/go-internal/lockedfile"

	"github.com/cloister/cloister/keys/internal/servertest"
)

// vaultProgram installs conda-forge's Vault in the tests' cache, unless there is one.
func vaultProgram(t *testing.T) string {
	if path, err := exec.LookPath("vault"); err == nil {
		return path
	}
	prefix := filepath.Join(must(os.UserCacheDir()), "cloister-test", "vault")
	check(t, os.MkdirAll(filepath.Dir(prefix), 0o755))
	defer must(lockedfile.MutexAt(prefix + ".lock").Lock())()
	path := filepath.Join(prefix, "bin", "vault")
	if _, err := os.Stat(path); err != nil {
		check(t, os.RemoveAll(prefix)) // what an interrupted install left
		if out, err := exec.Command("micromamba", "create", "-y", "-q", "-p", prefix, "-c", "conda-forge", "vault").CombinedOutput(); err != nil {
			t.Fatalf("put vault or micromamba on the PATH: %v\n%s", err, out)
		}
	}
	return path
}

func TestIntegrationVault(t *testing.T) {
	program, dir, free := vaultProgram(t), t.TempDir(), listen()
	address := free.Addr().String()
	check(t, free.Close())
	for name, value := range map[string]string{
		"HOME": dir, "VAULT_ADDR": "https://" + address, "VAULT_TOKEN": "root", "VAULT_CACERT": filepath.Join(dir, "vault-ca.pem"), "VAULT_NAMESPACE": "",
	} {
		t.Setenv(name, value)
	}
	vault := func(args ...string) error { return exec.Command(program, args...).Run() }
	server := exec.Command(program, "server", "-dev-tls", "-dev-tls-cert-dir="+dir, "-dev-root-token-id=root", "-dev-no-store-token", "-dev-listen-address="+address)
	server.Env = append(os.Environ(), "VAULT_CACERT=")
	servertest.Start(t, server, os.Kill, func() error { return vault("secrets", "enable", "-path=team/transit", "transit") })
	check(t, vault("write", "-f", "team/transit/keys/first"))
	key := func(name string) string { return "vault:https://" + address + "/team/transit/" + name }
	open := func(h Home) error {
		s, err := h.Open(t.Context(), Options{})
		if err != nil {
			return err
		}
		return s.Close()
	}

	t.Run("rekey", func(t *testing.T) { testRekey(t, boltStore, key("first")) })

	home := newHome(t, "", key("first"))
	check(t, vault("write", "-f", "team/transit/keys/second"))
	wantText(t, open(Home{Dir: home.Dir, MasterKeys: []string{key("second")}}), "message authentication failed")

	// Vault's own rotation, and then the old version of its key is retired.
	check(t, vault("write", "-f", "team/transit/keys/first/rotate"))
	check(t, home.Rekey(t.Context(), []string{key("first")}))
	check(t, vault("write", "team/transit/keys/first/config", "min_decryption_version=2"))
	check(t, open(home))

	t.Setenv("VAULT_TOKEN", "another")
	wantText(t, open(home), "permission denied")
	t.Setenv("VAULT_CACERT", "")
	wantText(t, open(home), "certificate")
}
