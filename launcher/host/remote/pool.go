package remote

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/cloister/cloister/launcher/host"
)

const (
	// maxPools bounds those of one tenant.
	maxPools = 32
	// settling is how long a spare may run after its boot. Its agent makes its keys then.
	settling = time.Second
	// rightOfWay is how long a job that took a spare has the processors, before the
	// boot of the next competes for them.
	rightOfWay = time.Second
)

var (
	errDrained = &ending{"drained", "the VM's pool has ended or shrunk"}
	errEvicted = &ending{"evicted", "a job needed the VM's room"}
)

// A pool is a launch that its tenant will ask for again. Its spares are VMs of that
// tenant which no client has had. The server's lock guards it.
type pool struct {
	request launchRequest
	token   string // the id of the latest to use it
	used    time.Time
	spares  []*vm // oldest first
	// taken is the latest spare to be handed over.
	taken   *vm
	takenAt time.Time
	// broken says that a spare ended by itself, as the next would.
	broken bool
}

type poolKey [sha256.Size]byte

// key covers all that shapes a VM, so a spare is the very VM that r asks for.
func (r launchRequest) key() poolKey {
	r.Pool, r.PoolIdle = 0, 0
	data, _ := json.Marshal(r) // it was JSON a moment ago
	return sha256.Sum256(data)
}

// notePool makes or renews the pool that a launch has asked for.
func (s *Server) notePool(c caller, in launchRequest) {
	if in.Pool == 0 {
		return
	}
	key := in.key()
	if c.account.pools[key] == nil && len(c.account.pools) < maxPools {
		c.account.pools[key] = new(pool)
	}
	if !s.private() {
		in.PoolIdle = min(in.PoolIdle, c.Quota.Keep)
	}
	if p := c.account.pools[key]; p != nil {
		p.request, p.token, p.used = in, c.token, time.Now()
	}
}

// draw returns a spare of in's pool under id, or nil.
func (s *Server) draw(c caller, id string, in launchRequest) *vm {
	p := c.account.pools[in.key()]
	if p == nil {
		return nil
	}
	if p.prune(); len(p.spares) == 0 {
		return nil
	}
	v := p.spares[0]
	if guest, err := v.ready(); err == nil {
		if pauser, ok := guest.(host.Pauser); ok && pauser.Resume(v.ctx) != nil {
			v.end(errHalted)
			return nil
		}
		v.waited = usageOf(v.ctx, guest)
	}
	s.log.Info("vm handed over", "tenant", c.Name, "vm", id, "spare", v.id)
	delete(c.account.vms, v.id)
	p.taken, p.takenAt = v, time.Now()
	p.spares, v.id, v.spare, v.warm, c.account.vms[id] = p.spares[1:], id, false, true, v
	return v
}

// wants reports whether p is to grow now. One that is drawn on often must not wait
// for a lull.
func (p *pool) wants() bool {
	missing := p.request.Pool - len(p.spares)
	return missing > 1 || missing == 1 && (p.taken == nil || p.taken.ctx.Err() != nil || time.Since(p.takenAt) > rightOfWay)
}

func (p *pool) prune() {
	p.spares = slices.DeleteFunc(p.spares, func(v *vm) bool {
		if !v.booting() && v.failure != nil {
			v.end(errHalted)
		}
		p.broken = p.broken || errors.Is(context.Cause(v.ctx), errHalted)
		return v.ctx.Err() != nil
	})
}

func (p *pool) shrink(size int, why *ending) {
	for ; len(p.spares) > size; p.spares = p.spares[:len(p.spares)-1] {
		p.spares[len(p.spares)-1].end(why)
	}
}

// spares sums what the account's pools hold. It leaves out their CPUs, which stand still.
func (a *account) spares() (sum usage) {
	for _, v := range a.vms {
		if v.spare && v.ctx.Err() == nil {
			sum = sum.plus(usage{vms: 1, memory: v.size.memory, scratch: v.size.scratch})
		}
	}
	return sum
}

func (s *Server) spares() (sum usage) {
	for _, a := range s.accounts {
		sum = sum.plus(a.spares())
	}
	return sum
}

// hasRoom reports whether the spares, and more beside them, fit in what jobs leave.
func (s *Server) hasRoom(c caller, more usage) bool {
	pooled := s.spares().plus(more)
	own, q := c.account.used().plus(c.account.spares()).plus(more), c.Quota
	return pooled.memory <= s.options.PoolMemory && (s.private() ||
		own.vms <= int64(q.VMs) && own.memory <= q.Memory && own.scratch <= q.Scratch && s.used().memory+pooled.memory <= s.options.Memory)
}

// trimPools ends the spares that are not wanted or are in a job's way, and returns
// the pool that is to grow next, if any is.
func (s *Server) trimPools() (neediest *pool, owner caller) {
	register, err := s.roster.current()
	if err != nil {
		return nil, owner
	}
	for _, a := range s.accounts {
		before, beforeOwner, booting := neediest, owner, false
		maps.DeleteFunc(a.pools, func(_ poolKey, p *pool) bool {
			tenant, token, ok := register.token(p.token)
			if p.prune(); !ok || token.expired() || p.broken || s.stopping || time.Since(p.used) > time.Duration(p.request.PoolIdle) {
				p.shrink(0, errDrained)
				return true
			}
			c := caller{tenant, p.token, a}
			for p.shrink(p.request.Pool, errDrained); len(p.spares) > 0 && !s.hasRoom(c, usage{}); {
				p.shrink(len(p.spares)-1, errEvicted)
			}
			booting = booting || slices.ContainsFunc(p.spares, (*vm).booting)
			if p.wants() && s.hasRoom(c, p.request.size()) && s.hasSpareKey(p.request.Platform) && (neediest == nil || len(p.spares) < len(neediest.spares)) {
				neediest, owner = p, c
			}
			return false
		})
		// One boot at a time leaves the processors to jobs. A tenant's kernel may never
		// finish booting, which must not hold up the others.
		if booting {
			neediest, owner = before, beforeOwner
		}
	}
	return neediest, owner
}

func (v *vm) booting() bool {
	select {
	case <-v.booted:
		return false
	default:
		return true
	}
}

// fillPools starts at most one spare.
func (s *Server) fillPools() {
	s.mu.Lock()
	defer s.mu.Unlock()
	p, c := s.trimPools()
	if p == nil || s.checkFree(p.request.size(), s.used().plus(s.spares())) != nil {
		return
	}
	request := p.request
	request.spare = true
	v, err := s.start(c, "spare-"+newID(), request)
	if p.broken = err != nil; p.broken {
		return
	}
	v.spare, p.spares = true, append(p.spares, v)
	// A tenant chooses its kernel, and must not get processors outside its quota.
	s.running.Go(func() {
		<-v.booted
		_ = sleep(v.ctx, settling)
		s.mu.Lock()
		defer s.mu.Unlock()
		if pauser, ok := v.guest.(host.Pauser); ok && v.spare && v.ctx.Err() == nil {
			_ = pauser.Pause(v.ctx) // it fails only if the VM has ended
		}
	})
}

// Warm is what host.Warm asks.
func (v *remoteVM) Warm() bool { return v.warm }
