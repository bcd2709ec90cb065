//go:build linux && amd64

package guest

import (
	"bytes"
	"path"
	"strings"

	"golang.org/x/sys/unix"
)

// The kernel tells nobody of a write that a mount refused, short of tracing every
// call. Programs mostly say so themselves, in the C library's words.
var (
	readOnlyText = []byte("ead-only file system")
	fullText     = []byte("o space left on device")
)

const (
	maxComplaint  = 1024
	maxComplaints = 50
)

// complaints finds those lines in stderr.
type complaints struct {
	heard func(line []byte)
	tail  []byte // of a line that has not ended
}

func (c *complaints) Write(data []byte) (int, error) {
	text := append(c.tail, data...)
	end := bytes.LastIndexByte(text, '\n') + 1
	if complains(text[:end]) {
		for line := range bytes.Lines(text[:end]) {
			if complains(line) {
				c.heard(line[max(0, len(line)-maxComplaint):])
			}
		}
	}
	c.tail = append(text[:0], text[max(end, len(text)-maxComplaint):]...)
	return len(data), nil
}

func complains(text []byte) bool {
	return bytes.Contains(text, readOnlyText) || bytes.Contains(text, fullText)
}

// noteComplaint names a folder and never a file, whose name may be private.
func (s *session) noteComplaint(line []byte) {
	if bytes.Contains(line, fullText) {
		s.output.diskFull.Store(true)
		return
	}
	if s.output.hints.Add(1) > maxComplaints {
		return
	}
	const told = ", by its own account"
	switch name := lastPath(line); {
	case isBelow(name, "/run/secrets"):
		s.activity.Deny("change a secret"+told, "secrets are read-only", "")
	case isBelow(name, "/sandbox"), name == "":
		s.activity.Deny("change a read-only file"+told, "the image and inputs marked :ro are read-only", "--writable DIR, or --in without :ro")
	default:
		if dir, ok := readOnlyFolder(name); ok {
			s.activity.Deny("write in "+dir+told, "only /sandbox, /out, /tmp and the home folder are writable", "--writable "+dir)
		}
	}
}

// lastPath skips the program's own name, and the source of a copy.
func lastPath(line []byte) (name string) {
	for word := range bytes.FieldsFuncSeq(line, func(r rune) bool { return strings.ContainsRune(" \t\r\n'\"‘’:,", r) }) {
		if word[0] == '/' {
			name = path.Clean(string(word))
		}
	}
	return name
}

// readOnlyFolder returns the image's nearest folder above name, or the first of
// name's own if that would be the root.
func readOnlyFolder(name string) (string, bool) {
	for ; path.Dir(name) != "/"; name = path.Dir(name) {
		if dir, err := locate(path.Dir(name)); err == nil {
			var mount unix.Statfs_t
			return dir, unix.Statfs(rootDir+dir, &mount) == nil && mount.Flags&unix.ST_RDONLY != 0
		}
	}
	return name, true
}
