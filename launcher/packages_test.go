package launcher

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/cloister/cloister/attest/manifest"
)

func TestPackagesAreSpelledOneWay(t *testing.T) {
	got, err := Packages{
		Pip: &PackageIndex{Allow: []string{"Zope.*", "PyYAML", "pyyaml"}},
		NPM: &PackageIndex{URL: "https://NPM.test:443/repo", Hosts: []string{"Files.test:443"}, Deny: []string{"@co/*", "JSONStream"}},
	}.describe()
	want := manifest.Packages{
		Pip: manifest.Index{URL: "https://pypi.org/simple/", Hosts: []string{"files.pythonhosted.org"}, Allow: []string{"pyyaml", "zope-*"}},
		NPM: manifest.Index{URL: "https://npm.test/repo/", Hosts: []string{"files.test"}, Deny: []string{"@co/*", "JSONStream"}},
	}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestHashedRequirementsLockTheGateOfABuild(t *testing.T) {
	for text, pins := range map[string]int{"six==1 --hash=sha256:" + strings.Repeat("a", 64): 1, "six": 0} {
		dir := t.TempDir()
		path := filepath.Join(dir, "mine.txt")
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		job, err := Build{Requirements: []string{path}}.job(dir)
		if err != nil {
			t.Fatal(err)
		}
		if m, err := job.Network.Packages.describe(); err != nil || len(m.Pip.Lock) != pins || m.Pip.URL == "" {
			t.Errorf("%s: got %+v, %v", text, m, err)
		}
	}
}
