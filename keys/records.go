package keys

import (
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"strings"

	"golang.org/x/crypto/chacha20poly1305"

	"github.com/cloister/cloister/keys/internal/store"
)

// The keys of a store. No tenant's or secret's name holds a "/".
const (
	keyringKey  = "keyring"
	logPrefix   = "log/"   // TENANT/INDEX
	noncePrefix = "nonce/" // those spent

	// Records below sealedPrefix are encrypted, each bound to its key. So whoever
	// can write to the store cannot make a token or a policy, or move one.
	sealedPrefix = "sealed/"
	identityKey  = sealedPrefix + "identity"
	horizonKey   = sealedPrefix + "horizon"
	eraKey       = sealedPrefix + "era" // absent in the first
	holdKey      = sealedPrefix + "hold"
	floorKey     = sealedPrefix + "floor"   // new version numbers are above it
	tenantPrefix = sealedPrefix + "tenant/" // TENANT
	tokenPrefix  = sealedPrefix + "token/"  // TENANT/ID
	secretPrefix = sealedPrefix + "secret/" // TENANT/NAME
	policyPrefix = sealedPrefix + "policy/" // TENANT/NAME
	valuePrefix  = sealedPrefix + "value/"  // TENANT/NAME/VERSION
)

func keyOf(prefix string, parts ...string) string { return prefix + strings.Join(parts, "/") }

// A dataKey encrypts records, and is itself wrapped by the master keys.
type dataKey []byte

func newDataKey() dataKey { return random(chacha20poly1305.KeySize) }

func random(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.Read(b) // documented never to fail
	return b
}

func newID() string { return hex.EncodeToString(random(8)) }

func (k dataKey) seal(key string, plain []byte) ([]byte, error) {
	aead, err := chacha20poly1305.NewX(k)
	if err != nil {
		return nil, err
	}
	nonce := random(aead.NonceSize())
	return aead.Seal(nonce, nonce, plain, []byte(key)), nil
}

func (k dataKey) open(key string, sealed []byte) ([]byte, error) {
	aead, err := chacha20poly1305.NewX(k)
	if err != nil {
		return nil, err
	}
	if n := aead.NonceSize(); len(sealed) >= n {
		if plain, err := aead.Open(nil, sealed[:n], sealed[n:], []byte(key)); err == nil {
			return plain, nil
		}
	}
	return nil, fmt.Errorf("the record %q does not decrypt: it is damaged, or the master key was rotated and this broker needs a restart", key)
}

type reader struct {
	store.Reader
	dataKey dataKey
}

type writer struct {
	reader
	tx *store.Tx
}

func (k dataKey) writer(tx *store.Tx) writer { return writer{reader{tx, k}, tx} }

func decode[T any](r reader, record store.Record) (value T, err error) {
	plain, err := r.dataKey.open(record.Key, record.Value)
	if err == nil && json.Unmarshal(plain, &value) != nil {
		// The decoder's own message may quote a secret.
		err = fmt.Errorf("the record %q is malformed", record.Key)
	}
	return value, err
}

// get reads a sealed record. It returns the zero value if there is none.
func get[T any](r reader, key string) (value T, ok bool, err error) {
	sealed, err := r.Get(key)
	if err != nil || sealed == nil {
		return value, false, err
	}
	value, err = decode[T](r, store.Record{Key: key, Value: sealed})
	return value, err == nil, err
}

// need reads a sealed record that only damage could have removed.
func need[T any](r reader, key string) (T, error) {
	value, ok, err := get[T](r, key)
	if err == nil && !ok {
		err = fmt.Errorf("the store has lost the record %q", key)
	}
	return value, err
}

func list[T any](r reader, prefix string) ([]T, error) {
	values := []T{}
	err := store.Each(r, prefix, func(record store.Record) error {
		value, err := decode[T](r, record)
		values = append(values, value)
		return err
	})
	return values, err
}

func put[T any](w writer, key string, value T) error {
	plain, err := json.Marshal(value)
	if err != nil {
		return err
	}
	sealed, err := w.dataKey.seal(key, plain)
	if err == nil {
		w.tx.Put(key, sealed)
	}
	return err
}

func (w writer) deleteAll(prefix string) error {
	var keys []string
	err := store.Each(w, prefix, func(record store.Record) error {
		keys = append(keys, record.Key)
		return nil
	})
	for _, key := range keys {
		w.tx.Delete(key)
	}
	return err
}
