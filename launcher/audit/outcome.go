package audit

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/guest/wire"
)

// Ending says how a workload ended, as the rest of a sentence that starts with "the workload".
func Ending(e wire.Exit) string {
	switch e.Outcome {
	case wire.Exited:
		return fmt.Sprint("exited with status ", e.Code)
	case wire.Signaled:
		return fmt.Sprint("ended by signal ", e.Code)
	case wire.OutcomeSealed:
		if e.Code == 0 {
			return "succeeded; the rest is sealed"
		}
		return "failed; the rest is sealed"
	case wire.OutcomeWithheld:
		return "ended in a way that is sealed"
	case wire.Finished:
		return "was a sandbox, whose commands each have their own outcome"
	case wire.TimedOut:
		return "timed out"
	case wire.Expired:
		return "was ended by its ttl"
	case "":
		return "did not run to an end"
	}
	return fmt.Sprintf("ended with %.40s", strings.ReplaceAll(string(e.Outcome), "_", " "))
}

// exit is exact if it was disclosed, and otherwise what any reader sees.
func (a *audit) exit() (e wire.Exit, exact bool) {
	c := a.receipt.Command
	if json.Unmarshal(a.openings[c.Log].Value, &e) == nil {
		return e, true
	}
	return wire.Exit{Outcome: wire.Outcome(c.Outcome), Code: c.Code, LeftOut: c.LeftOut, CPUMicros: c.CPUMicros, PeakMemory: c.PeakMemory, Activity: c.Activity}, false
}

func succeeded(e wire.Exit) bool {
	return e.Code == 0 && (e.Outcome == wire.Exited || e.Outcome == wire.OutcomeSealed)
}

func endedBadly(e wire.Exit) (faults []string) {
	if !succeeded(e) && e.Outcome != wire.Finished {
		faults = append(faults, "the workload "+Ending(e))
	}
	if e.Withheld {
		faults = append(faults, "the guest withheld its output")
	}
	return faults
}

// failures lists why the result is not that of a job which ran its course. shown is
// false if there may be more, which only an opening would tell.
func (a *audit) failures() (faults []string, shown bool) {
	exit, _ := a.exit()
	if shown = exit.Outcome != wire.OutcomeWithheld; shown {
		faults = endedBadly(exit)
	}
	// A pooled run's one command has given the run its outcome.
	if commands := a.commands(); exit.Outcome == wire.Finished || len(commands) > 1 {
		for i, c := range commands {
			if e := (wire.Exit{Outcome: c.Outcome, Code: c.Code}); !c.shown {
				shown = false
			} else if !succeeded(e) {
				faults = append(faults, fmt.Sprintf("command %d of the sandbox %s", i+1, Ending(e)))
			}
		}
	}
	// A workload may catch a signal, stop half way and exit 0.
	if n := a.receipt.Command.Signals; n > 0 {
		faults = append(faults, fmt.Sprintf("the owner signalled the workload (%d), which may have cut its work short", n))
	}
	if exit.LeftOut && len(a.leftOut) == 0 {
		faults = append(faults, "the guest left out entries of /out that it could not carry")
	}
	return append(faults, a.leftOut...), shown
}

// judgeOutcome comes after judgeOutput, which may find that something was left out.
func (a *audit) judgeOutcome() {
	const name, expected = "outcome", "success, with all of the output"
	faults, shown := a.failures()
	switch {
	case a.AnyOutcome && len(faults) > 0:
		a.note("any outcome was allowed, and this is no success: " + few(faults))
	case a.AnyOutcome:
	case len(faults) > 0 || shown:
		a.check(name, expected, "success", faults, "the job did not succeed", "to accept the receipt of a job however it ended, give --any-outcome")
	default:
		a.verdict.Add(attest.Check{
			Name: name, Undecided: true, Expected: expected, Actual: "withheld",
			Hint: a.whereOpened() + "; or give --any-outcome",
		}, "nothing shows that the job succeeded")
	}
}
