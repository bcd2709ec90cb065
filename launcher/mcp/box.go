package mcp

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/launcher"
)

// collectTime bounds the saving of a sandbox's results, which no client is waiting to cancel.
const collectTime = 5 * time.Minute

// A box is a sandbox, with what the server knows of it.
type box struct {
	owner    *owner
	id       string
	grant    grant
	manifest string
	sandbox  *launcher.Sandbox
	use      // guarded by the tenant's mu

	plots     plots
	finishing sync.Mutex
	finished  atomic.Pointer[launcher.Result]
}

func (o *owner) start(ctx context.Context, g grant, job launcher.Job) (*box, error) {
	for !o.reserve(&o.sandboxes, o.MaxSandboxes) {
		if !o.dismissAbsent() {
			return nil, fmt.Errorf("the operator allows %d sandboxes at once: end one with destroy_sandbox", o.MaxSandboxes)
		}
	}
	sandbox, result, err := o.Client.Start(ctx, job)
	if err != nil {
		o.giveBack(&o.sandboxes)
		_ = o.gate.note(record{Event: "start_failed", Outcome: string(result.Outcome), Detail: err.Error()})
		return nil, fmt.Errorf("the sandbox did not start: %w", err)
	}
	b := &box{owner: o, id: strings.ToLower(rand.Text()[:12]), grant: g, manifest: hex.EncodeToString(result.Manifest), sandbox: sandbox}
	_ = o.gate.note(record{Event: "started", Sandbox: b.id, Manifest: b.manifest})
	if len(job.Inputs) > 0 || job.From != nil {
		b.newPlots(ctx) // those that it came with are not new
	}
	if ctx.Err() != nil { // so its caller will never learn the id
		return nil, errors.Join(context.Cause(ctx), b.destroy("cancelled"))
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	b.last, o.boxes[b.id] = time.Now(), b
	return b, nil
}

// borrow finds a sandbox, which is not idle until done is called.
func (o *owner) borrow(id string) (b *box, done func(), err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if b = o.boxes[id]; b == nil {
		return nil, nil, o.unknownSandbox(id)
	}
	b.enter()
	return b, func() {
		o.mu.Lock()
		defer o.mu.Unlock()
		b.leave()
	}, nil
}

func (o *owner) unknownSandbox(id string) error {
	return badArgument("sandbox", "is %s, which is none of this session's: it may have been destroyed, or left idle for %v", quote(id), o.Idle)
}

var errFinished = errors.New("the sandbox has given its receipt, and runs nothing more")

func (b *box) exec(ctx context.Context, c launcher.Command) (*launcher.Result, error) {
	if b.finished.Load() != nil {
		return nil, errFinished
	}
	return b.sandbox.Exec(ctx, c)
}

// finish takes the receipt, saves /out, and ends the VM. Unless force is set, a sandbox
// whose /out is over its limit goes on, so that the model can trim it.
func (b *box) finish(ctx context.Context, force bool) (*launcher.Result, error) {
	b.finishing.Lock()
	defer b.finishing.Unlock()
	if result := b.finished.Load(); result != nil {
		return result, nil
	}
	to, dir := launcher.Collection{Receipt: true, Discard: b.owner.Job.Discard, Force: force}, b.owner.Job.OutDir
	if dir != "" {
		dir = filepath.Join(dir, b.id)
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return nil, err
		}
		// All that can be there is an earlier attempt's.
		to.OutDir, to.Overwrite = filepath.Join(dir, "out"), true
	}
	result, err := b.sandbox.Finish(ctx, to)
	if errors.Is(err, launcher.ErrIncomplete) {
		err = nil // its status says so
	}
	if err == nil && result.Receipt == nil {
		err = errors.New(cmp.Or(result.Detail, "the guest gave no receipt"))
	}
	if err == nil && dir != "" {
		err = saveReceipt(filepath.Join(dir, "receipt.json"), result)
	}
	if err != nil {
		return nil, err
	}
	b.finished.Store(result)
	b.sandbox.Close()
	if result.ExitStatus != 0 && result.SavedIn != "" {
		b.owner.report(fmt.Errorf("sandbox %s: %s", b.id, result.Detail))
	}
	return result, nil
}

func saveReceipt(name string, result *launcher.Result) error {
	disclosure, err := json.MarshalIndent(result.Disclosure, "", "  ")
	if err != nil {
		return err
	}
	return errors.Join(atomicfile.WriteFile(name+".disclosure", disclosure, 0o600), atomicfile.WriteFile(name, result.Receipt, 0o600))
}

// saves reports whether sandboxes' results are wanted.
func (v *service) saves() bool { return v.Job.OutDir != "" || !v.Job.Discard }

// destroy is for whoever took b from its owner's map. The VM ends even if it fails.
func (b *box) destroy(why ending) (err error) {
	o, entry := b.owner, record{Event: "ended", Sandbox: b.id, Outcome: string(why)}
	if o.saves() {
		ctx, cancel := context.WithTimeout(context.Background(), collectTime)
		defer cancel()
		if _, err = b.finish(ctx, true); err != nil {
			err = fmt.Errorf("the results of sandbox %s were not saved: %w", b.id, err)
			entry.Detail = err.Error()
		}
	}
	b.sandbox.Close()
	o.giveBack(&o.sandboxes)
	_ = o.gate.note(entry)
	return err
}
