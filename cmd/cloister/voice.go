package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/cmd/cloister/internal/console"
)

// workload is where a guest's output goes, unless the user gave it a terminal.
var workload = console.NewStreams()

// say writes one of Cloister's own messages. They go to stderr, because stdout
// belongs to the workload or to a command's result.
func say(message string) {
	progress.Clear()
	_, _ = fmt.Fprintln(os.Stderr, "cloister: "+printable.Lines(message))
}

// explain says what went wrong and, where known, what to do about it.
func explain(err error) {
	message := strings.ReplaceAll(err.Error(), "\n", "\n  ")
	if h, ok := errors.AsType[*hintedError](err); ok {
		message += "\nhint: " + h.hint
	}
	say(message)
}

type hintedError struct {
	error
	hint string
}

func (h *hintedError) Unwrap() error { return h.error }

// withHint attaches advice that is shown on a line of its own.
func withHint(err error, hint string) error { return &hintedError{err, hint} }
