package launcher

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/cloister/cloister/attest/shared/atomicfile"
)

// records are private JSON files in the state folder, each named by an id in hex.
type records[T interface{ isWhole(id string) bool }] struct {
	dir               string
	idLength, version int
	// unknown is the error for an id that has no record.
	unknown error
}

func (r records[T]) path(id string) string { return filepath.Join(r.dir, id+".json") }

func (r records[T]) read(id string) (record T, err error) {
	var none T
	if len(id) != r.idLength || strings.Trim(id, "0123456789abcdef") != "" {
		return none, fmt.Errorf("%.40q: %w", id, r.unknown)
	}
	data, err := os.ReadFile(r.path(id))
	if errors.Is(err, fs.ErrNotExist) {
		return none, fmt.Errorf("%q: %w", id, r.unknown)
	} else if err != nil {
		return none, err
	}
	var head struct{ Version int }
	if json.Unmarshal(data, &head) == nil && head.Version != r.version {
		return none, fmt.Errorf("%s has version %d, and this program reads version %d", r.path(id), head.Version, r.version)
	}
	if err := json.Unmarshal(data, &record); err != nil || !record.isWhole(id) {
		return none, fmt.Errorf("%s is damaged", r.path(id))
	}
	return record, nil
}

// readAll warns of each record that it cannot read.
func (r records[T]) readAll(warn func(string)) (all []T, err error) {
	entries, err := os.ReadDir(r.dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, e := range entries {
		if record, err := r.read(strings.TrimSuffix(e.Name(), ".json")); err == nil {
			all = append(all, record)
		} else if !errors.Is(err, r.unknown) {
			warn(err.Error())
		}
	}
	return all, nil
}

// olderThan returns ids, without reading their records.
func (r records[T]) olderThan(age time.Duration) (ids []string) {
	entries, _ := os.ReadDir(r.dir)
	for _, e := range entries {
		if info, err := e.Info(); err == nil && time.Since(info.ModTime()) > age {
			ids = append(ids, strings.TrimSuffix(e.Name(), ".json"))
		}
	}
	return ids
}

func (r records[T]) write(id string, record T) error {
	data, err := json.Marshal(record)
	if err != nil {
		return err
	}
	return atomicfile.WriteFile(r.path(id), data, 0o600)
}
