package keys

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys/internal/audit"
	"github.com/cloister/cloister/keys/internal/servertest"
	"github.com/cloister/cloister/keys/internal/store"
)

func bolt(testing.TB) string { return boltStore }

func TestStores(t *testing.T) {
	t.Run("bolt", func(t *testing.T) {
		t.Run("backup", func(t *testing.T) { testBackup(t, boltStore, boltStore) })
		t.Run("rekey", func(t *testing.T) { testRekey(t, boltStore, "tpm:"+servertest.TPM(t, t.TempDir())) })
		t.Run("kill", func(t *testing.T) { testKill(t, boltStore, 1) })
	})
	t.Run("postgres", func(t *testing.T) {
		database := servertest.Postgres(t)
		t.Run("backup to bolt", func(t *testing.T) { testBackup(t, database(t), boltStore) })
		t.Run("backup from bolt", func(t *testing.T) { testBackup(t, boltStore, database(t)) })
		t.Run("rekey", func(t *testing.T) {
			t.Setenv("PHRASE", "a long enough passphrase")
			testRekey(t, database(t), "passphrase-env:PHRASE")
		})
		t.Run("kill", func(t *testing.T) { testKill(t, database(t), 2) })
		t.Run("several brokers", func(t *testing.T) { testSeveral(t, database(t)) })
	})
}

// contents returns the records that a backup or a rotation must keep, decrypted.
func contents(t *testing.T, s *site) (all []string) {
	check(t, s.core.view(t.Context(), func(r reader) error {
		for _, prefix := range []string{secretPrefix, policyPrefix, valuePrefix, keyOf(tokenPrefix, "clinic")} {
			check(t, store.Each(r, prefix, func(record store.Record) error {
				all = append(all, record.Key, string(must(r.dataKey.open(record.Key, record.Value))))
				return nil
			}))
		}
		return nil
	}))
	return all
}

// populate returns a token of the tenant "clinic", and a check that nothing was lost.
func populate(t *testing.T, s *site) (token string, intact func(after *site, action string)) {
	check(t, s.operator.CreateTenant(t.Context(), "clinic"))
	token = issue(t, in(s.operator, "clinic"), Token{Scopes: []Scope{ScopeAdmin}})
	c := connect(t, s.url, token)
	putSecret(t, c, "salt", "one", anyJob())
	must(c.Rotate(t.Context(), "salt", []byte("two")))
	spent := newGuest(c.Key(), "salt").request(c)
	must(c.Release(t.Context(), spent))
	before, checkpoint := contents(t, s), []byte(must(c.Checkpoint(t.Context())))
	return token, func(after *site, action string) {
		t.Helper()
		c := connect(t, after.url, token)
		if _, entries := readLog(t, c, checkpoint); !slices.Equal(contents(t, after), before) || entries[len(entries)-1].Action != action {
			t.Errorf("the records differ, or the log ends in %+v", entries[len(entries)-1])
		}
		wantValue(t, c, "salt", "two")
		wantError(t, only(c.Release(t.Context(), spent)), Refused, "nonce")
	}
}

func testBackup(t *testing.T, from, to string) {
	ctx, dir := t.Context(), t.TempDir()
	spare, path := "file:"+filepath.Join(dir, "spare"), filepath.Join(dir, "backup")
	s := serve(t, newHome(t, from, "file:"+filepath.Join(dir, "daily"), spare), Options{})
	_, intact := populate(t, s)
	check(t, s.client(t, OperatorTenant, ScopeBackup).Backup(ctx, path))
	wantText(t, s.operator.Backup(ctx, path), "already exists")
	lines := slices.Collect(strings.Lines(string(must(os.ReadFile(path)))))

	home := Home{Dir: t.TempDir(), Store: to, MasterKeys: []string{spare}}
	restore := func(h Home, lines ...string) error {
		return only(h.Restore(ctx, strings.NewReader(strings.Join(lines, ""))))
	}
	wantText(t, restore(home, lines[:len(lines)-1]...), "cut short")
	wantText(t, restore(home, slices.Delete(slices.Clone(lines), 5, 6)...), "was changed")
	wantText(t, restore(home, "version: 1"), "not a broker's backup")
	wantText(t, restore(Home{Dir: home.Dir, MasterKeys: []string{"file:" + newHome(t, "").path(masterFile)}}, lines...), "not a master key of this broker")
	check(t, restore(home, lines...))
	wantText(t, restore(home, lines...), "already")
	check(t, os.Rename(home.path(configFile), home.path("aside")))
	wantText(t, only(home.Init(ctx)), "holds a broker already")
	must(home.Confirm(ctx, Confirmation{}))
	intact(serve(t, home, Options{}), "confirm")
}

