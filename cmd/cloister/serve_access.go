package main

import (
	"cmp"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strconv"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/cmd/cloister/internal/flagtext"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/launcher/host/remote"
)

func runnerHome(dir string) (remote.Home, error) {
	if dir != "" {
		return remote.Home{Dir: dir}, nil
	}
	dirs, err := launcher.DefaultDirs()
	return remote.Home{Dir: filepath.Join(dirs.State, "runner")}, err
}

// withRunnerHome completes a command that works on a runner's folder.
func withRunnerHome(cmd *cobra.Command, run func(*cobra.Command, remote.Home, []string) error) *cobra.Command {
	dir := cmd.Flags().String("dir", "", "keep the runner's files in `DIR` (default: runner, in the state folder)")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		home, err := runnerHome(*dir)
		if err := cmp.Or(err, refuseEmptyFlags(cmd.Flags(), "dir", "url")); err != nil {
			return err
		}
		if err = run(cmd, home, args); errors.Is(err, remote.ErrNoRunner) {
			return withHint(err, `"cloister serve init" makes one`)
		}
		return err
	}
	return cmd
}

// runnerGroup fails with the same status as "serve" itself.
func runnerGroup(name, short string, commands ...*cobra.Command) *cobra.Command {
	group := reviewerGroup(name, short, commands...)
	group.Annotations = nil
	return group
}

func serveInitCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "init",
		Short: "Make a runner, and print the path of its first client's config",
		Long: `Make a runner's identity, the tenant "default", and a client's config, whose path is printed.
The config holds a token and names the runner's key, so "run --host FILE" needs nothing else.`,
		Example: "  cloister serve init\n  cloister serve init --url https://runner.example.com:7444",
		Args:    cobra.NoArgs,
	}
	url := cmd.Flags().String("url", "https://"+remote.DefaultAddress, "tell clients that the runner is at `URL`")
	return withRunnerHome(cmd, func(cmd *cobra.Command, home remote.Home, _ []string) error {
		if err := home.Init(cmd.Context(), *url); errors.Is(err, fs.ErrExist) {
			return withHint(fmt.Errorf("there is a runner in %s already", home.Dir), `"cloister serve token create" makes another client's config`)
		} else if err != nil {
			return err
		}
		say("made a runner in " + home.Dir + `; its client's config, for "run --host", holds a token`)
		_, err := fmt.Fprintln(cmd.OutOrStdout(), home.ConfigPath())
		return err
	})
}

func addQuota(flags *pflag.FlagSet, q *remote.Quota) {
	flags.IntVar(&q.VMs, "vms", q.VMs, "allow `N` VMs at once")
	flags.IntVar(&q.CPUs, "cpus", q.CPUs, "allow `N` CPUs in all")
	flags.Var((*flagtext.Size)(&q.Memory), "memory", "allow `SIZE` of memory in all")
	flags.Var((*flagtext.Size)(&q.Scratch), "scratch", "allow `SIZE` of scratch disks in all")
	flags.Var((*flagtext.Size)(&q.Storage), "storage", "keep `SIZE` of uploaded boot files and images")
	flags.DurationVar((*time.Duration)(&q.Keep), "keep", time.Duration(q.Keep), "let a VM outlive its client for `DURATION`")
	for name, size := range map[string]int64{"memory": q.Memory, "scratch": q.Scratch, "storage": q.Storage} {
		if size > 0 {
			flags.Lookup(name).DefValue = showQuota(size)
		}
	}
}

func showQuota(size int64) string {
	for i, unit := range []string{"G", "M", "K"} {
		if shift := 30 - 10*i; size > 0 && size%(1<<shift) == 0 {
			return strconv.FormatInt(size>>shift, 10) + unit
		}
	}
	return strconv.FormatInt(size, 10)
}

func serveTenantCommand() *cobra.Command {
	quota := remote.DefaultQuota()
	create := withRunnerHome(&cobra.Command{
		Use: "create NAME", Short: "Add a tenant", Args: cobra.ExactArgs(1),
		Example: "  cloister serve tenant create cardiology --vms 4 --memory 16G\n  cloister serve token create --tenant cardiology > cardiology.json",
	}, func(cmd *cobra.Command, home remote.Home, args []string) error {
		return home.CreateTenant(cmd.Context(), args[0], quota)
	})
	addQuota(create.Flags(), &quota)

	set := withRunnerHome(&cobra.Command{
		Use: "set NAME", Short: "Change the parts of a tenant's quota that are given", Example: "  cloister serve tenant set cardiology --cpus 32", Args: cobra.ExactArgs(1),
	}, func(cmd *cobra.Command, home remote.Home, args []string) error {
		return home.SetQuota(cmd.Context(), args[0], func(q *remote.Quota) {
			current := new(pflag.FlagSet)
			addQuota(current, q)
			cmd.Flags().Visit(func(flag *pflag.Flag) { _ = current.Set(flag.Name, flag.Value.String()) }) // fails only for --dir
		})
	})
	addQuota(set.Flags(), new(remote.Quota))

	type row struct {
		Name  string       `json:"name"`
		Quota remote.Quota `json:"quota"`
	}
	list := listTenants(&cobra.Command{Use: "ls", Short: "List the tenants and their quotas", Example: "  cloister serve tenant ls"},
		func(t remote.Tenant) []row { return []row{{t.Name, t.Quota}} }, "NAME\tVMS\tCPUS\tMEMORY\tSCRATCH\tSTORAGE\tKEEP", func(r row) []string {
			q := r.Quota
			return []string{r.Name, strconv.Itoa(q.VMs), strconv.Itoa(q.CPUs), showQuota(q.Memory), showQuota(q.Scratch), showQuota(q.Storage), time.Duration(q.Keep).String()}
		})
	remove := withRunnerHome(&cobra.Command{
		Use: "rm NAME", Short: "Remove a tenant with its tokens, VMs and files", Example: "  cloister serve tenant rm cardiology", Args: cobra.ExactArgs(1),
	}, func(cmd *cobra.Command, home remote.Home, args []string) error {
		return home.RemoveTenant(cmd.Context(), args[0])
	})
	return runnerGroup("tenant", "Create, change, list and remove a runner's tenants", create, set, list, remove)
}

