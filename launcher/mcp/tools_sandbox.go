package mcp

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/cloister/cloister/launcher"
)

type createArguments struct {
	wish
	Checkpoint *string `json:"checkpoint,omitempty" jsonschema:"Start with the files of this checkpoint, and at most what its sandbox was allowed."`
}

type sandboxInfo struct {
	Sandbox  string `json:"sandbox"`
	Platform string `json:"platform"`
	Manifest string `json:"manifest" jsonschema:"The digest that the sandbox's evidence binds."`
	Finished bool   `json:"finished,omitempty" jsonschema:"It has given its receipt."`
	terms
}

func (b *box) info() sandboxInfo {
	return sandboxInfo{b.id, string(b.grant.job.Platform), b.manifest, b.finished.Load() != nil, b.grant.terms()}
}

type created struct {
	sandboxInfo
	stamp
}

func (c *call) create(ctx context.Context, in createArguments) (*created, error) {
	most, known := c.ceiling, true
	if in.Checkpoint != nil {
		c.mu.Lock()
		most, known = c.saved[*in.Checkpoint]
		c.mu.Unlock()
	}
	if !known {
		return nil, unknownCheckpoint(*in.Checkpoint)
	}
	g, err := most.narrow(in.wish)
	if err != nil {
		return nil, err
	}
	job := g.job
	if in.Checkpoint != nil {
		job = g.restoring(launcher.Origin{Checkpoint: *in.Checkpoint, Brokers: c.ceiling.brokers()})
	}
	b, err := c.start(ctx, g, job)
	if err != nil {
		return nil, err
	}
	return &created{sandboxInfo: b.info()}, nil
}

type holdings struct {
	Sandboxes   []sandboxInfo `json:"sandboxes"`
	Checkpoints []string      `json:"checkpoints"`
	stamp
}

func (c *call) listSandboxes(context.Context, struct{}) (*holdings, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	all := &holdings{Sandboxes: []sandboxInfo{}, Checkpoints: append([]string{}, slices.Sorted(maps.Keys(c.saved))...)}
	for _, id := range slices.Sorted(maps.Keys(c.boxes)) {
		all.Sandboxes = append(all.Sandboxes, c.boxes[id].info())
	}
	return all, nil
}

type checkpointName struct {
	Checkpoint string `json:"checkpoint"`
}

type checkpointed struct {
	checkpointName
	Bytes int64 `json:"bytes"`
	stamp
}

func (c *call) checkpoint(ctx context.Context, b *box, _ target) (*checkpointed, error) {
	if b.finished.Load() != nil {
		return nil, errFinished
	} else if !c.reserve(&c.checkpoints, maxCheckpoints) {
		return nil, fmt.Errorf("there may be %d checkpoints at once: make room with delete_checkpoint", maxCheckpoints)
	}
	saved, err := b.sandbox.Checkpoint(ctx, c.ceiling.brokers()...)
	if saved.ID == "" {
		c.giveBack(&c.checkpoints)
		return nil, err
	}
	// It may be stored in spite of an error, and must then be cleared away too.
	c.mu.Lock()
	defer c.mu.Unlock()
	c.saved[saved.ID] = b.grant
	return &checkpointed{checkpointName: checkpointName{saved.ID}, Bytes: saved.Size}, err
}

type removed struct {
	Removed string `json:"removed"`
	stamp
}

func (c *call) deleteCheckpoint(_ context.Context, in checkpointName) (*removed, error) {
	return &removed{Removed: in.Checkpoint}, c.removeCheckpoint(in.Checkpoint)
}

func (c *call) destroy(ctx context.Context, in target) (*removed, error) {
	if b, done, err := c.borrow(in.Sandbox); err == nil {
		if c.saves() {
			// The call may be cancelled, and any other failure gets a second try below.
			saving, cancel := context.WithTimeout(context.WithoutCancel(ctx), collectTime)
			_, err = b.finish(saving, false)
			cancel()
		}
		if done(); errors.Is(err, launcher.ErrOverLimit) {
			return nil, fmt.Errorf("%w: remove files from /out, and call this again", err)
		}
	}
	c.mu.Lock()
	b := c.boxes[in.Sandbox]
	delete(c.boxes, in.Sandbox)
	c.mu.Unlock()
	if b == nil {
		return nil, c.unknownSandbox(in.Sandbox)
	}
	err := b.destroy("destroyed")
	c.report(err)
	if result := b.finished.Load(); err == nil && result != nil && result.ExitStatus != 0 && result.SavedIn != "" {
		err = fmt.Errorf("the sandbox is destroyed, and not all of /out was saved: %s", plain(strings.Join(result.LeftOut, "; ")))
	}
	return &removed{Removed: b.id}, err
}

type receiptInfo struct {
	Sandbox  string `json:"sandbox"`
	Manifest string `json:"manifest"`
	SHA256   string `json:"sha256" jsonschema:"Of the receipt, which is attached for 'cloister verify'."`
	Bytes    int    `json:"bytes"`
	Saved    bool   `json:"saved" jsonschema:"Whether the operator has it too, with /out."`
	stamp
}

// receipt leaves out the disclosure, which opens the operator's inputs and variables.
func (c *call) receipt(ctx context.Context, b *box, _ target) (*receiptInfo, error) {
	result, err := b.finish(ctx, false)
	if err != nil {
		return nil, err
	}
	c.attached = append(c.attached, &sdk.EmbeddedResource{
		Resource:    &sdk.ResourceContents{URI: "cloister://" + b.id + "/receipt.json", MIMEType: "application/json", Text: string(result.Receipt)},
		Annotations: &sdk.Annotations{Audience: []sdk.Role{"user"}},
	})
	return &receiptInfo{
		Sandbox: b.id, Manifest: b.manifest, SHA256: fmt.Sprintf("%x", sha256.Sum256(result.Receipt)), Bytes: len(result.Receipt), Saved: c.Job.OutDir != "" && result.ExitStatus == 0,
	}, nil
}
