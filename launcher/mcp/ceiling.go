package mcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/launcher"
)

const (
	defaultImage = "default"
	mib          = 1 << 20
)

// A grant is what a sandbox may have. The operator's is the ceiling, and every other is
// made by narrow: from that, or from the grant of a checkpoint's sandbox.
type grant struct {
	job launcher.Job
	// image is the name of the job's, among images.
	image  string
	images map[string]string
	// gate lists the hosts of the package gate, while that is open.
	gate []manifest.Egress
}

func newCeiling(ctx context.Context, client *launcher.Client, job launcher.Job, extra map[string]string) (grant, error) {
	platform, m, err := client.Check(ctx, job)
	if err != nil {
		return grant{}, err
	}
	job.Platform, job.OutDir, job.Discard, job.Receipt, job.Network.Allow = platform, "", false, false, m.Egress
	job.Limits.CPUs, job.Limits.Memory, job.Limits.PIDs = m.Limits.CPUs, m.Limits.Memory, m.Limits.PIDs
	g := grant{job: job, image: defaultImage, images: map[string]string{defaultImage: job.Image}, gate: m.Network.Packages.Hosts()}
	maps.Copy(g.images, extra)
	return g, nil
}

// A wish is what a model gives up. What it leaves out stays as it is.
type wish struct {
	Image    *string   `json:"image,omitempty" jsonschema:"The name of an image that the operator offers."`
	Allow    *[]string `json:"allow,omitempty" jsonschema:"Network rules within the operator's, such as api.example.com or 'GET api.example.com/v1'. [] means none."`
	Secrets  *[]string `json:"secrets,omitempty" jsonschema:"Names of the operator's secrets. [] means none."`
	Packages *bool     `json:"packages,omitempty" jsonschema:"false closes the operator's gate to pip and npm, which 'allow' does not affect."`
	CPUs     *int64    `json:"cpus,omitempty"`
	Memory   *int64    `json:"memory_mb,omitempty" jsonschema:"At least 192."`
	Disk     *int64    `json:"disk_mb,omitempty"`
	PIDs     *int64    `json:"pids,omitempty" jsonschema:"The most processes and threads."`
	Timeout  *int64    `json:"timeout_seconds,omitempty" jsonschema:"The longest that one command may take."`
}

// narrow changes nothing that g shares with others.
func (g grant) narrow(w wish) (grant, error) {
	if w.Image != nil {
		image, ok := g.images[*w.Image]
		if !ok {
			return g, badArgument("image", "is %s, and the choices are %s", quote(*w.Image), list(slices.Sorted(maps.Keys(g.images))))
		}
		g.image, g.job.Image = *w.Image, image
	}
	g.images = map[string]string{g.image: g.job.Image}
	if err := errors.Join(g.narrowLimits(w), g.narrowNetwork(w)); err != nil {
		return g, err
	}
	err := g.narrowSecrets(w.Secrets)
	return g, err
}

// disk is the job's, or the default that follows from its memory.
func (g *grant) disk() int64 {
	return cmp.Or(g.job.Limits.Disk, min(manifest.Limits{Memory: g.job.Limits.Memory}.MemoryDisk(), manifest.MaxDisk))
}

func (g *grant) narrowLimits(w wish) error {
	l, disk := &g.job.Limits, g.disk()
	return errors.Join(
		lower("cpus", w.CPUs, 1, l.CPUs, &l.CPUs),
		lower("memory_mb", w.Memory, mib, l.Memory, &l.Memory),
		lower("disk_mb", w.Disk, mib, disk, &l.Disk),
		lower("pids", w.PIDs, 1, l.PIDs, &l.PIDs),
		lower("timeout_seconds", w.Timeout, time.Second, l.Timeout, &l.Timeout))
}

// lower refuses zero, which would stand for a default or for no limit at all.
func lower[T ~int | ~int64](name string, wanted *int64, unit, most T, limit *T) error {
	if wanted == nil {
		return nil
	} else if *wanted < 1 || *wanted > int64(most/unit) {
		return badArgument(name, "is %d, and must be from 1 to %d", *wanted, int64(most/unit))
	}
	*limit = T(*wanted) * unit
	return nil
}

func (g *grant) narrowNetwork(w wish) (err error) {
	n := &g.job.Network
	if w.Packages != nil && !*w.Packages {
		n.Packages, g.gate = launcher.Packages{}, nil
	} else if w.Packages != nil && len(g.gate) == 0 {
		return badArgument("packages", "is true, and no packages are allowed")
	}
	if w.Allow != nil {
		n.Allow, err = narrowEgress(n.Allow, *w.Allow)
	}
	return err
}

