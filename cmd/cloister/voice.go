package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"unicode"

	"github.com/cloister/cloister/cmd/cloister/internal/console"
	"github.com/cloister/cloister/cmd/cloister/internal/show"
)

// workload is where a guest's output goes, unless the user gave it a terminal.
var workload = console.NewStreams()

// say writes one of Cloister's own messages. They go to stderr, because stdout
// belongs to the workload or to a command's result.
func say(message string) {
	progress.Clear()
	_, _ = fmt.Fprintln(os.Stderr, "cloister: "+printable(message))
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

// printable spells out every character but newline that could steer a terminal.
// Messages quote evidence, images and guests, and all of those are hostile.
func printable(s string) string {
	var b strings.Builder
	for _, r := range s {
		if r == '\n' || unicode.IsGraphic(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return b.String()
}

// writeJSON writes the indented form that every --json flag gives.
func writeJSON[T any](w io.Writer, value T) error { return show.JSON(w, value) }
