package mcp

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/cloister/cloister/launcher"
)

// Files are reached by commands in the guest. So a path never meets this machine's file
// system, nothing private is left in a temporary file, and the receipt shows every access.
// Paths are the scripts' arguments, and never part of their text.
const (
	readScript = `[ -e "$1" ] || { echo no such file >&2; exit 1; }; [ -f "$1" ] || { echo not a plain file >&2; exit 1; }
exec <"$1" && stat -L -c %s "$1" && tail -c "+$2" | head -c "$3"`
	// A file is replaced only once all of the new one is there, and keeps its mode.
	writeScript = `[ ! -e "$1" ] || [ -f "$1" ] || { echo not a plain file >&2; exit 1; }; mkdir -p "${1%/*}/" || exit
[ "$2" = append ] && exec cat >>"$1"; new=${1%/*}/.cloister-$$
cat >"$new" && [ "$(stat -c %s "$new")" = "$3" ] && { [ ! -e "$1" ] || chmod "$(stat -L -c %a "$1")" "$new"; } && mv -f "$new" "$1" || { rm -f "$new"; exit 1; }`
	// No path holds "//", so that can end a record whatever the names are.
	listScript = `[ -d "$1" ] && [ -r "$1" ] && cd "$1" || { echo not a folder that can be read >&2; exit 1; }
stat -c '%f %s %n//' ./* ./.[!.]* ./..?* 2>/dev/null; s=$?; [ $s -lt 2 ] || { echo too many entries >&2; exit $s; }`

	maxPath    = 4 << 10
	helperTime = time.Minute
)

var errSealed = errors.New("the operator has all output sealed, so files cannot be read or listed")

// A prefix keeps the start of a stream.
type prefix struct {
	data []byte
	room int
	cut  bool
}

func (p *prefix) Write(data []byte) (int, error) {
	n := min(len(data), p.room-len(p.data))
	p.data, p.cut = append(p.data, data[:n]...), p.cut || n < len(data)
	return len(data), nil
}

// script runs one of this package's, and returns up to most bytes of what it prints.
func (b *box) script(ctx context.Context, text string, stdin io.Reader, most int, args ...string) (*prefix, error) {
	stdout, stderr := &prefix{room: most}, &prefix{room: 500}
	result, err := b.exec(ctx, launcher.Command{
		Args: slices.Concat([]string{"sh", "-c", text, "sh"}, args), Stdin: stdin, Stdout: stdout, Stderr: stderr, Timeout: helperTime,
	})
	switch {
	case err != nil:
		return nil, err
	case result.ExitStatus == 127:
		return nil, errors.New("the image lacks sh or the core utilities, which the tools for files need")
	case result.ExitStatus != 0:
		return nil, errors.New(cmp.Or(result.Detail, strings.TrimSpace(string(stderr.data)), "it failed"))
	}
	return stdout, nil
}

// operand returns a path that no program takes for an option.
func operand(name string) (string, error) {
	if err := checkText("path", name, maxPath); err != nil {
		return "", err
	} else if name == "" {
		return "", badArgument("path", "is empty")
	} else if path.IsAbs(name) {
		return name, nil
	}
	return "./" + name, nil
}

type place struct {
	target
	Path string `json:"path" jsonschema:"In the sandbox: absolute, or relative to its working directory."`
}

type writeArguments struct {
	place
	Content  string `json:"content"`
	Encoding string `json:"encoding,omitempty" jsonschema:"text, which is the default, or base64."`
	Append   bool   `json:"append,omitempty" jsonschema:"Add to the end of the file."`
}

type written struct {
	Bytes int `json:"bytes"`
	stamp
}

func (c *call) writeFile(ctx context.Context, b *box, in writeArguments) (*written, error) {
	name, err := operand(in.Path)
	if err != nil {
		return nil, err
	}
	content, mode := []byte(in.Content), "replace"
	if in.Append {
		mode = "append"
	}
	if in.Encoding == "base64" {
		if content, err = base64.StdEncoding.DecodeString(in.Content); err != nil {
			return nil, badArgument("content", "has %v", err)
		}
	} else if in.Encoding != "" && in.Encoding != "text" {
		return nil, badArgument("encoding", "is %s, and the choices are text, base64", quote(in.Encoding))
	}
	if _, err := b.script(ctx, writeScript, bytes.NewReader(content), 0, name, mode, strconv.Itoa(len(content))); err != nil {
		return nil, fmt.Errorf("write %s: %w", quote(in.Path), err)
	}
	if isPictureName(name) {
		b.newPlots(ctx) // the model has seen this one
	}
	return &written{Bytes: len(content)}, nil
}

