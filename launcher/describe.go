package launcher

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/launcher/bundle"
	"github.com/cloister/cloister/launcher/image"
	"github.com/cloister/cloister/launcher/internal/cache"
	"github.com/cloister/cloister/policies"
)

// A plan is a job with all that the owner works out before there is a VM.
type plan struct {
	*Client
	job     Job
	mode    wire.Mode
	choices choices
	pinned  *wire.Keys // those of a guest that was verified before
	expires time.Time  // of that guest's TTL
	bundle  *bundle.Bundle
	disk    *image.Disk
	policy  *policies.Policy
	source  attest.Source // nil without hardware
	// launching is false if the job is only described.
	launching bool
	// held keeps the bundle and the image from being pruned, until the VM is closed.
	held cache.Held

	manifest   *manifest.Manifest
	disclosure manifest.Disclosure
	encoded    []byte
	digest     manifest.Bytes32
	owner      ed25519.PrivateKey
	inputs     []*source
	inputBytes int64
	// command is how the one command of a pooled run ended.
	command *Result

	// embedded is to hold secrets, and is nil if there are none. brokers are the others.
	embedded *keys.Broker
	secrets  map[string]manifest.Opening
	brokers  []*broker
}

// Describe returns the manifest that job would run under, without starting a VM.
// Its keys, salts and nonce are made afresh by every call.
func (c *Client) Describe(ctx context.Context, job Job) (*policies.Job, error) {
	p, err := c.draft(job)
	if err != nil {
		return nil, err
	}
	defer p.held.Release()
	if err := p.complete(ctx); err != nil {
		return nil, err
	}
	return p.disclosed(), nil
}

// describe is the first step. It makes the quick checks first, so that a mistake
// is not reported only after a download.
func (c *Client) describe(ctx context.Context, job Job, mode wire.Mode, r *Result) (_ *plan, err error) {
	r.begin(&r.Phases.Describe)
	p, err := c.draft(job)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			p.held.Release()
		}
	}()
	if p.mode, p.launching = mode, true; mode == wire.Sandbox {
		p.manifest.Interactive = true
	}
	if err := p.checkLaunch(); err != nil {
		return nil, err
	}
	if err := p.checkHardware(); err != nil {
		return nil, err
	}
	if err := p.reachBrokers(ctx); err != nil {
		return nil, err
	}
	if err := p.complete(ctx); err != nil {
		return nil, err
	}
	if err := p.joinPool(ctx); err != nil {
		return nil, err
	}
	if err := p.askBrokers(ctx); err != nil {
		return nil, err
	}
	if err := p.openBundle(ctx); err != nil {
		return nil, err
	}
	if err := p.settlePolicy(ctx); err != nil {
		return nil, err
	}
	r.Manifest, r.RootHash, r.Usage.InputBytes = p.digest[:], p.disk.RootHash[:], p.inputBytes
	return p, nil
}

// draft writes the part of the manifest that takes no time.
func (c *Client) draft(job Job) (*plan, error) {
	c, err := c.withDefaults()
	if err != nil {
		return nil, err
	}
	limits, err := job.Limits.resolve()
	if err != nil {
		return nil, err
	}
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	m := &manifest.Manifest{
		Version: manifest.Version, SkipEntrypoint: job.SkipEntrypoint,
		Limits: limits, Labels: job.Labels, Owner: manifest.Bytes32(public),
		Interactive: job.Stdin != nil || job.Terminal != nil, Terminal: job.Terminal != nil,
	}
	_, _ = rand.Read(m.Nonce[:]) // documented never to fail
	if path.IsAbs(job.WorkDir) {
		m.WorkDir = path.Clean(job.WorkDir)
	} else if job.WorkDir != "" {
		m.WorkDir = path.Join("/sandbox", job.WorkDir)
	}
	p := &plan{Client: c, job: job, manifest: m, disclosure: make(manifest.Disclosure), owner: private}
	p.choices = choices{Kernel: c.Kernel, Image: job.Image != "", Policy: job.Policy != nil}
	if err := errors.Join(p.describeCommand(), p.describeEnv()); err != nil {
		return nil, err
	}
	if err := errors.Join(p.describeNetwork(), p.describeRecipients(), p.describeWritable(), p.describeOrigin()); err != nil {
		return nil, err
	}
	if err := p.describeSecrets(); err != nil {
		return nil, err
	}
	// Until complete names the image, any will do for finding the other faults.
	m.Image = manifest.Image{RootHash: m.Nonce, Blocks: 1}
	_, err = m.Encode()
	return p, err
}

