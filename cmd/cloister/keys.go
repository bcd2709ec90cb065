package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/keys/seal"
	"github.com/cloister/cloister/launcher"
)

const (
	brokerVariable = "CLOISTER_BROKER"
	tokenVariable  = "CLOISTER_BROKER_TOKEN"
)

func keysCommand() *cobra.Command {
	cmd := reviewerGroup("keys", "Run and administer a key broker",
		keysInitCommand(), keysPutCommand(), keysListCommand(), keysRotateCommand(), keysRemoveCommand(), keysPolicyCommand(),
		keysPublicCommand(), keysFilesCommand(), keysJWKSCommand(), keysTokenCommand(), keysTenantCommand(), keysLogCommand(), keysServeCommand(),
		keysBackupCommand(), keysRestoreCommand(), keysConfirmCommand(), keysRekeyCommand())
	cmd.Long = `A key broker keeps secrets, and releases each only to an attested guest and a job that
its policy allows.

These commands act on the broker in this installation's state folder, whether or not it is
being served. With --broker or $` + brokerVariable + ` they act on a server, by a token.

The exit status is 0 if done, 1 if a log does not verify, and 2 on any other failure.`
	return cmd
}

// brokerFlags name a server, and the token for it.
type brokerFlags struct {
	url, tokenFile, key string
	tokenFlag           string
	flags               *pflag.FlagSet
}

func (f *brokerFlags) add(flags *pflag.FlagSet, tokenFlag string) {
	f.flags, f.tokenFlag = flags, tokenFlag
	flags.StringVar(&f.url, "broker", "", "use the key broker at `URL` (default: $"+brokerVariable+")")
	flags.StringVar(&f.tokenFile, tokenFlag, "", "read the broker's token from `FILE` (default: the token in $"+tokenVariable+")")
	flags.StringVar(&f.key, "broker-key", "", "require the broker to be the one with the public `KEY[/TENANT]` (default: as the token says)")
}

// refuseEmptyFlags keeps a shell variable that is unset from selecting a default.
func refuseEmptyFlags(flags *pflag.FlagSet, names ...string) error {
	for _, name := range names {
		if flag := flags.Lookup(name); flag != nil && flag.Changed && flag.Value.String() == "" {
			return fmt.Errorf("--%s is empty", name)
		}
	}
	return nil
}

func (f *brokerFlags) check() error {
	return refuseEmptyFlags(f.flags, "broker", f.tokenFlag, "broker-key", "tenant", "dir", "store")
}

func (f *brokerFlags) address() string { return cmp.Or(f.url, os.Getenv(brokerVariable)) }

// token returns "" if there is none.
func (f *brokerFlags) token() (string, error) {
	if _, err := keys.TokenKey(f.tokenFile); err == nil {
		return "", fmt.Errorf("others can read a token on a command line: revoke this one, and give --%s a file", f.tokenFlag)
	}
	if f.tokenFile != "" {
		return keys.ReadToken(f.tokenFile)
	}
	return os.Getenv(tokenVariable), nil
}

// splitBrokerKey reads KEY[/TENANT].
func splitBrokerKey(text string) (key manifest.Bytes32, tenant string, err error) {
	text, tenant, named := strings.Cut(strings.TrimSpace(text), "/")
	if err := key.UnmarshalText([]byte(text)); err != nil {
		return key, "", fmt.Errorf("--broker-key: %w", err)
	} else if named && tenant == "" {
		return key, "", errors.New(`--broker-key: no tenant follows the "/"`)
	}
	return key, tenant, nil
}

func (f *brokerFlags) givenKey() (manifest.Bytes32, error) {
	key, _, err := splitBrokerKey(f.key)
	return key, err
}

