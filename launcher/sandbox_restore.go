package launcher

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/launcher/host"
)

// An Origin is the checkpoint that a sandbox starts from. What the Job leaves at its zero
// value is as the checkpoint's sandbox had it, and its Env, Labels, Secrets and Writable
// add to that. Inputs replace the checkpoint's files of the same name.
type Origin struct {
	// Checkpoint is its ID, or that of a sandbox for its latest.
	Checkpoint string
	// Older allows one that is not its sandbox's latest.
	Older bool
	// FilesOnly takes no setting from the checkpoint's sandbox.
	FilesOnly bool
	// Brokers must have those of its Lineage.
	Brokers []keys.Releaser
	// Store is the runner that has it, if that is not the Client's.
	Store host.Runner

	taken *taken // set by Fork
	// The rest is set by resolve.
	stub   stub
	parent *manifest.Manifest
	open   func(context.Context) (io.ReadCloser, error)
}

// resolve finds job's checkpoint, and returns c and job with what they inherit from it.
func (c *Client) resolve(ctx context.Context, job Job) (*Client, Job, error) {
	if job.From == nil {
		return c, job, nil
	}
	c, err := c.withDefaults()
	if err != nil {
		return nil, job, err
	}
	from := new(*job.From)
	job.From = from
	if t := from.taken; t != nil {
		from.stub, from.open = t.stub, func(context.Context) (io.ReadCloser, error) { return io.NopCloser(t.content()), nil }
	} else if err := from.find(ctx, c); err != nil {
		return nil, job, err
	}
	if from.parent, err = manifest.Parse(from.stub.Manifest); err != nil || from.FilesOnly {
		return c, job, err
	}
	c.Kernel = cmp.Or(c.Kernel, from.stub.Choices.Kernel)
	// If a default image is gone, today's may still do.
	if was := from.stub.Choices; was.Image || was.needsImage(from.parent) && from.image(c.Dirs) != nil {
		job.Image = cmp.Or(job.Image, from.parent.Image.RootHash.String())
	}
	err = from.bequeath(&job)
	return c, job, err
}

func (o *Origin) find(ctx context.Context, c *Client) (err error) {
	if o.stub, err = c.findStub(o.Checkpoint); err != nil {
		return err
	}
	d := o.stub.Described
	latest, _ := c.latestStub(func(s stub) bool { return s.Described.Sandbox == d.Sandbox })
	if v := latest.Described.Version; v > d.Version && !o.Older {
		return &RefusedError{
			NothingSent: true, Err: fmt.Errorf("refused: %s is a later checkpoint of that sandbox", latest.Checkpoint.ID),
			Checks: []attest.Check{{
				Name: "checkpoint_latest", Expected: fmt.Sprint("version ", v), Actual: fmt.Sprint("version ", d.Version), Hint: "--older goes back on purpose",
			}},
		}
	}
	if o.Store == nil {
		o.Store = c.Runner
	}
	shelf, err := c.shelfOf(o.stub.Checkpoint, o.Store)
	if err != nil {
		return err
	}
	o.open = func(ctx context.Context) (io.ReadCloser, error) { return shelf.Get(ctx, d.SHA256) }
	// One that is lost should cost no boot, and no release.
	content, err := o.open(ctx)
	if err != nil {
		return fmt.Errorf("checkpoint %s: %w", o.stub.Checkpoint.ID, err)
	}
	return content.Close()
}

// bequeath fills in job. Its network has no way back from a manifest: describeOrigin does that.
func (o *Origin) bequeath(job *Job) error {
	m, s := o.parent, o.stub
	job.Platform, job.Policy, job.WorkDir = cmp.Or(job.Platform, s.Checkpoint.Platform), cmp.Or(job.Policy, s.Policy), cmp.Or(job.WorkDir, m.WorkDir)
	if len(job.Command) == 0 && !job.SkipEntrypoint {
		command, ok := m.OpenCommand(s.Disclosure)
		if !ok {
			return fmt.Errorf("checkpoint %s has lost its command", s.Checkpoint.ID)
		}
		job.Command, job.SkipEntrypoint = command, m.SkipEntrypoint
	}
	if len(job.Recipients) == 0 {
		job.Recipients = m.Recipients
	}
	job.Writable = slices.Concat(job.Writable, m.Writable)
	job.Limits.inherit(m.Limits)

	env, labels := map[string]string{}, map[string]string{}
	for _, v := range m.Env {
		var ok bool
		if env[v.Name], ok = s.Disclosure.Open(v.Value); !ok {
			return fmt.Errorf("checkpoint %s has lost the value of %q", s.Checkpoint.ID, v.Name)
		}
	}
	maps.Copy(env, job.Env)
	maps.Copy(labels, m.Labels)
	maps.Copy(labels, job.Labels)
	job.Env, job.Labels, job.Secrets = env, labels, slices.Clone(job.Secrets)

	for _, secret := range m.Secrets {
		if slices.ContainsFunc(job.Secrets, func(s Secret) bool { return s.Name == secret.Name }) {
			continue
		} else if secret.Value != (manifest.Commitment{}) {
			return fmt.Errorf("the sandbox had the local secret %q, which is stored nowhere: give --secret %[1]s=@FILE again, or --files-only", secret.Name)
		}
		b, err := findBroker(o.Brokers, secret.Broker)
		if err != nil {
			return err
		}
		job.Secrets = append(job.Secrets, Secret{Name: secret.Name, Broker: b})
	}
	return nil
}

