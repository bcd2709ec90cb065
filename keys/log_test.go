package keys

import (
	"bytes"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"math/bits"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/cloister/cloister/keys/internal/store"
)

// treeHash is RFC 6962's definition, with none of the broker's code.
func treeHash(lines []string) []byte {
	if len(lines) == 1 {
		sum := sha256.Sum256([]byte("\x00" + strings.TrimSuffix(lines[0], "\n")))
		return sum[:]
	}
	k := 1 << (bits.Len(uint(len(lines)-1)) - 1)
	sum := sha256.Sum256(slices.Concat([]byte{1}, treeHash(lines[:k]), treeHash(lines[k:])))
	return sum[:]
}

func TestLog(t *testing.T) {
	ctx, home := t.Context(), newHome(t, "")
	s := serve(t, home, Options{})
	c := s.client(t, "", ScopeAdmin)
	putSecret(t, c, "salt", "one", anyJob())
	early, _ := readLog(t, c)
	check(t, s.operator.Backup(ctx, home.path("backup")))
	_, record, err := newGuest(c.Key(), "salt").fetch(c)
	check(t, err)
	saved := []byte(must(c.Checkpoint(ctx)))
	wantError(t, fetchError(c, "slat"), NotFound, "no such")
	must(c.Rotate(ctx, "salt", []byte("two")))
	check(t, c.Remove(ctx, "salt"))
	lines, entries := readLog(t, c, saved)

	var story []string
	for _, e := range entries {
		story = append(story, e.Action+":"+e.Outcome)
	}
	if got := strings.Join(story, " "); got != "create_tenant:ok create_token:ok put:ok release:ok release:not_found rotate:ok remove:ok" {
		t.Errorf("the log tells of %s", got)
	}
	if i := record.LogIndex; !bytes.Equal(treeHash(lines[i:i+1]), record.LogLeaf[:]) || !entries[i].Time.Equal(record.Time) {
		t.Errorf("the record %+v is not of the entry %s", record, lines[i])
	}
	if root := base64.StdEncoding.EncodeToString(treeHash(lines[:7])); !strings.Contains(must(c.Checkpoint(ctx)), "/default\n7\n"+root+"\n") {
		t.Errorf("the checkpoint lacks the root %s", root)
	}

	// The same broker, gone back to before the release.
	twin := Home{Dir: t.TempDir(), MasterKeys: []string{"file:" + home.path(masterFile)}}
	must(twin.Restore(ctx, bytes.NewReader(must(os.ReadFile(home.path("backup"))))))
	must(twin.Confirm(ctx, Confirmation{}))
	rewritten, _ := readLog(t, serve(t, twin, Options{}).operator)
	operators, _ := readLog(t, in(s.operator, OperatorTenant))
	strangers, _ := readLog(t, serve(t, newHome(t, ""), Options{}).operator)

	with := func(i int, replacement ...string) []string { return slices.Concat(lines[:i], replacement, lines[i+1:]) }
	for want, export := range map[string][]string{
		"an entry was changed":                    with(3, strings.Replace(lines[3], "salt", "malt", 1)),
		"entry 3 is missing":                      with(3),
		"entry 2 is missing":                      with(2, lines[3], lines[2]),
		"line 4 is not an entry":                  with(3, "{\n"),
		"line 8 is not an entry":                  with(7, `{"action":"release",`+lines[7][1:]),
		"6 entries, and its checkpoint says 7":    with(6),
		"no checkpoint follows":                   lines[:5],
		"line 9 follows the checkpoint":           with(7, lines[7], lines[6]),
		"3 entries, and a saved checkpoint has 4": early,
		"it was rewritten":                        rewritten,
		`it is the log of "operator"`:             operators,
		"its checkpoint is not signed":            strangers,
	} {
		_, _, err := VerifyLog(strings.NewReader(strings.Join(export, "")), c.Key(), saved)
		if wantText(t, err, want); !errors.Is(err, ErrBrokenLog) {
			t.Errorf("%s: %v is not ErrBrokenLog", want, err)
		}
	}
	_, _, err = VerifyLog(strings.NewReader(strings.Join(lines, "")), c.Key(), bytes.Replace(saved, []byte("\n4\n"), []byte("\n3\n"), 1))
	wantText(t, err, "a saved checkpoint is not signed")

	windows := func(text string) []byte {
		return must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().Bytes([]byte(strings.ReplaceAll(text, "\n", "\r\n"))))
	}
	_, _, err = VerifyLog(bytes.NewReader(windows(strings.Join(lines, ""))), c.Key(), windows(string(saved)))
	check(t, err)
}

func TestAChangedStoreIsCaught(t *testing.T) {
	ctx, s := t.Context(), serve(t, newHome(t, ""), Options{})
	c := s.client(t, "", ScopeAdmin)
	putSecret(t, c, "guarded", "precious", policyText(bytes.Repeat([]byte{2}, 48), "manifest: any"))
	putSecret(t, c, "lax", "cheap", anyJob())
	change := func(edit func(*store.Tx)) error {
		check(t, s.core.store.Update(ctx, func(tx *store.Tx) error { edit(tx); return nil }))
		var export bytes.Buffer
		check(t, c.ExportLog(ctx, &export))
		_, _, err := VerifyLog(&export, c.Key())
		return err
	}
	check(t, change(func(tx *store.Tx) { tx.Put(valuePrefix+"default/lax/1", must(tx.Get(valuePrefix+"default/guarded/1"))) }))
	wantError(t, fetchError(c, "lax"), Unavailable, "the broker failed")

	// A mark would notice a change of the last entry first.
	putSecret(t, c, "last", "one", anyJob())
	key := entryKey(DefaultTenant, 3)
	wantText(t, change(func(tx *store.Tx) { tx.Put(key, bytes.Replace(must(tx.Get(key)), []byte("lax"), []byte("lux"), 1)) }), "an entry was changed")
	wantText(t, change(func(tx *store.Tx) { tx.Delete(key) }), "entry 3 is missing")
}
