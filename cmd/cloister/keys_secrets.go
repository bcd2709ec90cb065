package main

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/attest/shared/smallfile"
	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/policies"
)

// oneName does not quote a second word, which may be a value.
func oneName(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		return errors.New("name the secret")
	} else if len(args) > 1 || strings.Contains(args[0], "=") {
		return withHint(errors.New("others can read a value on a command line"), `"`+cmd.CommandPath()+` NAME" reads it from standard input, or from --file`)
	}
	return nil
}

// valueFlags say where a secret's value comes from.
type valueFlags struct {
	file   string
	random int
}

func (f *valueFlags) add(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.file, "file", "", "read the value from `FILE`, byte for byte (default: standard input)")
	cmd.Flags().IntVar(&f.random, "random", 0, "use `N` random bytes, which nobody gets to see")
	cmd.MarkFlagsMutuallyExclusive("file", "random")
}

func (f *valueFlags) read(cmd *cobra.Command) ([]byte, error) {
	switch stdin := int(os.Stdin.Fd()); {
	case cmd.Flags().Changed("random") && (f.random < 1 || f.random > keys.MaxValueBytes):
		return nil, fmt.Errorf("--random must be from 1 to %d", keys.MaxValueBytes)
	case f.random > 0:
		value := make([]byte, f.random)
		_, _ = rand.Read(value) // documented never to fail
		return value, nil
	case cmd.Flags().Changed("file"):
		return readAtMost(cmd, f.file, keys.MaxValueBytes)
	case term.IsTerminal(stdin):
		say("type the value, which is not shown, and then Enter")
		return term.ReadPassword(stdin)
	}
	return readAtMost(cmd, "-", keys.MaxValueBytes)
}

// openInput opens a file, or standard input for "-".
func openInput(cmd *cobra.Command, path string) (io.ReadCloser, error) {
	if path == "-" {
		return io.NopCloser(cmd.InOrStdin()), nil
	}
	return os.Open(path)
}

func readAtMost(cmd *cobra.Command, path string, limit int) ([]byte, error) {
	in, err := openInput(cmd, path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = in.Close() }()
	return smallfile.ReadFrom(in, inputName(path), limit)
}

// readSecretPolicy reports faults by the file's own name, and warns of weaknesses.
func readSecretPolicy(cmd *cobra.Command, path string) ([]byte, error) {
	if path == "" {
		return nil, withHint(errors.New("a secret needs a policy: give --policy FILE"), `"cloister policy init" writes one`)
	}
	text, err := readAtMost(cmd, path, 1<<20)
	if err != nil {
		return nil, fmt.Errorf("read policy: %w", err)
	}
	policy, err := policies.Parse(inputName(path), text)
	if err != nil {
		return nil, err
	}
	for _, w := range policy.Warnings(time.Now()) {
		say("warning: " + printable.Line(w))
	}
	if slices.ContainsFunc(policy.Platforms(), attest.Platform.Simulated) && len(policy.Verifier(nil).SimRoots) == 0 {
		say("warning: with no simulator_roots, only the broker's own installation can simulate a guest for this policy")
	}
	return text, nil
}

func sayVersion(s keys.Secret, err error) error {
	if err == nil {
		say(fmt.Sprintf("secret %q is at version %d", s.Name, s.Version))
	}
	return err
}

func keysPutCommand() *cobra.Command {
	var admin adminFlags
	var value valueFlags
	var kind kindFlags
	var policyPath string
	cmd := &cobra.Command{
		Use:   "put NAME --policy FILE",
		Short: "Store a new secret, sealing key or workload identity under a policy",
		Example: `  cloister keys put salt --policy policy.yaml < salt.txt
  cloister keys put salt --policy policy.yaml --random 32
  cloister keys put patients --sealing > patients.pub
  cloister keys put storage --identity --audience https://storage.example.com --policy policy.yaml`,
		Args: oneName,
		RunE: func(cmd *cobra.Command, args []string) error {
			var policy, data []byte
			isKey, err := kind.sealing || kind.identity, kind.check(cmd)
			if err == nil && (!isKey || policyPath != "") {
				policy, err = readSecretPolicy(cmd, policyPath)
			}
			// Before the store is opened, since a person may take a while.
			if err == nil && (!isKey || cmd.Flags().Changed("file")) {
				data, err = value.read(cmd)
			}
			if err != nil {
				return err
			}
			return admin.use(cmd.Context(), func(c *keys.Client) error {
				if isKey {
					return kind.create(cmd, c, args[0], data, policy)
				}
				return sayVersion(c.Put(cmd.Context(), args[0], data, policy))
			})
		},
	}
	admin.add(cmd.Flags())
	value.add(cmd)
	kind.add(cmd)
	cmd.Flags().StringVar(&policyPath, "policy", "", "release it only as the policy in `FILE` allows")
	return cmd
}

