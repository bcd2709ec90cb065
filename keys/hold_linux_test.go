package keys

import (
	"bytes"
	"encoding/json"
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/keys/internal/servertest"
	"github.com/cloister/cloister/keys/internal/store"
	"github.com/cloister/cloister/keys/seal"
)

// A clinic is a broker with one of each thing that a rollback could bring back.
type clinic struct {
	*site
	home            Home
	analyst, leaked string
	file, spare     []byte
}

func newClinic(t *testing.T, home Home) *clinic {
	ctx, c := t.Context(), &clinic{site: serve(t, home, Options{}), home: home}
	for _, name := range []string{"salt", "removed", "tightened", "rotated"} {
		putSecret(t, c.operator, name, "one", anyJob())
	}
	putSecret(t, c.operator, "capped", "one", withRelease("max: 1"))
	must(c.operator.CreateSealingKey(ctx, "k", nil, withRelease("max_per_file: 1")))
	must(c.operator.CreateSealingKey(ctx, "retired", nil, nil))
	must(c.operator.CreateIdentity(ctx, "id", IdentityTerms{Audience: "storage"}, anyJob()))
	check(t, c.operator.CreateTenant(ctx, "gone"))
	putSecret(t, in(c.operator, "gone"), "salt", "one", anyJob())
	c.file, c.spare = sealUnder(t, c.operator, "k", "a"), sealUnder(t, c.operator, "k", "b")
	c.analyst = issue(t, c.operator, Token{Scopes: []Scope{ScopeRelease}})
	c.leaked = issue(t, in(c.operator, OperatorTenant), Token{Scopes: []Scope{ScopeAdmin}})
	return c
}

func idOf(token string) string { return strings.Split(token, ".")[3] }

func (c *clinic) restart(t *testing.T) { c.site = serve(t, c.home, Options{}) }

// takeAway removes, revokes and uses up.
func (c *clinic) takeAway(t *testing.T) {
	ctx, analyst := t.Context(), connect(t, c.url, c.analyst)
	wantValue(t, analyst, "capped", "one")
	must(analyst.Release(ctx, bringing(c.file).request(analyst)))
	must(c.operator.Rotate(ctx, "retired", nil))
	must(c.operator.Rotate(ctx, "rotated", []byte("two")))
	check(t, errors.Join(c.operator.Remove(ctx, "removed"), c.operator.RemoveTenant(ctx, "gone"),
		c.operator.SetPolicy(ctx, "tightened", withRelease("max: 5")), in(c.operator, OperatorTenant).RevokeToken(ctx, idOf(c.leaked))))
}

func (c *clinic) wantHeld(t *testing.T) {
	t.Helper()
	ctx, analyst, leaked := t.Context(), connect(t, c.url, c.analyst), connect(t, c.url, c.leaked)
	_, _, sealed := bringing(c.spare).fetch(analyst)
	for _, err := range []error{
		fetchError(analyst, "salt"), fetchError(analyst, "id"), sealed, only(Disclose(ctx, analyst, bringing(c.spare).job)),
		only(leaked.Unseal(ctx, must(seal.ParseHeader(c.file)))), leaked.Backup(ctx, filepath.Join(t.TempDir(), "backup")),
		leaked.ExportLog(ctx, new(bytes.Buffer)), only(leaked.Policy(ctx, "salt")), leaked.SetPolicy(ctx, "salt", anyJob()),
	} {
		wantError(t, err, Refused, "keys confirm")
	}
	for _, page := range []string{"/healthz", "/identity/default/id/jwks.json"} {
		if status, _ := httpGet(t, c.monitor+page); status != http.StatusServiceUnavailable {
			t.Errorf("%s has the status %d", page, status)
		}
	}
}

