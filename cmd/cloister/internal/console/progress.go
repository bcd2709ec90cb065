// Package console connects a run to the user's terminal and signals.
package console

import (
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/term"
)

// A Progress keeps one line of stderr up to date, if stderr is a terminal.
type Progress struct {
	live bool

	mu    sync.Mutex // guards the rest
	what  string     // what the line shows; empty if there is no line
	drawn time.Time
}

// NewProgress draws nothing until its first Update.
func NewProgress() *Progress {
	return &Progress{live: term.IsTerminal(int(os.Stderr.Fd())) && os.Getenv("TERM") != "dumb"}
}

// Live reports whether p draws anything.
func (p *Progress) Live() bool { return p.live }

// Update shows what is being done. what must be printable, and a total of 0 is unknown.
func (p *Progress) Update(what string, done, total int64) {
	if !p.live {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if what == p.what && time.Since(p.drawn) < 100*time.Millisecond {
		return
	}
	p.what, p.drawn = what, time.Now()
	line := "cloister: " + what
	if total > 0 {
		line += fmt.Sprintf(" %d%%", min(100, done*100/total))
	} else if done >= 1<<20 {
		line += fmt.Sprintf(" %dM", done>>20)
	}
	// A line that wrapped could not be erased.
	if width, _, err := term.GetSize(int(os.Stderr.Fd())); err == nil && width > 1 {
		line = fmt.Sprintf("%.*s", width-1, line)
	}
	_, _ = fmt.Fprint(os.Stderr, "\r\x1b[K"+line)
}

// Clear erases the line.
func (p *Progress) Clear() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.what != "" {
		p.what = ""
		_, _ = fmt.Fprint(os.Stderr, "\r\x1b[K")
	}
}
