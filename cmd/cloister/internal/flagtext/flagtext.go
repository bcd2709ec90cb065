// Package flagtext reads the values that people type after flags, and the files
// that those name.
package flagtext

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"

	"github.com/cloister/cloister/attest/shared/smallfile"
	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/launcher"
)

// A Size is a number of bytes that reads like 512M. It is a pflag.Value.
type Size int64

// Set takes K, M, G and T as powers of 1024, as Docker does, in either case and
// with or without "B" or "iB".
func (s *Size) Set(text string) error {
	parts := regexp.MustCompile(`^(\d+(?:\.\d+)?) ?(?:([KMGT])I?)?B?$`).FindStringSubmatch(strings.ToUpper(strings.TrimSpace(text)))
	if parts == nil {
		return errors.New("want a size such as 512M or 2G")
	}
	n, _ := strconv.ParseFloat(parts[1], 64) // too large gives +Inf, which is refused below
	if parts[2] != "" {
		n *= float64(int64(1) << (10 * (1 + strings.Index("KMGT", parts[2]))))
	}
	if n < 1 || n > 1<<50 {
		return errors.New("want a size above zero and up to 1024T")
	}
	*s = Size(n)
	return nil
}

func (s *Size) String() string { return strconv.FormatInt(int64(*s), 10) }

// Type names the value in help.
func (*Size) Type() string { return "SIZE" }

// Input reads PATH[:NAME][:ro]. A path that exists is taken whole, colons and all.
func Input(text string) (launcher.Input, error) {
	in := launcher.Input{Path: text}
	if !exists(in.Path) {
		in.Path, in.ReadOnly = strings.CutSuffix(text, ":ro")
	}
	if i := strings.LastIndex(in.Path, ":"); i >= 0 && !exists(in.Path) {
		if in.Path, in.Name = in.Path[:i], in.Path[i+1:]; in.Name == "" {
			in.Path = ""
		}
	}
	if in.Path == "" {
		return launcher.Input{}, fmt.Errorf("--in %q: want PATH or PATH:NAME, and after either perhaps :ro", text)
	}
	return in, nil
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// Secret reads NAME=@FILE and the file, byte for byte, or a NAME that broker holds,
// if that is not nil. No error quotes what might be a value typed by mistake.
func Secret(text string, broker keys.Releaser) (launcher.Secret, error) {
	name, source, hasValue := strings.Cut(text, "=")
	file, isFile := strings.CutPrefix(source, "@")
	switch {
	case !hasValue && broker != nil:
		return launcher.Secret{Name: name, Broker: broker}, nil
	case !hasValue:
		return launcher.Secret{}, errors.New("--secret names no file: use NAME=@FILE, or name a broker with --broker")
	case !isFile:
		return launcher.Secret{}, fmt.Errorf("secret %q: others can read a value on a command line: use NAME=@FILE", name)
	}
	value, err := smallfile.Read(file, launcher.MaxSecretBytes)
	if err != nil {
		return launcher.Secret{}, fmt.Errorf("secret %q: %w", name, err)
	}
	return launcher.Secret{Name: name, Value: value}, nil
}
