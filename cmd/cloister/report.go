package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/launcher"
)

// checkReport finds out before a run that its report could not be written, or would replace
// anything but an earlier report. It leaves no empty file for a killed run to be mistaken by.
func (f *resultFlags) checkReport(protected []string) error {
	name := f.report
	if err := f.checkBeside("--report", name); err != nil || name == "" {
		return err
	}
	file, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err == nil {
		return errors.Join(file.Close(), os.Remove(name))
	} else if !errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("--report: %w", err)
	}
	// Opening a pipe to try it would end its reader's input.
	info, _ := os.Stat(name)
	if info == nil || !info.Mode().IsRegular() && !info.IsDir() || ownStream(name) != nil {
		return nil
	}
	for _, other := range protected {
		if sameFile(name, other) {
			return fmt.Errorf("--report %s would replace a file that the job reads", name)
		}
	}
	if file, err = os.OpenFile(name, os.O_RDWR, 0); err != nil {
		return fmt.Errorf("--report: %w", err)
	}
	defer func() { _ = file.Close() }()
	var earlier struct{ Outcome launcher.Outcome }
	if info.Size() > 0 && (info.Size() > maxReport || json.NewDecoder(file).Decode(&earlier) != nil || earlier.Outcome == "") {
		return fmt.Errorf("--report %s exists, and is not an earlier report: name another file", name)
	}
	return nil
}

const maxReport = 64 << 20

func sameFile(a, b string) bool {
	first, _ := os.Stat(a)
	second, _ := os.Stat(b)
	return os.SameFile(first, second)
}

// ownStream returns stdout or stderr if name leads to it. To open it anew would empty
// a file that the workload has written to.
func ownStream(name string) *os.File {
	info, _ := os.Stat(name)
	for _, stream := range []*os.File{os.Stdout, os.Stderr} {
		if own, _ := stream.Stat(); os.SameFile(info, own) {
			return stream
		}
	}
	return nil
}

func writeReport(name string, result *launcher.Result) error {
	if name == "" {
		return nil
	}
	var report bytes.Buffer
	err := printable.JSON(&report, result)
	if stream := ownStream(name); stream != nil && err == nil {
		_, err = stream.Write(report.Bytes())
	} else if err == nil {
		var file *os.File
		if file, err = os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600); err == nil {
			makePrivate(file) // an earlier report may not have been
			_, err = file.Write(report.Bytes())
			err = errors.Join(err, file.Close())
		}
	}
	if err != nil {
		return fmt.Errorf("--report: %w", err)
	}
	return nil
}