func keysRotateCommand() *cobra.Command {
	var admin adminFlags
	var value valueFlags
	var to int
	var generate bool
	cmd := &cobra.Command{
		Use:     "rotate NAME",
		Short:   "Give a secret a new version, or go back to an old one",
		Example: "  cloister keys rotate salt < new-salt.txt\n  cloister keys rotate salt --to 1\n  cloister keys rotate patients --generate",
		Args:    oneName,
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx := cmd.Context()
			if cmd.Flags().Changed("to") {
				return admin.use(ctx, func(c *keys.Client) error { return sayVersion(c.Revert(ctx, args[0], to)) })
			} else if generate {
				return admin.use(ctx, func(c *keys.Client) error { return sayVersion(c.Rotate(ctx, args[0], nil)) })
			}
			data, err := value.read(cmd)
			if err != nil {
				return err
			}
			if len(data) == 0 {
				return withHint(errors.New("the value is empty"), "for a sealing key or an identity, give --generate")
			}
			return admin.use(ctx, func(c *keys.Client) error { return sayVersion(c.Rotate(ctx, args[0], data)) })
		},
	}
	admin.add(cmd.Flags())
	value.add(cmd)
	cmd.Flags().IntVar(&to, "to", 0, "release the kept `VERSION` from now on")
	cmd.Flags().BoolVar(&generate, "generate", false, "have the broker make the new version of a sealing key or an identity")
	cmd.MarkFlagsMutuallyExclusive("to", "file", "random", "generate")
	return cmd
}

func keysRemoveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "rm NAME",
		Short:   "Remove a secret, or one old version of it",
		Example: "  cloister keys rm salt\n  cloister keys rm salt --version 1",
		Args:    cobra.ExactArgs(1),
	}
	version := cmd.Flags().Int("version", 0, "remove only `VERSION`")
	return withClient(cmd, func(cmd *cobra.Command, client *keys.Client, args []string) error {
		if cmd.Flags().Changed("version") {
			return client.RemoveVersion(cmd.Context(), args[0], *version)
		}
		return client.Remove(cmd.Context(), args[0])
	})
}

func keysListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "ls", Short: "List the secrets", Example: "  cloister keys ls"}
	return listCommand(cmd, (*keys.Client).Secrets, "NAME\tVERSION\tCREATED\tRELEASES\tKEPT\tPOLICY\tKIND", func(s keys.Secret) []string {
		var current keys.Version
		var kept []string
		for _, v := range s.Versions {
			if kept = append(kept, strconv.Itoa(v.Number)); v.Number == s.Version {
				current = v
			}
		}
		return []string{
			s.Name, strconv.Itoa(s.Version), showTime(current.Created), fmt.Sprint(current.Releases), strings.Join(kept, ","),
			cmp.Or(fmt.Sprintf("%.19s", s.Policy), "-"), cmp.Or(string(s.Kind), "value"),
		}
	})
}

func showTime(t time.Time) string {
	if t.IsZero() {
		return "-"
	}
	return t.UTC().Format(time.RFC3339)
}

func keysPolicyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "policy NAME",
		Short:   "Print or replace a secret's policy",
		Example: "  cloister keys policy salt > policy.yaml\n  cloister keys policy salt --set policy.yaml",
		Args:    cobra.ExactArgs(1),
	}
	path := cmd.Flags().String("set", "", "replace it with the policy in `FILE`")
	return withClient(cmd, func(cmd *cobra.Command, client *keys.Client, args []string) error {
		if cmd.Flags().Changed("set") {
			if *path == "" {
				return errors.New("--set is empty")
			}
			text, err := readSecretPolicy(cmd, *path)
			if err != nil {
				return err
			}
			return client.SetPolicy(cmd.Context(), args[0], text)
		}
		text, err := client.Policy(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		_, err = cmd.OutOrStdout().Write(text)
		return err
	})
}