// listTenants completes a command that prints rows for each tenant, as a table or as JSON.
func listTenants[T any](cmd *cobra.Command, rowsOf func(remote.Tenant) []T, heading string, cells func(T) []string) *cobra.Command {
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.Args = cobra.NoArgs
	return withRunnerHome(cmd, func(cmd *cobra.Command, home remote.Home, _ []string) error {
		tenants, err := home.Tenants()
		if err != nil {
			return err
		}
		rows := []T{}
		for _, t := range tenants {
			rows = append(rows, rowsOf(t)...)
		}
		if *asJSON {
			return printable.JSON(cmd.OutOrStdout(), rows)
		}
		table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
		_, _ = fmt.Fprintln(table, heading) // Flush reports any failure
		for _, row := range rows {
			_ = writeRow(table, "\t", cells(row))
		}
		return table.Flush()
	})
}

func serveTokenCommand() *cobra.Command {
	type row struct {
		ID      string    `json:"id"`
		Tenant  string    `json:"tenant"`
		Name    string    `json:"name,omitempty"`
		Created time.Time `json:"created"`
		Expires time.Time `json:"expires,omitzero"`
	}
	list := listTenants(&cobra.Command{Use: "ls", Short: "List the tokens", Example: "  cloister serve token ls"}, func(tenant remote.Tenant) (rows []row) {
		for _, t := range tenant.Tokens {
			rows = append(rows, row{t.ID, tenant.Name, t.Name, t.Created, t.Expires})
		}
		return rows
	}, "ID\tTENANT\tNAME\tEXPIRES", func(r row) []string { return []string{r.ID, r.Tenant, cmp.Or(r.Name, "-"), showTime(r.Expires)} })
	remove := withRunnerHome(&cobra.Command{
		Use: "rm ID", Short: "Revoke a token, and end its connections", Example: "  cloister serve token rm 5f1c0a9be2d47386", Args: cobra.ExactArgs(1),
	}, func(cmd *cobra.Command, home remote.Home, args []string) error {
		return home.RevokeToken(cmd.Context(), args[0])
	})
	return runnerGroup("token", "Create, list and revoke a runner's tokens", serveTokenCreateCommand(), list, remove)
}

func serveTokenCreateCommand() *cobra.Command {
	var token remote.Token
	cmd := &cobra.Command{
		Use:     "create",
		Short:   "Print a client's config with a new token, which cannot be shown again",
		Example: "  cloister serve token create --name analyst --expires 720h > analyst.json",
		Args:    cobra.NoArgs,
	}
	flags := cmd.Flags()
	tenant := flags.String("tenant", remote.DefaultTenant, "make it for the tenant `NAME`")
	life := flags.Duration("expires", 0, "end it after `DURATION`, such as 720h (default: never)")
	flags.StringVar(&token.Name, "name", "", "note `TEXT` beside it")
	return withRunnerHome(cmd, func(cmd *cobra.Command, home remote.Home, _ []string) error {
		if flags.Changed("expires") {
			token.Expires = time.Now().Add(*life)
		}
		makePrivate(cmd.OutOrStdout())
		config, id, err := home.CreateToken(cmd.Context(), *tenant, token)
		if err != nil {
			return err
		}
		say("made the token " + id)
		return printable.JSON(cmd.OutOrStdout(), config)
	})
}

func serveRootsCommand() *cobra.Command {
	var f hostFlags
	cmd := &cobra.Command{
		Use:   "roots",
		Short: "Print the roots of a runner's simulated evidence or TPMs, in PEM",
		Long: `Print the roots that sign this installation's evidence where there is no TEE, or with --host a
remote runner's. A policy, a broker or an auditor needs them to accept that runner's guests.`,
		Example: "  cloister serve roots --host runner.json > roots.pem\n  cloister serve roots --platform tpm",
		Args:    cobra.NoArgs,
	}
	f.addAddress(cmd.Flags())
	name := cmd.Flags().String("platform", string(attest.DefaultSimulation), "the `PLATFORM`: "+attest.Platforms().Plain().String())
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		client := newClient()
		platform, err := namedPlatform(*name, false)
		if err := cmp.Or(err, refuseEmptyFlags(cmd.Flags(), "platform"), f.apply(client, false)); err != nil {
			return err
		}
		var roots []*x509.Certificate
		if runner, ok := client.Runner.(host.Remote); ok {
			roots, err = runner.Roots(cmd.Context(), platform)
		} else if client.Dirs, err = launcher.DefaultDirs(); err == nil {
			roots, err = remote.Roots(client.Dirs.Simulator(), platform)
		}
		for _, root := range roots {
			err = cmp.Or(err, pem.Encode(cmd.OutOrStdout(), &pem.Block{Type: "CERTIFICATE", Bytes: root.Raw}))
		}
		return err
	}
	return cmd
}
