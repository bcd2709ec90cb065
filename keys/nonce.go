package keys

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"strings"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys/internal/store"
)

// nonceLife leaves room for a TDX quote, which may take 30 s.
const nonceLife = 2 * time.Minute

// A nonce is its expiry in milliseconds (6 bytes), 10 random bytes, and a tag over
// those and the tenant. So issuing one stores nothing, and spent ones sort by expiry.
const (
	expirySize = 6
	tagStart   = 16
)

// Challenge implements Releaser.
func (b *Broker) Challenge(context.Context) (wire.Challenge, error) {
	c := wire.Challenge{Broker: b.Key()}
	binary.BigEndian.PutUint64(c.Nonce[:], uint64(b.now().Add(nonceLife).UnixMilli())<<16)
	copy(c.Nonce[expirySize:], random(tagStart-expirySize))
	copy(c.Nonce[tagStart:], b.tag(c.Nonce))
	return c, nil
}

func (b *Broker) tag(nonce manifest.Bytes32) []byte {
	mac := hmac.New(sha256.New, b.nonceKey)
	mac.Write(nonce[:tagStart])
	mac.Write([]byte(b.caller.tenant))
	return mac.Sum(nil)[:len(nonce)-tagStart]
}

func expiry(nonce manifest.Bytes32) int64 { return int64(binary.BigEndian.Uint64(nonce[:]) >> 16) }

// fresh reports whether the broker gave nonce to this tenant, and lately.
func (b *Broker) fresh(nonce manifest.Bytes32) bool {
	return hmac.Equal(nonce[tagStart:], b.tag(nonce)) && b.now().UnixMilli() < expiry(nonce)
}

func staleNonce() *Error {
	e := fail(Refused, "refused: the broker's nonce is unknown, used or expired")
	e.Checks = []attest.Check{{Name: checkNonce, Expected: "a nonce from this broker, unused and under 2 minutes old", Actual: "another"}}
	return e
}

// spend reports whether nonce was good until now.
func (b *Broker) spend(w writer, nonce manifest.Bytes32) (bool, error) {
	if !b.fresh(nonce) {
		return false, nil
	}
	// The horizon is the last expiry that has been forgotten. Without it, a clock
	// that is behind would let a forgotten nonce be spent again.
	horizon, err := need[int64](w.reader, horizonKey)
	if err != nil {
		return false, err
	}
	key := noncePrefix + nonce.String()
	if spent, err := w.Get(key); err != nil || spent != nil || expiry(nonce) <= horizon {
		return false, err
	}
	w.tx.Put(key, []byte{1})
	return true, b.sweep(w, horizon)
}

// sweep forgets expired nonces, at most once a second.
func (c *core) sweep(w writer, horizon int64) error {
	now := c.now()
	c.mu.Lock()
	due := now.Sub(c.swept).Abs() >= time.Second
	if due {
		c.swept = now
	}
	c.mu.Unlock()
	if !due {
		return nil
	}
	var expired []string
	err := store.Each(w, noncePrefix, func(r store.Record) error {
		var nonce manifest.Bytes32
		if err := nonce.UnmarshalText([]byte(strings.TrimPrefix(r.Key, noncePrefix))); err != nil {
			return err
		}
		if expiry(nonce) > now.UnixMilli() {
			return store.ErrStop
		}
		expired, horizon = append(expired, r.Key), max(horizon, expiry(nonce))
		return nil
	})
	if err != nil || len(expired) == 0 {
		return err
	}
	for _, key := range expired {
		w.tx.Delete(key)
	}
	return put(w, horizonKey, horizon)
}
