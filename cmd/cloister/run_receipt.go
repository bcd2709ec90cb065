package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/cloister/cloister/launcher"
)

// disclosureSuffix keeps the file out of the reach of "*.json".
const disclosureSuffix = ".disclosure"

// receiptFlags ask for proof of a run.
type receiptFlags struct {
	flags               *pflag.FlagSet
	receipt, disclosure string
}

func (f *receiptFlags) add(flags *pflag.FlagSet) {
	f.flags = flags
	flags.StringVar(&f.receipt, "receipt", "", `write the guest's signed proof of the run to `+"`FILE`"+`, for "cloister verify"`)
	flags.StringVar(&f.disclosure, "disclosure", "", "write what the receipt hides to `FILE` (default: the receipt's name and "+disclosureSuffix+")")
}

// apply also finds out before the run that its proof could not be kept.
func (f *receiptFlags) apply(job *launcher.Job) error {
	if err := refuseEmptyFlags(f.flags, "receipt", "disclosure"); err != nil {
		return err
	}
	if len(job.Recipients) > 0 && job.OutDir == "" && !f.flags.Changed("detach") && term.IsTerminal(int(os.Stdout.Fd())) {
		return withHint(errors.New("sealed output is binary, and stdout is a terminal"), "give --out DIR, or redirect stdout to a file")
	}
	if f.receipt == "" {
		if f.disclosure != "" {
			return errors.New("--disclosure goes with --receipt")
		}
		return nil
	}
	job.Receipt, f.disclosure = true, cmp.Or(f.disclosure, f.receipt+disclosureSuffix)
	report, _ := f.flags.GetString("report")
	taken := map[string]string{absolute(report): "--report"}
	for _, file := range [][2]string{{"--receipt", f.receipt}, {"--disclosure", f.disclosure}} {
		flag, name := file[0], absolute(file[1])
		if err := checkReplaceable(name); err != nil && !inside(job.OutDir, name) {
			return fmt.Errorf("%s %s: %w", flag, file[1], err)
		} else if other, ok := taken[name]; ok {
			return fmt.Errorf("%s and %s name the same file", other, flag)
		} else if inside(job.OutDir, name) {
			return withHint(fmt.Errorf("%s %s is inside --out, where it would count as an extra file", flag, file[1]), "put it beside that folder")
		}
		taken[name] = flag
	}
	return nil
}

func absolute(name string) string {
	abs, _ := filepath.Abs(name)
	return cmp.Or(abs, name)
}

func inside(dir, name string) bool {
	rel, err := filepath.Rel(absolute(dir), name)
	return dir != "" && err == nil && filepath.IsLocal(rel)
}

func checkReplaceable(name string) error {
	if info, err := os.Lstat(name); err == nil && !info.Mode().IsRegular() {
		return errors.New("it is not a plain file")
	}
	probe, err := os.CreateTemp(filepath.Dir(name), ".cloister-tmp-")
	if cause, ok := errors.AsType[*fs.PathError](err); ok {
		return cause.Err
	} else if err != nil {
		return err
	}
	return errors.Join(probe.Close(), os.Remove(probe.Name()))
}

func (f *receiptFlags) save(result *launcher.Result) error {
	if f.receipt == "" {
		return nil
	}
	if result.Receipt == nil {
		if info, err := os.Stat(f.receipt); err == nil && info.Mode().IsRegular() {
			say(fmt.Sprintf("this run has no receipt: %q is from before it", f.receipt))
		} else if result.Outcome == launcher.TimedOut {
			say("this run has no receipt, since the guest did not answer")
		}
		return nil
	}
	var disclosure bytes.Buffer
	if err := writeJSON(&disclosure, result.Disclosure); err != nil {
		return err
	}
	// Each is of use without the other.
	err := errors.Join(replaceFile(f.disclosure, disclosure.Bytes(), 0o600), replaceFile(f.receipt, append(result.Receipt, '\n'), 0o666))
	if err == nil {
		say(fmt.Sprintf("wrote the receipt %q, which shows the command line; %q opens its hidden values", f.receipt, f.disclosure))
	}
	return err
}

// replaceFile never leaves half a file, or new content under an old file's mode.
func replaceFile(name string, data []byte, mode fs.FileMode) error {
	temp := fmt.Sprintf("%s.%d.tmp", name, os.Getpid())
	f, err := os.OpenFile(temp, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	if err = errors.Join(err, f.Sync(), f.Close()); err == nil {
		err = os.Rename(temp, name)
	}
	if err != nil {
		_ = os.Remove(temp)
	}
	return err
}