func (p *plan) describeCommand() error {
	words := p.job.Command
	if len(words) == 0 {
		return nil
	}
	if slices.ContainsFunc(words, func(w string) bool { return !utf8.ValidString(w) || strings.Contains(w, "\x00") }) {
		return errors.New("command must be UTF-8 text with no NUL byte")
	}
	opening := manifest.CommandOpening(words)
	if len(opening.Value) > manifest.MaxSize {
		return fmt.Errorf("the command is larger than %d MiB: pass its arguments as an input", manifest.MaxSize>>20)
	}
	p.commitCommand(opening)
	return checkArguments(words)
}

func (p *plan) commitCommand(opening manifest.Opening) {
	delete(p.disclosure, p.manifest.Arguments)
	p.manifest.Arguments = opening.Commitment()
	p.disclosure[p.manifest.Arguments] = opening
}

func (p *plan) describeEnv() error {
	for _, name := range slices.Sorted(maps.Keys(p.job.Env)) {
		value := p.job.Env[name]
		if err := checkVariable(name, value); err != nil {
			return err
		}
		p.manifest.Env = append(p.manifest.Env, manifest.Variable{Name: name, Value: p.disclosure.Commit(value)})
	}
	return nil
}

func checkArguments(command []string) error {
	if i := slices.IndexFunc(command, func(word string) bool { return len(word) > maxArgument }); i >= 0 {
		return fmt.Errorf("word %d of the command is over 128K: pass it as an input", i+1)
	}
	return nil
}

func checkVariable(name, value string) error {
	if name == "" || strings.ContainsAny(name, "=\x00") {
		return fmt.Errorf(`env %q needs a name without "=" or NUL`, name)
	}
	if strings.Contains(value, "\x00") || len(name)+1+len(value) > maxArgument {
		return fmt.Errorf("variable %q has a NUL byte or is over 128K: pass it as a secret or an input", name)
	}
	return nil
}

// complete reads the inputs and gets the image, and so fixes the digest.
func (p *plan) complete(ctx context.Context) (err error) {
	if err := p.describeInputs(ctx); err != nil {
		return err
	}
	if p.job.Image != "" {
		store := image.Store{Dir: p.Dirs.Images(), Progress: p.Progress}
		// A policy must not be written or tested for what a tag once named.
		if p.launching {
			store.Warn = p.Warn
		}
		if err := p.held.Find(func() (_ string, err error) {
			if p.disk, err = store.Get(ctx, p.job.Image); err != nil {
				if p.disk = p.restoredImage(ctx); p.disk == nil {
					return "", err
				}
			}
			return p.disk.Path, nil
		}); err != nil {
			return err
		}
	} else {
		if err := p.openBundle(ctx); err != nil {
			return err
		}
		p.disk = p.bundle.Image
	}
	p.choices.Disk, _ = filepath.Abs(p.disk.Path) // or else a checkpoint keeps no image
	p.manifest.Image = manifest.Image{RootHash: p.disk.RootHash, Blocks: p.disk.Blocks, Name: strings.ToValidUTF8(p.disk.Name, "?"), Digest: p.disk.Digest}
	if p.encoded, err = p.manifest.Encode(); err != nil {
		return err
	}
	p.digest = manifest.Digest(p.encoded)
	return nil
}

func (p *plan) openBundle(ctx context.Context) error {
	if p.bundle != nil {
		return nil
	}
	return p.held.Find(func() (_ string, err error) {
		if p.bundle, err = p.Bundle(ctx, p.job.Platform); err != nil {
			return "", err
		}
		return p.bundle.Initrd, nil
	})
}

func (p *plan) disclosed() *policies.Job {
	return &policies.Job{Manifest: p.manifest, Disclosure: p.disclosure}
}