// narrowSecrets keeps a secret and its credential together. Without the credential, the
// secret would arrive as a file that the workload can read.
func (g *grant) narrowSecrets(wanted *[]string) error {
	names := g.secrets()
	if wanted != nil {
		for _, name := range *wanted {
			if !slices.Contains(names, name) {
				return badArgument("secrets", "has %s, and the choices are %s", quote(name), list(names))
			}
		}
		names = slices.Clone(*wanted)
	}
	var credentials []manifest.Credential
	for _, c := range g.job.Network.Credentials {
		switch {
		case !slices.Contains(names, c.Secret):
		case verifies(slices.Concat(g.job.Network.Allow, g.gate), c.Host):
			credentials = append(credentials, c)
		case wanted != nil:
			return badArgument("secrets", "has %s, which is only ever sent to %s: allow that host, or leave the secret out", quote(c.Secret), c.Host)
		default:
			names = slices.DeleteFunc(names, func(name string) bool { return name == c.Secret })
		}
	}
	g.job.Network.Credentials = credentials
	g.job.Secrets = slices.DeleteFunc(slices.Clone(g.job.Secrets), func(s launcher.Secret) bool { return !slices.Contains(names, s.Name) })
	return nil
}

func (g *grant) secrets() []string {
	names := []string{}
	for _, s := range g.job.Secrets {
		names = append(names, s.Name)
	}
	return names
}

// brokers returns those that a checkpoint may descend from.
func (g *grant) brokers() (all []keys.Releaser) {
	for _, s := range g.job.Secrets {
		all = append(all, s.Broker)
	}
	for _, in := range g.job.Inputs {
		all = append(all, in.Broker)
	}
	return slices.DeleteFunc(all, func(b keys.Releaser) bool { return b == nil })
}

// restoring returns the job that starts from a checkpoint. It inherits no setting, since
// there an empty list would mean the checkpoint's. Read-only inputs are given again, or
// they would come back writable. The others would replace the checkpoint's files.
func (g *grant) restoring(from launcher.Origin) launcher.Job {
	job := g.job
	from.FilesOnly, from.Older = true, true
	job.From, job.Pool.Size = &from, 0
	job.Inputs = slices.DeleteFunc(slices.Clone(job.Inputs), func(in launcher.Input) bool { return !in.ReadOnly })
	return job
}

// terms is a grant as a model sees it: with no host path and no value.
type terms struct {
	Image       string   `json:"image"`
	Inputs      []string `json:"inputs" jsonschema:"Files and folders that the operator put there."`
	Allow       []string `json:"allow" jsonschema:"All that the network reaches, besides packages."`
	Packages    bool     `json:"packages" jsonschema:"Whether packages can be installed."`
	Secrets     []string `json:"secrets" jsonschema:"Files in /run/secrets."`
	Credentials []string `json:"credentials,omitempty" jsonschema:"Secrets that cannot be read, and are added to HTTPS requests to one host."`
	CPUs        int      `json:"cpus"`
	Memory      int64    `json:"memory_mb"`
	Disk        int64    `json:"disk_mb"`
	PIDs        int      `json:"pids"`
	Timeout     float64  `json:"timeout_seconds"`
	Sealed      bool     `json:"sealed,omitempty" jsonschema:"All output is encrypted for someone else, and none is returned."`
}

func (g *grant) terms() terms {
	l := g.job.Limits
	t := terms{
		Image: g.image, Inputs: []string{}, Allow: ruleTexts(g.job.Network.Allow), Packages: len(g.gate) > 0, Secrets: g.secrets(),
		CPUs: l.CPUs, Memory: l.Memory / mib, Disk: g.disk() / mib, PIDs: l.PIDs, Timeout: l.Timeout.Seconds(), Sealed: g.sealed(),
	}
	for _, in := range g.job.Inputs {
		name, _ := in.SandboxName() // which the ceiling's check has passed
		t.Inputs = append(t.Inputs, "/sandbox/"+name)
	}
	for _, c := range g.job.Network.Credentials {
		t.Credentials = append(t.Credentials, fmt.Sprintf("%s=%s", c.Secret, c.Host))
	}
	return t
}

func (g *grant) sealed() bool { return len(g.job.Recipients) > 0 }

func list(items []string) string { return cmp.Or(strings.Join(items, ", "), "none") }
