package main

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/cloister/cloister/launcher"
)

// checkReport finds out before a run that its report could not be written. It
// leaves no empty file for a killed run to be mistaken by.
func checkReport(name string) error {
	if name == "" {
		return nil
	}
	f, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if errors.Is(err, fs.ErrExist) {
		// Opening a pipe to try it would end its reader's input.
		if info, _ := os.Stat(name); info == nil || !info.Mode().IsRegular() && !info.IsDir() {
			return nil
		}
		f, err = os.OpenFile(name, os.O_WRONLY, 0)
	} else if err == nil {
		defer func() { _ = os.Remove(name) }()
	}
	if err != nil {
		return fmt.Errorf("--report: %w", err)
	}
	return f.Close()
}

func writeReport(name string, result *launcher.Result) error {
	if name == "" {
		return nil
	}
	var report bytes.Buffer
	if err := writeJSON(&report, result); err != nil {
		return err
	}
	if err := os.WriteFile(name, report.Bytes(), 0o666); err != nil {
		return fmt.Errorf("--report: %w", err)
	}
	return nil
}
