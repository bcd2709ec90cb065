package remote

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/cloister/cloister/launcher/host"
)

// bootLimit is well above a runner's own.
const bootLimit = 10 * time.Minute

// ErrBusy means that a runner has no room for a VM until others have ended.
var ErrBusy = errors.New("the runner is busy")

var errForeignVM = errors.New("the VM is not one that this client launched or found")

// An offer is a spec whose files have been hashed, for any runner.
type offer struct {
	spec    host.Spec
	request launchRequest
	memos   [4]string
}

func (c *Client) offer(ctx context.Context, spec host.Spec) (_ *offer, err error) {
	o := &offer{spec: spec, request: requestFor(spec)}
	for i, f := range o.request.files() {
		if *f, o.memos[i], err = c.describe(ctx, *paths(&spec)[i]); err != nil {
			return nil, err
		}
	}
	return o, nil
}

// Launch implements host.Runner. It uploads those of spec's files that the runner lacks.
func (c *Client) Launch(ctx context.Context, spec host.Spec) (host.VM, error) {
	job, err := c.offer(ctx, spec)
	if err != nil {
		return nil, err
	}
	return c.launch(ctx, job)
}

func (c *Client) launch(ctx context.Context, job *offer) (host.VM, error) {
	v := c.newVM(newID())
	v.hasty.Store(c.hasPeers.Load())
	accepted, err := c.submit(ctx, v, job)
	if err != nil {
		if ctx.Err() != nil {
			v.Destroy() // the runner may have had the request
		}
		return nil, err
	}
	v.learn(accepted)
	c.progress("starting the VM", 0, 0)
	if _, err = v.open(ctx, holdStream); err == nil {
		err = v.await(ctx)
	}
	if err != nil {
		v.Destroy()
		return nil, err
	}
	return v, nil
}

func (c *Client) submit(ctx context.Context, v *remoteVM, job *offer) (accepted status, err error) {
	limit := patience(requestTimeout/3, v.hasty.Load())
	if c.private {
		limit = 0
	}
	// The tenant's other uploads may evict a file before it is used.
	for uploads := 0; ; uploads++ {
		err := c.awake(ctx, func() (err error) {
			accepted, err = call[status](ctx, c, limit, http.MethodPut, v.path, job.request)
			return err
		})
		refused, _ := errors.AsType[*refusal](err)
		if !is(err, codeMissing) || c.private || uploads == 3 {
			return accepted, err
		} else if err := c.supply(ctx, job, refused); err != nil {
			return accepted, err
		}
	}
}

// supply sends only the VM's own files, whatever the runner asks for.
func (c *Client) supply(ctx context.Context, job *offer, wanted *refusal) error {
	for i, f := range job.request.files() {
		if path := *paths(&job.spec)[i]; slices.Contains(wanted.Missing, f.SHA256) {
			if err := c.upload(ctx, path, *f); err != nil {
				_ = os.Remove(job.memos[i]) // in case it is the digest that is wrong
				return fmt.Errorf("upload %s: %w", path, err)
			}
		}
	}
	return nil
}

// splitID parts the runner's id of a kept VM from where a Fleet had that runner, if one did.
func splitID(id string) (own, place string) {
	own, place, _ = strings.Cut(id, "@")
	return own, place
}

// Keep implements host.Keeper.
func (c *Client) Keep(ctx context.Context, vm host.VM, ttl time.Duration) (string, error) {
	v, ok := vm.(*remoteVM)
	if !ok || v.client != c {
		return "", errForeignVM
	}
	if _, err := call[none](ctx, c, v.grace, http.MethodPut, v.path+"/keep", keepRequest{Duration(ttl)}); err != nil {
		return "", err
	}
	v.kept.Store(true)
	return strings.TrimSuffix(v.id+"@"+c.place, "@"), nil
}

// Find implements host.Keeper.
func (c *Client) Find(ctx context.Context, id string) (host.VM, error) {
	if id, _ = splitID(id); !idPattern().MatchString(id) {
		return nil, host.ErrNotFound
	}
	v := c.newVM(id)
	now, err := call[status](ctx, c, 0, http.MethodGet, v.path, none{})
	if errors.Is(err, errAbsent) {
		return nil, c.losses.explain(id, errAbsent)
	} else if err == nil && (!now.Kept || now.VMM == "") {
		return nil, host.ErrNotFound
	} else if err != nil {
		return nil, err
	}
	v.learn(now)
	v.kept.Store(true)
	return v, nil
}

// Remove implements host.Keeper.
func (c *Client) Remove(ctx context.Context, id string) error {
	if id, _ = splitID(id); !idPattern().MatchString(id) {
		return host.ErrNotFound
	}
	_, err := call[none](ctx, c, 0, http.MethodDelete, "vms/"+id, none{})
	if errors.Is(err, errAbsent) {
		return host.ErrNotFound
	}
	return err
}
