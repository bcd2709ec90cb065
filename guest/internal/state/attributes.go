//go:build linux && amd64

package state

import (
	"archive/tar"
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	attributeRecord = "SCHILY.xattr."
	// maxAttribute is Linux's limit on a value, and on a file's names together.
	maxAttribute = 64 << 10
)

// A PAX key cannot hold "=". These are GNU tar's escapes.
var escape, unescape = strings.NewReplacer("%", "%25", "=", "%3D"), strings.NewReplacer("%25", "%", "%3D", "=")

// saveAttributes adds to h the extended attributes of the "user" kind.
func saveAttributes(name string, h *tar.Header) error {
	if n, err := unix.Llistxattr(name, nil); n == 0 || errors.Is(err, unix.ENOTSUP) {
		return nil
	}
	buf := make([]byte, maxAttribute)
	n, err := unix.Llistxattr(name, buf)
	if err != nil {
		return err
	}
	for key := range strings.SplitSeq(string(buf[:n]), "\x00") {
		if !strings.HasPrefix(key, "user.") {
			continue
		}
		if n, err = unix.Lgetxattr(name, key, buf); err != nil {
			return err
		}
		h.PAXRecords[attributeRecord+escape.Replace(key)] = string(buf[:n])
	}
	return nil
}

// loadAttributes makes a file writable if it has any, and reports whether it did.
func loadAttributes(h *tar.Header) (unlocked bool, err error) {
	for record, value := range h.PAXRecords {
		key, ok := strings.CutPrefix(record, attributeRecord)
		if !ok {
			continue
		}
		if err := errors.Join(unix.Chmod(h.Name, 0o700), unix.Lsetxattr(h.Name, unescape.Replace(key), []byte(value), 0)); err != nil {
			return true, fmt.Errorf("attribute %q: %w", key, err)
		}
		unlocked = true
	}
	return unlocked, nil
}