func testRekey(t *testing.T, place, next string) {
	ctx, home := t.Context(), newHome(t, place)
	s := serve(t, home, Options{})
	_, intact := populate(t, s)
	if place == boltStore {
		wantText(t, home.Rekey(ctx, []string{next}), "stop that one first")
	}
	s.stop()
	wantText(t, home.Rekey(ctx, []string{next, "passphrase-env:CLOISTER_UNSET"}), "not set")
	settings := must(home.saved())
	check(t, home.Rekey(ctx, []string{next}))
	wantText(t, only(Home{Dir: home.Dir, MasterKeys: settings.MasterKeys}.Open(ctx, Options{})), "not a master key")
	if names := must(home.saved()).MasterKeys; !slices.Equal(names, []string{next}) {
		t.Errorf("the settings name %q", names)
	}

	// As a kill just after the commit would leave them.
	settings.MasterKeys = append(settings.MasterKeys, next)
	check(t, home.save(settings))
	after := serve(t, home, Options{})
	if intact(after, "rekey"); bytes.Equal(after.core.dataKey, s.core.dataKey) {
		t.Error("the old data key still opens the store")
	}
}

// spawn serves home from another process, until the function returned kills it.
func spawn(t *testing.T, home Home) (url string, kill func()) {
	url, _, kill = spawnProcess(t, home)
	return url, kill
}

func spawnProcess(t testing.TB, home Home) (url string, pid int, kill func()) {
	cmd := exec.CommandContext(t.Context(), must(os.Executable()))
	cmd.Env, cmd.Stderr = append(os.Environ(), serveVariable+"="+string(must(json.Marshal(home)))), os.Stderr
	out := must(cmd.StdoutPipe())
	check(t, cmd.Start())
	kill = sync.OnceFunc(func() {
		check(t, cmd.Process.Kill())
		_ = cmd.Wait() // reports the kill
	})
	url, err := bufio.NewReader(out).ReadString('\n')
	check(t, err)
	return strings.TrimSpace(url), cmd.Process.Pid, kill
}

func testSeveral(t *testing.T, database string) {
	ctx, home := t.Context(), newHome(t, database)
	s := serve(t, home, Options{})
	token, _ := populate(t, s)
	// The other has no folder, and no memory, in common with the first.
	url, kill := spawn(t, Home{Dir: t.TempDir(), Store: database, MasterKeys: []string{"file:" + home.path(masterFile)}})
	defer kill()
	a, b := connect(t, s.url, token), connect(t, url, token)
	for range 10 {
		race(t, newGuest(a.Key(), "salt").request(a), a, b)
	}
	check(t, a.SetPolicy(ctx, "salt", policyText(goodMeasurement, "manifest: any\nrelease: {max: 12}")))
	wantValue(t, b, "salt", "two")
	wantError(t, fetchError(a, "salt"), Refused, "as often as")
	readLog(t, b)

	check(t, home.Rekey(ctx, []string{"file:" + home.path("next")}))
	wantError(t, only(b.Rotate(ctx, "salt", []byte("under a key that is gone"))), Unavailable, "failed")
	if status, _ := httpGet(t, s.monitor+"/healthz"); status != http.StatusServiceUnavailable {
		t.Errorf("a broker with the old key has health %d", status)
	}
}

// A tally is what brokers have acknowledged.
type tally struct {
	sync.Mutex
	secrets []string
	records []*wire.Record
}

// load writes and releases until the broker is gone, and signals each answer.
func (a *tally) load(t *testing.T, c *Client, answered chan<- struct{}) {
	for g := newGuest(c.Key(), "salt"); ; {
		name := newID()
		_, putErr := c.Put(context.Background(), name, []byte(name), anyJob())
		_, record, err := g.fetch(c)
		a.Lock()
		if putErr == nil {
			a.secrets = append(a.secrets, name)
		}
		if err == nil {
			a.records = append(a.records, record)
		}
		a.Unlock()
		select {
		case answered <- struct{}{}:
		default:
		}
		if err = errors.Join(putErr, err); err != nil {
			if _, refused := errors.AsType[*Error](err); refused {
				t.Error(err)
			}
			return
		}
	}
}

