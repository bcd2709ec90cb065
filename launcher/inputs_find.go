package launcher

import (
	"errors"
	"fmt"
	"path"
	"path/filepath"
	"slices"

	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys/seal"
	"github.com/cloister/cloister/launcher/internal/pick"
)

// Beside the inputs, the guest's disk holds a few folders and /etc/hosts.
const (
	pageSize     = 4096
	spareEntries = 64
)

// A source is an input, with all that is learnt by reading it.
type source struct {
	Input
	files  pick.Source
	header *seal.Header // nil unless it is sealed
	// keptBack are the secret files that lie in it.
	keptBack []string
	// committed are the entries whose modes and times the manifest commits to.
	committed []wire.Entry
}

// findInputs refuses inputs that cannot be carried or cannot fit, before it reads more
// than the start of any file.
func (p *plan) findInputs() (err error) {
	if p.inputs, err = p.sources(); err != nil {
		return err
	}
	used, entries := int64(pageSize), int64(spareEntries)
	for _, in := range p.inputs {
		naming := func(at string) string {
			return fmt.Sprintf("--in %q", filepath.Join(in.Path, at)+":"+path.Join(in.Name, at))
		}
		omitted, err := p.vet(in.files, naming, func(e wire.Entry) {
			p.inputBytes += e.Size
			if in.header != nil {
				e.Size = in.header.PlainSize(e.Size)
			}
			used += (e.Size + int64(len(e.Target)) + pageSize - 1) / pageSize * pageSize
			entries++
		})
		if err != nil {
			return inputError(in.Input, err)
		}
		for _, o := range omitted {
			if o.Reason == pick.Secret {
				in.keptBack = append(in.keptBack, o.Path)
			}
		}
	}
	if disk := p.manifest.Limits.Disk; used > disk || entries > wire.MaxEntries(disk) {
		need := max(used, entries*pageSize)/mib + 1
		return fmt.Errorf("the inputs need %dM and the guest's disk has %dM: raise --disk, leaving room for the results", need, disk/mib)
	}
	return nil
}

// sources returns the job's inputs with their names, less those that only name a file of another.
func (p *plan) sources() ([]*source, error) {
	var all []*source
	secrets := p.secretFiles()
	for _, in := range p.job.Inputs {
		h, err := in.sealedHeader()
		if err != nil {
			return nil, err
		} else if h != nil {
			secrets = append(secrets, in.Path) // it is opened here, and so is not refused in a folder
		}
		if in.Name, err = in.SandboxName(); err != nil {
			return nil, err
		}
		all = append(all, &source{Input: in, files: pick.Source{Path: in.Path}, header: h})
	}
	own := slices.DeleteFunc(slices.Clone(all), func(file *source) bool {
		return file.header == nil && slices.ContainsFunc(all, func(dir *source) bool {
			return (dir.ReadOnly || !file.ReadOnly) && dir.files.Include(dir.Name, file.Path, file.Name)
		})
	})
	for _, in := range own {
		in.files.Secrets = secrets
	}
	return own, checkOverlap(own)
}

// secretFiles adds the state folder, which holds the keys of every kept sandbox.
func (c *Client) secretFiles() []string { return append(slices.Clone(c.SecretFiles), c.Dirs.State) }

// vet is seal.Vet for what is to be sent, and says what is left out of that.
func (c *Client) vet(files pick.Source, naming func(at string) string, visit func(wire.Entry)) (omitted []pick.Omission, err error) {
	err = seal.Vet(files.Path, func(v wire.Visitor) (err error) {
		omitted, err = files.Walk(v)
		for _, line := range files.Explain(omitted, naming) {
			c.Warn(line)
		}
		return err
	}, c.Warn, visit)
	if unfit, ok := errors.AsType[*seal.UnfitError](err); ok {
		unfit.Cure += fmt.Sprintf("; to leave it out, list it or a folder that holds it in %q", filepath.Join(files.Path, pick.IgnoreFile))
	}
	return omitted, err
}

func checkOverlap(inputs []*source) error {
	taken := make(map[string]string) // a name, or a folder above one with a final slash, to the input's path
	for _, in := range inputs {
		name := in.Name
		other, clash := taken[name+"/"]
		for dir := name; dir != "." && !clash; dir = path.Dir(dir) {
			other, clash = taken[dir]
		}
		if clash {
			return fmt.Errorf("inputs %q and %q overlap at /sandbox/%s: rename one with PATH:NAME", other, in.Path, name)
		}
		for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
			taken[dir+"/"] = in.Path
		}
		taken[name] = in.Path
	}
	return nil
}
