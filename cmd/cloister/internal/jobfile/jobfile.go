// Package jobfile reads the file that --config names, and gives its values to flags.
//
// The format has no list of keys of its own. They are the flags that a [Format] is
// given, each read by its type, so the file, its schema and the flags cannot drift apart.
package jobfile

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/launcher/host/remote"
	"github.com/cloister/cloister/policies/document"
)

// A Format is the flags that a job file may hold. A file is valid or not by these,
// whichever command reads it.
type Format struct {
	// Flags must be used for nothing else, since values are tried on them.
	Flags *pflag.FlagSet
	// Checks judge one value of a flag further than its type does.
	Checks map[string]func(text string) error
}

// A File is a valid job file.
type File struct {
	// Command is nil if the file has none.
	Command  []string
	settings []setting
	dropped  []setting
}

// A setting is a key and its values, as a command line would have them.
type setting struct {
	key
	values []string
}

// Load reads a job file, and none of the files that it names. Its error lists every
// fault, each with its line and key.
func (f Format) Load(path string) (*File, error) {
	doc, root, err := document.Load(path)
	if err != nil {
		return nil, err
	} else if !root.IsMap() {
		return nil, fmt.Errorf(`%s: is not a job file, which starts with "version: 1"`, path)
	}
	all, names := keysOf(f.Flags), []string{"version", "description", "command"}
	for _, k := range all {
		// A key that would be refused is not one to suggest.
		if k.refusal == "" || root.Has(k.Name) {
			names = append(names, k.Name)
		}
	}
	fields := root.Fields(names...)
	version := fields.Need("version", `start the file with "version: 1"`)
	if text, ok := version.Text(); ok && text != "1" {
		// Another version's keys would only give misleading faults.
		return nil, errors.New(version.Describe("this program reads version 1, not " + document.Quote(text) + "; correct the line or upgrade Cloister"))
	}
	if v := fields.Get("description"); !v.IsBlank() {
		v.Text() // for people only, but it must be text
	}
	file, dir := &File{Command: readCommand(fields.Get("command"))}, folderOf(path)
	for _, k := range all {
		if values := f.read(k, fields.Get(k.Name), dir); len(values) > 0 {
			file.settings = append(file.settings, setting{k, values})
		}
	}
	if err := doc.Err(); err != nil {
		return nil, err
	}
	return file, nil
}

func readCommand(v document.Value) (words []string) {
	for _, item := range v.List() {
		word, _ := readText(item)
		if words = append(words, word); !v.IsList() && strings.ContainsAny(word, " \t\n") {
			v.Faultf(`no shell splits this into words: write a list, as in [python3, job.py] or [sh, -c, "a | b"]`)
		}
	}
	return words
}

func (f Format) read(k key, v document.Value, dir folder) (values []string) {
	if !v.Present() {
		return nil
	} else if k.refusal != "" {
		v.Faultf("%s", k.refusal)
		return nil
	}
	add := func(at document.Value, text string) {
		if text, err := f.check(k, text, dir); err != nil {
			at.Faultf("%v", err)
		} else {
			values = append(values, text)
		}
	}
	switch {
	case k.pairs && v.IsMap():
		for _, e := range v.Entries() {
			if text, ok := readText(e.Value); strings.Contains(e.Key, "=") {
				e.Faultf(`a name cannot hold "="`)
			} else if ok {
				add(e.Value, e.Key+"="+text)
			}
		}
	case k.isList():
		for _, item := range v.List() {
			if item.IsMap() && k.Name == "secret" {
				item.Faultf("want a list of NAME=@FILE, or of NAME alone for one that a broker has")
			} else if text, ok := readText(item); ok {
				add(item, text)
			}
		}
	default:
		if text, ok := readOne(k, v); ok {
			add(v, text)
		}
	}
	return values
}

// readOne reports false for a value at fault, and for a switch that is off.
func readOne(k key, v document.Value) (string, bool) {
	switch {
	case k.Name == "platform" && slices.ContainsFunc(attest.Platforms().Plain().Names(), v.Says):
		v.Faultf("only a command line can agree to a platform that hides nothing from its host: write %s, and give --simulate or --platform", attest.Platforms().Confidential())
		return "", false
	case k.words != nil:
		word := v.Word(k.words...)
		return word, word != ""
	case k.Value.Type() == "bool":
		return "true", v.Bool()
	case k.Value.Type() == "int":
		// The flag would take 010 for eight.
		return strconv.FormatUint(v.Uint(math.MaxInt32), 10), true
	}
	return readText(v)
}

var (
	wordBreaks = regexp.MustCompile(`[^\w.-]+`)
	// urlPassword passes over a password that the workload is to fill in.
	urlPassword = regexp.MustCompile(`://[^/@\s]*:[^/@\s${][^/@\s]*@`)
)

// readText refuses the credentials that can be told from other text, and does not quote them.
func readText(v document.Value) (string, bool) {
	text, ok := v.Text()
	for _, word := range wordBreaks.Split(text, -1) {
		if _, err := keys.TokenKey(word); err == nil || remote.IsToken(word) {
			v.Faultf("whoever reads a job file would have this token: revoke it, and name a file that holds the new one")
			return "", false
		}
	}
	if urlPassword.MatchString(text) {
		v.Faultf("whoever reads a job file would have the password in this URL: give it by a secret, a flag or the environment")
		return "", false
	}
	return text, ok
}

// check returns text as its flag is to have it.
func (f Format) check(k key, text string, dir folder) (_ string, err error) {
	if text == "" && k.Name != "entrypoint" {
		return "", errors.New("is empty; leave it out for the default")
	}
	if k.locate != nil {
		if text, err = k.locate(dir, text); err != nil {
			return "", err
		}
	}
	if err := k.Value.Set(text); err != nil && k.Value.Type() == "duration" {
		return "", fmt.Errorf("want a time such as 90s, 5m or 2h, got %s", document.Quote(text))
	} else if err != nil {
		return "", fmt.Errorf("%w, got %s", err, document.Quote(text))
	}
	if check := f.Checks[k.Name]; check != nil {
		return text, check(text)
	}
	return text, nil
}
