package remote

import (
	"context"
	"errors"
	"io/fs"
	"math"
	"os"
	"time"

	"github.com/cloister/cloister/launcher/host"
)

// boot starts the VM in a holder, if the server has those.
func (s *Server) boot(ctx context.Context, spec host.Spec) (host.VM, error) {
	if s.options.Holder == nil {
		return s.options.Runner.Launch(ctx, spec)
	}
	return launchHeld(ctx, s.options.Holder(), s.holders.path(newID()), spec, s.log)
}

// held returns v's guest if it has booted in a holder, or else nil.
func (v *vm) held() *heldVM {
	guest, _ := v.ready()
	held, _ := guest.(*heldVM)
	return held
}

// outlives needs the lock, and reports whether v goes on when the server stops.
func (s *Server) outlives(v *vm) bool {
	return v.kept && v.ctx.Err() == nil && s.options.Holder != nil && v.held() != nil
}

// record has v's holder, if it has one, keep it for ttl from now.
func (s *Server) record(t *Tenant, v *vm, ttl time.Duration) error {
	guest, err := v.ready()
	held, ok := guest.(*heldVM)
	if !ok {
		return err
	}
	s.mu.Lock()
	r := keptRecord{Tenant: t.Name, TenantID: t.ID, VM: v.id, Request: v.request, Began: v.began, Expires: time.Now().Add(ttl), Warm: v.warm, Waited: v.waited}
	s.mu.Unlock()
	r.Request.Egress = nil // no server needs it again
	return held.keep(r)
}

// adoptAll takes over what earlier servers have left. It comes before the first request,
// so that no client is told that its VM is gone.
func (s *Server) adoptAll() error {
	all, err := s.holders.list()
	var names []string
	for _, path := range all {
		record, err := path.read()
		if errors.Is(err, fs.ErrNotExist) {
			// It was not kept, and is on its way out if it is there at all.
			_ = os.Remove(path.socket())
			continue
		} else if err == nil {
			err = s.adopt(path, record)
		}
		if err != nil {
			// It is left as it is, for the next server.
			s.log.Error("vm not adopted", "error", err.Error())
		}
		names = append(names, path.name())
	}
	if err == nil {
		s.ledger.closeAllBut(names)
	}
	return err
}

// adopt also takes a VM that has ended meanwhile, for its usage and its cause.
func (s *Server) adopt(path holderPath, r keptRecord) error {
	tenant := &Tenant{Name: r.Tenant, ID: r.TenantID, Quota: Quota{Storage: math.MaxInt64}}
	guest := newHeldVM(path, r.Booted)
	guest.used, _ = s.ledger.charged(path.name())
	v := newVM(r.VM, r.Request)
	v.guest, v.began, v.adopted, v.warm, v.waited = guest, r.Began, time.Now(), r.Warm, r.Waited
	close(v.booted)
	if register, err := s.roster.current(); err == nil && !register.has(tenant.ID) {
		// It is not attached, which would open its egress again.
		v.end(errRevoked)
		out, _ := path.ask(holderPatience, holderRequest{Operation: opEnd}) // or else Destroy sees to it
		guest.ended(out.End)
	} else if err := guest.attach(); err != nil {
		v.end(errHolderLost) // which only frees its context
		return err
	} else if guest.attached == nil {
		v.end(guest.ending())
	}
	var unpins []func()
	for _, f := range r.Request.files() {
		if s.private() {
			break
		}
		// The VMM has one that is missing open all the same.
		if unpin, err := s.store.pin(tenant, []*file{f}); err == nil {
			unpins = append(unpins, unpin)
		}
	}
	if v.ctx.Err() == nil {
		s.log.Info("vm adopted", "tenant", r.Tenant, "vm", r.VM, "cpus", r.Request.CPUs, "memory", r.Request.Memory, "scratch", r.Request.Scratch, "until", r.Expires)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	v.keepFor(time.Until(r.Expires))
	s.track(s.account(tenant), v, func() {
		s.attend(tenant, v)
		for _, unpin := range unpins {
			unpin()
		}
	})
	return nil
}

// settle removes the record of a VM that has ended, once all its usage is saved. Until
// then a later server would adopt it, and charge only what is left.
func (s *Server) settle(held *heldVM) {
	if _, err := os.Stat(held.path.record()); err == nil && (!s.saveUsage() || os.Remove(held.path.record()) != nil) {
		return
	}
	s.ledger.close(held.path.name())
}
