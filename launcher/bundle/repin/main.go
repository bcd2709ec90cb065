// Command repin writes the versions and hashes of Debian's current packages to a file.
// "make pins" runs it.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/cloister/cloister/launcher/bundle"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		_, _ = fmt.Fprintln(os.Stderr, "repin:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) != 1 {
		return errors.New("usage: repin FILE")
	}
	pins, err := bundle.CurrentPins(context.Background())
	if err != nil {
		return err
	}
	return os.WriteFile(args[0], pins, 0o644)
}
