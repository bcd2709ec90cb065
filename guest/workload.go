//go:build linux && amd64

package guest

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/cloister/cloister/guest/internal/confine"
	"github.com/cloister/cloister/guest/wire"
)

const (
	defaultID   = 1000
	defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	homeDir     = "/home/sandbox"
)

// workload merges the image's configuration with the manifest, as Docker would.
func (s *session) workload(image wire.ImageConfig) (confine.Spec, error) {
	m := s.manifest
	command, opened := m.OpenCommand(s.job.Disclosure)
	if !opened {
		return confine.Spec{}, refuse("the command is not the one that the manifest commits to")
	}
	spec := confine.Spec{
		Root:     rootDir,
		Args:     command,
		Dir:      cmp.Or(m.WorkDir, imageWorkDir(image)),
		UID:      unprivileged(image.UID),
		GID:      unprivileged(image.GID),
		PIDs:     m.Limits.PIDs,
		CPUTime:  time.Duration(m.Limits.CPUTimeMS) * time.Millisecond,
		Writable: []string{homeDir},
		Deny:     s.activity.Deny,
		Stdin:    m.Interactive,
		Terminal: m.Terminal,
		Size:     s.job.Size,
	}
	if len(spec.Args) == 0 {
		spec.Args = image.Cmd
	}
	if !m.SkipEntrypoint {
		spec.Args = slices.Concat(image.Entrypoint, spec.Args)
	}
	if len(spec.Args) == 0 {
		return spec, errors.New("no command was given, and the image has none")
	}

	env := map[string]string{"PATH": defaultPath, "HOME": homeDir}
	if m.Terminal {
		env["TERM"] = "xterm"
	}
	for _, pair := range image.Env {
		if name, value, ok := strings.Cut(pair, "="); ok {
			env[name] = value
		}
	}
	// The image may name a home of its own. The owner's variables open nothing.
	if home := path.Clean(env["HOME"]); home != homeDir && (home == "/root" || path.Dir(home) == "/home") {
		spec.Writable = append(spec.Writable, home)
	}
	for _, v := range m.Env {
		value, err := s.open(v.Value, fmt.Sprintf("the value of %q", v.Name))
		if err != nil {
			return spec, err
		}
		env[v.Name] = value
	}
	for _, name := range slices.Sorted(maps.Keys(env)) {
		spec.Env = append(spec.Env, []byte(name+"="+env[name]))
	}
	return spec, nil
}

// imageWorkDir treats "/" as no choice, since some builders write it into every image.
func imageWorkDir(image wire.ImageConfig) string {
	if dir := path.Join("/", image.WorkingDir); dir != "/" {
		return dir
	}
	return "/sandbox"
}

// unprivileged replaces root, and -1, which tells setresuid to change nothing.
func unprivileged(id uint32) int {
	if id == 0 || id == ^uint32(0) {
		return defaultID
	}
	return int(id)
}
