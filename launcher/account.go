package launcher

import (
	"context"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// account receives /out, and checks that the attested key has signed for this
// manifest, this exit and these very files.
func (sb *sandbox) account(ctx context.Context, exit wire.Exit, r *Result) error {
	if err := r.record(exit, sb.job.Limits.Timeout); err != nil {
		return err
	}
	var tree manifest.Tree
	out := &outputs{dir: sb.job.OutDir, partial: exit.Outcome != wire.Exited, failed: exit.Code != 0, warn: sb.Warn}
	if out.dir != "" {
		meter := meter{ctx: ctx, what: "receiving /out", report: sb.Progress}
		err := sb.conn.ReceiveTree(sb.manifest.Limits.Disk, meter.visitor(wire.Digesting(&tree, out.write)))
		if r.Usage.OutputBytes = meter.done; err != nil {
			return err
		}
	} else if exit.HasOutput {
		sb.Warn("the workload left files in /out, which are discarded: --out DIR keeps them")
	}
	var account wire.Account
	if err := sb.conn.Receive(&account); err != nil {
		return err
	}
	if err := account.Check(sb.keys, wire.Statement{Manifest: sb.digest, Exit: exit, Output: tree.Sum()}); err != nil {
		return &RefusedError{Err: err}
	}
	r.Output = tree.Sum()
	return out.finish()
}

func (p *plan) describeRecipients() error {
	p.manifest.Recipients = p.job.Recipients
	return nil
}

func (sb *sandbox) receiptRequest(context.Context) (*wire.ReceiptRequest, error) { return nil, nil }
