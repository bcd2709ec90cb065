//go:build unix

package pick

import (
	"errors"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cloister/cloister/guest/wire"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t *testing.T, content string, names ...string) {
	t.Helper()
	for _, name := range names {
		check(t, errors.Join(os.MkdirAll(filepath.Dir(name), 0o755), os.WriteFile(name, []byte(content), 0o644)))
	}
}

// picked returns the content of each entry but the root.
func picked(t *testing.T, s Source) (map[string]string, []Omission) {
	t.Helper()
	found := map[string]string{}
	omitted, err := s.Walk(func(e wire.Entry, content io.Reader) (err error) {
		var data []byte
		if content != nil {
			data, err = io.ReadAll(content)
		}
		if found[e.Path] = string(data); int64(len(data)) != e.Size {
			t.Errorf("%s has %d bytes, and is said to have %d", e.Path, len(data), e.Size)
		}
		return err
	})
	check(t, err)
	delete(found, ".")
	return found, omitted
}

func wantPaths(t *testing.T, s Source, want string) {
	t.Helper()
	found, _ := picked(t, s)
	if got := strings.Join(slices.Sorted(maps.Keys(found)), " "); got != want {
		t.Errorf("%+v\ngot  %s\nwant %s", s, got, want)
	}
}

func TestSecretsGoInOnlyIfNamed(t *testing.T) {
	t.Chdir(t.TempDir())
	write(t, "x", "p/token", "p/copy", "p/.env", "p/a/.env.local", "p/a/.ENV", "p/.env.example", "p/.environment", "p/v/.env/lib", "p/state/key", "p/.git-credentials")
	check(t, errors.Join(os.Link("p/token", "p/a/hard"), os.Symlink("p/token", "spelling"), os.Symlink("/outside", "p/.env.link")))
	s := Source{Path: "p", Secrets: []string{"spelling", "./p/a/../state", "absent"}}
	wantPaths(t, s, ".env.example .environment a copy v v/.env v/.env/lib")
	if _, omitted := picked(t, s); len(s.Explain(omitted, nil)) != 8 {
		t.Errorf("the user is told %q", s.Explain(omitted, nil))
	}
	s.Named = []string{"a/.env.local", "token"}
	wantPaths(t, s, ".env.example .environment a a/.env.local copy token v v/.env v/.env/lib")
}

func TestGitKeepsItsConfigurationAndLosesItsCredentials(t *testing.T) {
	const config = `[core]
	bare = false
[remote "a"]
	url = https://ada:SECRET@git.test/a@1
	pushurl = "HTTPS://SECRET@git.test/a"
	proxy = ada:SECRET@proxy.test:80
[remote "b"]
	url = ssh://git@git.test/b
	pushurl = ssh://git:SEC@RET@git.test/b
#	url = http://SECRET@old.test
[url "https://x:SECRET@git.test/"]
	insteadOf = git@git.test:
[http "https://git.test/"]
	extraheader = AUTHORIZATION: basic SECRET
[http] extraHeader = "Authorization: \
SECRET"
	sslVerify = true
[credential]
	helper = "!f() { echo password=SECRET; }; f"
	helper = cache
[github]
	; token = SECRET
`
	const want = `core.bare=false
remote.a.url=https://git.test/a@1
remote.a.pushurl=HTTPS://git.test/a
remote.b.url=ssh://git@git.test/b
remote.b.pushurl=ssh://git@git.test/b
url.https://git.test/.insteadof=git@git.test:
http.sslverify=true
credential.helper=cache
`
	t.Chdir(t.TempDir())
	configs := []string{"p/.git/config", "p/.git/modules/m/config", "p/.git/worktrees/w/config.worktree", "p/sub/.git/config", "p/bare.git/config"}
	write(t, config, append(configs, "p/config")...)
	write(t, "[core]\r\n\tbare = false\r\n", "p/clean/.git/config")
	found, omitted := picked(t, Source{Path: "p"})
	if len(omitted) != len(configs) || found["config"] != config {
		t.Errorf("changed %v", omitted)
	}
	for _, name := range configs {
		git := exec.CommandContext(t.Context(), "git", "config", "--file", "-", "--list")
		git.Stdin = strings.NewReader(found[name[2:]])
		if got, err := git.CombinedOutput(); err != nil || string(got) != want || strings.Contains(found[name[2:]], "SEC") {
			t.Errorf("%s: git reads %s, %v of %s", name, got, err, found[name[2:]])
		}
	}
	if found, _ := picked(t, Source{Path: "p/.git"}); strings.Contains(found["config"], "SEC") {
		t.Error("to name the folder sent its credentials")
	}
	if found, _ := picked(t, Source{Path: "p", Named: []string{".git/config"}}); found[".git/config"] != config {
		t.Error("a file that was named was changed")
	}
}

func TestIgnoreFiles(t *testing.T) {
	t.Chdir(t.TempDir())
	write(t, "", "src/a.py", "src/key.pem", "src/notes", "src/build/x.o", "src/build/keep/y", "src/logs/1")
	wantPaths(t, Source{Path: "src"}, "a.py build build/keep build/keep/y build/x.o key.pem logs logs/1 notes")

	write(t, "\ufeff# note\r\n/build/\r\n!**/y\r\nlogs\r\n.cloisterignore\r\n", "src/.cloisterignore")
	write(t, "notes\n.dockerignore\n", "src/.dockerignore")
	write(t, "src\n**/*.pem\n", ".dockerignore")
	wantPaths(t, Source{Path: "src"}, ".cloisterignore .dockerignore a.py build build/keep build/keep/y key.pem notes")
	wantPaths(t, Source{Path: "src", Docker: true}, ".cloisterignore a.py build build/keep build/keep/y")
	wantPaths(t, Source{Path: "src", Docker: true, Named: []string{"logs/1"}}, ".cloisterignore a.py build build/keep build/keep/y logs logs/1")

	write(t, "*\n!src/*.py\n", ".dockerignore")
	wantPaths(t, Source{Path: ".", Docker: true}, "src src/a.py")

	// As PowerShell's ">" saves it, and with old Macs' line ends.
	for _, list := range []string{"\xff\xfe*\x00\r\x00\n\x00", "# all\r*\r"} {
		write(t, list, "src/.cloisterignore")
		wantPaths(t, Source{Path: "src"}, ".cloisterignore")
	}

	write(t, "[\n", "src/.cloisterignore")
	if _, err := (Source{Path: "src"}).Walk(nil); err == nil || !strings.Contains(err.Error(), `.cloisterignore: "[": syntax error`) {
		t.Errorf("got %v", err)
	}
}
