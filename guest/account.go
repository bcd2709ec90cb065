//go:build linux && amd64

package guest

import (
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// account sends how the run ended and what it left in /out, and signs for both.
// No process of the workload is alive to change /out meanwhile.
func (s *session) account(exit wire.Exit) error {
	exit.Activity = s.activity.Log()
	exit.HasOutput = !isEmpty(outDir)
	if err := s.conn.Send(&exit); err != nil {
		return err
	}
	var output manifest.Tree
	if s.job.WantOutput {
		err := s.conn.SendTree(func(send wire.Visitor) error {
			return wire.Walk(outDir, wire.Digesting(&output, send))
		})
		if err != nil {
			return err
		}
	}
	account, err := wire.Statement{Manifest: s.digest, Exit: exit, Output: output.Sum()}.Sign(s.signing)
	if err != nil {
		return err
	}
	return s.conn.Send(account)
}

// checkRecipients refuses before anything is released.
func (s *session) checkRecipients() error {
	if len(s.manifest.Recipients) > 0 {
		return refuse("this agent does not offer sealed output")
	}
	return nil
}
