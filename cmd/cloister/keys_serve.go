package main

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime/debug"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/attest/collateral"
	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/launcher"
)

func keysInitCommand() *cobra.Command {
	return withHome(&cobra.Command{
		Use:   "init",
		Short: "Make a broker, and print its public key",
		Long: `Make a broker with a new identity, and print its public key.

The first --master-key is the one in daily use. Any other opens the store and its backups
too, so give a spare if the first is a TPM. A key file that does not exist is made.`,
		Example: `  cloister keys init
  cloister keys init --master-key tpm:/dev/tpmrm0 --master-key file:/media/safe/spare.key
  cloister keys init --store postgres://broker@db.example.com/keys --master-key vault:https://vault.example.com:8200/transit/cloister`,
		Args: cobra.NoArgs,
	}, func(cmd *cobra.Command, home keys.Home, _ []string) error {
		key, err := home.Init(cmd.Context())
		if err != nil {
			return err
		}
		if say("made a broker in " + home.Dir); len(home.MasterKeys) == 0 {
			say("its master key is master.key there: keep a copy apart from the backups, which are useless without it")
		}
		_, err = fmt.Fprintln(cmd.OutOrStdout(), key)
		return err
	})
}

func keysBackupCommand() *cobra.Command {
	return withClient(&cobra.Command{
		Use:     "backup FILE",
		Short:   "Save the whole broker in a new file, with its secrets still encrypted",
		Example: "  cloister keys backup monday.backup",
		Args:    cobra.ExactArgs(1),
	}, func(cmd *cobra.Command, client *keys.Client, args []string) error {
		return client.Backup(cmd.Context(), args[0])
	})
}

func keysRestoreCommand() *cobra.Command {
	return withHome(&cobra.Command{
		Use:     "restore FILE",
		Short:   "Make a broker from a backup, in an empty store of either kind",
		Example: "  cloister keys restore monday.backup --master-key file:/media/safe/spare.key\n  cloister keys confirm",
		Args:    cobra.ExactArgs(1),
	}, func(cmd *cobra.Command, home keys.Home, args []string) error {
		backup, err := openInput(cmd, args[0])
		if err != nil {
			return err
		}
		defer func() { _ = backup.Close() }()
		key, err := home.Restore(cmd.Context(), backup)
		if err != nil {
			return err
		}
		say("restored the broker in " + home.Dir + `. It releases nothing until "cloister keys confirm", which with --dry-run shows what it has lost`)
		say("versions of secrets and sealing keys that were made after the backup are lost, and their numbers are not used again")
		_, err = fmt.Fprintln(cmd.OutOrStdout(), key)
		return err
	})
}

func keysRekeyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "rekey --to KEY",
		Short: "Encrypt the store anew under other master keys",
		Long: `Encrypt the store anew, so that only the keys given with --to open it. Name any spare again.
The broker keeps its identity, and earlier backups keep needing an earlier key.

Stop a server of a bbolt store first. Restart the servers of a PostgreSQL store afterwards.`,
		Example: "  cloister keys rekey --to tpm:/dev/tpmrm0 --to file:/media/safe/spare.key",
		Args:    cobra.NoArgs,
	}
	to := cmd.Flags().StringArray("to", nil, "a new master `KEY`, as for --master-key")
	return withHome(cmd, func(cmd *cobra.Command, home keys.Home, _ []string) error {
		if len(*to) == 0 {
			return errors.New("name the new master key with --to")
		}
		return home.Rekey(cmd.Context(), *to)
	})
}

type serveFlags struct {
	listen, monitor string
	rate            int
	offline         bool
	vendors         collateral.Options
}

func keysServeCommand() *cobra.Command {
	var f serveFlags
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Serve the broker over TLS",
		Long: `Serve the broker over TLS, until SIGINT or SIGTERM. It writes JSON Lines to standard error.
The first line has its URL.`,
		Example: "  cloister keys serve\n  cloister keys serve --listen :7443 --monitor 127.0.0.1:9443",
		Args:    cobra.NoArgs,
	}
	flags := cmd.Flags()
	flags.StringVar(&f.listen, "listen", "127.0.0.1:7443", "take clients at `ADDRESS`")
	flags.StringVar(&f.monitor, "monitor", "", "serve /healthz and /metrics at `ADDRESS`, in plain HTTP")
	flags.IntVar(&f.rate, "rate", keys.DefaultRate, "take `N` requests a second from a token, and ten times that from a tenant")
	flags.BoolVar(&f.offline, "offline", false, "ask no vendor for collateral: use only the evidence and the cache")
	flags.StringVar(&f.vendors.KDS, "kds-url", cmp.Or(os.Getenv("CLOISTER_KDS_URL"), collateral.AMDKDS), "AMD's key distribution service, or a mirror's `URL`")
	flags.StringVar(&f.vendors.PCS, "pcs-url", cmp.Or(os.Getenv("CLOISTER_PCS_URL"), collateral.IntelPCS), "Intel's provisioning certification service, or a mirror's `URL`")
	return withHome(cmd, f.run)
}

func (f *serveFlags) options() (keys.Options, error) {
	options := keys.Options{Rate: f.rate, Logger: slog.New(slog.NewJSONHandler(os.Stderr, nil))}
	if f.rate < 1 || f.rate > 1e6 {
		return options, errors.New("--rate must be from 1 to 1000000")
	}
	if f.offline {
		f.vendors = collateral.Options{}
	}
	// A server with no home folder only goes without a cache and a simulator.
	if dirs, err := launcher.DefaultDirs(); err == nil {
		f.vendors.CacheDir, options.Simulator = dirs.Collateral(), dirs.Simulator()
	}
	var err error
	options.Source, err = collateral.New(f.vendors)
	return options, err
}

func (f *serveFlags) run(cmd *cobra.Command, home keys.Home, _ []string) (err error) {
	options, err := f.options()
	// An empty address would mean every interface.
	if err := cmp.Or(err, refuseEmptyFlags(cmd.Flags(), "listen")); err != nil {
		return err
	}
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(keys.GCPercent)
	}
	ctx, stop := untilSignal(cmd.Context())
	defer stop()
	server, err := home.Open(ctx, options)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, server.Close()) }()
	api, monitor, err := listen(f.listen, f.monitor)
	if err != nil {
		return err
	}
	return server.Serve(ctx, api, monitor)
}
