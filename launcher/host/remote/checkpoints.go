package remote

import (
	"errors"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/launcher/host"
)

// shelves hold a folder of checkpoints for each tenant. Unlike the store's files,
// these cannot be sent again, and so are never evicted.
type shelves struct {
	dir string // empty on a private runner

	mu       sync.Mutex
	arriving map[string]int64 // bytes, by the tenants' ids
}

func (s *shelves) of(tenant string) host.Folder { return host.Folder(filepath.Join(s.dir, tenant)) }

// reserve holds room for an upload, out of the tenant's quota and of free.
func (s *shelves) reserve(t *Tenant, size, free int64) (release func(), err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	entries, err := os.ReadDir(string(s.of(t.ID)))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	used := s.arriving[t.ID]
	for _, e := range entries {
		if info, err := e.Info(); err == nil {
			used += charge(info.Size())
		}
	}
	for _, n := range s.arriving {
		free -= n
	}
	if size = charge(size); size > t.Quota.Storage-used {
		return nil, refuse(codeTooLarge, `the tenant %q has %s of checkpoints, and no room for %s more in its quota of %s: "cloister sandbox checkpoint rm" removes one`,
			t.Name, showSize(used), showSize(size), showSize(t.Quota.Storage))
	} else if size > free {
		return nil, refuse(codeFailed, "the runner's disk has no room for a checkpoint of %s", showSize(size))
	}
	if s.arriving == nil {
		s.arriving = make(map[string]int64)
	}
	s.arriving[t.ID] += size
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.arriving[t.ID] -= size
	}, nil
}

// remove deletes the checkpoints of the tenants with those ids.
func (s *shelves) remove(tenants []string) {
	entries, _ := os.ReadDir(s.dir) // there is none before the first checkpoint
	for _, e := range entries {
		if slices.Contains(tenants, e.Name()) {
			_ = os.RemoveAll(string(s.of(e.Name()))) // or else the next call does
		}
	}
}

func (s *Server) routeCheckpoints(routes *http.ServeMux) {
	route := func(pattern, operation string, h func(http.ResponseWriter, *http.Request, caller, manifest.Bytes32) error) {
		routes.Handle(pattern, s.guard(operation, func(w http.ResponseWriter, r *http.Request, c caller) error {
			var digest manifest.Bytes32
			if s.private() {
				return refuse(codeForbidden, "a private runner stores no checkpoints")
			} else if digest.UnmarshalText([]byte(r.PathValue("sha256"))) != nil {
				return refuse(codeInvalid, "a checkpoint is named by its SHA-256")
			}
			return h(w, r, c, digest)
		}))
	}
	route("PUT /v1/checkpoints/{sha256}", "put_checkpoint", s.putCheckpoint)
	route("GET /v1/checkpoints/{sha256}", "get_checkpoint", s.getCheckpoint)
	route("DELETE /v1/checkpoints/{sha256}", "delete_checkpoint", s.deleteCheckpoint)
}

func (s *Server) putCheckpoint(w http.ResponseWriter, r *http.Request, c caller, digest manifest.Bytes32) error {
	if r.ContentLength <= 0 {
		return refuse(codeInvalid, "an upload needs a length")
	}
	free, err := s.machine.freeDisk(s.shelves.dir)
	if err != nil {
		return err
	}
	s.mu.Lock()
	free -= s.used().scratch + diskReserve
	s.mu.Unlock()
	release, err := s.shelves.reserve(c.Tenant, r.ContentLength, free)
	if err != nil {
		return err
	}
	defer release()
	body := &uploadBody{r.Body, http.NewResponseController(w), time.Now(), 0}
	err = s.shelves.of(c.ID).Put(r.Context(), digest, r.ContentLength, body)
	_ = body.control.SetWriteDeadline(time.Now().Add(requestTimeout))
	if errors.Is(err, host.ErrNotAsNamed) {
		return refuse(codeInvalid, "%v", err)
	} else if err == nil {
		reply(w, http.StatusOK, none{})
	}
	return err
}

func (s *Server) getCheckpoint(w http.ResponseWriter, r *http.Request, c caller, digest manifest.Bytes32) error {
	content, err := s.shelves.of(c.ID).Get(r.Context(), digest)
	if errors.Is(err, host.ErrNoCheckpoint) {
		return refuse(codeNotFound, "%v", err)
	} else if err != nil {
		return err
	}
	defer func() { _ = content.Close() }()
	control := http.NewResponseController(w)
	_ = control.SetReadDeadline(time.Time{})
	w.Header().Set("Content-Type", "application/octet-stream")
	if _, err := io.Copy(w, readerFunc(func(p []byte) (int, error) {
		_ = control.SetWriteDeadline(time.Now().Add(requestTimeout))
		return content.Read(p)
	})); err != nil {
		panic(http.ErrAbortHandler) // so that half an answer does not pass for a whole one
	}
	return nil
}

func (s *Server) deleteCheckpoint(w http.ResponseWriter, r *http.Request, c caller, digest manifest.Bytes32) error {
	err := s.shelves.of(c.ID).Delete(r.Context(), digest)
	if err == nil {
		reply(w, http.StatusOK, none{})
	}
	return err
}