// tenants returns the tenant that --broker-key or else the token names, by its broker's key.
func (f *brokerFlags) tenants() map[manifest.Bytes32]string {
	known := make(map[manifest.Bytes32]string)
	token, _ := f.token() // what is wrong with either is reported where it is needed
	if key, tenant, err := keys.TokenIssuer(token); err == nil && tenant != keys.DefaultTenant {
		known[key] = tenant
	}
	if key, tenant, _ := splitBrokerKey(f.key); tenant != "" {
		known[key] = tenant
	}
	return known
}

// pinned returns client if it is the broker that --broker-key names.
func (f *brokerFlags) pinned(client *keys.Client, err error) (*keys.Client, error) {
	if err != nil || f.key == "" {
		return client, err
	}
	key, tenant, err := splitBrokerKey(f.key)
	token, _ := f.token()
	if _, actual, _ := keys.TokenIssuer(token); err == nil && key != client.Key() {
		err = fmt.Errorf("that is the broker %s, and --broker-key names %s", client.Key(), key)
	} else if err == nil && tenant != "" && tenant != actual {
		err = fmt.Errorf("--broker-key names the tenant %q, and no token of that tenant was given", tenant)
	}
	if err != nil {
		return nil, errors.Join(err, client.Close())
	}
	return client, nil
}

func (f *brokerFlags) connect() (*keys.Client, error) {
	token, err := f.token()
	if err != nil {
		return nil, err
	} else if token == "" {
		return nil, withHint(errors.New("the broker needs a token"), "give --"+f.tokenFlag+" FILE, or set "+tokenVariable)
	}
	return f.pinned(keys.Connect(f.address(), token))
}

// identity finds the broker's key with no network: as given, in the token, or in home.
func (f *brokerFlags) identity(home keys.Home) (manifest.Bytes32, error) {
	if f.key != "" {
		return f.givenKey()
	}
	token, err := f.token()
	if err != nil {
		return manifest.Bytes32{}, err
	} else if token != "" {
		return keys.TokenKey(token)
	}
	key, err := home.Key()
	if f.address() != "" || errors.Is(err, keys.ErrNoBroker) {
		err = withHint(errors.New("the broker's key is not known"), "give --broker-key KEY, or one of its tokens")
	}
	return key, err
}

// A namedBroker can stand in a manifest that is never run.
type namedBroker struct {
	keys.Releaser
	key manifest.Bytes32
}

func (b namedBroker) Key() manifest.Bytes32 { return b.key }

// releaser returns the broker of the sealed inputs and of the secrets that name no file, or nil.
func (f *jobFlags) releaser(inputs []launcher.Input) (keys.Releaser, error) {
	// A draft takes an input's broker from the file.
	needed := slices.ContainsFunc(f.secrets, func(s string) bool { return !strings.Contains(s, "=") }) ||
		!f.drafting && slices.ContainsFunc(inputs, func(in launcher.Input) bool {
			_, err := seal.Inspect(in.Path)
			return err == nil
		})
	if err := f.broker.check(); err != nil || !needed {
		return nil, err
	}
	if f.drafting {
		home, err := new(homeFlags).home()
		if err != nil {
			return nil, err
		}
		key, err := f.broker.identity(home)
		return namedBroker{key: key}, err
	}
	if f.broker.address() == "" {
		return nil, nil
	}
	return f.broker.connect()
}

// homeFlags name a broker whose store can be reached from here.
type homeFlags keys.Home

func (f *homeFlags) add(flags *pflag.FlagSet) {
	flags.StringVar(&f.Dir, "dir", "", "keep the broker's files in `DIR` (default: broker, in the state folder)")
	flags.StringVar(&f.Store, "store", "", "keep its records in `STORE`: bolt, or a postgres:// URL (default: as set by init, or bolt)")
	flags.StringArrayVar(&f.MasterKeys, "master-key", nil,
		"unlock them by `KEY`: file:PATH, passphrase:PATH, passphrase-env:VARIABLE, tpm:DEVICE or vault:URL (default: as set by init, or a file in DIR)")
}

