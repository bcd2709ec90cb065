//go:build linux && amd64

package confine

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/guest/wire"
)

const maxOpenFiles = 65536

// runDrop becomes the workload, and so returns only if that cannot start.
func runDrop(spec Spec, _ *json.Decoder) (wire.Exit, error) {
	if err := dropPrivilege(spec.UID, spec.GID); err != nil {
		return wire.Exit{}, fmt.Errorf("drop privilege: %w", err)
	}
	if err := installFilter(); err != nil {
		return wire.Exit{}, fmt.Errorf("install the seccomp filter: %w", err)
	}
	// Only now is a path of the image's or the owner's choosing followed.
	if err := unix.Chdir(spec.Dir); err != nil {
		return wire.Exit{Outcome: wire.CannotExecute, Detail: fmt.Sprintf("working directory %q: %v", spec.Dir, err)}, nil
	}
	var search string
	env := make([]string, len(spec.Env))
	for i, pair := range spec.Env {
		env[i] = string(pair)
		if value, ok := strings.CutPrefix(env[i], "PATH="); ok {
			search = value
		}
	}
	return execute(spec.Args, env, search), nil
}

func dropPrivilege(uid, gid int) error {
	if err := unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: maxOpenFiles, Max: maxOpenFiles}); err != nil {
		return err
	}
	// EINVAL marks the end of the capabilities that this kernel knows.
	for capability := uintptr(0); ; capability++ {
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0); errors.Is(err, unix.EINVAL) {
			break
		} else if err != nil {
			return err
		}
	}
	// Leaving uid 0 empties the permitted and effective sets.
	return errors.Join(
		unix.Setgroups(nil),
		unix.Setresgid(gid, gid, gid),
		unix.Setresuid(uid, uid, uid),
		unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0),
	)
}

// execute searches for the program as a shell does.
func execute(args, env []string, search string) wire.Exit {
	name := args[0]
	candidates := []string{name}
	if !strings.Contains(name, "/") && name != "" {
		candidates = nil
		for dir := range strings.SplitSeq(search, ":") {
			candidates = append(candidates, path.Join(cmp.Or(dir, "."), name))
		}
	}
	exit := wire.Exit{Outcome: wire.NotFound, Detail: fmt.Sprintf("%q was not found in the guest", name)}
	for _, file := range candidates {
		// Not there, or in a folder that this user cannot see into, such as root's.
		if unix.Access(file, unix.F_OK) != nil {
			continue
		}
		err := unix.Exec(file, args, env)
		reason := err.Error()
		if errors.Is(err, unix.ENOENT) {
			reason = `its interpreter was not found (is the "#!" line right, and free of Windows line endings?)`
		}
		exit = wire.Exit{Outcome: wire.CannotExecute, Detail: fmt.Sprintf("cannot execute %q: %s", file, reason)}
		if !errors.Is(err, unix.EACCES) {
			break
		}
	}
	return exit
}
