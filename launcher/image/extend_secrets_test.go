package image

import (
	"os"
	"strings"
	"testing"

	it "github.com/cloister/cloister/launcher/image/internal/imagetest"
)

func TestACopyLeavesOutSecretsAndWhatIsIgnored(t *testing.T) {
	t.Chdir(t.TempDir())
	it.Must(t, os.MkdirAll("src/.git", 0o755))
	for name, content := range map[string]string{
		"src/a.py": "VISIBLE", "src/.env": "ENV-HIDDEN", "src/token": "HIDDEN", "src/key.pem": "HIDDEN", "src/notes": "HIDDEN",
		"src/.git/config": "[remote \"a\"]\nurl = https://u:HIDDEN@git.test/\n", "src/.dockerignore": "notes\n", ".dockerignore": "**/*.pem\n",
	} {
		it.Must(t, os.WriteFile(name, []byte(content), 0o644))
	}
	for hidden, copies := range [][]Copy{{{Path: "src"}}, {{Path: "src"}, {Path: "src/.env"}}} {
		var told string
		store := &Store{Dir: t.TempDir(), Warn: func(line string) { told += line }}
		built, err := store.Extend(t.Context(), diskOf(t, oddBase()), Extension{Copies: copies, SecretFiles: []string{"src/token"}})
		it.Must(t, err)
		disk, err := os.ReadFile(built.Path)
		if it.Must(t, err); strings.Count(string(disk), "HIDDEN") != hidden || !strings.Contains(string(disk), "VISIBLE") {
			t.Errorf("%v: the disk holds %d secrets", copies, strings.Count(string(disk), "HIDDEN"))
		}
		if !strings.Contains(told, `--copy "src/.env:/app/.env"`) {
			t.Errorf("the user is told %s", told)
		}
	}
}
