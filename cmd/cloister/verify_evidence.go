package main

import (
	"bytes"
	"cmp"
	"context"
	"crypto/x509"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/collateral"
	"github.com/cloister/cloister/attest/shared/smallfile"
	"github.com/cloister/cloister/attest/sim"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/policies"
)

// The statuses of the reviewer's commands.
const (
	statusNo        = 1
	statusUndecided = 2
)

func reviewerAnnotations() map[string]string {
	return map[string]string{failureStatus: fmt.Sprint(statusUndecided)}
}

// evidenceFlags are the flags of every command that verifies evidence.
type evidenceFlags struct {
	companions []string
	at         timeFlag
	offline    bool
	kds, pcs   string

	// patient is set by commands that write down what is current.
	patient bool
	source  attest.Source
}

func (f *evidenceFlags) addCompanions(flags *pflag.FlagSet) {
	flags.StringArrayVar(&f.companions, "collateral", nil,
		"use the file or folder `PATH`: certificates, revocation lists, Intel's JSON, event logs, a TPM's signature and key")
}

func (f *evidenceFlags) add(flags *pflag.FlagSet) {
	f.addCompanions(flags)
	flags.Var(&f.at, "at", "judge as of `TIME`, such as 2026-03-18 or 2026-03-18T09:30:00Z (default: now)")
	flags.BoolVar(&f.offline, "offline", false, "use no network, only the evidence, --collateral and the cache")
	flags.StringVar(&f.kds, "kds-url", cmp.Or(os.Getenv("CLOISTER_KDS_URL"), collateral.AMDKDS), "AMD's key distribution service, or a mirror's `URL`")
	flags.StringVar(&f.pcs, "pcs-url", cmp.Or(os.Getenv("CLOISTER_PCS_URL"), collateral.IntelPCS), "Intel's provisioning certification service, or a mirror's `URL`")
}

func (f *evidenceFlags) now() time.Time {
	if f.at.IsZero() {
		return time.Now()
	}
	return f.at.Time
}

// read parses the evidence at path, or on standard input for "-".
func (f *evidenceFlags) read(cmd *cobra.Command, path string) (*attest.Evidence, error) {
	data, err := readInput(cmd, path)
	if err != nil {
		return nil, err
	}
	return f.parse(cmd, path, data)
}

func (f *evidenceFlags) parse(cmd *cobra.Command, path string, data []byte) (*attest.Evidence, error) {
	evidence, err := attest.Parse(data)
	if err != nil {
		return nil, withHint(fmt.Errorf("%s: %w", inputName(path), err), whyUnreadable(data))
	}
	return evidence, f.attachAll(cmd, evidence)
}

func (f *evidenceFlags) attachAll(cmd *cobra.Command, evidence *attest.Evidence) error {
	for _, companion := range f.companions {
		if err := attach(cmd, evidence, companion); err != nil {
			return fmt.Errorf("--collateral %s: %w", companion, err)
		}
	}
	return nil
}

// whyUnreadable names the usual ways in which saving spoils evidence.
func whyUnreadable(data []byte) string {
	text := bytes.TrimSpace(smallfile.Text(data))
	switch {
	case len(text) == 0:
		return "it is empty"
	case !utf8.Valid(text):
	case bytes.Contains(text, []byte("\x1b[")), bytes.Contains(text, []byte("```")):
		return "it holds a terminal's color codes or a Markdown fence; remove them"
	case text[0] == '{' || bytes.HasPrefix(text, []byte("//")):
		if err := json.Unmarshal(text, new(json.RawMessage)); err != nil {
			return "it is not valid JSON: " + err.Error()
		}
	}
	return "evidence may be binary, hex, base64, PEM or JSON, and must be whole and unedited"
}

func attach(cmd *cobra.Command, evidence *attest.Evidence, path string) error {
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return evidence.AttachDir(path)
	}
	data, err := readInput(cmd, path)
	if err != nil {
		return err
	}
	return evidence.Attach(data)
}

