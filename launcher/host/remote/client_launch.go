package remote

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"time"

	"github.com/cloister/cloister/launcher/host"
)

// bootLimit is well above a runner's own.
const bootLimit = 10 * time.Minute

// ErrBusy means that a runner has no room for a VM until others have ended.
var ErrBusy = errors.New("the runner is busy")

// Launch implements host.Runner. It uploads those of spec's files that the runner lacks.
func (c *Client) Launch(ctx context.Context, spec host.Spec) (host.VM, error) {
	v := c.newVM(newID())
	accepted, err := c.submit(ctx, v, spec)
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

func (c *Client) submit(ctx context.Context, v *remoteVM, spec host.Spec) (accepted status, err error) {
	request := requestFor(spec)
	var memos [4]string
	for i, f := range request.files() {
		if *f, memos[i], err = c.describe(ctx, *paths(&spec)[i]); err != nil {
			return accepted, err
		}
	}
	patience := requestTimeout / 3
	if c.private {
		patience = 0
	}
	// The tenant's other uploads may evict a file before it is used.
	for uploads, until := 0, time.Now().Add(c.Wait); ; {
		err := c.awake(ctx, func() (err error) {
			accepted, err = call[status](ctx, c, patience, http.MethodPut, v.path, request)
			return err
		})
		if refused, _ := errors.AsType[*refusal](err); is(err, codeMissing) && !c.private && uploads < 3 {
			if err = c.supply(ctx, spec, request, memos, refused); err == nil {
				uploads++
				continue
			}
		}
		if !is(err, codeBusy) || !time.Now().Before(until) {
			return accepted, err
		}
		c.progress("waiting for room on the runner", 0, 0)
		if err := sleep(ctx, min(500*time.Millisecond, time.Until(until))); err != nil {
			return accepted, err
		}
	}
}

// supply sends only the VM's own files, whatever the runner asks for.
func (c *Client) supply(ctx context.Context, spec host.Spec, request launchRequest, memos [4]string, wanted *refusal) error {
	for i, f := range request.files() {
		if path := *paths(&spec)[i]; slices.Contains(wanted.Missing, f.SHA256) {
			if err := c.upload(ctx, path, *f); err != nil {
				_ = os.Remove(memos[i]) // in case it is the digest that is wrong
				return fmt.Errorf("upload %s: %w", path, err)
			}
		}
	}
	return nil
}

// Keep implements host.Keeper.
func (c *Client) Keep(ctx context.Context, vm host.VM, ttl time.Duration) (string, error) {
	v, ok := vm.(*remoteVM)
	if !ok || v.client != c {
		return "", errors.New("the VM is not one that this client launched or found")
	}
	if _, err := call[none](ctx, c, v.grace, http.MethodPut, v.path+"/keep", keepRequest{Duration(ttl)}); err != nil {
		return "", err
	}
	v.kept.Store(true)
	return v.id, nil
}

// Find implements host.Keeper.
func (c *Client) Find(ctx context.Context, id string) (host.VM, error) {
	if !idPattern().MatchString(id) {
		return nil, host.ErrNotFound
	}
	v := c.newVM(id)
	now, err := call[status](ctx, c, 0, http.MethodGet, v.path, none{})
	if errors.Is(err, errAbsent) || err == nil && (!now.Kept || now.VMM == "") {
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
	if !idPattern().MatchString(id) {
		return host.ErrNotFound
	}
	_, err := call[none](ctx, c, 0, http.MethodDelete, "vms/"+id, none{})
	if errors.Is(err, errAbsent) {
		return host.ErrNotFound
	}
	return err
}
