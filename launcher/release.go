package launcher

import (
	"context"

	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys"
)

// release gives the agent its manifest, and carries messages between it and the
// broker. Local secrets take that path too, and pass the job's own policy.
func (sb *sandbox) release(ctx context.Context) error {
	job := wire.Job{Manifest: sb.encoded, Disclosure: sb.disclosure, WantOutput: sb.job.OutDir != ""}
	if t := sb.job.Terminal; t != nil {
		job.Size = wire.Resize(t.Size)
	}
	if err := sb.conn.Send(&job); err != nil || len(sb.secrets) == 0 {
		return err
	}
	sb.broker.Source = sb.source
	for name, value := range sb.secrets {
		sb.broker.Put(name, value, sb.policy, sb.simRoots)
	}
	challenge := sb.broker.Challenge()
	if err := sb.conn.Send(&challenge); err != nil {
		return err
	}
	var answer wire.Evidence
	if err := sb.conn.Receive(&answer); err != nil {
		return asRefusal(err, false)
	}
	release, err := sb.broker.Release(ctx, keys.Request{
		Nonce: challenge.Nonce, Guest: sb.keys, Evidence: answer.Evidence, Job: *sb.disclosed(),
	})
	if err != nil {
		return asRefusal(err, false)
	}
	return sb.conn.Send(release)
}
