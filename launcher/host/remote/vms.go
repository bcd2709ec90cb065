package remote

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"strings"
	"time"

	"github.com/cloister/cloister/launcher/host"
)

// poll is how long a request waits for a boot before it says "not yet".
const poll = 10 * time.Second

// An ending is why a VM or a stream ended: a word for logs and metrics, and a
// sentence for the client.
type ending struct{ word, sentence string }

func (e *ending) Error() string { return e.sentence }

var (
	errRemoved   = &ending{"removed", "the VM was removed"}
	errReleased  = &ending{"released", "the VM's client let it go"}
	errAbandoned = &ending{"abandoned", "the VM's client was away for more than the grace time"}
	errExpired   = &ending{"expired", "the VM's time ran out: its --ttl, or the longest that the runner keeps one"}
	errRevoked   = &ending{"revoked", "the token was revoked, or has expired"}
	errStopped   = &ending{"stopped", "the runner was stopped"}
	errHalted    = &ending{"halted", "the guest stopped"}

	// errLeft ends only the server's part in a VM.
	errLeft = &ending{"left", "the runner was stopped, and the VM goes on until it is back"}

	errAway     = refuse(codeLater, "%v", errLeft)
	errStopping = refuse(codeStopping, "the runner is stopping")
	errNoVM     = refuse(codeNotFound, "%v", host.ErrNotFound)
)

// A vm counts against its tenant from its admission until it is gone.
type vm struct {
	request launchRequest
	size    usage
	// adopted is zero unless an earlier server began it.
	began, adopted time.Time
	// ctx ends with an *ending.
	ctx context.Context
	end context.CancelCauseFunc
	// guest and failure are set before booted is closed.
	booted, gone chan struct{}
	guest        host.VM
	failure      error

	// The server's lock guards these. The timer waits for the hold stream, or for
	// the end of the time that the VM is kept.
	kept    bool
	timer   *time.Timer
	expires time.Time
	// A spare waits in a pool. When it is handed over it is warm, and gets its client's
	// id. waited is what it had used by then.
	id          string
	spare, warm bool
	waited      host.Usage
}

func newVM(id string, in launchRequest) *vm {
	v := &vm{id: id, request: in, size: in.size(), began: time.Now(), booted: make(chan struct{}), gone: make(chan struct{})}
	v.ctx, v.end = context.WithCancelCause(context.Background())
	return v
}

func (v *vm) keepFor(ttl time.Duration) {
	v.kept, v.expires = true, time.Now().Add(ttl)
	v.endAfter(ttl, errExpired)
}

// noticeHalt ends v if its guest has stopped, with the cause that its holder gives.
func (v *vm) noticeHalt() {
	select {
	case <-halted(v.guest):
		if held := v.held(); held != nil {
			v.end(held.ending())
		}
		v.end(errHalted)
	default:
	}
}

func (v *vm) left() bool { return errors.Is(context.Cause(v.ctx), errLeft) }

// endAfter replaces the timer.
func (v *vm) endAfter(d time.Duration, why *ending) {
	v.stopTimer()
	v.timer = time.AfterFunc(d, func() { v.end(why) })
}

func (v *vm) stopTimer() {
	if v.timer != nil {
		v.timer.Stop()
	}
}

// find needs the lock. A tenant's ids are its own, so another's is simply unknown.
func (c caller) find(r *http.Request) (*vm, error) {
	if v := c.account.vms[r.PathValue("vm")]; v != nil && !v.spare && v.ctx.Err() == nil {
		return v, nil
	} else if v != nil && v.left() {
		return nil, errAway
	}
	return nil, errNoVM
}

