package launcher

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/launcher/internal/cache"
)

const (
	poolVersion = 1
	// poolLife is how long one owner key serves a pool.
	poolLife = 24 * time.Hour
	// refusalLife is how long a broker that refused a pool's manifest is not asked again.
	refusalLife = time.Hour
)

// A poolRecord is all of a pool's manifest that its jobs do not give. Whoever has
// it can take the pool's VMs, and enter the sandboxes that came from it.
type poolRecord struct {
	Version   int              `json:"version"`
	OwnerSeed manifest.Bytes32 `json:"owner_seed"`
	Nonce     manifest.Bytes32 `json:"nonce"`
	// Salt hides the command of a pool of sandboxes.
	Salt    manifest.Bytes32 `json:"salt"`
	Refused time.Time        `json:"refused,omitzero"`
}

// joinPool gives p's complete manifest the owner, nonce and salt of its pool, and
// so the digest that the pool's VMs were booted with.
func (p *plan) joinPool(ctx context.Context) (err error) {
	if p.job.Pool.Size == 0 {
		return nil
	}
	var record poolRecord
	if err := p.withPoolRecord(ctx, func(stored *poolRecord) { record = *stored }); err != nil {
		return fmt.Errorf("the pool's manifest: %w", err)
	}
	p.owner = ed25519.NewKeyFromSeed(record.OwnerSeed[:])
	p.manifest.Owner, p.manifest.Nonce = manifest.Bytes32(p.owner.Public().(ed25519.PublicKey)), record.Nonce
	if opening, ok := p.disclosure[p.manifest.Arguments]; ok {
		opening.Salt = record.Salt
		p.commitCommand(opening)
	}
	if breaksTerms(p.terms()) {
		return unpooled("the policy does not allow a pool's manifest, which is interactive and has no inputs")
	} else if time.Since(record.Refused).Abs() < refusalLife {
		return errBrokerUnpooled
	}
	p.encoded, err = p.manifest.Encode()
	p.digest = manifest.Digest(p.encoded)
	return err
}

const errBrokerUnpooled = unpooled("the broker's policy does not allow a pool's manifest, which is interactive and has no inputs")

// leavePool turns a broker's refusal of a pool's manifest into a reason to do without.
func (p *plan) leavePool(ctx context.Context, err error) error {
	if refused, ok := errors.AsType[*RefusedError](err); !ok || p.job.Pool.Size == 0 || !breaksTerms(refused.Checks) {
		return err
	}
	_ = p.withPoolRecord(ctx, func(r *poolRecord) { r.Refused = time.Now().UTC() }) // or the next job asks again
	return errBrokerUnpooled
}

// withPoolRecord makes the record of p's own key and nonce if there is none. One that
// is old or unreadable is replaced, which costs only its VMs.
func (p *plan) withPoolRecord(ctx context.Context, use func(*poolRecord)) error {
	shape := *p.manifest
	shape.Owner, shape.Nonce = manifest.Bytes32{}, manifest.Bytes32{}
	shape.Arguments, shape.Command = manifest.Commitment{}, p.job.Command
	named, err := json.Marshal(shape)
	if err != nil {
		return err
	}
	dir := filepath.Join(p.Dirs.State, "pools")
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	unlock, err := cache.Lock(ctx, filepath.Join(dir, "lock"), nil)
	if err != nil {
		return err
	}
	defer unlock()
	all, _ := os.ReadDir(dir) // at worst an old key stays
	for _, e := range all {
		if info, err := e.Info(); err == nil && filepath.Ext(e.Name()) == ".json" && time.Since(info.ModTime()) > poolLife {
			_ = os.Remove(filepath.Join(dir, e.Name()))
		}
	}

	name := filepath.Join(dir, manifest.Digest(fmt.Appendf(named, "%q", p.job.Platform)).String()+".json")
	var stored poolRecord
	data, _ := os.ReadFile(name)
	unreadable := json.Unmarshal(data, &stored) != nil
	record := stored
	if unreadable || stored.Version != poolVersion || slices.Contains([]manifest.Bytes32{stored.OwnerSeed, stored.Nonce, stored.Salt}, manifest.Bytes32{}) {
		record = poolRecord{Version: poolVersion, OwnerSeed: manifest.Bytes32(p.owner.Seed()), Nonce: p.manifest.Nonce}
		_, _ = rand.Read(record.Salt[:]) // documented never to fail
	}
	if use(&record); record == stored {
		return nil
	}
	if data, err = json.Marshal(record); err != nil {
		return err
	}
	return atomicfile.WriteFile(name, data, 0o600)
}