// wantTakenAway checks that all of takeAway holds, and that the rest works.
func (c *clinic) wantTakenAway(t *testing.T) {
	t.Helper()
	ctx, analyst := t.Context(), connect(t, c.url, c.analyst)
	wantValue(t, analyst, "salt", "one")
	wantError(t, fetchError(analyst, "removed"), NotFound, "no such secret")
	wantError(t, fetchError(analyst, "capped"), Refused, checkReleases)
	wantError(t, fetchError(analyst, "tightened"), Refused, "no policy")
	wantError(t, fetchError(analyst, "rotated"), Refused, "no current version")
	wantError(t, only(analyst.Release(ctx, bringing(c.file).request(analyst))), Refused, "max_per_file")
	wantError(t, only(connect(t, c.url, c.leaked).Secrets(ctx)), Unauthenticated, "revoked")
	if left := must(in(c.operator, "gone").Secrets(ctx)); len(left) > 0 {
		t.Errorf("a removed tenant has %+v", left)
	}
	if _, entries := readLog(t, c.operator); !slices.ContainsFunc(entries, func(e Entry) bool { return e.Action == "confirm" }) ||
		!slices.ContainsFunc(entries, func(e Entry) bool { return bytes.Contains(e.Lost, []byte(`"action":"release"`)) }) {
		t.Error("the log lacks the confirmation, or the lost releases")
	}
}

func copyOf(t *testing.T, dir string) string {
	to := filepath.Join(t.TempDir(), "copy")
	check(t, os.CopyFS(to, os.DirFS(dir)))
	return to
}

func copyFile(t *testing.T, from, to string) {
	check(t, os.WriteFile(to, must(os.ReadFile(from)), 0o600))
}

func TestAnOlderStoreIsHeld(t *testing.T) {
	t.Parallel()
	// Each puts back an older state of home, of which old is a copy.
	for name, goBack := range map[string]func(t *testing.T, home *Home, old string){
		"its file": func(t *testing.T, home *Home, old string) {
			home.Marks = ""
			copyFile(t, filepath.Join(old, boltFile), home.path(boltFile))
		},
		"its file, after that went further": func(t *testing.T, home *Home, old string) {
			twin := must(Home{Dir: old}.Client(t.Context()))
			for range 30 {
				issue(t, twin, Token{Scopes: []Scope{ScopeLog}})
				issue(t, in(twin, OperatorTenant), Token{Scopes: []Scope{ScopeLog}})
			}
			check(t, twin.Close())
			copyFile(t, filepath.Join(old, boltFile), home.path(boltFile))
		},
		"its whole folder": func(t *testing.T, home *Home, old string) {
			check(t, errors.Join(os.RemoveAll(home.Dir), os.Rename(old, home.Dir)))
		},
		"its whole folder, in another place": func(_ *testing.T, home *Home, old string) { home.Dir = old },
		"its file, with the mark deleted": func(t *testing.T, home *Home, old string) {
			check(t, os.RemoveAll(home.path(markFolder)))
			copyFile(t, filepath.Join(old, boltFile), home.path(boltFile))
		},
		"its file, twice": func(t *testing.T, home *Home, old string) {
			copyFile(t, filepath.Join(old, boltFile), home.path(boltFile))
			must(home.Confirm(t.Context(), Confirmation{}))
			copyFile(t, filepath.Join(old, boltFile), home.path(boltFile))
		},
		"a backup, in another folder": func(t *testing.T, home *Home, old string) {
			*home = Home{Dir: t.TempDir(), Marks: home.Marks, MasterKeys: []string{"file:" + home.path(masterFile)}}
			must(home.Restore(t.Context(), bytes.NewReader(must(os.ReadFile(filepath.Join(old, "backup"))))))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, c := t.Context(), newClinic(t, Home{Dir: newHome(t, "").Dir, Marks: t.TempDir()})
			check(t, c.operator.Backup(ctx, c.home.path("backup")))
			c.stop()
			old := copyOf(t, c.home.Dir)
			c.restart(t)
			c.takeAway(t)
			c.stop()
			goBack(t, &c.home, old)

			losses := must(c.home.Confirm(ctx, Confirmation{DryRun: true}))
			var story []string
			for _, loss := range losses.Changes {
				story = append(story, loss.Entry.Action+" "+loss.Subject)
			}
			for _, want := range []string{"rotate default/rotated", "remove default/removed", "remove_tenant gone/*", "set_policy default/tightened", "revoke_token operator/" + idOf(c.leaked)} {
				if !slices.Contains(story, want) || losses.Releases != 2 {
					t.Errorf("%q is not among %q, with %d releases", want, story, losses.Releases)
				}
			}
			local := must(c.home.Client(ctx))
			wantError(t, only(local.Unseal(ctx, must(seal.ParseHeader(c.file)))), Refused, "keys confirm")
			wantError(t, only(local.PublicKey(ctx, "retired")), Refused, "keys confirm")
			check(t, errors.Join(only(local.PublicKey(ctx, "k")), local.Close()))
			c.restart(t)
			c.wantHeld(t)
			c.stop()

			must(c.home.Confirm(ctx, Confirmation{}))
			c.restart(t)
			c.wantTakenAway(t)
		})
	}
}