// launch returns once the VM is admitted. The client chooses the id, so it can
// repeat a request whose answer was lost.
func (s *Server) launch(r *http.Request, c caller, in launchRequest) (status, error) {
	id, accepted := r.PathValue("vm"), status{GraceMS: s.options.Grace.Milliseconds()}
	if !idPattern().MatchString(id) {
		return accepted, refuse(codeInvalid, "a VM's id is 16 hex digits")
	}
	if err := s.checkLaunch(&in); err != nil {
		return accepted, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.account.vms[id] != nil {
		return accepted, nil
	}
	err := s.admit(c, in.size())
	if err != nil {
		return accepted, err
	}
	v := s.draw(c, id, in)
	if v == nil {
		if err := s.claimKey(in.Platform); err != nil {
			return accepted, err
		} else if v, err = s.start(c, id, in); err != nil {
			return accepted, err
		}
	}
	v.endAfter(s.options.Grace, errAbandoned)
	s.notePool(c, in)
	s.trimPools()
	return accepted, nil
}

// start needs the lock, and boots the VM in the background.
func (s *Server) start(c caller, id string, in launchRequest) (*vm, error) {
	spec := in.spec()
	unpin, err := s.locate(c, &in, &spec)
	if err != nil {
		return nil, err
	}
	v := newVM(id, in)
	s.track(c.account, v, func() {
		s.live(c, v, spec)
		unpin()
	})
	return v, nil
}

// track needs the lock, and counts v against a until life has returned.
func (s *Server) track(a *account, v *vm, life func()) {
	// The record of a VM that has ended can outlast it, and its tenant may have used the id again.
	if a.vms[v.id] == nil || v.ctx.Err() == nil {
		a.vms[v.id] = v
	}
	s.running.Go(func() {
		life()
		s.mu.Lock()
		defer s.mu.Unlock()
		// No client is to hear that a VM which goes on is gone.
		if v.stopTimer(); !v.left() && a.vms[v.id] == v {
			delete(a.vms, v.id)
		}
		close(v.gone)
	})
}

func (s *Server) checkLaunch(in *launchRequest) error {
	if err := s.offers(in.Platform); err != nil {
		return err
	}
	if err := in.check(s.private()); err != nil {
		return err
	}
	if checker, ok := s.options.Runner.(interface{ Check(host.Spec) error }); ok {
		if err := checker.Check(in.spec()); err != nil {
			return refuse(codeInvalid, "on the runner: %v", err)
		}
	}
	return nil
}

// locate fills in spec's paths. The files stay until unpin.
func (s *Server) locate(c caller, in *launchRequest, spec *host.Spec) (unpin func(), err error) {
	if s.private() {
		for i, f := range in.files() {
			*paths(spec)[i] = f.Path
		}
		return func() {}, nil
	}
	files := in.files()
	if unpin, err = s.store.pin(c.Tenant, files[:]); err != nil {
		return nil, err
	}
	for i, f := range files {
		*paths(spec)[i] = s.store.path(blobID{c.ID, f.SHA256})
	}
	if err := checkKernel(spec.Kernel); err != nil {
		unpin()
		return nil, err
	}
	return unpin, nil
}

func (s *Server) logOf(t *Tenant, v *vm) *slog.Logger {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.log.With("tenant", t.Name, "vm", v.id)
}

// live is a VM's life, from boot to destruction.
func (s *Server) live(c caller, v *vm, spec host.Spec) {
	log, began := func() *slog.Logger { return s.logOf(c.Tenant, v) }, v.began
	guest, err := s.boot(v.ctx, spec)
	v.guest, v.failure = guest, s.bootFailure(err)
	close(v.booted)
	if err != nil {
		log().Warn("vm failed", "error", err.Error())
		<-v.ctx.Done() // it stays for its client to hear why
		s.metrics.ended("failed")
		log().Info("vm ended", "reason", "failed", "ms", time.Since(began).Milliseconds())
		return
	}
	log().Info("vm started", "platform", spec.Platform, "manifest", spec.Manifest.String(), "cpus", spec.CPUs, "memory", spec.Memory,
		"scratch", spec.Scratch, "vmm", guest.VMM(), "accel", guest.Accel(), "ms", time.Since(began).Milliseconds())
	s.attend(c.Tenant, v)
}

// attend is the life of a VM that has booted.
func (s *Server) attend(t *Tenant, v *vm) {
	log, guest := func() *slog.Logger { return s.logOf(t, v) }, v.guest
	used := s.meter(t, v)
	why, _ := errors.AsType[*ending](context.Cause(v.ctx))
	if why == errLeft {
		v.held().leave()
		log().Info("vm left running", "usage", used)
		return
	}
	if machine, ok := guest.(interface{ Failure() error }); ok && why == errHalted {
		if err := machine.Failure(); err != nil {
			log().Warn("vm failed", "error", err.Error())
		}
	}
	s.noteLoss(t, v, why)
	guest.Destroy()
	s.reclaim(v)
	if held := v.held(); held != nil {
		s.settle(held)
	}
	s.metrics.ended(why.word)
	log().Info("vm ended", "reason", why.word, "ms", time.Since(v.began).Milliseconds(), "usage", used)
}

func (s *Server) bootFailure(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, host.ErrDiedBooting):
		return refuse(codeDied, "%.2000s", err.Error())
	case s.private():
		return refuse(codeFailed, "%v", err)
	}
	return refuse(codeFailed, "on the runner: %.2000s", strings.ReplaceAll(err.Error(), s.store.dir, ""))
}

