package rootfs

import (
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/cloister/cloister/launcher/image/internal/erofs"
)

const maxAccounts = 4 << 20 // bytes of /etc/passwd or /etc/group

// User resolves an image's User, which is USER or USER:GROUP, each a name or a
// number. Without a GROUP it is the user's own, or 0 if /etc/passwd has no such user.
func (t *Tree) User(spec string) (uid, gid uint32, err error) {
	user, group, _ := strings.Cut(spec, ":")
	if user != "" {
		if uid, gid, err = t.account("/etc/passwd", user); err != nil {
			return 0, 0, fmt.Errorf("the image's user %.100q: %w", user, err)
		}
	}
	if group != "" {
		if gid, _, err = t.account("/etc/group", group); err != nil {
			return 0, 0, fmt.Errorf("the image's group %.100q: %w", group, err)
		}
	}
	return uid, gid, nil
}

// account finds who in a file of lines name:password:id:more, and returns the id
// and, if it is a number, the field after it. A number and "root" need no line.
func (t *Tree) account(file, who string) (id, next uint32, err error) {
	text, err := t.readFile(file)
	if err != nil {
		return 0, 0, fmt.Errorf("%s: %w", file, err)
	}
	number, numeric := parseID(who)
	for line := range strings.Lines(text) {
		fields := strings.SplitN(strings.TrimSpace(line)+":", ":", 5)
		if len(fields) < 4 {
			continue
		}
		if id, ok := parseID(fields[2]); ok && (numeric && id == number || !numeric && fields[0] == who) {
			next, _ = parseID(fields[3])
			return id, next, nil
		}
	}
	if numeric || who == "root" {
		return number, 0, nil
	}
	return 0, 0, fmt.Errorf("not in its %s", file)
}

func parseID(s string) (uint32, bool) {
	id, err := strconv.ParseUint(s, 10, 32)
	if err != nil || id == math.MaxUint32 {
		return 0, false
	}
	return uint32(id), true
}

// readFile returns "" if the image has no such file.
func (t *Tree) readFile(path string) (string, error) {
	n, err := t.resolve(path, false)
	if err != nil || !is(n, erofs.TypeFile) {
		return "", err
	}
	if n.Size > maxAccounts {
		return "", fmt.Errorf("larger than %d bytes", maxAccounts)
	}
	if err := t.spool.Flush(); err != nil {
		return "", err
	}
	b := make([]byte, n.Size)
	if got, err := t.scratch.ReadAt(b, n.Offset); got < len(b) {
		return "", err
	}
	return string(b), nil
}
