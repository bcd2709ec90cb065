package seal

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// An UnfitError names entries of a folder that would not be, in a guest, what they are here.
type UnfitError struct {
	// Faults has a sentence for each entry, and Cure says what to do about them.
	Faults []string
	Cure   string
}

func (e *UnfitError) Error() string {
	const most = 5
	text := strings.Join(e.Faults[:min(len(e.Faults), most)], ", ")
	if len(e.Faults) > most {
		text += fmt.Sprintf(", and so for %d more", len(e.Faults)-most)
	}
	return text + ": " + e.Cure
}

// Vet shows visit the entries that walk finds in dir, and returns an *UnfitError for links
// that lead outside, for sealed files, and for paths that are too long. warn hears of
// each socket, pipe and device, which have no content to lose.
func Vet(dir string, walk func(wire.Visitor) error, warn func(string), visit func(wire.Entry)) error {
	var links wire.Links
	var leaving, sealed, tooLong []string
	name := func(e wire.Entry) string { return fmt.Sprintf("%.200q", filepath.Join(dir, e.Path)) }
	start := bufio.NewReader(nil)
	err := walk(func(e wire.Entry, content io.Reader) error {
		links.Add(e)
		visit(e)
		switch {
		case e.Kind == wire.Skipped && e.Target == wire.TooLong:
			tooLong = append(tooLong, name(e)+" has a path that is too long or too deep")
		case e.Kind == wire.Skipped && warn != nil:
			warn(name(e) + " is left out: " + e.Target)
		case e.IsFile() && e.Path != ".":
			start.Reset(content)
			if intro, _ := start.Peek(len(ageIntro)); string(intro) != ageIntro {
				break
			}
			if _, err := peekHeader(bufio.NewReaderSize(start, manifest.MaxSealedHeader)); !errors.Is(err, ErrNotSealed) {
				sealed = append(sealed, name(e)+" is sealed")
			}
		}
		return nil
	})
	for _, e := range links.Leaving() {
		leaving = append(leaving, fmt.Sprintf("%s is a link to %.200q", name(e), e.Target))
	}
	switch {
	case err != nil:
		return err
	case leaving != nil:
		return &UnfitError{leaving, `a link must be relative and stay inside its folder, so put a copy in its place, as "cp -rL" does`}
	case sealed != nil:
		return &UnfitError{sealed, "inside a folder a sealed file would stay ciphertext, so give it to a job with an --in of its own"}
	case tooLong != nil:
		return &UnfitError{tooLong, "shorten the path"}
	}
	return nil
}
