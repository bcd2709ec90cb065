// Package mcp puts sandboxes behind the Model Context Protocol.
//
// A [Server] lets a model start and use sandboxes, within what its operator allows. A
// [Wrapper] runs someone else's MCP server in one. Neither trusts the model or the guest.
package mcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"runtime/debug"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/cloister/cloister/launcher"
)

// Defaults of a Server.
const (
	DefaultMaxSandboxes = 4
	DefaultIdle         = 30 * time.Minute
	DefaultMaxText      = 32 << 10
	DefaultTimeout      = 10 * time.Minute
)

// A Server gives a model sandboxes. Zero fields have their defaults.
type Server struct {
	Client *launcher.Client
	// Job is the ceiling: a sandbox gets all of it, less what the model gives up. Its
	// Timeout bounds each command. If it has an OutDir, each sandbox leaves its /out and
	// its receipt there, in a folder named by its id. With none, and unless it says Discard,
	// /out goes to Client.Unclaimed. It has no command and no streams.
	Job launcher.Job
	// Images are those that the model may choose instead of the Job's, by names that it sees.
	Images map[string]string
	// MaxSandboxes is how many may exist at once, for each token.
	MaxSandboxes int
	// Idle is how long a sandbox or an HTTP session lasts without a call.
	Idle time.Duration
	// MaxText bounds each stream, file or listing in a result, in bytes.
	MaxText int
	Log     Log
}

// ServeStdio serves one client until in or ctx ends, and destroys all that it made.
func (s *Server) ServeStdio(ctx context.Context, in io.Reader, out io.Writer) error {
	service, err := s.open(ctx)
	if err != nil {
		return err
	}
	t := service.newTenant(ctx, "")
	return errors.Join(serveLines(ctx, t.server, in, out), t.close())
}

// A service is a Server that has been checked, with its defaults filled in.
type service struct {
	Server
	ceiling grant
	log     *logger
}

func (s *Server) open(ctx context.Context) (*service, error) {
	v := &service{Server: *s, log: &logger{Log: s.Log}}
	v.Client = withWarn(s.Client)
	v.MaxSandboxes, v.Idle = cmp.Or(s.MaxSandboxes, DefaultMaxSandboxes), cmp.Or(s.Idle, DefaultIdle)
	v.MaxText, v.Job.Limits.Timeout = cmp.Or(s.MaxText, DefaultMaxText), cmp.Or(s.Job.Limits.Timeout, DefaultTimeout)
	switch job := v.Job; {
	case v.MaxSandboxes < 0 || v.Idle < time.Second:
		return nil, errors.New("--max-sandboxes must be above zero, and --idle at least 1s")
	case len(job.Command) > 0 || job.From != nil || job.Stdin != nil || job.Terminal != nil:
		return nil, errors.New("a model's sandbox takes no command, checkpoint, stdin or terminal from the operator")
	case len(job.Recipients) > 0 && job.OutDir == "":
		return nil, errors.New("--recipient seals all output, which would be lost: give --out DIR")
	}
	for name, image := range s.Images {
		if name == defaultImage || !isPlainName(name) || image == "" {
			return nil, fmt.Errorf("--extra-image %q: want NAME=IMAGE, with a plain name other than %q", name, defaultImage)
		}
	}
	if err := checkMaxText(v.MaxText); err != nil {
		return nil, err
	}
	var err error
	v.ceiling, err = newCeiling(ctx, v.Client, v.Job, s.Images)
	return v, err
}

func checkMaxText(n int) error {
	if n < 1<<10 || n > 1<<20 {
		return errors.New("--max-text must be from 1K to 1M")
	}
	return nil
}

func withWarn(c *launcher.Client) *launcher.Client {
	c = new(*cmp.Or(c, new(launcher.Client)))
	if c.Warn == nil {
		c.Warn = func(string) {}
	}
	return c
}

func implementation() *sdk.Implementation {
	self := &sdk.Implementation{Name: "cloister", Version: "(devel)"}
	if info, ok := debug.ReadBuildInfo(); ok {
		self.Version = cmp.Or(info.Main.Version, self.Version)
	}
	return self
}

// newProtocolServer offers tools and nothing else.
func newProtocolServer(instructions string, g *gate) *sdk.Server {
	server := sdk.NewServer(implementation(), &sdk.ServerOptions{
		Instructions: instructions,
		Capabilities: &sdk.ServerCapabilities{Tools: &sdk.ToolCapabilities{}},
	})
	server.AddReceivingMiddleware(g.guard)
	return server
}
