package launcher

import (
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"slices"
	"strings"
	"syscall"
	"time"
	"unicode/utf8"

	"github.com/cloister/cloister/guest/wire"
)

// A Command is run in a Sandbox. Its fields mean what a Job's do.
type Command struct {
	// Args is the program and its arguments. The image's Entrypoint plays no part.
	Args []string
	// Env is added to the sandbox's, and WorkDir is relative to the sandbox's.
	Env     map[string]string
	WorkDir string
	// Timeout defaults to that of the sandbox's job, which it cannot exceed.
	Timeout time.Duration

	Stdin          io.Reader
	Stdout, Stderr io.Writer
	Terminal       *Terminal
	Signals        <-chan syscall.Signal
	Started        func(Result)
	Ended          func()

	entrypoint bool // as a run's command has
}

// Exec runs a command, and returns when its first process has ended. What that
// left in the background goes on. Cancelling ctx kills all that the command started.
//
// As with Run, a command that fails is a Result, and the Result is never nil.
func (s *Sandbox) Exec(ctx context.Context, c Command) (*Result, error) {
	r := new(s.result)
	r.Phases, r.Usage = Phases{}, Usage{}
	err := s.exec(ctx, c, r)
	r.finish(err)
	return r, err
}

func (s *Sandbox) exec(ctx context.Context, c Command, r *Result) error {
	exec, err := c.request()
	if err != nil {
		return err
	}
	if most := s.vg.manifest.Limits.TimeoutMS; most > 0 {
		exec.TimeoutMS = min(cmp.Or(exec.TimeoutMS, most), most)
	}
	job := Job{
		Stdin: c.Stdin, Stdout: c.Stdout, Stderr: c.Stderr, Terminal: c.Terminal, Signals: c.Signals, Started: c.Started, Ended: c.Ended,
		Limits: Limits{Timeout: time.Duration(exec.TimeoutMS) * time.Millisecond},
	}
	r.begin(&r.Phases.Execute)
	return s.ask(ctx, job, wire.Request{Exec: exec}, func(call *verifiedGuest) error {
		exit, err := call.attend(ctx, r)
		if err != nil {
			return err
		}
		limits := call.manifest.Limits
		limits.TimeoutMS = exec.TimeoutMS
		if err := r.recordExit(exit, limits); err != nil {
			return err
		}
		return r.shortfall(call.undelivered)
	})
}

func (c Command) request() (*wire.Exec, error) {
	notText := func(s string) bool { return !utf8.ValidString(s) || strings.Contains(s, "\x00") }
	switch {
	case len(c.Args) == 0:
		return nil, errors.New("no command was given")
	case slices.ContainsFunc(c.Args, notText) || notText(c.WorkDir):
		return nil, errors.New("a command and its working directory must be UTF-8 text with no NUL byte")
	case c.Timeout < 0:
		return nil, errors.New("--timeout must not be negative")
	}
	if err := checkArguments(c.Args); err != nil {
		return nil, err
	}
	exec := &wire.Exec{
		Args: c.Args, Entrypoint: c.entrypoint, Dir: c.WorkDir, Stdin: c.Stdin != nil || c.Terminal != nil,
		TimeoutMS: (c.Timeout + time.Millisecond - 1).Milliseconds(),
	}
	if c.Terminal != nil {
		exec.Terminal, exec.Size = true, wire.Resize(c.Terminal.Size)
	}
	for _, name := range slices.Sorted(maps.Keys(c.Env)) {
		if err := checkVariable(name, c.Env[name]); err != nil {
			return nil, err
		}
		exec.Env = append(exec.Env, []byte(name+"="+c.Env[name]))
	}
	return exec, nil
}
