package main

import (
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/launcher/bundle"
	"github.com/cloister/cloister/launcher/host"
)

type doctorReport struct {
	host.Diagnosis
	Bundles []bundle.Status `json:"bundles,omitempty"`
}

// writeBundles says, in the columns of a diagnosis, whether each bundle is up to date.
func writeBundles(w io.Writer, bundles []bundle.Status) error {
	var b strings.Builder
	for _, s := range bundles {
		fmt.Fprintf(&b, "%-18s%s kernel, with packages of %s: %s\n", "bundle", s.Kernel, s.Date.Format(time.DateOnly), sources[s.Source])
		switch {
		case s.Due && s.Checked:
			fmt.Fprintf(&b, "%18san update is due: Debian has %s\n", "", strings.Join(s.Newer, ", "))
		case s.Due:
			fmt.Fprintf(&b, "%18san update is due: they are %d days old, and --check-updates lists the newer ones\n", "", time.Since(s.Date)/(24*time.Hour))
		case s.Checked:
			fmt.Fprintf(&b, "%18sDebian has nothing newer\n", "")
		}
		if s.Due {
			fmt.Fprintf(&b, "%18scure: install a newer release, or run \"cloister setup --kernel %s --update\"; list the new measurement in your policies\n", "", s.Kernel)
		}
	}
	_, err := io.WriteString(w, printable.Lines(b.String()))
	return err
}
