package launcher

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/launcher/internal/lockfile"
)

// Packages says what a workload may install through the gate. The zero value is nothing.
type Packages struct {
	// Pip and NPM, unless nil, open the gate to that installer.
	Pip, NPM *PackageIndex
	// LockFiles are paths of requirements files with hashes, and of npm's
	// package-lock.json. An installer that has any gets only the files in them.
	LockFiles []string
}

// A PackageIndex is a source of packages. The zero value is the public one, with
// all of it but near misses of popular names.
type PackageIndex struct {
	// URL, if set, is a mirror or a private index.
	URL string
	// Hosts are where else its files may be, each HOST or HOST:PORT.
	Hosts []string
	// Allow, unless empty, lists the only names, dependencies included. Deny wins
	// over it. In both, a final * matches any rest.
	Allow, Deny []string
	// Trust lists near misses that are meant. A name in Allow or a lock file needs none.
	Trust []string
	// Before, unless zero, refuses what was published later.
	Before time.Time
}

const (
	publicPip      = "https://pypi.org/simple/"
	publicPipFiles = "files.pythonhosted.org"
	publicNPM      = "https://registry.npmjs.org/"
)

func (p Packages) describe() (m manifest.Packages, err error) {
	pins := map[manifest.Ecosystem]lockfile.Pins{manifest.Pip: {}, manifest.NPM: {}}
	indexes := map[manifest.Ecosystem]*PackageIndex{manifest.Pip: p.Pip, manifest.NPM: p.NPM}
	for _, path := range p.LockFiles {
		e, more, err := lockfile.Read(path)
		if err != nil {
			return m, fmt.Errorf("lock file: %w", err)
		}
		if indexes[e] == nil {
			return m, fmt.Errorf("%s is a lock file for %s, which needs --packages %[2]s", path, e)
		}
		for name, digests := range more {
			pins[e][name] = append(pins[e][name], digests...)
		}
	}
	for _, e := range []manifest.Ecosystem{manifest.Pip, manifest.NPM} {
		if indexes[e] == nil {
			continue
		}
		if *m.Index(e), err = indexes[e].describe(e); err != nil {
			return m, fmt.Errorf("packages for %s: %w", e, err)
		}
		m.Index(e).Lock = pins[e].Sorted()
	}
	return m, nil
}

func (x *PackageIndex) describe(e manifest.Ecosystem) (m manifest.Index, err error) {
	public := map[manifest.Ecosystem]string{manifest.Pip: publicPip, manifest.NPM: publicNPM}[e]
	if m.URL, err = indexURL(cmp.Or(x.URL, public)); err != nil {
		return m, err
	}
	if !x.Before.IsZero() {
		m.Before = max(1, x.Before.Unix())
	}
	hosts := x.Hosts
	if m.URL == publicPip {
		hosts = append(slices.Clip(hosts), publicPipFiles)
	}
	var errs []error
	spell := func(texts []string, want string, normal func(string) (string, bool)) (all []string) {
		for _, text := range texts {
			spelled, ok := normal(text)
			if all = append(all, spelled); !ok {
				errs = append(errs, fmt.Errorf("%.80q is not %s", text, want))
			}
		}
		return slices.Compact(slices.Sorted(slices.Values(all)))
	}
	m.Hosts = spell(hosts, "a HOST or HOST:PORT", func(host string) (string, bool) {
		return strings.TrimSuffix(strings.ToLower(host), ":443"), host != "" && !strings.ContainsAny(host, "/*@ ")
	})
	const pattern = "a package's name, with no version and at most a final *"
	m.Allow, m.Deny = spell(x.Allow, pattern, e.Pattern), spell(x.Deny, pattern, e.Pattern)
	m.Trust = spell(x.Trust, "a package's name", e.Name)
	return m, errors.Join(errs...)
}

// indexURL never quotes text, which may hold a password.
func indexURL(text string) (string, error) {
	u, err := url.Parse(text)
	switch {
	case err != nil || u.Scheme != "https" || u.Host == "" || u.RawQuery+u.Fragment != "":
		return "", errors.New("the index's URL must begin with https:// and have no query")
	case u.User != nil:
		return "", errors.New("the index's URL has a user's name or password, which would stand in the manifest: use --credential")
	}
	return "https://" + strings.TrimSuffix(strings.ToLower(u.Host), ":443") + strings.TrimRight(u.EscapedPath(), "/") + "/", nil
}
