package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/cmd/cloister/internal/flagtext"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/launcher/host/remote"
)

// runnerFlags say how a runner starts VMs. "run" has the same, for its own.
type runnerFlags struct {
	vmm, accel string
	gateway    gatewayFlags
}

func (f *runnerFlags) add(flags *pflag.FlagSet) {
	flags.StringVar(&f.accel, "accel", "", "run VMs under `ACCEL`, kvm or tcg (default: kvm where it works)")
	flags.StringVar(&f.vmm, "vmm", "", "run VMs in `VMM`: qemu, or firecracker for a simulated platform (default: qemu)")
	f.gateway.add(flags)
}

func (f *runnerFlags) local(dirs launcher.Dirs) (*host.Local, error) {
	gateway, err := f.gateway.gateway()
	if err != nil {
		return nil, err
	}
	return (&launcher.Client{Dirs: dirs, VMM: f.vmm, Accel: f.accel, Gateway: gateway}).Local()
}

type serveRunnerFlags struct {
	runnerFlags
	listen, monitor string
	sharedDir       string
	simulate, cold  bool
	endKept         bool
	dirs            launcher.Dirs
	platforms       []string
	options         remote.Options
}

func serveCommand() *cobra.Command {
	var f serveRunnerFlags
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run other machines' VMs, and relay their ciphertext",
		Long: `Start VMs for "cloister run --host", until SIGINT or SIGTERM. Clients bring their own boot files
and images. It writes JSON Lines to standard error, and the first line has its URL.

Sandboxes and detached runs outlive this process, and the next finds them. "serve end-kept" ends them.`,
		Example: `  cloister serve init && cloister serve --simulate
  cloister run --simulate --host https://` + remote.DefaultAddress + ` -- python3 --version
  cloister serve --listen :7444 --monitor 127.0.0.1:9444 --cpus 60 --memory 200G
  cloister serve --listen :7444 --shared /etc/cloister/shared`,
		Args: cobra.NoArgs,
	}
	flags := cmd.Flags()
	flags.StringVar(&f.listen, "listen", remote.DefaultAddress, "take clients at `ADDRESS`")
	flags.StringVar(&f.monitor, "monitor", "", "serve /healthz and /metrics at `ADDRESS`, in plain HTTP")
	flags.StringVar(&f.sharedDir, "shared", "", "be one of several runners, with the identity and tenants in `DIR`, which \"serve export\" wrote")
	flags.BoolVar(&f.simulate, "simulate", false, "also offer sim-snp, sim-tdx and tpm, which hide nothing from this machine")
	flags.StringSliceVar(&f.platforms, "platform", nil, "offer only `PLATFORMS`, with commas between them (default: this machine's snp or tdx)")
	flags.IntVar(&f.options.CPUs, "cpus", 0, "give all guests together at most `N` CPUs (default: as many as this machine has)")
	flags.Var((*flagtext.Size)(&f.options.Memory), "memory", "give all guests together at most `SIZE` of memory (default: four fifths of this machine's, or of its cgroup's limit)")
	flags.Var((*flagtext.Size)(&f.options.PoolMemory), "pool-memory", "give the VMs that are booted ahead at most `SIZE` of memory (default: a quarter of --memory)")
	flags.DurationVar(&f.options.Grace, "grace", remote.DefaultGrace, "keep a VM for `DURATION` after its client's connection is lost")
	flags.DurationVar(&f.options.Drain, "drain", 25*time.Second, "let VMs go on for `DURATION` after a signal to stop")
	flags.BoolVar(&f.cold, "cold", false, "boot every VM, and keep no snapshots")
	flags.BoolVar(&f.endKept, "end-kept", false, "have sandboxes and detached runs end with this process, after the drain (default: only as process 1, as in a container)")
	f.add(flags)
	cmd.AddCommand(serveInitCommand(), serveExportCommand(), serveTenantCommand(), serveTokenCommand(), serveRootsCommand(), serveUsageCommand(), serveEndKeptCommand(), servePrivateCommand())
	return withRunnerHome(cmd, f.run)
}

