package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/cmd/cloister/internal/console"
	"github.com/cloister/cloister/cmd/cloister/internal/jobfile"
	"github.com/cloister/cloister/launcher"
)

// jobFlags are the flags that shape a manifest.
type jobFlags struct {
	broker brokerFlags
	// drafting says that no broker will be asked, so its key is enough.
	drafting bool
	// judging says that even the broker's key and the secrets' files may be absent.
	judging bool
	// config names a job file, which file is once it has been read.
	config string
	file   *jobfile.File

	processFlags
	simulate                    bool
	platform, image, entrypoint string
	kernel                      string
	inputs, secrets, labels     []string
	recipients                  []string
	limits                      limitFlags
	network                     networkFlags
	cmd                         *cobra.Command
}

func (f *jobFlags) register(cmd *cobra.Command) {
	f.cmd = cmd
	flags := cmd.Flags()
	// Whatever follows the command's name is the command's own.
	flags.SetInterspersed(false)
	flags.StringVar(&f.config, "config", "", "take the command, and the flags that are not given here, from the job file `FILE`")
	flags.BoolVar(&f.simulate, "simulate", false, "use a plain VM with simulated evidence, which hides nothing from the host")
	flags.StringVar(&f.platform, "platform", "", "`PLATFORM` to run on: "+attest.Platforms().String()+" (default: this machine's hardware)")
	flags.StringVar(&f.kernel, "kernel", "", "`KIND` of guest kernel: stock or slim (default: slim on snp and tdx, else stock)")
	flags.StringVar(&f.image, "image", "", "run in `IMAGE`: a registry reference, an OCI folder or a \"docker save\" archive (default: Python and a shell)")
	flags.StringVar(&f.entrypoint, "entrypoint", "", "run `PROGRAM` in place of the image's entrypoint")
	f.add(flags)
	f.addInputs(flags)
	f.limits.add(flags)
	f.network.add(flags)
	flags.StringArrayVar(&f.recipients, "recipient", nil, "seal all output, in the guest, to the age key `KEY`")
	flags.StringArrayVar(&f.labels, "label", nil, "put `KEY=VALUE` in the manifest")
}

// job reads the flags, and the small files that they name.
func (f *jobFlags) job(command []string) (launcher.Job, error) {
	command, err := f.configure(command)
	if err != nil {
		return launcher.Job{}, err
	}
	job := launcher.Job{
		Image: f.image, Command: command, Recipients: f.recipients,
		Labels: make(map[string]string),
	}
	if job.Platform, err = namedPlatform(f.platform, f.simulate); err != nil {
		return job, err
	}
	if err := f.refuseEmpty("image", "platform", "kernel"); err != nil {
		return job, err
	}
	if job.SkipEntrypoint = f.cmd.Flags().Changed("entrypoint"); f.entrypoint != "" {
		job.Command = append([]string{f.entrypoint}, command...)
	}
	return job, f.readLists(&job)
}

// client returns one that boots the kernel asked for.
func (f *jobFlags) client() *launcher.Client {
	client := newClient()
	client.Kernel, client.SecretFiles = f.kernel, secretFiles(f.cmd.Flags(), f.file)
	return client
}

// namedPlatform reads --platform and --simulate. It is empty if neither was given.
func namedPlatform(name string, simulate bool) (attest.Platform, error) {
	switch platform := attest.Platform(name); {
	case platform != "" && platform.Check() != nil:
		return "", platform.Check()
	case simulate && platform == "":
		return attest.DefaultSimulation, nil
	case simulate && !platform.Simulated():
		return platform, fmt.Errorf("--simulate contradicts --platform %s", name)
	default:
		return platform, nil
	}
}

// refuseEmpty keeps a shell variable that is unset from selecting a default.
func (f *jobFlags) refuseEmpty(names ...string) error {
	return refuseEmptyFlags(f.cmd.Flags(), names...)
}

func (f *jobFlags) readLists(job *launcher.Job) error {
	errs := []error{f.apply(job), f.readInputs(job), f.limits.apply(job), f.network.apply(job)}
	for _, text := range f.labels {
		key, value, _ := strings.Cut(text, "=")
		job.Labels[key] = value
	}
	return errors.Join(errs...)
}

// progress is the one line that all commands share.
var progress = console.NewProgress()

// newClient returns a client that speaks in this program's voice.
func newClient() *launcher.Client {
	return &launcher.Client{Progress: showProgress, Warn: say, HandOverRefresh: handOverRefresh}
}

func showProgress(what string, done, total int64) {
	if progress.Live() {
		progress.Update(printable.Lines(what), done, total)
	}
}
