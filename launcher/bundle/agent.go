package bundle

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/cloister/cloister/launcher/bundle/internal/debian"
)

const (
	maxAgentSize = 256 << 20
	// settleTime is the coarsest tick of the clocks that file systems keep.
	settleTime = 2 * time.Second
	agentCure  = `build it with "make build", or with CGO_ENABLED=0 GOOS=linux GOARCH=amd64 go build ./cmd/cloister-guest`
)

type agent struct {
	debian.Blob
	data  []byte
	stamp string
}

// agentStamp identifies the file at path without reading it. It is empty if the
// file is so new that another write could leave its times unchanged.
func agentStamp(path string) (string, error) {
	info, err := os.Stat(path)
	if err != nil {
		return "", fmt.Errorf("guest agent: %w: %s", err, agentCure)
	}
	if !info.Mode().IsRegular() || info.Size() > maxAgentSize {
		return "", fmt.Errorf("guest agent %s: not a file of at most %d MiB: %s", path, maxAgentSize>>20, agentCure)
	}
	inode, changed := fileIdentity(info)
	if time.Since(changed) < settleTime {
		return "", nil
	}
	return shortHash(fmt.Appendf(nil, "%q %d %d %d %d", path, inode, info.Size(), info.ModTime().UnixNano(), changed.UnixNano())), nil
}

func readAgent(path string) (*agent, error) {
	// Stamp first: if the file changes meanwhile, this stamp never recurs.
	stamp, err := agentStamp(path)
	if err != nil {
		return nil, err
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("guest agent: %w", err)
	}
	if err := checkStatic(data); err != nil {
		return nil, fmt.Errorf("guest agent %s: %w: %s", path, err, agentCure)
	}
	return &agent{Blob: debian.Sum(data), data: data, stamp: stamp}, nil
}

// checkStatic refuses what the kernel could not start as /init. Such a guest
// would die without a word.
func checkStatic(data []byte) error {
	f, err := elf.NewFile(bytes.NewReader(data))
	if err != nil {
		return errors.New("not a whole ELF program")
	}
	if f.Machine != elf.EM_X86_64 || f.Class != elf.ELFCLASS64 || f.OSABI != elf.ELFOSABI_NONE && f.OSABI != elf.ELFOSABI_LINUX {
		return fmt.Errorf("built for %v and %v, not linux/amd64", f.OSABI, f.Machine)
	}
	if f.Type != elf.ET_EXEC && f.Type != elf.ET_DYN || f.Entry == 0 {
		return errors.New("a library or object file, not a program")
	}
	for _, p := range f.Progs {
		if p.Type == elf.PT_INTERP {
			return errors.New("dynamically linked, and the initrd has no libraries")
		}
		if p.Off+p.Filesz > uint64(len(data)) {
			return errors.New("not a whole ELF program")
		}
	}
	return nil
}