func TestAMovedFolderIsNotHeld(t *testing.T) {
	t.Parallel()
	c := newClinic(t, Home{Dir: newHome(t, "").Dir, Marks: t.TempDir()})
	for _, place := range []string{filepath.Join(t.TempDir(), "first"), filepath.Join(t.TempDir(), "second"), c.home.Dir} {
		c.stop()
		check(t, os.Rename(c.home.Dir, place))
		c.home.Dir, c.home.MasterKeys = place, []string{"file:" + filepath.Join(place, masterFile)}
		c.restart(t)
		wantValue(t, connect(t, c.url, c.analyst), "salt", "one")
	}
}

func TestAStoreWithNoMarkIsHeld(t *testing.T) {
	t.Parallel()
	c := newClinic(t, newHome(t, ""))
	file := filepath.Join(c.home.path(markFolder), c.Key().String(), "log-default.jsonl")
	for _, spoil := range []func() error{
		func() error { return os.RemoveAll(c.home.path(markFolder)) },
		func() error { return os.Truncate(file, 0) },
		func() error { return os.WriteFile(file, []byte("junk\n"), 0o600) },
	} {
		check(t, spoil())
		c.wantHeld(t)
		c.stop()
		if losses := must(c.home.Confirm(t.Context(), Confirmation{})); losses.Cause != MarkMissing || !slices.Contains(losses.Secrets, "default/salt") {
			t.Errorf("got %+v", losses)
		}
		c.restart(t)
		wantValue(t, connect(t, c.url, c.analyst), "salt", "one")
	}
}

func TestACrashBeforeTheMarkLosesNothing(t *testing.T) {
	t.Parallel()
	ctx, c := t.Context(), newClinic(t, newHome(t, ""))
	c.stop()
	old := copyOf(t, c.home.Dir)
	c.restart(t)
	c.takeAway(t)
	c.stop()
	// The mark is as it was, but for half a line.
	check(t, errors.Join(os.RemoveAll(c.home.path(markFolder)), os.Rename(filepath.Join(old, markFolder), c.home.path(markFolder))))
	file := filepath.Join(c.home.path(markFolder), c.Key().String(), "log-default.jsonl")
	check(t, os.WriteFile(file, append(must(os.ReadFile(file)), `{"version":1,"ind`...), 0o600))
	if _, err := c.home.Confirm(ctx, Confirmation{}); !errors.Is(err, ErrNotHeld) {
		t.Fatalf("an honest broker: %v", err)
	}
	copyFile(t, filepath.Join(old, boltFile), c.home.path(boltFile))
	must(c.home.Confirm(ctx, Confirmation{}))
	c.restart(t)
	c.wantTakenAway(t)
}

func TestAConfirmationCanUndoARemoval(t *testing.T) {
	t.Parallel()
	ctx, c := t.Context(), newClinic(t, newHome(t, ""))
	old := copyOf(t, c.home.Dir)
	c.takeAway(t)
	c.stop()
	copyFile(t, filepath.Join(old, boltFile), c.home.path(boltFile))
	wantText(t, only(c.home.Confirm(ctx, Confirmation{Keep: []string{"default/salt"}})), `no removal of "default/salt"`)
	must(c.home.Confirm(ctx, Confirmation{Keep: []string{"default/removed", "gone/*"}}))
	c.restart(t)
	if e := lastEntry(t, c.operator); e.Reason != "kept default/removed" {
		t.Errorf("the log ends in %+v", e)
	}
	wantValue(t, connect(t, c.url, c.analyst), "removed", "one")
	wantValue(t, c.client(t, "gone", ScopeRelease), "salt", "one")
}

