package flagtext

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"
	"unicode"

	"github.com/cloister/cloister/attest/shared/smallfile"
)

const maxEnvFile = 1 << 20

// Variable adds NAME=VALUE to env. A bare NAME takes its value from this
// process, and is left out if it has none here.
func Variable(env map[string]string, text string) error {
	name, value, ok := strings.Cut(text, "=")
	if name == "" || strings.ContainsFunc(name, func(r rune) bool { return unicode.IsSpace(r) || !unicode.IsPrint(r) }) {
		return errors.New("want NAME=VALUE or NAME, with no space in the name")
	}
	if !ok {
		value, ok = os.LookupEnv(name)
	}
	if ok {
		env[name] = value
	}
	return nil
}

// EnvFile adds a file's variables to env. Errors name the line but never quote
// it, since such files hold credentials.
func EnvFile(env map[string]string, name string) error {
	data, err := smallfile.ReadText(name, maxEnvFile)
	if err != nil {
		return fmt.Errorf("--env-file: %w", err)
	}
	if bytes.IndexByte(data, 0) >= 0 {
		return fmt.Errorf("%s has NUL bytes: save it as UTF-8", name)
	}
	text := smallfile.UnixLines(data)
	for i, line := range strings.Split(text, "\n") {
		if err := envLine(env, strings.TrimSpace(line)); err != nil {
			return fmt.Errorf("%s:%d: %w", name, i+1, err)
		}
	}
	return nil
}

func envLine(env map[string]string, line string) error {
	if line == "" || line[0] == '#' {
		return nil
	}
	name, value, ok := strings.Cut(strings.TrimPrefix(line, "export "), "=")
	if name = strings.TrimSpace(name); !ok {
		return Variable(env, name)
	}
	commented := strings.Contains(value, " #") || strings.Contains(value, "\t#")
	value = strings.TrimSpace(value)
	if value != "" && (value[0] == '"' || value[0] == '\'') {
		inside, rest, closed := strings.Cut(value[1:], value[:1])
		if rest = strings.TrimSpace(rest); !closed || rest != "" && rest[0] != '#' {
			return errors.New("a quoted value must end at its next quote, on the same line")
		}
		value = inside
	} else if commented {
		// Docker would keep it and a shell would drop it.
		return errors.New(`" #" may or may not start a comment here: put the value in quotes`)
	}
	return Variable(env, name+"="+value)
}
