//go:build linux && amd64

package guest

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/attest/activity"
	"github.com/cloister/cloister/guest/wire"
)

// This file decides what the owner may not learn of a workload that has another party's data.

func (s *session) sealed() bool { return len(s.manifest.Recipients) > 0 }

// approved reports whether a broker gave its secrets for this command alone. Its
// streams are then kept in the guest until it has succeeded.
func (s *session) approved() bool { return s.released.pinned && !s.manifest.Interactive }

// hidesOutcome reports whether even success must be sealed: an owner who varies an input
// would learn one bit about the secrets from each run.
func (s *session) hidesOutcome() bool { return s.sealed() && s.released.varied }

// told returns what the owner may learn of exit.
func (s *session) told(exit wire.Exit) wire.Exit {
	switch {
	case s.hidesOutcome():
		return wire.Exit{Outcome: wire.OutcomeWithheld}
	case s.sealed():
		return exit.Coarse()
	}
	return exit
}

// withhold drops all output of an approved job that did not run its course. Its owner or
// host can bring that about, and would get a traceback, or what it had yet to redact.
func (s *session) withhold(exit wire.Exit) (wire.Exit, error) {
	succeeded := exit.Outcome == wire.Exited && exit.Code == 0 && s.books.signals.Load() == 0
	if !s.approved() || succeeded {
		return exit, nil
	}
	exit.Withheld, exit.LeftOut = true, false
	s.stdout.drop()
	s.stderr.drop()
	// This is quicker than removing the files, and cannot fail for their depth.
	return exit, unix.Mount("tmpfs", outDir, "tmpfs", unix.MS_RDONLY, "")
}

// countOnly replaces denials, which quote the workload, by their number.
func countOnly(denials []activity.Denial) []activity.Denial {
	if len(denials) == 0 {
		return nil
	}
	all := activity.Denial{Tried: "do what is not allowed", Rule: "the details are withheld with the output"}
	for _, d := range denials {
		all.Count += d.Count
	}
	return []activity.Denial{all}
}

// discreet keeps an error from quoting a workload whose output the owner may not see.
func (s *session) discreet(err error) error {
	if err != nil && (s.sealed() || s.approved()) {
		return errors.New("the guest failed, and cannot say why since the output is sealed or withheld")
	}
	return err
}
