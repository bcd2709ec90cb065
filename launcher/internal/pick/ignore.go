package pick

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"

	"github.com/cloister/cloister/attest/shared/smallfile"
)

// IgnoreFile, at the top of a folder, lists what to leave out of it, as .dockerignore does.
const IgnoreFile = ".cloisterignore"

// An ignore is one ignore file. from leads from its folder to the Source.
type ignore struct {
	*patternmatcher.PatternMatcher
	from string
}

type ignores []ignore

// readIgnores is given the absolute form of s.Path.
func (s Source) readIgnores(abs string) (all ignores, err error) {
	if info, err := os.Stat(s.Path); err != nil || !info.IsDir() {
		return nil, err
	}
	files := map[string]string{filepath.Join(s.Path, IgnoreFile): "."}
	if s.Docker {
		files[filepath.Join(s.Path, ".dockerignore")] = "."
		// To "docker build ." the working directory is the context.
		wd, _ := os.Getwd()
		if from, err := filepath.Rel(wd, abs); err == nil && filepath.IsLocal(from) {
			files[".dockerignore"] = filepath.ToSlash(from)
		}
	}
	for name, from := range files {
		matcher, err := readIgnore(name, from)
		if err == nil {
			all = append(all, ignore{matcher, from})
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
	}
	return all, nil
}

func readIgnore(name, from string) (*patternmatcher.PatternMatcher, error) {
	stat := os.Stat
	if filepath.Base(name) == IgnoreFile {
		stat = os.Lstat // a digest would cover only a link's target, and not the list
	}
	if info, err := stat(name); err == nil && !info.Mode().IsRegular() {
		return nil, errors.New("it is not a plain file")
	}
	text, err := smallfile.ReadText(name, 1<<20)
	if err != nil {
		return nil, err
	}
	patterns, err := ignorefile.ReadAll(strings.NewReader(smallfile.UnixLines(text)))
	if err != nil {
		return nil, err
	}
	var kept []string
	for _, pattern := range patterns {
		// The Source was named, so a pattern for all of it does not count.
		whole, err := patternmatcher.MatchesOrParentMatches(from+"/.", []string{strings.TrimPrefix(pattern, "!")})
		if err != nil {
			return nil, fmt.Errorf("%q: %w", pattern, err)
		} else if !whole || from == "." || pattern[0] == '!' {
			kept = append(kept, pattern)
		}
	}
	return patternmatcher.New(kept)
}

// match never matches IgnoreFile, so that a folder's digest covers what it leaves out.
func (all ignores) match(at string) bool {
	return at != "." && at != IgnoreFile && slices.ContainsFunc(all, func(i ignore) bool {
		matches, err := i.MatchesOrParentMatches(path.Join(i.from, at))
		return matches || err != nil
	})
}

// mayExceptBelow reports whether a "!" pattern could bring back something inside dir.
func (all ignores) mayExceptBelow(dir string) bool {
	return slices.ContainsFunc(all, func(i ignore) bool {
		return slices.ContainsFunc(i.Patterns(), func(p *patternmatcher.Pattern) bool {
			text := filepath.ToSlash(p.String())
			return p.Exclusion() && (strings.ContainsAny(text, `*?[\`) || isBelow(text, path.Join(i.from, dir)))
		})
	})
}
