package seal

import (
	"archive/tar"
	"bufio"
	"fmt"
	"io"
	"os"

	"filippo.io/age"

	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/guest/wire"
)

const (
	// bufferSize is a few of age's chunks, and stays in a processor's cache.
	bufferSize = 256 << 10
	pageSize   = 4096
	// maxRecipients keeps a header within manifest.MaxSealedHeader.
	maxRecipients = 100
)

// A Sealer seals to one key.
type Sealer struct {
	Key Key
	// Also are further recipients, who can open the file without the broker and its policy.
	Also []age.Recipient
	// Warn, if set, hears of each socket, pipe or device in a folder, which is left out.
	Warn func(message string)
}

// Stream seals all that r holds as one file.
func (s Sealer) Stream(w io.Writer, r io.Reader) error {
	return s.write(w, Label{Key: s.Key.KeyID}, func(plain io.Writer) error {
		// Hidden from io.CopyBuffer, a file's WriteTo would use a small buffer of its own.
		_, err := io.CopyBuffer(plain, struct{ io.Reader }{r}, make([]byte, bufferSize))
		return err
	})
}

// Path seals a file or a folder. It follows no link but path itself, and refuses
// a folder that [Vet] does.
func (s Sealer) Path(w io.Writer, path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	if info, err := f.Stat(); err != nil {
		return err
	} else if !info.IsDir() {
		return s.Stream(w, f)
	}
	room, err := s.measure(path)
	if err != nil {
		return err
	}
	label := Label{Key: s.Key.KeyID, Folder: true, folderMiB: (room + mib - 1) / mib}
	return s.write(w, label, func(plain io.Writer) error { return writeTar(plain, path) })
}

// write leaves out the last chunk after an error, so that a part never opens as a whole.
func (s Sealer) write(w io.Writer, label Label, fill func(io.Writer) error) error {
	if len(s.Also) > maxRecipients {
		return fmt.Errorf("a sealed file has up to %d further recipients", maxRecipients)
	}
	out := bufio.NewWriterSize(w, bufferSize)
	plain, err := age.Encrypt(out, append([]age.Recipient{s.Key.Recipient, labeller(label)}, s.Also...)...)
	if err != nil {
		return err
	}
	if err := fill(plain); err != nil {
		return err
	}
	if err := plain.Close(); err != nil {
		return err
	}
	return out.Flush()
}

// measure returns the room that a folder takes in a tmpfs, whose size also bounds its entries.
func (s Sealer) measure(dir string) (int64, error) {
	var pages, entries int64
	walk := func(visit wire.Visitor) error { return wire.Walk(dir, visit) }
	err := Vet(dir, walk, s.Warn, func(e wire.Entry) {
		pages += (e.Size + int64(len(e.Target)) + pageSize - 1) / pageSize
		entries++
	})
	return max(pages, entries) * pageSize, err
}

// writeTar writes what wire.ReadTar reads.
func writeTar(w io.Writer, dir string) error {
	archive, buf := tar.NewWriter(w), make([]byte, bufferSize)
	err := wire.Walk(dir, func(e wire.Entry, content io.Reader) error {
		if e.Path == "." || e.Kind == wire.Skipped {
			return nil
		}
		if err := archive.WriteHeader(wire.TarHeader(e)); err != nil || content == nil {
			return err
		}
		_, err := io.CopyBuffer(archive, content, buf)
		return err
	})
	if err != nil {
		return err
	}
	return archive.Close()
}

// ToFile writes a new file that only its owner may read. It has its name only once
// it is whole and on the disk, so that the source may then be deleted.
func ToFile(path string, write func(io.Writer) error) error {
	if err := checkAbsent(path); err != nil {
		return err
	}
	return atomicfile.WriteNew(path, write)
}

func checkAbsent(path string) error {
	if _, err := os.Lstat(path); err == nil {
		return fmt.Errorf("%s: %w", path, os.ErrExist)
	}
	return nil
}
