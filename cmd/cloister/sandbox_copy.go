package main

import (
	"errors"
	"fmt"
	"net"
	"regexp"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/launcher"
)

var inSandbox = regexp.MustCompile(`(?s)^([0-9a-f]{12}):(.*)$`)

func sandboxCopyCommand() *cobra.Command {
	var overwrite bool
	var host hostFlags
	cmd := &cobra.Command{
		Use:   "cp FROM TO",
		Short: "Copy a file or folder into or out of a sandbox",
		Long: `Copy a file or folder as "cp -r" would. One side is ID:PATH, where PATH is relative to the sandbox's working directory.
Nothing on this machine is replaced without --overwrite.`,
		Example: `  cloister sandbox cp notes.txt "$id":
  cloister sandbox cp "$id":/out/plot.png .`,
		Args: cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx, from, to := interruptible(cmd.Context()), inSandbox.FindStringSubmatch(args[0]), inSandbox.FindStringSubmatch(args[1])
			switch {
			case (from == nil) == (to == nil) || args[0] == "" || args[1] == "":
				return withHint(errors.New("one side must be ID:PATH, and the other a path on this machine"), knownIDs(newClient()))
			case from != nil && overwrite:
				return host.withSandbox(ctx, from[1], func(s *launcher.Sandbox) error { return s.CopyOver(ctx, from[2], args[1]) })
			case from != nil:
				return host.withSandbox(ctx, from[1], func(s *launcher.Sandbox) error { return s.CopyOut(ctx, from[2], args[1]) })
			}
			return host.withSandbox(ctx, to[1], func(s *launcher.Sandbox) error { return s.CopyIn(ctx, args[0], to[2]) })
		},
	}
	host.add(cmd.Flags())
	cmd.Flags().BoolVar(&overwrite, "overwrite", false, "replace files on this machine, and merge folders, but for the sandbox's inputs")
	return cmd
}

func sandboxForwardCommand() *cobra.Command {
	var host hostFlags
	cmd := &cobra.Command{
		Use:   "forward ID [LOCAL-PORT:]PORT",
		Short: "Reach a sandbox's port from this machine's loopback",
		Long: `Listen on 127.0.0.1, and carry each connection to a port of the sandbox over the attested channel,
until Ctrl-C. The address is printed. A local port of 0 picks a free one.`,
		Example: `  cloister sandbox forward "$id" 8000`,
		Args:    cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			local, remote, two := strings.Cut(args[1], ":")
			if !two {
				remote = local
			}
			_, localErr := strconv.ParseUint(local, 10, 16)
			port, err := strconv.ParseUint(remote, 10, 16)
			if localErr != nil || err != nil || port == 0 {
				return fmt.Errorf("want PORT or LOCAL-PORT:PORT, got %q", args[1])
			}
			listener, err := net.Listen("tcp", "127.0.0.1:"+local)
			if err != nil {
				return err
			}
			ctx := interruptible(cmd.Context())
			return host.withSandbox(ctx, args[0], func(s *launcher.Sandbox) error {
				fmt.Println(listener.Addr())
				return s.Forward(ctx, listener, uint16(port))
			})
		},
	}
	host.add(cmd.Flags())
	return cmd
}
