package main

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/launcher"
)

// packageFlags say what a job may install.
type packageFlags struct {
	indexes, hosts, allow, deny, trust, locks, minAge []string
}

func (f *packageFlags) add(flags *pflag.FlagSet) {
	flags.StringArrayVar(&f.indexes, "packages", nil, "let `INSTALLER[=URL]`, pip or npm, read its public index or that one, through the package gate")
	flags.StringArrayVar(&f.locks, "package-lock", nil, "install only the files in `FILE`: requirements with hashes, or package-lock.json")
	f.addTerms(flags)
}

func (f *packageFlags) addTerms(flags *pflag.FlagSet) {
	flags.StringArrayVar(&f.allow, "allow-package", nil, "install only `[INSTALLER:]NAME` and others so listed; a final * matches any rest")
	flags.StringArrayVar(&f.deny, "deny-package", nil, "never install `[INSTALLER:]NAME`")
	flags.StringArrayVar(&f.trust, "trust-package", nil, "install `[INSTALLER:]NAME` although it is a near miss of a popular name")
	flags.StringArrayVar(&f.minAge, "package-min-age", nil, "install only what was published `AGE` ago, such as 7d, or by a date such as 2030-01-31")
	flags.StringArrayVar(&f.hosts, "package-host", nil, "let an index keep its files on `HOST[:PORT]`")
}

func (f *packageFlags) hasTerms() bool {
	return len(f.hosts)+len(f.allow)+len(f.deny)+len(f.trust)+len(f.minAge) > 0
}

func (f *packageFlags) packages() (launcher.Packages, error) {
	p := launcher.Packages{LockFiles: f.locks}
	open := map[manifest.Ecosystem]*launcher.PackageIndex{}
	before, err := cutOff(f.minAge, time.Now())
	if err != nil {
		return p, err
	}
	for _, text := range commaSeparated(f.indexes) {
		name, url, hasURL := strings.Cut(text, "=")
		switch e := manifest.Ecosystem(name); {
		case e != manifest.Pip && e != manifest.NPM || hasURL && url == "":
			return p, errors.New("--packages: want pip, npm, pip=URL or npm=URL")
		case open[e] != nil:
			return p, fmt.Errorf("--packages names %s twice: with two indexes, either could supply a name meant for the other", e)
		default:
			open[e] = &launcher.PackageIndex{URL: url, Hosts: f.hosts, Before: before}
		}
	}
	if len(open) == 0 && f.hasTerms() {
		return p, errors.New("the package gate is shut, so its other flags would do nothing: add --packages pip or --packages npm")
	}
	p.Pip, p.NPM = open[manifest.Pip], open[manifest.NPM]
	err = errors.Join(
		shareNames("--allow-package", f.allow, open, func(x *launcher.PackageIndex) *[]string { return &x.Allow }),
		shareNames("--deny-package", f.deny, open, func(x *launcher.PackageIndex) *[]string { return &x.Deny }),
		shareNames("--trust-package", f.trust, open, func(x *launcher.PackageIndex) *[]string { return &x.Trust }),
	)
	for e, x := range open {
		if err == nil && len(f.allow) > 0 && len(x.Allow) == 0 {
			err = fmt.Errorf("--allow-package names nothing for %s: add names, or --allow-package '%[1]s:*' for all", e)
		}
	}
	return p, err
}

// shareNames gives each name to the installer that it names, or else to all whose name it can be.
func shareNames(flag string, texts []string, open map[manifest.Ecosystem]*launcher.PackageIndex, list func(*launcher.PackageIndex) *[]string) error {
	for _, text := range commaSeparated(texts) {
		only, name, prefixed := strings.Cut(text, ":")
		if !prefixed {
			name = text
		} else if open[manifest.Ecosystem(only)] == nil {
			return fmt.Errorf("%s %q: --packages does not name %q", flag, text, only)
		}
		taken := false
		for e, x := range open {
			if _, ok := e.Pattern(name); ok && (!prefixed || only == string(e)) {
				*list(x), taken = append(*list(x), name), true
			}
		}
		if !taken {
			return fmt.Errorf("%s %q: want a package's name, with no version and at most a final *", flag, text)
		}
	}
	return nil
}

func commaSeparated(texts []string) (items []string) {
	for _, text := range texts {
		for item := range strings.SplitSeq(text, ",") {
			items = append(items, strings.TrimSpace(item))
		}
	}
	return items
}

// cutOff reads the last of ages, so that a later flag overrides. An age of 0 is no cut-off.
func cutOff(ages []string, now time.Time) (time.Time, error) {
	if len(ages) == 0 {
		return time.Time{}, nil
	}
	text := ages[len(ages)-1]
	for _, layout := range []string{time.DateOnly, time.RFC3339} {
		if t, err := time.Parse(layout, text); err == nil && t.Year() > 1970 {
			return t, nil
		}
	}
	age, err := time.ParseDuration(text)
	if days, ok := strings.CutSuffix(text, "d"); ok {
		var n uint64
		n, err = strconv.ParseUint(days, 10, 14)
		age = time.Duration(n) * 24 * time.Hour
	}
	switch {
	case err != nil || age < 0:
		return time.Time{}, fmt.Errorf("--package-min-age %q: want an age such as 7d or 36h, or a date such as 2030-01-31", text)
	case age == 0:
		return time.Time{}, nil
	}
	return now.Add(-age), nil
}
