package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/collateral"
	"github.com/cloister/cloister/attest/receipt"
	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/cmd/cloister/internal/flagtext"
	"github.com/cloister/cloister/cmd/cloister/internal/show"
	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/launcher/audit"
	"github.com/cloister/cloister/policies"
)

// auditFlags are those of verify that concern only a receipt.
type auditFlags struct {
	required, anyOutcome    bool
	disclosure, out         string
	stdin, stdout           string
	release                 releaseFlags
	brokers, labels, inputs []string
}

var auditFlagNames = []string{"disclosure", "broker-key", "label", "in", "out", "stdin", "stdout", "any-outcome", "release", "release-key"}

func addDisclosureFlag(flags *pflag.FlagSet, name *string) {
	flags.StringVar(name, "disclosure", "", "open a receipt's hidden values with `FILE` (default: the receipt's name and "+disclosureSuffix+", if it is there)")
}

func (f *auditFlags) add(flags *pflag.FlagSet) {
	flags.BoolVar(&f.required, "receipt", false, "refuse bare evidence; each flag for receipts implies this")
	flags.BoolVar(&f.anyOutcome, "any-outcome", false, "accept the receipt of a job that failed, was cut short or lost output")
	f.release.add(flags, "require a receipt's guest to be that of")
	addDisclosureFlag(flags, &f.disclosure)
	flags.StringArrayVar(&f.brokers, "broker-key", nil, "require a receipt to hold a release by the broker with the public `KEY[/TENANT]`, and trust its clock")
	flags.StringArrayVar(&f.labels, "label", nil, "require `KEY=VALUE` among a receipt's labels")
	flags.StringArrayVar(&f.inputs, "in", nil, "require a receipt's inputs to be exactly these, each `PATH[:NAME]`")
	flags.StringVar(&f.out, "out", "", "require `DIR` to hold exactly a receipt's output, sealed or opened")
	flags.StringVar(&f.stdin, "stdin", "", "require `FILE` to be what a receipt's workload was sent on stdin (default: with --in, nothing)")
	flags.StringVar(&f.stdout, "stdout", "", "require `FILE` to be what a receipt's workload wrote to stdout")
}

// readEither reads evidence or a receipt, which may be the longer.
func readEither(cmd *cobra.Command, path string) (data []byte, isReceipt bool, err error) {
	in, err := openInput(cmd, path)
	if err != nil {
		return nil, false, err
	}
	defer func() { _ = in.Close() }()
	if data, err = io.ReadAll(io.LimitReader(in, attest.MaxSize+1)); err != nil || !audit.IsReceipt(data) {
		return data, false, err
	}
	if len(data) <= attest.MaxSize {
		return data, true, nil
	}
	rest, err := io.ReadAll(io.LimitReader(in, receipt.MaxSize-attest.MaxSize))
	return append(data, rest...), true, err
}

// findDisclosure may take a file that lies about, since nothing in one is trusted.
func findDisclosure(named, receiptPath string) (*receipt.Disclosure, error) {
	if named == "" {
		named = receiptPath + disclosureSuffix
		if _, err := os.Stat(named); receiptPath == "-" || errors.Is(err, fs.ErrNotExist) {
			return nil, nil
		}
	}
	return audit.ReadDisclosure(named)
}

// parseBroker reads --broker-key. tenant, which may be empty, is for a key that names none.
func parseBroker(text, tenant string) (audit.Broker, error) {
	key, named, err := splitBrokerKey(text)
	return audit.Broker{Key: key, Tenant: cmp.Or(named, tenant, keys.DefaultTenant)}, err
}

func (f *verifyFlags) auditOptions(cmd *cobra.Command, path string) (o audit.Options, err error) {
	if err := refuseEmptyFlags(cmd.Flags(), "disclosure", "out", "stdin", "stdout"); err != nil {
		return o, err
	}
	if cmd.Flags().Changed("ear") || cmd.Flags().Changed("report-data") {
		return o, fmt.Errorf("--ear and --report-data are for evidence, and %s is a receipt", inputName(path))
	}
	o = audit.Options{
		At: f.at.Time, Manifest: f.hostData, Labels: make(map[string]string),
		Out: f.audit.out, Stdin: f.audit.stdin, Stdout: f.audit.stdout, AnyOutcome: f.audit.anyOutcome,
		Attach: func(e *attest.Evidence) error { return f.attachAll(cmd, e) },
	}
	if o.Published, err = f.audit.release.guests(); err != nil {
		return o, asRefusedRelease(err, statusNo)
	} else if f.simulate {
		o.Bundles = localGuests(false)
	}
	for _, text := range f.audit.brokers {
		broker, err := parseBroker(text, "")
		if err != nil {
			return o, err
		}
		o.Brokers = append(o.Brokers, broker)
	}
	for _, text := range f.audit.labels {
		key, value, _ := strings.Cut(text, "=")
		if earlier, ok := o.Labels[key]; key == "" || ok && earlier != value {
			return o, fmt.Errorf("--label %q: want KEY=VALUE, and one value for each key", text)
		}
		o.Labels[key] = value
	}
	for _, text := range f.audit.inputs {
		in, err := flagtext.Input(text)
		if err != nil {
			return o, err
		}
		name, err := in.SandboxName()
		if err != nil {
			return o, err
		}
		o.Inputs = append(o.Inputs, audit.Input{Path: in.Path, Name: name})
	}
	o.Disclosure, err = findDisclosure(f.audit.disclosure, path)
	return o, err
}

func (f *verifyFlags) verifyReceipt(cmd *cobra.Command, path string, data []byte, policy *policies.Policy) error {
	o, err := f.auditOptions(cmd, path)
	if err != nil {
		return err
	}
	o.Policy = policy
	// An auditor needs no home folder, and a policy can name roots in place of these.
	o.SimRoots, _ = localSimRoots()
	if o.Source, err = cachedSource(collateral.Options{}); err != nil {
		return err
	}
	verdict, err := audit.Verify(cmd.Context(), data, o)
	if err != nil {
		return err
	}
	if f.json {
		err = printable.JSON(cmd.OutOrStdout(), verdict)
	} else {
		err = show.ReceiptVerdict(cmd.OutOrStdout(), verdict)
	}
	if err != nil {
		return &exitError{statusUndecided, err}
	}
	if exit := verdictStatus(verdict.Verdict); exit != nil {
		return exit
	}
	return nil
}

func inspectReceipt(cmd *cobra.Command, path string, data []byte, disclosure string, asJSON bool) error {
	d, err := findDisclosure(disclosure, path)
	if err != nil {
		return err
	}
	summary, evidence, err := audit.Inspect(data, d)
	if err != nil {
		return fmt.Errorf("%s: %w", inputName(path), err)
	}
	if asJSON {
		return printable.JSON(cmd.OutOrStdout(), inspected(evidence, "receipt", summary))
	}
	return show.Receipt(cmd.OutOrStdout(), evidence, summary)
}
