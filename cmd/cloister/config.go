package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/cmd/cloister/internal/flagtext"
	"github.com/cloister/cloister/cmd/cloister/internal/jobfile"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/policies"
)

// jobFormat has the flags of every command that starts a job.
func jobFormat() jobfile.Format {
	flags := pflag.NewFlagSet("job file", pflag.ContinueOnError)
	for _, cmd := range []*cobra.Command{runCommand(), sandboxCreateCommand(), mcpCommand(), mcpWrapCommand()} {
		flags.AddFlagSet(cmd.Flags())
	}
	return jobfile.Format{Flags: flags, Checks: map[string]func(string) error{
		"env":   func(text string) error { return flagtext.Variable(map[string]string{}, text) },
		"allow": func(text string) error { return (&networkFlags{allow: []string{text}}).apply(new(launcher.Job)) },
		"credential": func(text string) error {
			_, err := parseCredential(text)
			return err
		},
		"allow-map": func(text string) error {
			_, err := (&gatewayFlags{maps: []string{text}}).gateway()
			return err
		},
		"packages": func(text string) error {
			_, err := (&packageFlags{indexes: []string{text}}).packages()
			return err
		},
		"package-min-age": func(text string) error {
			_, err := cutOff([]string{text}, time.Now())
			return err
		},
		"broker-key": func(text string) error {
			key, _, _ := strings.Cut(text, "/")
			return new(manifest.Bytes32).UnmarshalText([]byte(key))
		},
	}}
}

// configure gives the flags what --config has for them, and returns the command to
// run. Only its first call reads the file.
func (f *jobFlags) configure(command []string) (_ []string, err error) {
	if f.file == nil && f.cmd.Flags().Changed("config") {
		if f.config == "" {
			return nil, errors.New("--config is empty")
		}
		if f.file, err = jobFormat().Load(f.config); err != nil {
			return nil, err
		}
		if f.file.Get("tool") != "" && f.cmd.Name() == "mcp" {
			return nil, withHint(fmt.Errorf(`%s lists a wrapped server's tools, and "cloister mcp" would let the model run any code with its files and secrets`, f.config),
				`"cloister mcp wrap" serves those tools`)
		}
		f.fitFile()
		if err := f.file.Apply(f.cmd.Flags()); err != nil {
			return nil, err
		}
	}
	if f.file != nil && len(command) == 0 {
		return f.file.Command, nil
	}
	return command, nil
}

// fitFile sets aside what the file says of another kind of run than the command line
// asks for. It never does so on the file's own word, which can name only hardware.
func (f *jobFlags) fitFile() {
	flags, hardware := f.cmd.Flags(), f.file.Get("platform")
	if flags.Lookup("detach") != nil && !f.detaches() {
		f.file.Drop("ttl")
	}
	// The file's author agreed to empty the file's own folder, and no other.
	if out, own := flags.Lookup("out"), f.file.Get("out"); out != nil && out.Changed && own != "" && absolute(out.Value.String()) != absolute(own) {
		f.file.Drop("overwrite")
	}
	if f.simulate && hardware != "" && !flags.Changed("platform") {
		f.platform = string(attest.Platform(hardware).Simulation())
		f.file.Drop("platform")
	}
	platform, err := namedPlatform(f.platform, f.simulate)
	if err != nil || platform == "" || platform.Confidential() {
		return
	}
	applies := func(name string) bool {
		return f.file.Get(name) != "" && flags.Lookup(name) != nil && !flags.Changed(name)
	}
	production := onlyHardware(f.file.Get("policy"))
	// That runner was chosen as one that would see only ciphertext.
	if (hardware != "" || production) && flags.Lookup("host") != nil && !flags.Changed("host") {
		if os.Getenv(hostVariable) != "" || applies("host") {
			say(fmt.Sprintf("the runner that %s or $%s names is for hardware, and is not used: --host names one for this run", f.config, hostVariable))
			f.file.Drop("host", "host-token-file")
			_ = os.Unsetenv(hostVariable) // fails only for a name that is not valid
		}
	}
	if applies("policy") && production && !f.judging {
		say(fmt.Sprintf(`%s is for hardware, so this run pins the local bundle in its place: "cloister policy test --config %s" judges the job by it`, f.file.Get("policy"), f.config))
		f.file.Drop("policy")
	}
}

func (f *jobFlags) detaches() bool {
	if flag := f.cmd.Flags().Lookup("detach"); flag.Changed {
		return flag.Value.String() == "true"
	}
	return f.file.Get("detach") != ""
}

// onlyHardware is false of a policy at fault, which the command goes on to report.
func onlyHardware(path string) bool {
	policy, err := policies.Load(path)
	return err == nil && !slices.ContainsFunc(policy.Platforms(), func(p attest.Platform) bool { return !p.Confidential() })
}
