package audit

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/receipt"
	"github.com/cloister/cloister/attest/shared/smallfile"
	"github.com/cloister/cloister/guest/wire"
)

func (a *audit) sealed() bool { return len(a.manifest.Recipients) > 0 }

// readExactAccount takes the openings of the account in Archive or Out, if that
// is the one that was signed for.
func (a *audit) readExactAccount() error {
	if a.Archive != nil && a.signedFor() {
		a.takeAccount(a.Archive.Account)
	}
	if a.Out == "" || !a.sealed() {
		return nil
	}
	name := filepath.Join(a.Out, wire.ArchiveAccount)
	if info, _ := os.Stat(name); info == nil || !info.Mode().IsRegular() {
		return nil
	}
	data, err := smallfile.Read(name, receipt.MaxSize)
	if err != nil || sha256.Sum256(data) != a.receipt.Sealed.Account {
		return err
	}
	var exact wire.ExactAccount
	if err := json.Unmarshal(data, &exact); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	a.takeAccount(exact)
	a.opened = true
	return nil
}

func (a *audit) takeAccount(exact wire.ExactAccount) {
	a.disclose(&exact.Disclosure)
	a.leftOut = leftOut(exact)
}

func (a *audit) judgeOutput() error {
	const check = "output"
	if a.Out == "" {
		return nil
	}
	info, err := os.Stat(a.Out)
	if err != nil {
		return err
	}
	var faults []string
	ok := "every file is the same"
	if a.sealed() && !a.opened {
		ok = "the sealed file is the same"
	}
	exit, _ := a.exit()
	switch _, shown := a.openings.Open(a.receipt.Output); {
	case a.sealed() && !a.opened && a.receipt.Sealed.File == manifest.Bytes32{}:
		faults = []string{"a receipt from inside sealed output is for the opened folder, with its " + wire.ArchiveAccount + " unchanged"}
	case a.sealed() && info.IsDir():
		faults, err = a.compareSealedFolder()
	case a.sealed():
		faults, err = compareFile(a.Out, "sha256:"+a.receipt.Sealed.File.String())
	case a.receipt.Output == manifest.Commitment{}:
		faults = []string{"the run did not keep /out"}
	case !shown:
		a.withheld(check, "the digest of /out", askForDisclosure)
		return nil
	case exit.Outcome.CutShort() && a.listing() == nil:
		a.withheld(check, "the list of /out, without which no .partial file can be compared", askForDisclosure)
		return nil
	default:
		faults, err = a.compareTree(a.Out, exit.Outcome.CutShort())
	}
	a.check(check, "the run's output, and nothing else", ok, faults, "the output is not that of the run", "")
	return err
}

// compareSealedFolder takes the age file, what it holds, or both.
func (a *audit) compareSealedFolder() (faults []string, err error) {
	entries, err := os.ReadDir(a.Out)
	if err != nil {
		return nil, err
	}
	opened := []string{wire.ArchiveOut, wire.ArchiveStdout, wire.ArchiveStderr, wire.ArchiveAccount}
	digests := map[string]string{receipt.SealedName: "sha256:" + a.receipt.Sealed.File.String(), wire.ArchiveAccount: "sha256:" + a.receipt.Sealed.Account.String()}
	digests[wire.ArchiveStdout], _ = a.openings.Open(a.receipt.Command.Stdout)
	digests[wire.ArchiveStderr], _ = a.openings.Open(a.receipt.Command.Stderr)
	for _, e := range entries {
		var found []string
		switch name := filepath.Join(a.Out, e.Name()); {
		case e.Name() == wire.ArchiveReceipt && e.Type().IsRegular():
			found, err = a.compareInnerReceipt(name)
		case e.Name() != receipt.SealedName && !slices.Contains(opened, e.Name()):
			found = []string{fmt.Sprintf("%q is extra", e.Name())}
		case !a.opened && e.Name() != receipt.SealedName && e.Name() != wire.ArchiveAccount:
			// There is nothing to compare it with, since the account is changed or missing.
		case e.Name() == wire.ArchiveOut && e.IsDir():
			// "cloister unseal" marks partial files, and tar does not.
			exit, _ := a.exit()
			if found, err = a.compareTree(name, false); err == nil && len(found) > 0 && exit.Outcome.CutShort() {
				found, err = a.compareTree(name, true)
			}
		case !e.Type().IsRegular():
			found = []string{fmt.Sprintf("%q is changed", e.Name())}
		default:
			found, err = compareFile(name, digests[e.Name()])
		}
		if faults = append(faults, found...); err != nil {
			return nil, err
		}
	}
	present := func(name string) bool {
		return slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return e.Name() == name })
	}
	needed := opened
	if !slices.ContainsFunc(opened, present) {
		needed = []string{receipt.SealedName}
	}
	for _, name := range slices.DeleteFunc(needed, present) {
		faults = append(faults, fmt.Sprintf("%q is missing", name))
	}
	return faults, nil
}

// compareInnerReceipt holds the receipt that came inside sealed output to this one.
func (a *audit) compareInnerReceipt(name string) ([]string, error) {
	data, err := smallfile.Read(name, receipt.MaxSize)
	if err != nil {
		return nil, err
	}
	if inner, key, err := receipt.Open(data); err == nil && key == a.key && inner.Sealed.Account == a.receipt.Sealed.Account {
		return nil, nil
	}
	return []string{fmt.Sprintf("%q is changed", wire.ArchiveReceipt)}, nil
}

func compareFile(name, want string) ([]string, error) {
	f, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	hash := sha256.New()
	if _, err := io.Copy(hash, f); err != nil || fmt.Sprintf("sha256:%x", hash.Sum(nil)) == want {
		return nil, err
	}
	return []string{fmt.Sprintf("%q is changed", filepath.Base(name))}, nil
}

// stdout returns the digest of what the workload wrote there. Unless its output is
// sealed, a sandbox has no such stream, and each of its commands has its own. So digest
// is empty if there were several, or if the only one did not run to an end.
func (a *audit) stdout() (digest string, shown bool) {
	commands := a.commands()
	if a.sealed() || len(commands) == 0 {
		return a.openings.Open(a.receipt.Command.Stdout)
	} else if len(commands) > 1 {
		return "", true
	}
	return commands[0].Stdout, commands[0].shown
}

func (a *audit) judgeStdout() error {
	const check = "stdout"
	if a.Stdout == "" {
		return nil
	}
	want, ok := a.stdout()
	if !ok {
		a.withheld(check, "the digest of stdout", a.whereOpened())
		return nil
	}
	faults, err := compareFile(a.Stdout, want)
	if want == "" {
		faults = []string{"the sandbox has no one stdout: each of its commands has its own digest, among its steps"}
	}
	a.check(check, "what the workload wrote to stdout", "the same", faults, "stdout is not that of the run", "")
	return err
}
