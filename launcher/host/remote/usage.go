package remote

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/http"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/cloister/cloister/launcher/host"
)

const (
	usageFile = "usage.json"
	// meterPeriod is the most use that a crash can lose, of a VM that it ends.
	meterPeriod = 5 * time.Second
)

// TenantUsage is the sum over all the VMs that a tenant has had. Its PeakMemory is
// that of the largest.
type TenantUsage struct {
	Tenant string `json:"tenant"`
	// ID tells a tenant from a removed one of the same name.
	ID    string    `json:"id"`
	Since time.Time `json:"since"`
	VMs   int64     `json:"vms"`
	host.Usage
}

type usageBook struct {
	Version int           `json:"version"`
	Tenants []TenantUsage `json:"tenants"`
	// Open has, by the name of its holder, what each VM has added to those sums so far. It
	// is saved with them, so that a server which adopts the VM adds exactly the rest.
	Open map[string]host.Usage `json:"open,omitempty"`
}

func (b usageBook) clone() usageBook {
	open := make(map[string]host.Usage, len(b.Open))
	maps.Copy(open, b.Open)
	return usageBook{formatVersion, slices.Clone(b.Tenants), open}
}

// Usage lists every tenant that has had a VM, also those since removed. It is a few
// seconds behind a running server.
func (h Home) Usage() ([]TenantUsage, error) {
	book, err := h.usageBook()
	return book.Tenants, err
}

func (h Home) usageBook() (book usageBook, _ error) {
	data, err := os.ReadFile(h.path(usageFile))
	if errors.Is(err, fs.ErrNotExist) {
		// The folder of a server with a shared identity has no tenants.
		if _, err = os.Stat(h.path(serveLock)); err != nil {
			_, err = h.register()
		}
		return usageBook{Tenants: []TenantUsage{}}, err
	} else if err != nil {
		return book, err
	}
	if err := json.Unmarshal(data, &book); err != nil {
		return usageBook{}, fmt.Errorf("%s is damaged, and moving it away starts the count again: %w", h.path(usageFile), err)
	} else if book.Version != formatVersion {
		return usageBook{}, fmt.Errorf("%s has version %d, and this program reads version %d", h.path(usageFile), book.Version, formatVersion)
	}
	return book, nil
}

// A ledger is a home's usage while a server has it.
type ledger struct {
	path string // empty on a private runner, which keeps no books
	// saving keeps an older book from replacing a newer one.
	saving sync.Mutex

	mu sync.Mutex
	// saved is what Prometheus sees, which would take a fall after a crash for a reset.
	current, saved usageBook
}

func (l *ledger) open(h Home) (err error) {
	l.saved, err = h.usageBook()
	l.path, l.current = h.path(usageFile), l.saved.clone()
	return err
}

// charged returns what the VM of a holder has been charged, if it has been counted.
func (l *ledger) charged(holder string) (used host.Usage, counted bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	used, counted = l.current.Open[holder]
	return used, counted
}

// close forgets a holder, whose VM no server can adopt any more.
func (l *ledger) close(holder string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.current.Open, holder)
}

func (l *ledger) closeAllBut(holders []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	maps.DeleteFunc(l.current.Open, func(holder string, _ host.Usage) bool { return !slices.Contains(holders, holder) })
}

// charge adds a number of VMs, and what one has used since before. holder may be empty.
func (l *ledger) charge(t *Tenant, holder string, vms int64, before, now host.Usage) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if holder != "" {
		l.current.Open[holder] = now
	}
	all := &l.current.Tenants
	i := slices.IndexFunc(*all, func(u TenantUsage) bool { return u.ID == t.ID })
	if i < 0 {
		i, *all = len(*all), append(*all, TenantUsage{Tenant: t.Name, ID: t.ID, Since: time.Now().UTC().Truncate(time.Second)})
	}
	u, more := &(*all)[i], usedSince(before, now)
	u.VMs += vms
	u.Usage = host.Usage{
		CPUMillis: u.CPUMillis + more.CPUMillis, WallMillis: u.WallMillis + more.WallMillis, PeakMemory: max(u.PeakMemory, more.PeakMemory),
		BytesIn: u.BytesIn + more.BytesIn, BytesOut: u.BytesOut + more.BytesOut,
	}
}

func usedSince(before, now host.Usage) host.Usage {
	return host.Usage{
		CPUMillis: now.CPUMillis - before.CPUMillis, WallMillis: now.WallMillis - before.WallMillis, PeakMemory: now.PeakMemory,
		BytesIn: now.BytesIn - before.BytesIn, BytesOut: now.BytesOut - before.BytesOut,
	}
}

// save leaves it all to the next call if it fails.
func (l *ledger) save() error {
	l.saving.Lock()
	defer l.saving.Unlock()
	l.mu.Lock()
	book, same := l.current.clone(), slices.Equal(l.current.Tenants, l.saved.Tenants)
	l.mu.Unlock()
	if same || l.path == "" {
		return nil
	}
	if err := writeJSON(l.path, book); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.saved = book
	return nil
}

func (l *ledger) of(tenant string) TenantUsage {
	l.mu.Lock()
	defer l.mu.Unlock()
	if i := slices.IndexFunc(l.saved.Tenants, func(u TenantUsage) bool { return u.ID == tenant }); i >= 0 {
		return l.saved.Tenants[i]
	}
	return TenantUsage{}
}

func (s *Server) saveUsage() (saved bool) {
	err := s.ledger.save()
	if err != nil && s.noise.Allow() {
		s.log.Error("usage not saved", "error", err.Error())
	}
	return err == nil
}

func usageOf(ctx context.Context, guest host.VM) (used host.Usage) {
	if m, ok := guest.(host.Meter); ok {
		used, _ = m.Usage(ctx) // a local VM always knows
	}
	return used
}

// meter charges a tenant for a VM until that is to end, and returns the total.
func (s *Server) meter(t *Tenant, v *vm) host.Usage {
	holder, held := "", v.held()
	if held != nil {
		holder = held.path.name()
	}
	charged, counted := s.ledger.charged(holder)
	if !counted {
		s.ledger.charge(t, holder, 1, charged, charged)
	}
	for last := false; !last; {
		select {
		case <-v.ctx.Done():
		case <-halted(v.guest):
			v.noticeHalt()
		// All VMs keep one beat, so that the books are saved once for all.
		case <-time.After(time.Until(time.Now().Truncate(meterPeriod).Add(meterPeriod))):
		}
		last = v.ctx.Err() != nil
		now := usageOf(context.Background(), v.guest)
		s.ledger.charge(t, holder, 0, charged, now)
		charged = now
	}
	return charged
}

// Usage implements host.Meter.
func (v *remoteVM) Usage(ctx context.Context) (host.Usage, error) {
	now, err := call[status](ctx, v.client, 0, http.MethodGet, v.path, none{})
	return now.Usage, err
}
