package seal

import (
	"archive/tar"
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"

	"filippo.io/age"
	"filippo.io/age/armor"

	"github.com/cloister/cloister/attest/shared/smallfile"
)

// A File is an age file that has not been opened.
type File struct {
	// Header is nil if the file has no label, as a run's sealed output has not.
	Header *Header
	r      io.Reader
}

// Read reads the start of an age file, binary or armoured.
func Read(r io.Reader) (*File, error) {
	in := bufio.NewReaderSize(r, bufferSize)
	if start, _ := in.Peek(len(armor.Header)); string(start) == armor.Header {
		in = bufio.NewReaderSize(armor.NewReader(in), bufferSize)
	}
	h, err := peekHeader(in)
	if errors.Is(err, ErrNotSealed) {
		if start, _ := in.Peek(len(ageIntro)); len(start) == 0 {
			return nil, errors.New("it is empty")
		} else if string(start) != ageIntro {
			return nil, errors.New("it is not an age file, or was changed as if it were text")
		}
	} else if err != nil {
		return nil, err
	}
	return &File{h, in}, nil
}

// Plain is what a File holds. What has been read is authentic, but only io.EOF
// shows that it is whole.
type Plain struct {
	io.Reader
	// Folder says that it is a tar: a sealed folder, or a run's output.
	Folder bool
}

// Open opens f with the first of keys that fits.
func (f *File) Open(keys ...age.Identity) (*Plain, error) {
	r, err := age.Decrypt(f.r, keys...)
	if _, ok := errors.AsType[*age.NoIdentityMatchError](err); ok {
		return nil, errors.New("it is not sealed to that identity")
	} else if err != nil {
		return nil, fmt.Errorf("it is damaged: %w", err)
	}
	r = explained{r}
	if f.Header != nil {
		return &Plain{r, f.Header.Folder}, nil
	}
	in := bufio.NewReader(r)
	start, _ := in.Peek(in.Size()) // age gives any error again
	first, err := tar.NewReader(bytes.NewReader(start)).Next()
	return &Plain{in, err == nil && first.PAXRecords["comment"] == "cloister output v1"}, nil
}

type explained struct{ io.Reader }

func (e explained) Read(p []byte) (int, error) {
	n, err := e.Reader.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		err = fmt.Errorf("it is damaged or cut short: %w", err)
	}
	return n, err
}

// ReadIdentities reads a file that age-keygen wrote, however an editor saved it.
func ReadIdentities(path string) ([]age.Identity, error) {
	data, err := smallfile.Read(path, mib)
	if err != nil {
		return nil, err
	}
	identities, err := ParseIdentities(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return identities, nil
}

// ParseIdentities is ReadIdentities for a file's content. No error quotes it.
func ParseIdentities(data []byte) ([]age.Identity, error) {
	lines := strings.FieldsFunc(string(smallfile.Text(data)), func(r rune) bool { return r == '\n' || r == '\r' })
	for i, line := range lines {
		lines[i] = strings.TrimSpace(line)
	}
	identities, err := age.ParseIdentities(strings.NewReader(strings.Join(lines, "\n")))
	if err != nil {
		return nil, errors.New(`want the "AGE-SECRET-KEY-" line of an identity file, as age-keygen writes it`)
	}
	return identities, nil
}

// ReadKey reads a public sealing key from a file, however an editor saved it.
func ReadKey(path string) (Key, error) {
	data, err := smallfile.Read(path, 4096)
	if err != nil {
		return Key{}, err
	}
	key, err := ParseKey(string(smallfile.Text(data)))
	if err != nil {
		return Key{}, fmt.Errorf("%s: %w", path, err)
	}
	return key, nil
}