func (f *homeFlags) home() (keys.Home, error) {
	home := keys.Home(*f)
	dirs, err := launcher.DefaultDirs()
	if err == nil {
		home.Marks = filepath.Join(dirs.State, "marks")
	}
	if home.Dir != "" {
		return home, nil
	}
	home.Dir = filepath.Join(dirs.State, "broker")
	return home, err
}

// withHome completes a command that needs the store itself.
func withHome(cmd *cobra.Command, run func(*cobra.Command, keys.Home, []string) error) *cobra.Command {
	var f homeFlags
	f.add(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		home, err := f.home()
		if err := cmp.Or(err, refuseEmptyFlags(cmd.Flags(), "dir", "store")); err != nil {
			return err
		}
		return hintInit(run(cmd, home, args))
	}
	return cmd
}

func hintInit(err error) error {
	if errors.Is(err, keys.ErrNoBroker) {
		return withHint(err, `"cloister keys init" makes one`)
	}
	return err
}

// adminFlags name a broker either way.
type adminFlags struct {
	server brokerFlags
	local  homeFlags
	tenant string
}

func (f *adminFlags) add(flags *pflag.FlagSet) {
	f.server.add(flags, "token-file")
	f.local.add(flags)
	flags.StringVar(&f.tenant, "tenant", "", "as the operator, act on the tenant `NAME` (default \"default\")")
}

func (f *adminFlags) open(ctx context.Context) (*keys.Client, error) {
	if err := f.server.check(); err != nil {
		return nil, err
	}
	local := f.local.Dir != "" || f.local.Store != "" || len(f.local.MasterKeys) > 0
	switch {
	case local && (f.server.url != "" || f.server.tokenFile != ""):
		return nil, errors.New("--broker and --token-file are for a server, and --dir, --store and --master-key for a store here: give one kind")
	case !local && f.server.address() != "":
		return f.server.connect()
	case f.server.tokenFile != "":
		return nil, errors.New("--token-file needs --broker")
	}
	home, err := f.local.home()
	if err != nil {
		return nil, err
	}
	client, err := f.server.pinned(home.Client(ctx))
	if err == nil && client.Held != "" {
		say("warning: the broker's store " + holdCauses[client.Held] + `, and may show what was removed: it releases nothing until "cloister keys confirm"`)
	}
	return client, hintInit(err)
}

func (f *adminFlags) use(ctx context.Context, run func(*keys.Client) error) error {
	client, err := f.open(ctx)
	if err != nil {
		return err
	}
	client.Tenant = f.tenant
	return errors.Join(run(client), client.Close())
}

// withClient completes a command that works on a server as on a store.
func withClient(cmd *cobra.Command, run func(*cobra.Command, *keys.Client, []string) error) *cobra.Command {
	var f adminFlags
	f.add(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return f.use(cmd.Context(), func(client *keys.Client) error { return run(cmd, client, args) })
	}
	return cmd
}

// listCommand completes a command that prints a table, or JSON.
func listCommand[T any](cmd *cobra.Command, fetch func(*keys.Client, context.Context) ([]T, error), heading string, row func(T) []string) *cobra.Command {
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	if cmd.Args == nil {
		cmd.Args = cobra.NoArgs
	}
	return withClient(cmd, func(cmd *cobra.Command, client *keys.Client, _ []string) error {
		items, err := fetch(client, cmd.Context())
		if err != nil {
			return err
		} else if *asJSON {
			return printable.JSON(cmd.OutOrStdout(), items)
		}
		table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
		_, _ = fmt.Fprintln(table, heading) // Flush reports any failure
		for _, item := range items {
			_ = writeRow(table, "\t", row(item))
		}
		return table.Flush()
	})
}

func writeRow(w io.Writer, separator string, cells []string) error {
	for i, cell := range cells {
		cells[i] = strings.ReplaceAll(printable.Lines(cell), "\n", `\n`)
	}
	_, err := fmt.Fprintln(w, strings.Join(cells, separator))
	return err
}
