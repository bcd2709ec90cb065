package audit

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// A step is what the checks read of a receipt.Step.
type step struct {
	kind string
	// shown is false if the detail is withheld.
	shown bool

	Path       string       `json:"path"`
	Entrypoint bool         `json:"entrypoint"`
	Outcome    wire.Outcome `json:"outcome"`
	Code       uint8        `json:"code"`
	Stdin      string       `json:"stdin"`
	Stdout     string       `json:"stdout"`
	Tree       string       `json:"tree"`
	Incomplete bool         `json:"incomplete"`
}

func (a *audit) readSteps() {
	// A hostile receipt can repeat the commitment to one large value.
	read := make(map[manifest.Commitment]step)
	for _, later := range a.receipt.Later {
		s, done := read[later.Detail]
		if !done {
			s.shown = json.Unmarshal(a.openings[later.Detail].Value, &s) == nil
			read[later.Detail] = s
		}
		s.kind = later.Kind
		a.steps = append(a.steps, s)
	}
}

func (a *audit) stepsOf(kinds ...string) []step {
	return slices.DeleteFunc(slices.Clone(a.steps), func(s step) bool { return !slices.Contains(kinds, s.kind) })
}

func (a *audit) commands() []step { return a.stepsOf("exec", "main") }

func allShown(steps []step) bool {
	return !slices.ContainsFunc(steps, func(s step) bool { return !s.shown })
}

// pooledInputs returns the copies that brought a pooled run its inputs: all of its
// steps but the last, which is its one command. The agent starts such a command only
// once every copy has ended. ok is false for any other run.
func (a *audit) pooledInputs() (puts []step, ok bool) {
	puts = a.stepsOf("put")
	if len(a.manifest.Inputs) > 0 || len(a.steps) != len(puts)+1 {
		return nil, false
	}
	exit, _ := a.exit()
	if last := a.steps[len(puts)]; last.kind != "exec" || last.shown && !last.Entrypoint || exit.Outcome == wire.Finished {
		return nil, false
	}
	return puts, true
}

// overlap reports whether one of two clean paths is the other, or lies below it.
func overlap(a, b string) bool {
	a, b = strings.TrimSuffix(a, "/")+"/", strings.TrimSuffix(b, "/")+"/"
	return strings.HasPrefix(a, b) || strings.HasPrefix(b, a)
}

// stdin returns the digest of each stdin that was not empty. shown is false if there may be more.
func (a *audit) stdin() (digests []string, shown bool) {
	steps := a.stepsOf("stdin", "exec")
	for _, s := range steps {
		if s.Stdin != "" && s.Stdin != noStdin {
			digests = append(digests, s.Stdin)
		}
	}
	return digests, allShown(steps) && !a.stdinUnrecorded()
}

var noStdin = fmt.Sprintf("sha256:%x", sha256.Sum256(nil))

// stdinUnrecorded is true of an interactive run by an agent that kept no digest of it.
func (a *audit) stdinUnrecorded() bool {
	exit, _ := a.exit()
	return a.manifest.Interactive && len(a.steps) == 0 && exit.Outcome != wire.Finished
}

// judgeStdin holds what the workload was given to Stdin. With Inputs alone, that is nothing.
func (a *audit) judgeStdin() (err error) {
	const name = "stdin"
	if a.Stdin == "" && (len(a.Inputs) == 0 || !a.manifest.Interactive) {
		return nil
	}
	var faults []string
	switch digests, shown := a.stdin(); {
	case len(digests) > 1:
		faults = []string{fmt.Sprintf("%d commands read stdin", len(digests))}
	case len(digests) == 1 && a.Stdin == "":
		faults = []string{"the workload was also sent " + digests[0]}
	case a.stdinUnrecorded():
		a.verdict.Add(attest.Check{
			Name: name, Undecided: true, Expected: "the digest of stdin", Actual: "not recorded",
			Hint: "an earlier agent made this receipt; it can be judged without --in and --stdin",
		}, "the run was interactive, and nothing shows what it was sent")
		return nil
	case !shown:
		a.withheld(name, "the digest of stdin", a.whereOpened())
		return nil
	case a.Stdin != "":
		faults, err = compareFile(a.Stdin, append(digests, noStdin)[0])
	}
	expected := "nothing"
	if a.Stdin != "" {
		expected = "the file given"
	}
	a.check(name, expected, expected, faults, "the run was sent other data on stdin", "name what it was sent with --stdin FILE")
	return err
}

// judgeLater refuses what came after the manifest and could stand in for an input. For an
// auditor who gives Inputs, that is any file. A policy that allows an interactive job has
// allowed further files, but not in place of those that it lists.
func (a *audit) judgeLater() {
	const name = "later"
	given := len(a.Inputs) > 0
	if !a.manifest.Interactive || !given && (len(a.manifest.Inputs) == 0 || !a.Policy.ListsInputs()) {
		return
	}
	var faults []string
	puts := a.stepsOf("put")
	exit, exact := a.exit()
	// One command alone cannot have been misled by its own changes. A copy may have
	// reached an input through a link, which its path does not show.
	several := len(a.manifest.Inputs) > 0 && len(a.commands())+len(puts) > 1
	shown := allShown(puts) && (exact || !several)
	for i, in := range a.manifest.Inputs {
		input, named := a.inputName(in)
		if shown = shown && named; !named {
			continue
		}
		if !given && slices.ContainsFunc(puts, func(s step) bool { return s.shown && overlap(s.Path, sandboxDir+input) }) {
			faults = append(faults, fmt.Sprintf("a later copy changed %.200q", input))
		} else if several && slices.Contains(exit.ChangedInputs, i) {
			faults = append(faults, fmt.Sprintf("%.200q was changed in the sandbox, perhaps before a command read it", input))
		}
	}
	if _, pooled := a.pooledInputs(); given && !pooled {
		for _, s := range puts {
			if s.shown {
				faults = append(faults, fmt.Sprintf("%.200q was copied in", s.Path))
			} else {
				faults = append(faults, "a file was copied in")
			}
		}
	}
	if given && len(a.stepsOf("forward")) > 0 {
		faults = append(faults, "the owner connected to a port of the workload")
	}
	if given && a.manifest.Restores() {
		faults = append(faults, "the sandbox started with the files of a checkpoint")
	}
	if len(faults) == 0 && !shown {
		a.withheld(name, "what was done in the sandbox", a.whereOpened())
		return
	}
	a.check(name, "nothing in place of an input", "nothing took an input's place", faults,
		"something that came later may stand in for an input", "give a job its data with --in, and PATH:ro where a sandbox's commands must not change it")
}
