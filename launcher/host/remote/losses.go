package remote

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/launcher/host"
)

const maxLosses = 1000

// losses is a folder with one sentence for each kept VM that ended unasked. Its owner may
// come back much later, and to another process.
type losses string

func (h Home) losses() losses { return losses(h.path("lost")) }

// lossName has only the VM's id on a private runner, whose client knows no tenant's.
func (s *Server) lossName(t *Tenant, vm string) string {
	if s.private() {
		return vm
	}
	return t.ID + "-" + vm
}

// noteLoss must come before the guest is destroyed.
func (s *Server) noteLoss(t *Tenant, v *vm, why *ending) {
	s.mu.Lock()
	kept, id := v.kept, v.id
	s.mu.Unlock()
	if !kept {
		return
	}
	if err := s.roster.home.losses().note(s.lossName(t, id), v.guest, why); err != nil {
		s.log.Warn("loss not recorded", "tenant", t.Name, "vm", id, "error", err.Error())
	}
}

// note writes down why a kept guest has ended, if that is a loss.
func (l losses) note(name string, guest host.VM, why *ending) error {
	if stop := host.Stopped(guest); why == errHalted && stop != nil {
		return l.write(name, stop.Reason)
	} else if why == errHalted || why == errRemoved || why == errExpired {
		return nil // its owner asked for that, or was told when it would be
	}
	return l.write(name, why.sentence)
}

func (l losses) write(name, cause string) error {
	if err := os.MkdirAll(string(l), 0o700); err != nil {
		return err
	}
	if entries, _ := os.ReadDir(string(l)); len(entries) >= maxLosses {
		oldest := slices.MinFunc(entries, func(a, b fs.DirEntry) int { return modified(a).Compare(modified(b)) })
		_ = os.Remove(filepath.Join(string(l), oldest.Name())) // another loss may have done so
	}
	text := fmt.Appendf(nil, "the VM was found lost at %s: %.2000s", time.Now().UTC().Format(time.RFC3339), cause)
	return atomicfile.WriteFile(filepath.Join(string(l), name), text, 0o600)
}

func modified(e fs.DirEntry) (t time.Time) {
	if info, err := e.Info(); err == nil {
		t = info.ModTime()
	}
	return t
}

// explain replaces the news that there is no such VM by the cause, if that is known.
// name must be made of checked ids.
func (l losses) explain(name string, err error) error {
	if !errors.Is(err, host.ErrNotFound) {
		return err
	}
	cause, _ := os.ReadFile(filepath.Join(string(l), name))
	if len(cause) == 0 {
		return err
	}
	return &refusal{Code: codeNotFound, Message: string(cause), Lost: true}
}
