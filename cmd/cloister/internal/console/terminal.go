package console

import (
	"os"
	"sync"

	"golang.org/x/term"

	"github.com/cloister/cloister/launcher"
)

// Terminal follows the size of the user's terminal, or gives 80 by 24 without one.
func Terminal() *launcher.Terminal {
	changes, sizes := make(chan os.Signal, 1), make(chan launcher.TerminalSize)
	notifyResize(changes)
	go func() {
		for range changes {
			sizes <- terminalSize()
		}
	}()
	return &launcher.Terminal{Size: terminalSize(), Resized: sizes}
}

func terminalSize() launcher.TerminalSize {
	for _, f := range []*os.File{os.Stdout, os.Stdin, os.Stderr} {
		if columns, rows, err := term.GetSize(int(f.Fd())); err == nil && columns > 0 && rows > 0 {
			return launcher.TerminalSize{Rows: uint16(rows), Columns: uint16(columns)}
		}
	}
	return launcher.TerminalSize{Rows: 24, Columns: 80}
}

// A Keyboard switches stdin, if that is a terminal, to raw mode and back.
type Keyboard struct {
	mu    sync.Mutex // guards saved
	saved *term.State
}

// Raw sends every key on to the workload, Ctrl-C included.
func (k *Keyboard) Raw() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.saved, _ = term.MakeRaw(int(os.Stdin.Fd()))
}

// Restore undoes Raw, if that did anything.
func (k *Keyboard) Restore() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.saved != nil {
		_ = term.Restore(int(os.Stdin.Fd()), k.saved)
		k.saved = nil
	}
}
