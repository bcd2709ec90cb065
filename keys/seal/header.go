package seal

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"filippo.io/age"

	"github.com/cloister/cloister/attest/manifest"
)

const (
	ageIntro    = "age-encryption.org/v1\n"
	labelFamily = "cloister/"
	labelType   = labelFamily + "v1"

	mib = 1 << 20
	// maxFolderMiB keeps sums of sizes from overflowing.
	maxFolderMiB = 1 << 30
)

// ErrNotSealed means that a file is not an age file with a Label.
var ErrNotSealed = errors.New(`it was not written by "cloister seal"`)

// A Label says what a sealed file is. Anyone can read it, and the header's MAC
// keeps all who cannot open the file from changing it.
type Label struct {
	Key KeyID
	// Folder says that the plaintext is a tar.
	Folder bool
	// folderMiB is the room that a folder takes on a guest's disk.
	folderMiB int64
}

// labeller is an age recipient that wraps nothing. age ignores its stanza.
type labeller Label

func (l labeller) Wrap([]byte) ([]*age.Stanza, error) {
	args := append(l.Key.words(), "file")
	if l.Folder {
		args = append(l.Key.words(), "folder", strconv.FormatInt(l.folderMiB, 10))
	}
	return []*age.Stanza{{Type: labelType, Args: args}}, nil
}

func parseLabel(words []string) (l Label, err error) {
	if words[0] != labelType {
		return l, fmt.Errorf("it is sealed as %.40q, and this program reads %s", words[0], labelType)
	}
	ok := len(words) == 5 && words[4] == "file"
	if l.Folder = len(words) == 6 && words[4] == "folder"; l.Folder {
		l.folderMiB, err = strconv.ParseInt(words[5], 10, 64)
		ok = err == nil && l.folderMiB >= 0 && l.folderMiB <= maxFolderMiB
	}
	if ok {
		l.Key, ok = parseKeyID(words[1:])
	}
	if !ok {
		return l, errors.New("its header is damaged")
	}
	return l, nil
}

// A Header is the start of a sealed file. Only FileKey shows that it is authentic.
type Header struct {
	Label
	Text string
}

// ParseHeader reads the header at the start of data.
func ParseHeader(data []byte) (*Header, error) {
	data = data[:min(len(data), manifest.MaxSealedHeader)]
	start, _, _ := bytes.Cut(data, []byte("\n---"))
	if !bytes.HasPrefix(data, []byte(ageIntro)) || !bytes.Contains(start, []byte("\n-> "+labelFamily)) {
		return nil, ErrNotSealed
	}
	text, err := age.ExtractHeader(bytes.NewReader(data))
	if err != nil {
		return nil, errors.New("its header is damaged or cut short")
	}
	h := &Header{Text: string(text)}
	for line := range strings.Lines(h.Text) {
		if !strings.HasPrefix(line, "-> "+labelFamily) {
			continue
		} else if h.Label != (Label{}) {
			return nil, errors.New("its header has two labels")
		}
		if h.Label, err = parseLabel(strings.Fields(line)[1:]); err != nil {
			return nil, err
		}
	}
	return h, nil
}

func peekHeader(r *bufio.Reader) (*Header, error) {
	data, err := r.Peek(manifest.MaxSealedHeader)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	return ParseHeader(data)
}

// Inspect reads the header of the file at path. A folder or a pipe is ErrNotSealed.
func Inspect(path string) (*Header, error) {
	if info, err := os.Stat(path); err != nil {
		return nil, err
	} else if !info.Mode().IsRegular() {
		return nil, ErrNotSealed
	}
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	return peekHeader(bufio.NewReaderSize(f, manifest.MaxSealedHeader))
}

// FileKey authenticates h, and returns the key of that one file.
func (h *Header) FileKey(key age.Identity) ([]byte, error) {
	return age.DecryptHeader([]byte(h.Text), key)
}

// PlainSize returns the room on a guest's disk for what a sealed file of that size holds.
func (h *Header) PlainSize(sealed int64) int64 {
	if h.Folder {
		return h.folderMiB * mib
	}
	const nonce, chunk, tag = 16, 64 << 10, 16
	payload := sealed - int64(len(h.Text)) - nonce
	return max(0, payload-(payload+chunk+tag-1)/(chunk+tag)*tag)
}