func testKill(t *testing.T, place string, brokers int) {
	if testing.Short() {
		t.Skip("kills servers under load")
	}
	ctx, home := t.Context(), newHome(t, place)
	local := must(home.Client(ctx))
	putSecret(t, local, "salt", "one", anyJob())
	token := issue(t, local, Token{Scopes: []Scope{ScopeAdmin}})
	check(t, local.Close())

	var acknowledged tally
	var checkpoints [][]byte
	for range 6 {
		var clients, killers sync.WaitGroup
		for range brokers {
			url, kill := spawn(t, home)
			c, answered := connect(t, url, token), make(chan struct{}, 20)
			checkpoints = append(checkpoints, []byte(must(c.Checkpoint(ctx))))
			for range 16 {
				clients.Go(func() { acknowledged.load(t, c, answered) })
			}
			killers.Go(func() {
				for i := 0; i < cap(answered) && !t.Failed(); i++ {
					select {
					case <-answered:
					case <-time.After(10 * time.Second):
					}
				}
				time.Sleep(rand.N(50 * time.Millisecond))
				kill()
			})
		}
		killers.Wait()
		clients.Wait()
	}

	c := connect(t, serve(t, home, Options{Rate: 1e6}).url, token)
	lines, entries := readLog(t, c, checkpoints...)
	for _, r := range acknowledged.records {
		if r.LogIndex >= uint64(len(entries)) || audit.Leaf([]byte(strings.TrimSpace(lines[r.LogIndex]))) != r.LogLeaf {
			t.Errorf("a release has no entry: %+v", r)
		}
	}
	for names := range slices.Chunk(slices.Sorted(slices.Values(acknowledged.secrets)), maxWanted) {
		if got, _, err := newGuest(c.Key(), names...).fetch(c); got != strings.Join(names, ",") {
			t.Errorf("an acknowledged secret was lost: %v", err)
		}
	}
	// Nor was anything done by half.
	logged, secrets := make(map[string]int), must(c.Secrets(ctx))
	for _, e := range entries {
		logged[e.Action]++
	}
	salt := secrets[slices.IndexFunc(secrets, func(s Secret) bool { return s.Name == "salt" })]
	if logged["put"] != len(secrets) || uint64(logged["release"]) != salt.Versions[0].Releases || len(acknowledged.records) < 100 {
		t.Errorf("logged %v, with %d secrets, %+v and %d records", logged, len(secrets), salt, len(acknowledged.records))
	}
}

var writeFixture = flag.Bool("write-fixture", false, "write the folder in testdata for a new version of the store")

// TestVersion1 opens what the first version of each format wrote.
func TestVersion1(t *testing.T) {
	ctx, file := t.Context(), func(name string) string { return filepath.Join("testdata", "v1", name) }
	masterKeys := []string{"file:" + file("master.key"), "passphrase:" + file("passphrase")}
	if *writeFixture {
		home := newHome(t, "", masterKeys...)
		s := serve(t, home, Options{})
		token, _ := populate(t, s)
		c := connect(t, s.url, token)
		record := must(c.Release(ctx, newGuest(c.Key(), "salt").request(c))).Record
		lines, _ := readLog(t, c)
		check(t, s.operator.Backup(ctx, file("backup")))
		for name, text := range map[string]string{
			"token": token, "log.jsonl": strings.Join(lines, ""), "checkpoint": must(c.Checkpoint(ctx)), "record.json": string(must(json.Marshal(record))),
			configFile: fmt.Sprintf(`{"version": 1, "key": "%s", "store": "bolt", "master_keys": ["%s"]}`, c.Key(), masterKeys[0]),
		} {
			check(t, os.WriteFile(file(name), []byte(text), 0o600))
		}
	}
	read := func(name string) []byte { return must(os.ReadFile(file(name))) }
	home := Home{Dir: t.TempDir(), MasterKeys: masterKeys[1:]}
	must(home.Restore(ctx, bytes.NewReader(read("backup"))))
	must(home.Confirm(ctx, Confirmation{}))
	check(t, os.WriteFile(home.path(configFile), read(configFile), 0o600))
	c := connect(t, serve(t, Home{Dir: home.Dir}, Options{}).url, string(read("token")))
	readLog(t, c, read("checkpoint"))
	// Its policy lets any code read the secret, and has no waiver.
	_, _, err := newGuest(c.Key(), "salt").fetch(c)
	wantError(t, err, Refused, `"allow: [any_code]" under "release:"`)
	check(t, c.SetPolicy(ctx, "salt", anyJob()))
	wantValue(t, c, "salt", "two")

	_, entries, err := VerifyLog(bytes.NewReader(read("log.jsonl")), c.Key(), read("checkpoint"))
	var signed wire.SignedRecord
	check(t, errors.Join(err, json.Unmarshal(read("record.json"), &signed)))
	if r := must(signed.Open(c.Key())); r.LogIndex != entries-1 || r.Secrets[0].Version != 2 {
		t.Errorf("got %+v", r)
	}
}
