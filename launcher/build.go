package launcher

import (
	"cmp"
	"context"
	_ "embed" // for the installer
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/activity"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/launcher/image"
	"github.com/cloister/cloister/launcher/internal/cache"
	"github.com/cloister/cloister/launcher/internal/lockfile"
)

//go:embed build_install.py
var installer string

// A Build makes an image from another, Python packages and files.
type Build struct {
	// From is named as Job.Image is. To install packages it needs python3 and pip.
	From string
	// Name, if set, can be a Job's Image, as the root hash can.
	Name string
	// Requirements are paths of pip's requirements files. If all their lines have
	// hashes, they are also the gate's lock.
	Requirements []string
	// Wheels, if set, is a folder that takes the place of the index, and the VM has
	// no network. With no Requirements, every wheel in it is installed.
	Wheels string
	// Copies are added last, and never enter the VM.
	Copies []image.Copy

	// Network opens the gate to PyPI, or to the index that the requirements name,
	// unless its Packages.Pip says otherwise. Secrets are for its credentials.
	Network Network
	Secrets []Secret
	// Limits are those of the VM, whose memory defaults to 2 GiB.
	Limits Limits
	// Log gets pip's output, which is hostile. Nil discards it.
	Log io.Writer
}

// Built is the result of a Build.
type Built struct {
	// Disk is nil after an error.
	Disk *image.Disk
	// Activity lists what passed the gate and what did not.
	Activity activity.Log
}

// BuildImage stores an image. Packages are installed in a simulated VM, which is
// there to contain them: it holds no data, and its evidence is given to nobody.
// The result is never nil.
func (c *Client) BuildImage(ctx context.Context, b Build) (*Built, error) {
	built := new(Built)
	c, err := c.withDefaults()
	if err != nil {
		return built, err
	}
	x := image.Extension{Name: b.Name, Copies: b.Copies, SecretFiles: c.secretFiles()}
	if err := x.Check(); err != nil {
		return built, err
	}
	var job Job
	if len(b.Requirements) > 0 || b.Wheels != "" {
		dir, err := os.MkdirTemp("", "cloister-build-")
		if err != nil {
			return built, err
		}
		defer func() { _ = os.RemoveAll(dir) }()
		if job, err = b.job(dir); err != nil {
			return built, err
		}
		x.Install = func(tar io.Writer) error {
			job.Stdout, job.Discard = tar, true
			result, err := c.Run(ctx, job)
			built.Activity = result.Activity
			return cmp.Or(err, installFailure(result))
		}
	} else if b.Network.Packages.Pip != nil {
		return built, errors.New("the gate's terms would do nothing, since there are no requirements")
	}
	// Without Warn, what a tag once named is not taken for the base.
	store := &image.Store{Dir: c.Dirs.Images(), Progress: c.Progress}
	var base *image.Disk
	var held cache.Held
	defer held.Release()
	if err := held.Find(func() (_ string, err error) {
		if base, err = c.baseImage(ctx, store, b.From); err != nil {
			return "", err
		}
		return base.Path, nil
	}); err != nil {
		return built, err
	}
	if b.From != "" {
		job.Image = base.RootHash.String() // a tag could move meanwhile
	}
	store.Warn = c.Warn
	built.Disk, err = store.Extend(ctx, base, x)
	return built, err
}

func (c *Client) baseImage(ctx context.Context, store *image.Store, from string) (*image.Disk, error) {
	if from != "" {
		return store.Get(ctx, from)
	}
	b, err := c.Bundle(ctx, attest.DefaultSimulation)
	if err != nil {
		return nil, err
	}
	return b.Image, nil
}

