package mcp

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
)

// maxCheckpoints is for each tenant.
const maxCheckpoints = 16

// A tenant is the holder of a token, or the one client on stdio. Quotas are a tenant's.
type tenant struct {
	*service
	gate   *gate
	server *sdk.Server
	end    context.CancelCauseFunc
	// working counts the sweeper, and owners and sandboxes that are not yet cleared away.
	working sync.WaitGroup
	// requests has the context of each HTTP request in progress, by its requestHeader.
	requests sync.Map

	mu sync.Mutex // guards what follows, and the maps and counts of each owner and box
	// owners are found by their session. Clients that have none share the entry for "".
	owners                 map[string]*owner
	sandboxes, checkpoints int
	lost                   error // results that could not be saved
}

// An owner is a session. It alone can name the sandboxes and checkpoints that it made.
type owner struct {
	*tenant
	life    context.Context
	end     context.CancelCauseFunc
	cleared chan struct{}
	calls   sync.WaitGroup
	use
	// absent says that the client has hung up its session's stream, and asked nothing since.
	absent bool
	boxes  map[string]*box
	// saved has the grant of each checkpoint's sandbox.
	saved map[string]grant
}

// A use tells how long something has been left alone.
type use struct {
	users int
	last  time.Time
}

func (u *use) enter() { u.users++ }
func (u *use) leave() { u.users, u.last = u.users-1, time.Now() }

func (u *use) idleFor(d time.Duration) bool { return u.users == 0 && time.Since(u.last) > d }

// An ending is why sandboxes are destroyed.
type ending string

func (e ending) Error() string { return "the sandbox has ended: " + string(e) }

func (v *service) newTenant(ctx context.Context, name string) *tenant {
	t := &tenant{service: v, owners: map[string]*owner{}}
	life, end := context.WithCancelCause(ctx)
	t.end, t.gate = end, &gate{life: life, platform: v.ceiling.job.Platform, log: v.log, client: name}
	t.server = newProtocolServer(v.instructions(), t.gate)
	t.addTools()
	t.working.Go(func() {
		for tick := time.Tick(min(v.Idle/4, time.Minute)); life.Err() == nil; {
			select {
			case <-tick:
				t.sweep()
			case <-life.Done():
			}
		}
	})
	return t
}

// admit returns the owner of a session, for the length of one call.
func (t *tenant) admit(session *sdk.ServerSession) (_ *owner, leave func(), err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.gate.life.Err() != nil {
		return nil, nil, errors.New("the server is stopping")
	}
	id := session.ID()
	o := t.owners[id]
	if o == nil {
		o = &owner{tenant: t, cleared: make(chan struct{}), boxes: map[string]*box{}, saved: map[string]grant{}}
		o.life, o.end = context.WithCancelCause(t.gate.life)
		t.owners[id] = o
		t.working.Go(o.clearAway)
		if id != "" {
			go func() {
				_ = session.Wait()
				t.dismiss(id, "disconnected")
			}()
		}
	}
	o.enter()
	o.calls.Add(1)
	return o, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		o.leave()
		o.calls.Done()
	}, nil
}

// dismiss returns when all that a session had is gone.
func (t *tenant) dismiss(session string, why ending) {
	t.mu.Lock()
	o := t.owners[session]
	delete(t.owners, session)
	t.mu.Unlock()
	if o != nil {
		o.end(why)
		<-o.cleared
	}
}

func (t *tenant) sweep() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for session, o := range t.owners {
		// An HTTP client without a session never says that it has left.
		if session == "" && t.gate.client != "" && o.idleFor(t.Idle) {
			delete(t.owners, session)
			o.end(ending("idle"))
			continue
		}
		for id, b := range o.boxes {
			if b.idleFor(t.Idle) {
				delete(o.boxes, id)
				t.working.Go(func() { t.report(b.destroy("idle")) })
			}
		}
	}
}

// clearAway waits for the owner's end, and for its calls, which may yet add a sandbox.
func (o *owner) clearAway() {
	defer close(o.cleared)
	<-o.life.Done()
	o.mu.Lock()
	maps.DeleteFunc(o.owners, func(_ string, other *owner) bool { return other == o })
	o.mu.Unlock()
	o.calls.Wait()
	why, ok := errors.AsType[ending](context.Cause(o.life))
	if !ok {
		why = "stopped"
	}
	var all sync.WaitGroup
	for _, b := range o.boxes {
		all.Go(func() { o.report(b.destroy(why)) })
	}
	for _, id := range slices.Collect(maps.Keys(o.saved)) {
		o.report(o.removeCheckpoint(id))
	}
	all.Wait()
}

func (o *owner) removeCheckpoint(id string) error {
	o.mu.Lock()
	_, found := o.saved[id]
	if delete(o.saved, id); found {
		o.checkpoints--
	}
	o.mu.Unlock()
	if !found {
		return unknownCheckpoint(id)
	}
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	// Without the owner's share of its key, what a runner keeps of it is noise.
	if err := o.Client.RemoveCheckpoint(ctx, id); err != nil {
		return errors.Join(fmt.Errorf("remove checkpoint %s: %w", id, err), o.Client.ForgetCheckpoint(id))
	}
	return nil
}

func unknownCheckpoint(id string) error {
	return badArgument("checkpoint", "is %s, which is none of this session's: list_sandboxes shows them", quote(id))
}

// reserve takes one of a quota, before the slow work that fills it.
func (t *tenant) reserve(count *int, most int) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if *count >= most {
		return false
	}
	*count++
	return true
}

func (t *tenant) giveBack(count *int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	*count--
}

// report tells the operator of a failure that has no caller.
func (t *tenant) report(err error) {
	if err != nil {
		t.Client.Warn(err.Error())
		t.mu.Lock()
		defer t.mu.Unlock()
		t.lost = errors.New("a sandbox or a checkpoint did not end cleanly: see above")
	}
}

func (t *tenant) close() error {
	t.mu.Lock()
	t.end(ending("disconnected"))
	t.mu.Unlock()
	t.working.Wait()
	return t.lost
}
