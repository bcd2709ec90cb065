package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/attest/collateral"
)

// refreshVariable holds a collateral.Refresh. In an argument, other users could read a mirror's password.
const refreshVariable = "CLOISTER_REFRESH"

// handOverRefresh lets a command end at once, and the cache be refreshed all the same.
// The process shares no stream with this one, so nobody who reads those waits for it.
func handOverRefresh(r collateral.Refresh) error {
	text, err := json.Marshal(r)
	if err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	cmd := exec.Command(self, "collateral", "refresh")
	cmd.Env = append(os.Environ(), refreshVariable+"="+string(text))
	if err := cmd.Start(); err != nil {
		return err
	}
	go func() { _ = cmd.Wait() }() // a later command tries again
	return nil
}

func collateralRefreshCommand() *cobra.Command {
	return &cobra.Command{
		Use: "refresh", Short: "Fetch one file into the cache, for a command that starts this itself", Hidden: true, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			var r collateral.Refresh
			if err := json.Unmarshal([]byte(os.Getenv(refreshVariable)), &r); err != nil {
				return fmt.Errorf("%s: %w", refreshVariable, err)
			}
			return r.Run(cmd.Context())
		},
	}
}
