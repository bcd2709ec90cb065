package main

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host/remote"
)

const privatePrefix = "private:"

// runnerEnvironment is all that a private runner inherits. The rest may hold a job's secrets.
var runnerEnvironment = []string{
	"PATH", "HOME", "TMPDIR", "CLOISTER_QEMU", "CLOISTER_VSOCK", "CLOISTER_FIRECRACKER", "CLOISTER_JAILER", "CLOISTER_QGS",
	"CLOISTER_CONFINE", "CLOISTER_CGROUP", "CLOISTER_DUMP",
	"HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "NO_PROXY", "no_proxy", "SSL_CERT_FILE", "SSL_CERT_DIR",
}

func privateRunner(dirs launcher.Dirs, name string) remote.Private {
	return remote.Private{Home: remote.Home{Dir: filepath.Join(dirs.State, "private-runner")}, Name: name}
}

// changedRunnerFlags returns those of flags that were given, and that shape a runner.
func changedRunnerFlags(flags *pflag.FlagSet) (given []*pflag.Flag) {
	all := new(pflag.FlagSet)
	new(runnerFlags).add(all)
	flags.Visit(func(flag *pflag.Flag) {
		if all.Lookup(flag.Name) != nil {
			given = append(given, flag)
		}
	})
	return given
}

// usePrivateRunner names a runner after all that shapes it, so that a job never
// gets one with another's settings, or of another release.
func usePrivateRunner(client *launcher.Client, given []*pflag.Flag) error {
	dirs, err := launcher.DefaultDirs()
	if err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	program, err := os.Stat(self)
	if err != nil {
		return err
	}
	args, env := privateSettings(dirs, given)
	name := fmt.Sprintf("%.8x", sha256.Sum256(fmt.Appendf(nil, "%q %d %q %q", self, program.ModTime().UnixNano(), args, env)))
	return connectPrivate(client, name, func() *exec.Cmd {
		cmd := exec.Command(self, append(slices.Clone(args), name)...)
		cmd.Env = env
		return cmd
	})
}

// privateSettings returns a private runner's arguments and environment, in which
// the last value of a name counts.
func privateSettings(dirs launcher.Dirs, given []*pflag.Flag) (args, env []string) {
	env = slices.DeleteFunc(os.Environ(), func(pair string) bool {
		name, _, _ := strings.Cut(pair, "=")
		return !slices.Contains(runnerEnvironment, name)
	})
	slices.Sort(env)
	args, more := runnerSettings(dirs, given)
	return append([]string{"serve", "private"}, args...), append(env, more...)
}

// runnerSettings passes folders and flags on to another process, as arguments and variables.
func runnerSettings(dirs launcher.Dirs, given []*pflag.Flag) (args, env []string) {
	args = []string{"--cache=" + dirs.Cache, "--state=" + dirs.State}
	for _, flag := range given {
		values := []string{flag.Value.String()}
		if list, ok := flag.Value.(pflag.SliceValue); ok {
			values = list.GetSlice()
		}
		for _, value := range values {
			// Every user can read a process's arguments, and the URL may hold a password.
			if flag.Name == "upstream-proxy" && strings.Contains(value, "@") {
				env = append(env, "HTTPS_PROXY="+value)
			} else {
				args = append(args, "--"+flag.Name+"="+value)
			}
		}
	}
	return args, env
}

func addDirFlags(flags *pflag.FlagSet, dirs *launcher.Dirs) {
	flags.StringVar(&dirs.Cache, "cache", "", "the cache `DIR`")
	flags.StringVar(&dirs.State, "state", "", "the state `DIR`")
}

func connectPrivate(client *launcher.Client, name string, command func() *exec.Cmd) error {
	dirs, err := launcher.DefaultDirs()
	if err != nil {
		return err
	}
	runner, err := privateRunner(dirs, name).Connect(context.Background(), command)
	if err != nil {
		return err
	}
	client.Runner, client.RunnerName = runner, privatePrefix+name
	return nil
}

func servePrivateCommand() *cobra.Command {
	var f runnerFlags
	var dirs launcher.Dirs
	cmd := &cobra.Command{
		Use: "private NAME", Short: `Be the background runner of "run --detach", which starts this itself`, Hidden: true, Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			local, err := f.local(dirs)
			if err != nil {
				return err
			}
			ctx, stop := untilSignal(cmd.Context())
			defer stop()
			return privateRunner(dirs, args[0]).Serve(ctx, remote.Options{
				Runner: local, Platforms: attest.Platforms(), Simulator: local.SimulatorDir, Logger: serverLog(),
				Holder: thisProgram([]string{holdName}, dirs, cmd.Flags(), "--for-private="+args[0], "--"),
			})
		},
	}
	f.add(cmd.Flags())
	addDirFlags(cmd.Flags(), &dirs)
	cmd.MarkFlagsOneRequired("state")
	return cmd
}
