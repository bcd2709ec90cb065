package jobfile

import (
	"fmt"
	"os"
	"slices"

	"github.com/spf13/pflag"

	"github.com/cloister/cloister/cmd/cloister/internal/flagtext"
)

// Get returns the value of a key that has one, or "".
func (f *File) Get(name string) string {
	for _, s := range f.settings {
		if s.Name == name {
			return s.values[0]
		}
	}
	return ""
}

// All returns every value that the file gives a key, even after a Drop. f may be nil.
func (f *File) All(name string) []string {
	if f == nil {
		return nil
	}
	var all []string
	for _, s := range slices.Concat(f.settings, f.dropped) {
		if s.Name == name {
			all = append(all, s.values...)
		}
	}
	return all
}

// Drop takes keys out of f.
func (f *File) Drop(names ...string) {
	for _, s := range f.settings {
		if slices.Contains(names, s.Name) {
			f.dropped = append(f.dropped, s)
		}
	}
	f.settings = slices.DeleteFunc(f.settings, func(s setting) bool { return slices.Contains(names, s.Name) })
}

// Apply gives flags, which have been parsed, whatever neither they nor the environment
// set. A key is passed over if flags lack it or hide it: it is for another command.
func (f *File) Apply(flags *pflag.FlagSet) error {
	// All is decided before anything is set, while Changed still means the command line.
	var decided []setting
	for _, s := range f.settings {
		if flag := flags.Lookup(s.Name); flag != nil && !flag.Hidden && !f.forAnotherServer(s, flags) {
			decided = append(decided, setting{s.key, s.merge(flags)})
		}
	}
	for _, s := range decided {
		if list, ok := flags.Lookup(s.Name).Value.(pflag.SliceValue); ok && len(s.values) > 0 {
			_ = list.Replace(nil) // only an item can be at fault
		}
		for _, text := range s.values {
			if err := flags.Set(s.Name, text); err != nil {
				return fmt.Errorf("%s: %w", s.Name, err)
			}
		}
	}
	return nil
}

// override returns what the command line, or else the environment, has in k's place.
func (k key) override(flags *pflag.FlagSet) (string, bool) {
	if flags.Changed(k.Name) {
		return flags.Lookup(k.Name).Value.String(), true
	}
	for _, name := range k.variables {
		if value := os.Getenv(name); value != "" {
			return value, true
		}
	}
	return "", false
}

// forAnotherServer reports whether s is the token for a server that is not the one in use.
func (f *File) forAnotherServer(s setting, flags *pflag.FlagSet) bool {
	return slices.ContainsFunc(f.settings, func(server setting) bool {
		if server.Name != s.server {
			return false
		}
		other, ok := server.override(flags)
		return ok && other != server.values[0]
	})
}

// merge returns all that s's flag is to hold, or nil to leave it as it is.
func (s setting) merge(flags *pflag.FlagSet) []string {
	if s.name == nil && !s.adds {
		if _, ok := s.override(flags); ok {
			return nil
		}
		return s.values
	}
	given, replaced := items(flags, s.Name), map[string]string{}
	if s.adds {
		return slices.Concat(s.values, given)
	}
	for _, text := range given {
		replaced[s.name(text)] = text
	}
	if s.Name == "env" {
		// Among flags -e beats --env-file, but any flag beats the file.
		for _, path := range items(flags, "env-file") {
			_ = flagtext.EnvFile(replaced, path) // the command reads it again, and reports that
		}
	}
	return append(slices.DeleteFunc(slices.Clone(s.values), func(text string) bool {
		_, ok := replaced[s.name(text)]
		return ok
	}), given...)
}

func items(flags *pflag.FlagSet, name string) []string {
	if !flags.Changed(name) {
		return nil
	}
	list, ok := flags.Lookup(name).Value.(pflag.SliceValue)
	if !ok {
		return nil
	}
	return list.GetSlice()
}