func (s *Server) status(r *http.Request, c caller, _ none) (status, error) {
	now := status{GraceMS: s.options.Grace.Milliseconds()}
	s.mu.Lock()
	v, err := c.find(r)
	var waited host.Usage
	if err == nil {
		now.Kept, now.Warm, waited = v.kept, v.warm, v.waited
	}
	s.mu.Unlock()
	if id := r.PathValue("vm"); err != nil && idPattern().MatchString(id) {
		return now, s.roster.home.losses().explain(s.lossName(c.Tenant, id), err)
	} else if err != nil {
		return now, err
	}
	select {
	case <-v.booted:
		if v.failure == nil {
			now.VMM, now.Accel, now.Restored = v.guest.VMM(), v.guest.Accel(), host.Restored(v.guest)
			now.State, now.Usage = stateOf(r.Context(), v.guest), usedSince(waited, usageOf(r.Context(), v.guest))
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		now.Stopping = s.stopping
		return now, v.failure
	case <-time.After(poll):
	case <-r.Context().Done():
	}
	return now, nil
}

func (s *Server) output(r *http.Request, c caller, _ none) (vmmOutput, error) {
	guest, err := s.guestOf(r, c)
	if err != nil {
		return vmmOutput{}, err
	}
	return vmmOutput{host.Output(r.Context(), guest)}, nil
}

func (s *Server) keep(r *http.Request, c caller, in keepRequest) (none, error) {
	if in.TTL <= 0 {
		return none{}, refuse(codeInvalid, "the time to keep a VM must be positive")
	} else if in.TTL > c.Quota.Keep && !s.private() {
		refused := refuse(codeTooLarge, "the tenant %q may keep a VM for %v, and not for %v", c.Name, time.Duration(c.Quota.Keep), time.Duration(in.TTL))
		refused.Longest = c.Quota.Keep
		return none{}, refused
	}
	s.mu.Lock()
	v, err := c.find(r)
	if err == nil && s.stopping && s.options.Holder == nil {
		err = errStopping
	}
	s.mu.Unlock()
	if err == nil {
		err = s.record(c.Tenant, v, time.Duration(in.TTL))
	}
	if err != nil {
		return none{}, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, err = c.find(r); err == nil {
		v.keepFor(time.Duration(in.TTL))
	}
	return none{}, err
}

// remove also waits for a VM that is already on its way out, so that its room is
// free when the client goes on.
func (s *Server) remove(r *http.Request, c caller, _ none) (none, error) {
	s.mu.Lock()
	v := c.account.vms[r.PathValue("vm")]
	s.mu.Unlock()
	if v == nil {
		return none{}, errNoVM
	}
	if v.end(errRemoved); v.left() {
		return none{}, errAway
	}
	select {
	case <-v.gone:
		return none{}, nil
	case <-r.Context().Done():
		return none{}, refuse(codeLater, "the VM is not yet gone")
	}
}
