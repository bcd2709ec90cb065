package audit

import (
	"errors"
	"os"
	"testing"

	"github.com/cloister/cloister/guest/wire"
)

func TestAFolderMatchesWithItsSecretsOrWithout(t *testing.T) {
	t.Chdir(t.TempDir())
	write := func(name, content string) string {
		var r reading
		if err := errors.Join(os.MkdirAll("p", 0o755), os.WriteFile("p/"+name, []byte(content), 0o644), wire.Walk("p", r.visitor())); err != nil {
			t.Fatal(err)
		}
		return r.tree.Sum()
	}
	without, another, whole := write("code", ""), write(".env", "A=2"), write(".env", "A=1")
	for digest, want := range map[string]struct{ faults, notes int }{without: {0, 1}, whole: {0, 0}, another: {1, 1}} {
		a := new(audit)
		faults, err := a.compare(sources([]Input{{"p", "p"}})[0], used{digest: digest})
		if err != nil || len(faults) != want.faults || len(a.verdict.Notes) != want.notes {
			t.Errorf("got %q, %q, %v, want %+v", faults, a.verdict.Notes, err, want)
		}
	}
}
