// Command packaging makes a release from the checkout that it is run in. "make
// dist" runs it, and docs/how-to/installing.md describes what it writes.
//
// Nothing of the machine, the user or the hour goes into any file.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/bundle"
	"github.com/cloister/cloister/launcher/bundle/internal/sums"
	"github.com/cloister/cloister/launcher/internal/cache"
)

const native = "linux/amd64"

var (
	allTargets = []string{native, "linux/arm64", "darwin/amd64", "darwin/arm64", "windows/amd64", "windows/arm64"}
	allKernels = []string{bundle.Stock, bundle.Slim}
)

// A release is one in the making.
type release struct {
	out, key, from, packages, maintainer string
	targets, kernels                     []string

	version string
	date    time.Time
	// work is removed at the end, and cache is kept for the next release.
	work, cache string
	said        map[string]bool
}

func main() {
	r := &release{said: map[string]bool{}}
	flag.StringVar(&r.out, "out", "", "write in `DIR`, which must be empty")
	flag.StringVar(&r.key, "key", "", "sign with the SSH key in `FILE`")
	flag.StringVar(&r.from, "from", "", "take Debian's packages from the lock files of the release in `DIR`")
	flag.StringVar(&r.packages, "packages", "", "save Debian's packages in `DIR`; with -from, read them from there")
	flag.StringVar(&r.maintainer, "maintainer", "", "`NAME <ADDRESS>` for the Debian package")
	targets := flag.String("targets", "", "`LIST` of systems (default: all)")
	kernels := flag.String("kernels", bundle.Stock, "`LIST` of guest kernels")
	flag.Parse()
	r.targets, r.kernels = strings.Fields(*targets), strings.Fields(*kernels)

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := r.make(ctx)
	if stop(); err != nil {
		r.say(err.Error())
		os.Exit(1)
	}
}

func (r *release) make(ctx context.Context) error {
	done, err := r.begin(ctx)
	if err != nil {
		return err
	}
	defer done()
	programs, err := r.compile(ctx)
	if err != nil {
		return err
	}
	shared, err := r.sharedFiles(ctx, programs)
	if err != nil {
		return err
	}
	for _, target := range r.targets {
		r.say("Packing for " + target)
		if err := r.writeArchive(target, programs, shared); err != nil {
			return err
		}
		if arch, ok := strings.CutPrefix(target, "linux/"); ok {
			if err := r.writeDeb(arch, programs, shared); err != nil {
				return err
			}
		}
	}
	if err := r.writeGuests(ctx, programs.agent); err != nil {
		return err
	}
	if err := r.writeContainer(ctx, programs, shared); err != nil {
		return fmt.Errorf("container image: %w", err)
	}
	if err := r.writeSBOM(programs); err != nil {
		return err
	}
	return r.sign(ctx)
}

// begin finds what is wrong with the request before anything slow is done.
func (r *release) begin(ctx context.Context) (done func(), err error) {
	if runtime.GOOS+"/"+runtime.GOARCH != native {
		return nil, errors.New("a release can be made only on " + native)
	}
	if len(r.targets) == 0 {
		r.targets = allTargets
	}
	if err := errors.Join(among("target", r.targets, allTargets), among("kernel", r.kernels, allKernels), r.checkPaths()); err != nil {
		return nil, err
	}
	if r.maintainer == "" || strings.ContainsAny(r.maintainer, "\r\n") {
		return nil, errors.New("the maintainer must be one line")
	}
	if r.version, r.date, err = describeCheckout(ctx, "."); err != nil {
		return nil, err
	}
	// A cache of its own leaves the publisher's bundle, and its measurement, as it is.
	dirs, err := launcher.DefaultDirs()
	if err != nil {
		return nil, err
	}
	r.cache = filepath.Join(dirs.Cache, "dist")
	if err := errors.Join(os.MkdirAll(r.cache, 0o755), os.MkdirAll(r.out, 0o755)); err != nil {
		return nil, err
	}
	unlock, err := cache.Lock(ctx, filepath.Join(r.cache, "lock"), func() { r.say("Waiting for another release") })
	if err != nil {
		return nil, err
	}
	_ = atomicfile.Sweep(r.cache) // leftovers are in nobody's way
	if r.work, err = atomicfile.MkdirTemp(r.cache); err != nil {
		unlock()
		return nil, err
	}
	return func() { _ = os.RemoveAll(r.work); unlock() }, nil
}

func among(what string, chosen, all []string) error {
	for _, name := range chosen {
		if !slices.Contains(all, name) {
			return fmt.Errorf("there is no %s %q: choose from %s", what, name, strings.Join(all, ", "))
		}
	}
	if len(chosen) == 0 {
		return fmt.Errorf("no %s is named", what)
	}
	return nil
}

func (r *release) checkPaths() error {
	// Whatever lay there would be signed for.
	if entries, err := os.ReadDir(r.out); r.out == "" || len(entries) > 0 || err != nil && !errors.Is(err, fs.ErrNotExist) {
		return errors.Join(fmt.Errorf("%q is not an empty folder to write in", r.out), err)
	}
	for _, path := range []string{r.key, r.from} {
		if _, err := os.Stat(path); path != "" && err != nil {
			return err
		}
	}
	return nil
}

// name is that of one of the release's files.
func (r *release) name(ending string) string {
	return "cloister_" + strings.TrimPrefix(r.version, "v") + ending
}

// earlier returns the file with that ending in the release to be made again.
func (r *release) earlier(ending string) (string, error) {
	if r.from == "" {
		return "", nil
	}
	path := filepath.Join(r.from, r.name(ending))
	if _, err := os.Stat(path); err != nil {
		return "", fmt.Errorf("%w: this checkout is %s", err, r.version)
	}
	return path, nil
}

func guestLock(kernel string) string { return "_guest-" + kernel + ".lock" }

func (r *release) writeGuests(ctx context.Context, agent string) error {
	var guests []bundle.Options
	for _, kernel := range r.kernels {
		lock, err := r.earlier(guestLock(kernel))
		if err != nil {
			return err
		}
		guests = append(guests, bundle.Options{
			Dir: filepath.Join(r.cache, "bundle"), Agent: agent, Kernel: kernel, Lock: lock, Packages: r.packages,
			Progress: r.progress, Warn: func(message string) { r.say("warning: " + message) },
		})
	}
	r.say("Making the guest")
	return bundle.Publish(ctx, r.out, r.version, r.date, guests...)
}

func (r *release) sign(ctx context.Context) error {
	if err := sums.Write(r.out); err != nil {
		return err
	}
	if !slices.Contains(r.kernels, bundle.Slim) {
		r.say(`note: snp and tdx boot the slim kernel by default, and KERNELS="stock slim" would add it`)
	}
	if r.key == "" {
		r.say(fmt.Sprintf("%s is in %s, unsigned: KEY=FILE signs it", r.version, r.out))
		return nil
	}
	if err := sums.Sign(ctx, r.out, r.key); err != nil {
		return err
	}
	r.say(fmt.Sprintf("%s is in %s", r.version, r.out))
	return nil
}

func (r *release) progress(what string, _, _ int64) { r.say(what) }

func (r *release) say(message string) {
	if !r.said[message] {
		r.said[message] = true
		_, _ = fmt.Fprintln(os.Stderr, "dist: "+message)
	}
}
