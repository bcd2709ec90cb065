package remote

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/cloister/cloister/attest/shared/atomicfile"
)

// A holderDir has the sockets and records of one runner's holders.
type holderDir string

func (h Home) holders() holderDir { return holderDir(h.path("vms")) }

func (d holderDir) path(name string) holderPath { return holderPath(filepath.Join(string(d), name)) }

// prepare needs the runner's lock.
func (d holderDir) prepare() error {
	if err := os.MkdirAll(string(d), 0o700); err != nil {
		return err
	}
	path := filepath.Join(string(d), holderSecretFile)
	if secret, err := os.ReadFile(path); len(secret) > 0 || err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return atomicfile.WriteFile(path, []byte(randomHex(32)), 0o600)
}

// list returns the holders that have a socket or a record.
func (d holderDir) list() (all []holderPath, _ error) {
	entries, err := os.ReadDir(string(d))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		if name, _, _ := strings.Cut(entry.Name(), "."); idPattern().MatchString(name) {
			all = append(all, d.path(name))
		}
	}
	return slices.Compact(all), err
}

// nobodyListens reports whether err is that of a socket whose process has ended.
func nobodyListens(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED)
}

// EndKept ends the kept VMs that outlive h's servers, whether one is running or not,
// and returns how many there were.
func (h Home) EndKept() (int, error) {
	all, err := h.holders().list()
	if err != nil {
		return 0, err
	} else if _, err := os.Stat(h.path(serveLock)); err != nil {
		_, err = h.register() // a folder with a shared identity has only the lock
		return 0, err
	}
	var ending errgroup.Group
	var ended atomic.Int32
	for _, path := range all {
		if record, err := path.read(); errors.Is(err, fs.ErrNotExist) || record.End != nil {
			continue
		}
		ending.Go(func() error {
			_, err := path.ask(requestTimeout, holderRequest{Operation: opEnd})
			if err == nil {
				ended.Add(1)
			} else if !nobodyListens(err) {
				return fmt.Errorf("end the VM of %s: %w", path.record(), err)
			}
			return nil
		})
	}
	err = ending.Wait()
	return int(ended.Load()), err
}

// A holderPath is that of one holder's files, less their extensions.
type holderPath string

func (p holderPath) socket() string { return string(p) + ".sock" }

func (p holderPath) record() string { return string(p) + ".json" }

func (p holderPath) name() string { return filepath.Base(string(p)) }

const holderSecretFile = "secret"

func (p holderPath) secret() (string, error) {
	data, err := os.ReadFile(filepath.Join(filepath.Dir(string(p)), holderSecretFile))
	if err == nil && len(data) == 0 {
		err = errors.New("the secret of the runner's VMs is empty")
	}
	return string(data), err
}

func (p holderPath) read() (r keptRecord, _ error) {
	data, err := os.ReadFile(p.record())
	if err != nil {
		return r, err
	}
	switch err := json.Unmarshal(data, &r); {
	case r.Version > holderVersion:
		return r, fmt.Errorf("%s has version %d, and this program reads version %d", p.record(), r.Version, holderVersion)
	case err != nil:
		return r, fmt.Errorf("%s is damaged: %w", p.record(), err)
	case r.Version < 1 || !idPattern().MatchString(r.TenantID) || !idPattern().MatchString(r.VM):
		return r, fmt.Errorf("%s is damaged: it lacks its version, tenant or VM", p.record())
	}
	return r, nil
}