// offered checks each platform that was asked for by name.
func (f *serveRunnerFlags) offered(local *host.Local) (platforms []attest.Platform, err error) {
	for _, name := range f.platforms {
		platform, err := namedPlatform(name, false)
		if err := cmp.Or(err, local.Check(host.Spec{Platform: platform})); err != nil {
			return nil, err
		}
		platforms = append(platforms, platform)
	}
	if len(platforms) > 0 {
		return platforms, nil
	}
	if hardware := host.Hardware(); hardware != "" {
		platforms = append(platforms, hardware)
	} else if !f.simulate {
		return nil, withHint(launcher.ErrNoPlatform, `--simulate offers plain VMs, which hide nothing from this machine; "cloister doctor" says what it lacks`)
	}
	if f.simulate {
		platforms = append(platforms, attest.Platforms().Plain()...)
	}
	return platforms, local.Check(host.Spec{Platform: platforms[0]})
}

// shared returns a runner for tenants. They write their own rules, so this machine's
// network must not be in their reach.
func (f *serveRunnerFlags) shared() (*host.Local, error) {
	local, err := f.local(f.dirs)
	if err != nil {
		return nil, err
	}
	local.Cold, local.Gateway.PublicOnly = f.cold, true
	local.SimulatorDir = cmp.Or(f.sharedDir, local.SimulatorDir)
	return local, nil
}

func (f *serveRunnerFlags) open(ctx context.Context, home remote.Home) (*remote.Server, error) {
	local, err := f.shared()
	if err != nil {
		return nil, err
	}
	home.Shared = f.sharedDir
	o := f.options
	o.Runner, o.Simulator, o.ScratchDir, o.Logger = local, local.SimulatorDir, local.CacheDir, serverLog()
	if o.Platforms, err = f.offered(local); err != nil {
		return nil, err
	}
	server, err := home.Open(ctx, o)
	if errors.Is(err, remote.ErrNoRunner) && home.Shared != "" {
		return nil, withHint(errors.New(err.Error()), `"cloister serve export" writes the folder for --shared`)
	}
	// The first use takes seconds, which no client should wait for.
	if i := slices.IndexFunc(o.Platforms, attest.Platform.Simulated); err == nil && i >= 0 {
		if _, err := remote.Roots(o.Simulator, o.Platforms[i]); err != nil {
			server.Close()
			return nil, err
		}
	}
	return server, err
}

func (f *serveRunnerFlags) run(cmd *cobra.Command, home remote.Home, _ []string) error {
	// An empty address would mean every interface.
	if err := refuseEmptyFlags(cmd.Flags(), "listen", "monitor", "shared"); err != nil {
		return err
	}
	for name, zero := range map[string]bool{"cpus": f.options.CPUs == 0, "memory": f.options.Memory == 0, "grace": f.options.Grace == 0, "platform": len(f.platforms) == 0} {
		if zero && cmd.Flags().Changed(name) {
			return fmt.Errorf("--%s cannot be zero or empty", name)
		}
	}
	if f.options.PoolMemory == 0 && cmd.Flags().Changed("pool-memory") {
		f.options.PoolMemory = -1
	}
	if err := f.chooseHolder(cmd.Flags()); err != nil {
		return err
	}
	ctx, stop := untilSignal(cmd.Context())
	defer stop()
	server, err := f.open(ctx, home)
	if err != nil {
		return err
	}
	defer server.Close()
	api, monitor, err := listen(f.listen, f.monitor)
	if err != nil {
		return err
	}
	return server.Serve(ctx, api, monitor)
}

// listen opens a server's two ports. monitor is nil if it has no address.
func listen(apiAddress, monitorAddress string) (api, monitor net.Listener, err error) {
	if api, err = net.Listen("tcp", apiAddress); err != nil || monitorAddress == "" {
		return api, nil, err
	}
	if monitor, err = net.Listen("tcp", monitorAddress); err != nil {
		return nil, nil, errors.Join(err, api.Close())
	}
	return api, monitor, nil
}

func serverLog() *slog.Logger { return slog.New(slog.NewJSONHandler(os.Stderr, nil)) }