// cachedSource returns this installation's cache, with the services in options behind it.
func cachedSource(options collateral.Options) (attest.Source, error) {
	// A reviewer with no home folder only goes without a cache.
	if dirs, err := launcher.DefaultDirs(); err == nil {
		options.CacheDir = dirs.Collateral()
	}
	return collateral.New(options)
}

// verify checks that evidence is authentic under policy's roots.
func (f *evidenceFlags) verify(ctx context.Context, evidence *attest.Evidence, policy *policies.Policy) (*attest.Result, error) {
	return f.verifyWith(ctx, evidence, policy.Verifier(nil))
}

// verifyWith gives a new verifier the flags' source and time, and this installation's simulator.
func (f *evidenceFlags) verifyWith(ctx context.Context, evidence *attest.Evidence, verifier *attest.Verifier) (*attest.Result, error) {
	if f.source == nil {
		options := collateral.Options{KDS: f.kds, PCS: f.pcs, Patient: f.patient, HandOver: handOverRefresh}
		if f.offline {
			options = collateral.Options{}
		}
		source, err := cachedSource(options)
		if err != nil {
			return nil, err
		}
		f.source = source
	}
	if evidence.Platform().Simulated() {
		roots, err := localSimRoots()
		if err != nil {
			return nil, err
		}
		verifier.SimRoots = append(verifier.SimRoots, roots...)
	}
	verifier.Source, verifier.Now = f.source, f.now
	return verifier.Verify(ctx, evidence)
}

// localSimRoots makes simulated evidence checkable. Only a policy or a flag
// makes it acceptable.
func localSimRoots() ([]*x509.Certificate, error) {
	dirs, err := launcher.DefaultDirs()
	if err != nil {
		return nil, err
	}
	return sim.Roots(dirs.Simulator())
}

// readInput reads one byte more than attest takes, so that attest refuses a
// longer input, even an endless one, at once.
func readInput(cmd *cobra.Command, path string) ([]byte, error) {
	in, err := openInput(cmd, path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = in.Close() }()
	return io.ReadAll(io.LimitReader(in, attest.MaxSize+1))
}

func inputName(path string) string {
	if path == "-" {
		return "standard input"
	}
	return path
}

// evidencePath returns the one argument, or "-" if input is piped in.
func evidencePath(cmd *cobra.Command, args []string) (string, error) {
	if len(args) == 1 {
		return args[0], nil
	}
	if info, err := os.Stdin.Stat(); len(args) == 0 && err == nil && info.Mode()&os.ModeCharDevice == 0 {
		return "-", nil
	}
	return "", withHint(fmt.Errorf("want one file of evidence, got %d", len(args)),
		`name a report or a quote, or "-" for standard input, and give other files with --collateral; see "`+cmd.CommandPath()+` --help"`)
}

// A timeFlag is a date, which means 00:00 UTC, or a time with its zone.
type timeFlag struct{ time.Time }

func (t *timeFlag) Type() string { return "time" }

func (t *timeFlag) String() string {
	if t.IsZero() {
		return ""
	}
	return t.Format(time.RFC3339)
}

func (t *timeFlag) Set(text string) error {
	for _, layout := range []string{time.DateOnly, time.RFC3339, "2006-01-02 15:04:05Z07:00"} {
		if parsed, err := time.Parse(layout, text); err == nil && parsed.Year() > 1 {
			t.Time = parsed
			return nil
		}
	}
	return errors.New("want a date such as 2026-03-18, or a time with its zone such as 2026-03-18T09:30:00Z")
}

// A hexFlag is nil until it is set. It refuses an empty value, so that an unset
// shell variable does not turn a check off.
type hexFlag []byte

func (h *hexFlag) Type() string   { return "hex" }
func (h *hexFlag) String() string { return hex.EncodeToString(*h) }

func (h *hexFlag) Set(text string) error {
	b, err := hex.DecodeString(strings.TrimPrefix(strings.ToLower(strings.Join(strings.Fields(text), "")), "0x"))
	if err != nil || len(b) == 0 {
		return errors.New("want an even number of hex digits, at least two")
	}
	*h = b
	return nil
}