type readArguments struct {
	place
	Offset int64 `json:"offset,omitempty" jsonschema:"The byte to start at."`
}

type fileContent struct {
	Content    string `json:"content"`
	Encoding   string `json:"encoding" jsonschema:"text, base64, or image for a picture that is attached."`
	Size       int64  `json:"size" jsonschema:"Of the whole file."`
	Truncated  bool   `json:"truncated"`
	NextOffset int64  `json:"next_offset,omitempty" jsonschema:"Where to go on, if truncated."`
	stamp
}

// read returns a part of a file, and the size of the whole.
func (b *box) read(ctx context.Context, name string, offset int64, most int) (part []byte, size int64, err error) {
	out, err := b.script(ctx, readScript, nil, most+32, name, strconv.FormatInt(offset+1, 10), strconv.Itoa(most))
	if err != nil {
		return nil, 0, err
	}
	first, part, _ := bytes.Cut(out.data, []byte("\n"))
	if size, err = strconv.ParseInt(string(first), 10, 64); err != nil || len(part) > most {
		return nil, 0, errors.New("the image's utilities give an answer that cannot be read")
	}
	return part, size, nil
}

func (c *call) readFile(ctx context.Context, b *box, in readArguments) (*fileContent, error) {
	name, err := operand(in.Path)
	switch {
	case err != nil:
		return nil, err
	case b.grant.sealed():
		return nil, errSealed
	case in.Offset < 0 || in.Offset > 1<<50:
		return nil, badArgument("offset", "is %d, which is in no file", in.Offset)
	}
	most, maybePicture := c.MaxText+1, in.Offset == 0 && isPictureName(name)
	if maybePicture {
		most = maxPicture + 1
	}
	part, size, err := b.read(ctx, name, in.Offset, most)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", quote(in.Path), err)
	}
	out := &fileContent{Size: size}
	if picture := asPicture(part); maybePicture && picture != nil {
		c.attached, out.Encoding = append(c.attached, picture), "image"
		return out, nil
	}
	shown := part
	if len(part) > c.MaxText {
		shown = wholeRunes(part[:c.MaxText])
	}
	if out.Content, out.Encoding = string(shown), "text"; !utf8.Valid(shown) || bytes.ContainsFunc(shown, steersTerminal) {
		shown = part[:min(len(part), c.MaxText/4*3)]
		out.Content, out.Encoding = base64.StdEncoding.EncodeToString(shown), "base64"
	}
	if out.Truncated = len(shown) < len(part); out.Truncated {
		out.NextOffset = in.Offset + int64(len(shown))
	}
	return out, nil
}

type listArguments struct {
	target
	Path string `json:"path,omitempty" jsonschema:"A folder of the sandbox. The default is its working directory."`
}

type entry struct {
	Name string `json:"name"`
	Kind string `json:"kind" jsonschema:"file, folder, link or other."`
	Size int64  `json:"size"`
}

type listing struct {
	Entries   []entry `json:"entries"`
	Truncated bool    `json:"truncated"`
	stamp
}

func (c *call) listFiles(ctx context.Context, b *box, in listArguments) (*listing, error) {
	name, err := operand(cmp.Or(in.Path, "."))
	if err != nil {
		return nil, err
	} else if b.grant.sealed() {
		return nil, errSealed
	}
	printed, err := b.script(ctx, listScript, nil, c.MaxText, name)
	if err != nil {
		return nil, fmt.Errorf("list %s: %w", quote(in.Path), err)
	}
	out, room := &listing{Entries: []entry{}, Truncated: printed.cut}, c.MaxText
	for _, fields := range statRecords(printed.data) {
		mode, _ := strconv.ParseUint(fields[0], 16, 32)
		e := entry{Name: plain(strings.TrimPrefix(fields[2], "./")), Kind: cmp.Or(map[uint64]string{8: "file", 4: "folder", 10: "link"}[mode>>12], "other")}
		e.Size, _ = strconv.ParseInt(fields[1], 10, 64)
		if room -= len(encode(e)) + 1; room < 0 {
			out.Truncated = true
			break
		}
		out.Entries = append(out.Entries, e)
	}
	return out, nil
}

// statRecords returns the whole ones, each of two words and a path.
func statRecords(printed []byte) (records [][]string) {
	all := strings.Split(string(printed), "//\n")
	for _, record := range all[:len(all)-1] {
		if fields := strings.SplitN(record, " ", 3); len(fields) == 3 {
			records = append(records, fields)
		}
	}
	return records
}
