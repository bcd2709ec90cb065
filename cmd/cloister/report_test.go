//go:build unix

package main

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/cloister/cloister/launcher"
)

func TestAReportThatReplacesAPublicOneIsPrivate(t *testing.T) {
	name := filepath.Join(t.TempDir(), "report.json")
	if err := errors.Join(writeReport(name, new(launcher.Result)), os.Chmod(name, 0o644), writeReport(name, new(launcher.Result))); err != nil {
		t.Fatal(err)
	}
	if info, err := os.Stat(name); err != nil || info.Mode() != 0o600 || info.Size() == 0 {
		t.Errorf("got %+v, %v", info, err)
	}
}
