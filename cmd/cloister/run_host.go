package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host/remote"
)

const (
	hostVariable      = "CLOISTER_HOST"
	hostTokenVariable = "CLOISTER_HOST_TOKEN"
)

// hostFlags name a remote runner.
type hostFlags struct {
	host, tokenFile string
	wait            time.Duration
	flags           *pflag.FlagSet
}

func (f *hostFlags) add(flags *pflag.FlagSet) {
	f.addAddress(flags)
	flags.DurationVar(&f.wait, "host-wait", 0, "wait up to `DURATION` for a runner that has room")
}

func (f *hostFlags) addAddress(flags *pflag.FlagSet) {
	f.flags = flags
	flags.StringVar(&f.host, "host", "", "use the runners at `URL`, or at several with commas between them, or those that a client's config file names (default: $"+hostVariable+")")
	flags.StringVar(&f.tokenFile, "host-token-file", "", "read the runner's token, or a config, from `FILE` (default: the token in $"+hostTokenVariable+")")
}

func (f *hostFlags) address() string { return cmp.Or(f.host, os.Getenv(hostVariable)) }

// apply sets client's Runner, if the flags name one. lasting says that the VM
// must be able to outlive this process.
func (f *hostFlags) apply(client *launcher.Client, lasting bool) error {
	if err := refuseEmptyFlags(f.flags, "host", "host-token-file"); err != nil {
		return err
	}
	switch given := changedRunnerFlags(f.flags); {
	case f.address() != "" && len(given) > 0:
		return fmt.Errorf(`--%s is for a runner's operator to choose: give it to "cloister serve", and not with --host or $%s`, given[0].Name, hostVariable)
	case f.address() != "":
		return f.connect(client, f.address(), f.tokenFile)
	case f.tokenFile != "":
		return errors.New("--host-token-file needs --host")
	case lasting:
		return usePrivateRunner(client, given)
	}
	return nil
}

// reconnect sets client's Runner to the one that apply called runnerName, unless
// --host names another.
func (f *hostFlags) reconnect(client *launcher.Client, runnerName string) error {
	if err := refuseEmptyFlags(f.flags, "host", "host-token-file"); err != nil {
		return err
	}
	if f.host != "" {
		return f.connect(client, f.host, f.tokenFile)
	}
	return f.connectNamed(client, runnerName)
}

func (f *hostFlags) connectNamed(client *launcher.Client, runnerName string) error {
	if name, ok := strings.CutPrefix(runnerName, privatePrefix); ok {
		return connectPrivate(client, name, nil)
	} else if filepath.IsAbs(runnerName) {
		return f.connect(client, runnerName, f.tokenFile)
	}
	url, tokenFile, _ := strings.Cut(runnerName, "#")
	return f.connect(client, url, cmp.Or(f.tokenFile, tokenFile))
}

func (f *hostFlags) connect(client *launcher.Client, address, tokenFile string) error {
	config, name, err := findHost(address, tokenFile)
	if err != nil {
		return err
	}
	runner, err := remote.ConnectFleet(config)
	if err != nil {
		return err
	}
	if dirs, err := launcher.DefaultDirs(); err == nil {
		runner.Cache = filepath.Join(dirs.Cache, "digests")
	}
	runner.Wait, runner.Progress, runner.Warn = f.wait, client.Progress, client.Warn
	client.Runner, client.RunnerName = runner, name
	client.SecretFiles = append(client.SecretFiles, onlyFiles(address, tokenFile)...)
	return nil
}

// findHost also returns a name that finds the same again, and holds no token: a
// config's path, or a URL, after which "#" may give the path of its token.
func findHost(address, tokenFile string) (config remote.Config, name string, err error) {
	if remote.IsToken(address) || remote.IsToken(tokenFile) {
		return config, "", errors.New("others can read a token on a command line: revoke this one, and give --host-token-file a file")
	}
	if _, err := os.Stat(address); err == nil || !strings.Contains(address, ":") {
		if tokenFile != "" {
			return config, "", errors.New("--host-token-file goes with a URL: a config file has its own token")
		}
		if config, name, err = readHostFile(address); err == nil && config.URL == "" {
			err = fmt.Errorf("%s names no URL: give --host URL, and this file as --host-token-file", address)
		}
		return config, name, err
	}
	if tokenFile != "" {
		config, name, err = readHostFile(tokenFile)
		name = "#" + name
	} else if config.Token = os.Getenv(hostTokenVariable); config.Token == "" {
		config, err = ownConfig()
	}
	config.URL = address
	return config, address + name, err
}

func readHostFile(path string) (remote.Config, string, error) {
	config, err := remote.ReadConfig(path)
	if err != nil {
		return config, "", withHint(fmt.Errorf("the runner's config: %w", err), `--host takes https://HOST:PORT, or a file that "cloister serve init" or "serve token create" made`)
	}
	path, err = filepath.Abs(path)
	return config, path, err
}

// ownConfig is that of this installation's runner. No other server is shown its token.
func ownConfig() (remote.Config, error) {
	home, err := runnerHome("")
	if err != nil {
		return remote.Config{}, err
	}
	config, err := remote.ReadConfig(home.ConfigPath())
	if errors.Is(err, fs.ErrNotExist) {
		err = withHint(errors.New("the runner needs a token"), "give --host the config file from its operator, or --host-token-file FILE, or set "+hostTokenVariable)
	}
	return config, err
}
