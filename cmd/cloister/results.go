package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/spf13/pflag"

	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/launcher"
)

// disclosureSuffix keeps the file out of the reach of "*.json".
const disclosureSuffix = ".disclosure"

// resultFlags say where a run's output, receipt and report go.
type resultFlags struct {
	out, report, receipt, disclosure string
	overwrite, discard               bool
}

func (f *resultFlags) add(flags *pflag.FlagSet) {
	flags.StringVar(&f.out, "out", "", "save /out in `DIR`, which must be new or empty")
	flags.StringVar(&f.report, "report", "", "write outcome, checks, times and usage to `FILE`, as JSON")
	flags.StringVar(&f.receipt, "receipt", "", `write the guest's signed proof of the run to `+"`FILE`"+`, for "cloister verify"`)
	flags.StringVar(&f.disclosure, "disclosure", "", "write what the receipt hides to `FILE` (default: the receipt's name and "+disclosureSuffix+")")
	flags.BoolVar(&f.overwrite, "overwrite", false, "after a success, replace an earlier receipt and all that --out holds")
	flags.BoolVar(&f.discard, "discard", false, "drop /out if there is no --out (default: save it in a new folder)")
}

// check finds out before a run that its receipt could not be kept, or would replace
// what it must not. The launcher does the same for --out.
func (f *resultFlags) check(flags *pflag.FlagSet, protected []string) error {
	if err := refuseEmptyFlags(flags, "out", "report", "receipt", "disclosure"); err != nil {
		return err
	} else if f.receipt == "" && f.disclosure != "" {
		return errors.New("--disclosure goes with --receipt")
	} else if f.receipt == "" {
		return nil
	}
	f.disclosure = cmp.Or(f.disclosure, f.receipt+disclosureSuffix)
	taken := map[string]string{absolute(f.report): "--report"}
	for _, file := range [][2]string{{"--receipt", f.receipt}, {"--disclosure", f.disclosure}} {
		flag, name := file[0], file[1]
		if other, ok := taken[absolute(name)]; ok {
			return fmt.Errorf("%s and %s name the same file", other, flag)
		} else if err := f.checkBeside(flag, name); err != nil {
			return err
		} else if err := checkCreatable(name); err != nil {
			return fmt.Errorf("%s %s: %w", flag, name, err)
		}
		if taken[absolute(name)] = flag; !exists(name) {
			continue
		} else if !f.overwrite {
			return fmt.Errorf("%s %s exists: name a new file, or give --overwrite to replace it after a success", flag, name)
		} else if err := launcher.CheckReplaceable(name, protected); err != nil {
			return err
		}
	}
	return nil
}

func (f *resultFlags) checkBeside(flag, name string) error {
	if name != "" && inside(f.out, absolute(name)) {
		return withHint(fmt.Errorf("%s %s is inside --out, where it would count as an extra file", flag, name), "put it beside that folder")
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

func exists(name string) bool {
	_, err := os.Lstat(name)
	return err == nil
}

func checkCreatable(name string) error {
	if info, err := os.Lstat(name); err == nil && !info.Mode().IsRegular() {
		return errors.New("it is not a plain file")
	}
	probe, err := atomicfile.Create(filepath.Dir(name), 0o600)
	if cause, ok := errors.AsType[*fs.PathError](err); ok {
		return cause.Err
	} else if err != nil {
		return err
	}
	probe.Discard()
	return nil
}

// outliveClosedPipes turns the signal that would end this process, with its results
// unsaved, into an error of the write.
func outliveClosedPipes() { signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) }

// conclude writes the receipt and the report of a run that ended with err. It returns how
// the program is to exit, and whether both were written.
func (f *resultFlags) conclude(result *launcher.Result, err error) (exit error, saved bool) {
	told := explanation(result, err)
	if err != nil && result.ExitStatus == 0 {
		fail(result, err)
	}
	unsaved := f.saveReceipt(result)
	if unsaved != nil {
		fail(result, errors.Join(err, unsaved))
	}
	if unsaved = errors.Join(unsaved, writeReport(f.report, result)); unsaved != nil {
		return errors.Join(told, unsaved), false
	} else if result.ExitStatus == 0 && told == nil {
		return nil, true
	}
	return &exitError{result.ExitStatus, told}, true
}

func fail(result *launcher.Result, err error) {
	result.Outcome, result.ExitStatus, result.Detail = launcher.Failed, statusFailed, err.Error()
}

func (f *resultFlags) saveReceipt(result *launcher.Result) error {
	if f.receipt == "" {
		return nil
	}
	if result.Receipt == nil {
		if f.overwrite && exists(f.receipt) {
			say(fmt.Sprintf("this run has no receipt: %q is from before it", f.receipt))
		} else if result.Outcome == launcher.TimedOut {
			say("this run has no receipt, since the guest did not answer")
		}
		return nil
	}
	var opened bytes.Buffer
	if err := printable.JSON(&opened, result.Disclosure); err != nil {
		return err
	}
	receipt, disclosure, displaced := f.receipt, f.disclosure, error(nil)
	beside := func(word string) (receipt, disclosure string) {
		receipt = fmt.Sprintf("%s.%s-%s-%d", f.receipt, word, time.Now().Format("20060102-150405"), os.Getpid())
		return receipt, filepath.Join(filepath.Dir(f.disclosure), filepath.Base(receipt)+disclosureSuffix)
	}
	switch {
	case !exists(receipt) && !exists(disclosure):
	case !f.overwrite:
		displaced = fmt.Errorf("%q or its disclosure appeared during the run, and is left as it is", receipt)
		fallthrough
	case result.ExitStatus != 0:
		receipt, disclosure = beside("failed")
	case result.Outcome == launcher.Withheld:
		// The job may have failed, for all that can be told here.
		earlier, itsDisclosure := beside("earlier")
		for from, to := range map[string]string{receipt: earlier, disclosure: itsDisclosure} {
			if err := os.Rename(from, to); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
		say(fmt.Sprintf("the earlier receipt is kept as %q", earlier))
	}
	// Each is of use without the other.
	err := errors.Join(atomicfile.WriteFile(disclosure, opened.Bytes(), 0o600), atomicfile.WriteFile(receipt, append(result.Receipt, '\n'), 0o600))
	if err == nil {
		say(fmt.Sprintf("wrote the receipt %q; %q opens its hidden values", receipt, disclosure))
	}
	return errors.Join(err, displaced)
}
