package launcher

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"path/filepath"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/keys/seal"
)

// An Input is a file or folder to copy into /sandbox. A folder goes in without
// [Client.SecretFiles], .env files, the credentials in git's configuration, and what its
// .cloisterignore lists. To include such a file, give it as a further Input, with the
// Name that it has in the folder.
type Input struct {
	Path string
	// Name is its path below /sandbox. Empty means the last element of Path, less
	// ".age" if it is sealed.
	Name string
	// ReadOnly keeps the workload from changing it.
	ReadOnly bool
	// Broker is needed if the file was written by package seal. It gives that file's
	// key to the agent, which opens it inside the guest. Otherwise it is unused.
	Broker keys.Releaser
}

// SandboxName returns the input's path below /sandbox.
func (in Input) SandboxName() (string, error) {
	name := in.Name
	if name == "" {
		abs, err := filepath.Abs(in.Path)
		if err != nil {
			return "", err
		}
		name = filepath.Base(abs)
		// A file that cannot be read is reported when it is.
		if h, _ := in.sealedHeader(); h != nil {
			name = strings.TrimSuffix(name, ".age")
		}
	}
	name = strings.TrimPrefix(path.Clean(name), "/sandbox/")
	if !wire.IsLocal(name) {
		return "", fmt.Errorf("input %q: %q is not a path below /sandbox: name it with PATH:NAME", in.Path, name)
	}
	return name, nil
}

// sealedHeader returns nil for an input that is not sealed.
func (in Input) sealedHeader() (*seal.Header, error) {
	h, err := seal.Inspect(in.Path)
	if err != nil && !errors.Is(err, seal.ErrNotSealed) {
		return nil, inputError(in, err)
	}
	return h, nil
}

// describeInputs reads every input once, for its digest. It is read again when
// it is sent, so that none is ever held in memory or copied on this machine.
func (p *plan) describeInputs(ctx context.Context) error {
	if err := p.findInputs(); err != nil {
		return err
	}
	meter := &meter{ctx: ctx, what: "reading the inputs", total: p.inputBytes, report: p.Progress}
	for _, in := range p.inputs {
		input, err := p.describeInput(in, meter)
		if err != nil {
			return inputError(in.Input, err)
		}
		p.manifest.Inputs = append(p.manifest.Inputs, input)
	}
	return nil
}

func (p *plan) describeInput(in *source, meter *meter) (manifest.Input, error) {
	var tree manifest.Tree
	var attributes wire.Attributes
	_, err := in.files.Walk(meter.visitor(wire.Digesting(&tree, func(e wire.Entry, _ io.Reader) error {
		attributes.Add(e)
		in.committed = append(in.committed, e)
		return nil
	})))
	if err != nil {
		return manifest.Input{}, err
	}
	input := manifest.Input{
		Name: p.disclosure.Commit(in.Name), Content: p.disclosure.Commit(tree.Sum()),
		Executable: in.committed[0].Kind == manifest.Executable, ReadOnly: in.ReadOnly,
	}
	if h := in.header; h != nil {
		input.Sealed = manifest.Sealing{Broker: h.Key.Broker, Key: h.Key.Name, Folder: h.Folder, Header: h.Text}
		input.Executable = input.Executable && !h.Folder
	}
	if !p.job.Policy.Restricts() {
		input.Attributes = p.disclosure.Commit(attributes.Sum())
	}
	if in.keptBack != nil {
		input.KeptBack = p.disclosure.Commit(strings.Join(in.keptBack, "\x00"))
	}
	return input, nil
}

func inputError(in Input, err error) error {
	if cause, ok := errors.AsType[*fs.PathError](err); ok && cause.Path == in.Path {
		err = cause.Err
	}
	return fmt.Errorf("input %q: %w", in.Path, err)
}

// sendInputs streams the inputs, in the manifest's order.
func (vg *verifiedGuest) sendInputs(ctx context.Context) error {
	meter := meter{ctx: ctx, what: "sending the inputs", total: vg.inputBytes, report: vg.Progress}
	for _, in := range vg.inputs {
		if err := vg.conn.SendTree(func(send wire.Visitor) error { return in.walkAsCommitted(meter.visitor(send)) }); err != nil {
			return inputError(in.Input, err)
		}
	}
	return vg.sendCheckpoint(ctx)
}

// walkAsCommitted gives entries the modes and times that they had when they were first
// read. Or a file that came and went since would change its folder's, and end the run.
func (in *source) walkAsCommitted(visit wire.Visitor) error {
	rest := in.committed
	_, err := in.files.Walk(func(e wire.Entry, content io.Reader) error {
		if len(rest) > 0 && rest[0].Path == e.Path && rest[0].Kind == e.Kind {
			e.Mode, e.ModTime, rest = rest[0].Mode, rest[0].ModTime, rest[1:]
		}
		return visit(e, content)
	})
	return err
}

// A meter reports the progress of reading files, and stops it when ctx ends.
type meter struct {
	ctx         context.Context
	what        string
	done, total int64
	report      func(what string, done, total int64)
	file        io.Reader
}

func (m *meter) visitor(next wire.Visitor) wire.Visitor {
	return func(e wire.Entry, content io.Reader) error {
		if content == nil {
			return next(e, nil)
		}
		m.file = content
		return next(e, m)
	}
}

func (m *meter) Read(p []byte) (int, error) {
	if m.ctx.Err() != nil {
		return 0, context.Cause(m.ctx)
	}
	n, err := m.file.Read(p)
	m.done += int64(n)
	m.report(m.what, m.done, m.total)
	return n, err
}