// job returns the installation, whose inputs it writes to dir.
func (b Build) job(dir string) (Job, error) {
	job := Job{
		Platform: attest.DefaultSimulation, Command: []string{"python3", "-c", installer}, SkipEntrypoint: true, WorkDir: "/sandbox",
		// The first keeps bytecode the same, and the second the wheels that pip builds.
		Env:     map[string]string{"PYTHONHASHSEED": "0", "SOURCE_DATE_EPOCH": "315532800"},
		Network: b.Network, Secrets: b.Secrets, Limits: b.Limits, Stderr: b.Log,
	}
	if b.Limits.Memory == 0 && b.Limits.Disk == 0 {
		job.Limits.Memory = 2048 * mib
	}
	for _, s := range b.Secrets {
		if !slices.ContainsFunc(b.Network.Credentials, func(c manifest.Credential) bool { return c.Secret == s.Name }) {
			return job, fmt.Errorf("a package could read the secret %q and leave it in the image: send it with --credential", s.Name)
		}
	}
	r, err := lockfile.ReadRequirements(b.Requirements...)
	if err != nil {
		return job, err
	}
	if b.Wheels != "" {
		err = b.useWheels(&job, r)
	} else {
		err = b.useGate(&job, r)
	}
	if err != nil {
		return job, err
	}
	for _, file := range []struct {
		flag, name string
		lines      []string
	}{{"-r", "requirements.txt", r.Lines}, {"-c", "constraints.txt", r.Constraints}} {
		path := filepath.Join(dir, file.name)
		if err := os.WriteFile(path, []byte(strings.Join(file.lines, "\n")), 0o600); err != nil {
			return job, err
		}
		job.Inputs, job.Command = append(job.Inputs, Input{Path: path}), append(job.Command, file.flag, file.name)
	}
	return job, nil
}

// useWheels sends the packages in the folder, and nothing else that lies there.
func (b Build) useWheels(job *Job, r *lockfile.Requirements) error {
	if b.Network.Packages.Pip != nil || len(b.Network.Allow) > 0 {
		return errors.New("a build from local wheels has no network, so the gate's terms would do nothing")
	}
	entries, err := os.ReadDir(b.Wheels)
	if err != nil {
		return fmt.Errorf("wheels: %w", err)
	}
	for _, e := range entries {
		// macOS leaves a "._" file beside each on a foreign disk.
		isWheel := strings.HasSuffix(e.Name(), ".whl")
		if strings.HasPrefix(e.Name(), ".") || !isWheel && !strings.HasSuffix(e.Name(), ".tar.gz") {
			continue
		}
		name := "wheels/" + e.Name()
		job.Inputs = append(job.Inputs, Input{Path: filepath.Join(b.Wheels, e.Name()), Name: name})
		if isWheel && len(b.Requirements) == 0 {
			job.Command = append(job.Command, name)
		}
	}
	if len(job.Inputs) == 0 {
		return fmt.Errorf("%s holds no wheel: \"pip download -d %[1]s\" fetches some", b.Wheels)
	}
	job.Command = append(job.Command, "--no-index", "--find-links", "wheels")
	return nil
}

func (b Build) useGate(job *Job, r *lockfile.Requirements) error {
	index := *cmp.Or(b.Network.Packages.Pip, new(PackageIndex))
	if index.URL == "" && r.ExtraIndex {
		return errors.New("the requirements have an --extra-index-url, and with two indexes either could supply a name meant for the other: choose one with --index-url")
	}
	index.URL = cmp.Or(index.URL, r.Index)
	job.Network.Packages.Pip = &index
	if r.Unlocked == nil && len(r.Pins) > 0 {
		job.Network.Packages.LockFiles = slices.Concat(b.Network.Packages.LockFiles, b.Requirements)
	}
	return nil
}

func installFailure(r *Result) error {
	switch {
	case r.Outcome == NotFound:
		return errors.New("the image has no python3, which installing packages needs")
	case r.Outcome != Exited:
		return errors.New("the installation did not finish: " + r.Detail)
	case r.ExitStatus != 0:
		return fmt.Errorf("pip failed with status %d, so no image was made", r.ExitStatus)
	}
	return nil
}