func TestAFileReplacedUnderAServerEndsIt(t *testing.T) {
	t.Parallel()
	for name, replace := range map[string]func(from, to string) error{
		"moved": os.Rename,
		"copied": func(from, to string) error {
			f := must(os.OpenFile(to, os.O_WRONLY, 0))
			return errors.Join(only(f.Write(must(os.ReadFile(from)))), f.Close())
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, c := t.Context(), newClinic(t, newHome(t, ""))
			old := copyOf(t, c.home.Dir)
			c.takeAway(t)
			c.stop()
			server := must(c.home.Open(ctx, Options{}))
			check(t, replace(filepath.Join(old, boltFile), c.home.path(boltFile)))
			if err := fetchError(&Broker{server.core, caller{tenant: DefaultTenant, token: localCaller().token}}, "removed"); !errors.Is(err, store.ErrReplaced) {
				t.Errorf("a release: %v", err)
			}
			wantText(t, server.Serve(ctx, listen(), nil), "start the broker again")
			check(t, server.Close())
			c.restart(t)
			c.wantHeld(t)
		})
	}
}

func TestADatabaseThatGoesBackIsHeldForAllServers(t *testing.T) {
	t.Parallel()
	ctx, database := t.Context(), servertest.Postgres(t)(t)
	c := newClinic(t, newHome(t, database))
	further := func() Home {
		home := Home{Dir: t.TempDir(), Store: database, MasterKeys: []string{"file:" + c.home.path(masterFile)}}
		copyFile(t, c.home.path(tokenFile), home.path(tokenFile))
		return home
	}
	records := must(store.Postgres(ctx, database))
	defer func() { check(t, records.Close()) }()
	var old []store.Record
	check(t, records.View(ctx, func(r store.Reader) (err error) {
		old, err = r.Scan("", "", 1e6)
		return err
	}))

	// The changes go through one server, which is then gone. Two others only see them.
	running, resting, first := *c, further(), c.site
	running.site = serve(t, further(), Options{})
	c.takeAway(t)
	first.stop()
	check(t, must(resting.Client(ctx)).Close())
	for !bytes.Contains(must(running.core.marks[0].Last(OperatorTenant)), []byte("revoke_token")) {
		time.Sleep(20 * time.Millisecond)
	}
	check(t, running.core.watch(ctx))
	check(t, records.Update(ctx, func(tx *store.Tx) error {
		err := writer{reader{Reader: tx}, tx}.deleteAll("")
		for _, r := range old {
			tx.Put(r.Key, r.Value)
		}
		return err
	}))
	running.wantHeld(t)
	c.site = serve(t, further(), Options{})
	c.wantHeld(t)

	must(further().Confirm(ctx, Confirmation{}))
	running.wantTakenAway(t)
	c.site = serve(t, resting, Options{})
	c.wantTakenAway(t)
}

func TestNoVersionNumberIsUsedTwice(t *testing.T) {
	t.Parallel()
	ctx, c := t.Context(), newClinic(t, newHome(t, ""))
	check(t, c.operator.Backup(ctx, c.home.path("backup")))
	used := make(map[int]bool)
	var files [][]byte
	use := func(admin *Client) {
		for _, file := range files {
			wantError(t, only(admin.Unseal(ctx, must(seal.ParseHeader(file)))), NotFound, "lost when the broker went back")
		}
		for _, s := range []Secret{must(admin.Rotate(ctx, "k", nil)), must(admin.CreateSealingKey(ctx, "new", nil, nil))} {
			if key := s.Version*10 + len(s.Name); used[key] {
				t.Errorf("%s has version %d again", s.Name, s.Version)
			} else {
				used[key] = true
			}
		}
		files = append(files, sealUnder(t, admin, "k", "x"))
	}
	use(c.operator)
	for range 2 {
		// No mark is at hand.
		home := Home{Dir: t.TempDir(), MasterKeys: []string{"file:" + c.home.path(masterFile)}}
		must(home.Restore(ctx, bytes.NewReader(must(os.ReadFile(c.home.path("backup"))))))
		must(home.Confirm(ctx, Confirmation{}))
		use(serve(t, home, Options{}).operator)
	}
}