func (l *Limits) inherit(m manifest.Limits) {
	if l.Memory == 0 {
		l.Memory = max(m.Memory, memoryFor(l.Disk))
	}
	l.CPUs, l.Disk, l.PIDs, l.Output = cmp.Or(l.CPUs, m.CPUs), cmp.Or(l.Disk, m.Disk), cmp.Or(l.PIDs, m.PIDs), cmp.Or(l.Output, m.Output)
	l.Timeout = cmp.Or(l.Timeout, time.Duration(m.TimeoutMS)*time.Millisecond)
	l.CPUTime = cmp.Or(l.CPUTime, time.Duration(m.CPUTimeMS)*time.Millisecond)
}

// describeOrigin comes after describeNetwork and describeWritable.
func (p *plan) describeOrigin() error {
	o, m := p.job.From, p.manifest
	if o == nil {
		return nil
	} else if o.parent == nil {
		return errors.New("only a sandbox starts from a checkpoint")
	}
	if was := o.stub.Checkpoint.Platform; p.job.Platform.Confidential() && !was.Confidential() {
		return fmt.Errorf("the checkpoint was made on %s, whose host could have changed its files, so it cannot be restored on %s", was, p.job.Platform)
	}
	for _, dir := range o.parent.Writable {
		if !slices.ContainsFunc(m.Writable, func(w string) bool { return strings.HasPrefix(dir+"/", strings.TrimSuffix(w, "/")+"/") }) {
			return fmt.Errorf("the checkpoint has the files of %s: add --writable %[1]s", dir)
		}
	}
	m.Interactive, m.Restore = true, manifest.Restore{Checkpoint: o.stub.Described, Older: o.Older}
	if !o.FilesOnly && len(m.Egress) == 0 && reflect.ValueOf(m.Network).IsZero() {
		m.Egress, m.Network = o.parent.Egress, o.parent.Network
	}
	if !o.FilesOnly {
		inheritBounds(&m.Network, o.parent.Network)
		for _, was := range o.parent.Network.Credentials {
			// The secret is inherited, and so would become a file.
			if !slices.ContainsFunc(m.Network.Credentials, func(c manifest.Credential) bool { return c.Secret == was.Secret }) {
				return fmt.Errorf("the new network would let the workload read the secret %q, which was a credential: add --credential %[1]s=%s with its --allow, or --files-only", was.Secret, was.Host)
			}
		}
	}
	for _, key := range m.Restore.Checkpoint.Brokers() {
		b, err := findBroker(o.Brokers, key)
		if err != nil {
			return err
		}
		p.addBroker(b)
	}
	return nil
}

// inheritBounds keeps a new network from lifting the caps and denials that it does not mention.
func inheritBounds(n *manifest.Network, was manifest.Network) {
	n.MaxUpload, n.MaxDownload = cmp.Or(n.MaxUpload, was.MaxUpload), cmp.Or(n.MaxDownload, was.MaxDownload)
	for _, e := range []manifest.Ecosystem{manifest.Pip, manifest.NPM} {
		if index := n.Packages.Index(e); index.URL != "" {
			index.Deny = slices.Compact(slices.Sorted(slices.Values(slices.Concat(index.Deny, was.Packages.Index(e).Deny))))
		}
	}
}

// sendCheckpoint passes on what the host has. The guest judges it.
func (vg *verifiedGuest) sendCheckpoint(ctx context.Context) error {
	o := vg.job.From
	if o == nil {
		return nil
	}
	content, err := o.open(ctx)
	if err != nil {
		return fmt.Errorf("fetch the checkpoint: %w", err)
	}
	defer func() { _ = content.Close() }()
	size, buf := o.stub.Described.Size, make([]byte, wire.ChunkSize)
	for done := int64(0); done < size; {
		n, err := content.Read(buf[:min(size-done, wire.ChunkSize)])
		if done += int64(n); n > 0 {
			if err := vg.conn.SendBytes(wire.Stdin, buf[:n]); err != nil {
				return err
			}
		}
		if errors.Is(err, io.EOF) && done < size {
			return vg.conn.SendBytes(wire.Stdin, nil)
		} else if err != nil && done < size {
			return fmt.Errorf("fetch the checkpoint: %w", err)
		}
		vg.Progress("restoring the checkpoint", done, size)
	}
	return nil
}
