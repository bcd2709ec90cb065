package keys

import (
	"context"
	"crypto/ed25519"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/cloister/cloister/keys/internal/master"
	"github.com/cloister/cloister/keys/internal/store"
)

// storeVersion is the version of a store's records, and so of a backup's.
const storeVersion = 1

// A keyring holds the data key, once under each master key.
type keyring struct {
	Version int    `json:"version"`
	Slots   []slot `json:"slots"`
}

type slot struct {
	Kind    string `json:"kind"`
	Wrapped []byte `json:"wrapped"`
}

type identity struct {
	Seed     []byte `json:"seed"`
	NonceKey []byte `json:"nonce_key"`
}

// wrap returns a keyring that each of masters has been seen to open.
func wrap(ctx context.Context, key dataKey, masters []master.Spec) ([]byte, error) {
	ring := keyring{Version: storeVersion}
	for _, m := range masters {
		wrapped, err := m.Wrap(ctx, key)
		var again []byte
		if err == nil {
			again, err = m.Unwrap(ctx, wrapped)
		}
		if err == nil && string(again) != string(key) {
			err = errors.New("it does not give back what it was given")
		}
		if err != nil {
			return nil, fmt.Errorf("master key %s: %w", m.Text, err)
		}
		ring.Slots = append(ring.Slots, slot{m.Kind, wrapped})
	}
	return json.Marshal(ring)
}

// unwrap returns the data key, and the first of masters that opens it.
func unwrap(ctx context.Context, stored []byte, masters []master.Spec) (dataKey, master.Spec, error) {
	var ring keyring
	if err := json.Unmarshal(stored, &ring); err != nil {
		return nil, master.Spec{}, fmt.Errorf("the keyring is damaged: %w", err)
	} else if ring.Version != storeVersion {
		return nil, master.Spec{}, fmt.Errorf("the store has version %d, and this program reads version %d", ring.Version, storeVersion)
	}
	var failures []error
	for _, m := range masters {
		err := master.ErrWrongKey
		for _, s := range ring.Slots {
			if s.Kind != m.Kind {
				continue
			}
			var key []byte
			if key, err = m.Unwrap(ctx, s.Wrapped); err == nil {
				return key, m, nil
			}
		}
		failures = append(failures, fmt.Errorf("master key %s: %w", m.Text, err))
	}
	return nil, master.Spec{}, errors.Join(failures...)
}

// found writes the first records of a new broker.
func found(w writer) error {
	if err := restartNonces(w, identity{Seed: random(ed25519.SeedSize)}); err != nil {
		return err
	}
	for _, name := range []string{OperatorTenant, DefaultTenant} {
		if err := addTenant(w, name, Entry{Time: time.Now(), Actor: localActor, Action: "create_tenant", Subject: name}); err != nil {
			return err
		}
	}
	return nil
}

// restartNonces voids every nonce that has been issued.
func restartNonces(w writer, id identity) error {
	id.NonceKey = random(32)
	return errors.Join(w.deleteAll(noncePrefix), put(w, horizonKey, 0), put(w, identityKey, id))
}

// reopen follows a change to the whole store.
func reopen(w writer) error {
	id, err := need[identity](w.reader, identityKey)
	if err != nil {
		return err
	}
	return restartNonces(w, id)
}

func openCore(ctx context.Context, records store.Store, key dataKey) (*core, error) {
	c := &core{store: store.Grouped(records), records: records, dataKey: key, now: time.Now, judges: make(map[string]*judge)}
	return c, c.view(ctx, func(r reader) error {
		id, err := need[identity](r, identityKey)
		if err == nil {
			c.key, c.nonceKey = ed25519.NewKeyFromSeed(id.Seed), id.NonceKey
		}
		return err
	})
}

// rekey encrypts every record under a new data key. Wrapping the old one anew would
// leave later secrets open to whoever has an old master key and an old backup.
func rekey(tx *store.Tx, from, to dataKey, ring []byte) error {
	var records []store.Record
	if err := store.Each(tx, sealedPrefix, func(r store.Record) error {
		plain, err := from.open(r.Key, r.Value)
		if err == nil {
			r.Value, err = to.seal(r.Key, plain)
		}
		records = append(records, r)
		return err
	}); err != nil {
		return err
	}
	for _, r := range records {
		tx.Put(r.Key, r.Value)
	}
	tx.Put(keyringKey, ring)
	return errors.Join(logForAll(to.writer(tx), "rekey"), reopen(to.writer(tx)))
}