func TestARemovalLeavesNoCopy(t *testing.T) {
	t.Parallel()
	ctx, c := t.Context(), newClinic(t, newHome(t, ""))
	must(c.operator.Rotate(ctx, "salt", bytes.Repeat([]byte("large"), 1e4)))
	must(c.operator.Rotate(ctx, "salt", []byte("three")))
	inFolder := func(value []byte) bool {
		return bytes.Contains(must(os.ReadFile(c.home.path(boltFile))), value[len(value)-40:])
	}
	erases := func(key string, remove func() error) {
		t.Helper()
		var value []byte
		check(t, c.core.view(ctx, func(r reader) (err error) {
			value, err = r.Get(key)
			return err
		}))
		before := inFolder(value)
		if check(t, remove()); !before || inFolder(value) {
			t.Errorf("%s: in the file before: %v, and after: %v", key, before, inFolder(value))
		}
	}
	erases(valuePrefix+"default/k/1", func() error { return c.operator.Remove(ctx, "k") })
	erases(valuePrefix+"default/salt/2", func() error { return c.operator.RemoveVersion(ctx, "salt", 2) })
	erases(valuePrefix+"gone/salt/1", func() error { return c.operator.RemoveTenant(ctx, "gone") })
	// As a crash just after the commit would leave it.
	erases(valuePrefix+"default/salt/1", func() error {
		err := c.core.records.Update(ctx, func(tx *store.Tx) error { tx.Delete(valuePrefix + "default/salt/1"); return nil })
		c.stop()
		c.restart(t)
		return err
	})
	erases(keyringKey, func() error {
		c.stop()
		return c.home.Rekey(ctx, []string{"file:" + c.home.path("next")})
	})
	c.restart(t)
	wantValue(t, connect(t, c.url, c.analyst), "salt", "three")
}

func TestVersion1OfAMark(t *testing.T) {
	t.Parallel()
	home := Home{Dir: copyOf(t, "testdata/v1/folder")}
	home.MasterKeys = []string{"file:" + home.path(masterFile)}
	check(t, os.CopyFS(home.path(markFolder), os.DirFS("testdata/v1/mark")))
	if l := must(home.Confirm(t.Context(), Confirmation{})); len(l.Changes) != 1 || l.Changes[0].Subject != "default/salt" || len(l.Secrets) > 0 {
		t.Errorf("got %+v", l)
	}
}

// The folder in testdata has no mark, and its tokens do not say who made them.
func TestAFolderFromBeforeMarks(t *testing.T) {
	t.Parallel()
	const fixture = "testdata/v1/folder"
	ctx, home := t.Context(), Home{Dir: copyOf(t, fixture)}
	home.MasterKeys = []string{"file:" + home.path(masterFile)}
	token := func(name string) string { return must(ReadToken(home.path(name + ".token"))) }
	s := serve(t, home, Options{})
	check(t, s.operator.SetPolicy(ctx, "salt", anyJob()))
	wantValue(t, connect(t, s.url, token("grandchild")), "salt", "pepper")
	// The token between the two was revoked before.
	check(t, s.operator.RevokeToken(ctx, idOf(token("parent"))))
	wantError(t, fetchError(connect(t, s.url, token("grandchild")), "salt"), Unauthenticated, "revoked")
	s.stop()

	for _, name := range []string{boltFile, configFile} {
		copyFile(t, filepath.Join(fixture, name), home.path(name))
	}
	s = serve(t, home, Options{})
	wantError(t, fetchError(connect(t, s.url, token("grandchild")), "salt"), Refused, "keys confirm")
	s.stop()
	losses := must(home.Confirm(ctx, Confirmation{}))
	if len(losses.Tokens) != 1 {
		t.Errorf("only the operator's token should be left: %s", must(json.Marshal(losses)))
	}
}
