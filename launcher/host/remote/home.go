package remote

import (
	"bytes"
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/launcher/internal/cache"
)

const (
	// DefaultAddress is where a runner listens unless it is told otherwise.
	DefaultAddress = "127.0.0.1:7444"
	// DefaultTenant is the one that Init makes.
	DefaultTenant = "default"

	identityFile = "identity.key"
	tenantsFile  = "tenants.json"
	configFile   = "client.json"
	serveLock    = "serve.lock"
)

// ErrNoRunner means that a Home has not had its Init.
var ErrNoRunner = errors.New("there is no runner")

// A Home is the folder of a runner's identity, tenants and uploaded files. A
// server follows changes to it within a second.
type Home struct {
	Dir string
	// Shared, if set, is a folder that Export wrote. The identity and the tenants are then
	// read from there, and nothing is written to it.
	Shared string
}

// A Tenant has VMs and files that no other can see.
type Tenant struct {
	Name string `json:"name"`
	// ID owns them, so that a later tenant of the same name inherits nothing.
	ID     string  `json:"id"`
	Quota  Quota   `json:"quota"`
	Tokens []Token `json:"tokens"`
}

// A Quota bounds what a tenant has at once. Sizes are in bytes.
type Quota struct {
	VMs     int   `json:"vms"`
	CPUs    int   `json:"cpus"`
	Memory  int64 `json:"memory"`
	Scratch int64 `json:"scratch"`
	// Storage bounds uploaded files.
	Storage int64 `json:"storage"`
	// Keep bounds how long a VM may be asked to outlive its client.
	Keep Duration `json:"keep"`
}

// DefaultQuota returns that of a new tenant.
func DefaultQuota() Quota {
	return Quota{VMs: 8, CPUs: 16, Memory: 32 << 30, Scratch: 64 << 30, Storage: 20 << 30, Keep: Duration(7 * 24 * time.Hour)}
}

// A Token describes a credential, and is not one.
type Token struct {
	ID string `json:"id"`
	// Name is a note for people.
	Name    string    `json:"name,omitempty"`
	Created time.Time `json:"created"`
	Expires time.Time `json:"expires,omitzero"`
	// SHA256 is that of the credential.
	SHA256 manifest.Bytes32 `json:"sha256"`
}

func (t Token) expired() bool { return !t.Expires.IsZero() && !time.Now().Before(t.Expires) }

type register struct {
	Version int `json:"version"`
	// URL is what clients' configs get.
	URL     string   `json:"url"`
	Tenants []Tenant `json:"tenants"`
	// Removed has the ids of former tenants. One that is merely absent may be missing
	// from an older register or another runner's, and so keeps its checkpoints.
	Removed []string `json:"removed,omitempty"`
}

var tenantPattern = lazyPattern(`^[a-z0-9][a-z0-9_-]{0,62}$`)

func (r *register) check() error {
	if r.Version != formatVersion {
		return fmt.Errorf("it has version %d, and this program reads version %d", r.Version, formatVersion)
	}
	for i, t := range r.Tenants {
		switch q := t.Quota; {
		case !tenantPattern().MatchString(t.Name):
			return fmt.Errorf(`%q cannot name a tenant: use up to 63 of a-z, 0-9, "-" and "_"`, t.Name)
		case slices.ContainsFunc(r.Tenants[:i], func(u Tenant) bool { return u.Name == t.Name || u.ID == t.ID }):
			return fmt.Errorf("there is a tenant %q already", t.Name)
		case !idPattern().MatchString(t.ID):
			return fmt.Errorf("the id of the tenant %q is not 16 hex digits", t.Name)
		case min(int64(q.VMs), int64(q.CPUs), q.Memory, q.Scratch, q.Storage, int64(q.Keep)) < 0:
			return fmt.Errorf("a quota of the tenant %q is negative", t.Name)
		}
	}
	return nil
}

func (r *register) tenant(name string) (*Tenant, error) {
	i := slices.IndexFunc(r.Tenants, func(t Tenant) bool { return t.Name == name })
	if i < 0 {
		return nil, fmt.Errorf("there is no tenant %q", name)
	}
	return &r.Tenants[i], nil
}

func (r *register) token(id string) (*Tenant, Token, bool) {
	for i, tenant := range r.Tenants {
		for _, token := range tenant.Tokens {
			if token.ID == id {
				return &r.Tenants[i], token, true
			}
		}
	}
	return nil, Token{}, false
}

func (h Home) path(name string) string {
	if h.Shared != "" && (name == identityFile || name == tenantsFile) {
		return filepath.Join(h.Shared, name)
	}
	return filepath.Join(h.Dir, name)
}

// ConfigPath returns where Init puts the config of the first client.
func (h Home) ConfigPath() string { return h.path(configFile) }

// Init makes an identity, the default tenant and a config for it, whose URL is
// address or else DefaultAddress. A runner that exists is kept, with fs.ErrExist.
func (h Home) Init(ctx context.Context, address string) error {
	if h.Shared != "" {
		return errShared
	}
	urls, err := parseURLs(cmp.Or(address, DefaultAddress))
	if err != nil {
		return err
	}
	var list []string
	for _, u := range urls {
		list = append(list, u.String())
	}
	if err := os.MkdirAll(h.Dir, 0o700); err != nil {
		return err
	}
	unlock, err := cache.Lock(ctx, h.path("lock"), nil)
	if err != nil {
		return err
	}
	defer unlock()
	if _, err := os.Lstat(h.path(tenantsFile)); err == nil {
		return fmt.Errorf("a runner in %s: %w", h.Dir, fs.ErrExist)
	}
	key, err := h.identity()
	if errors.Is(err, ErrNoRunner) {
		if _, err := os.Lstat(h.ConfigPath()); err == nil {
			return fmt.Errorf("%s is not this runner's, and would be replaced: move it, or choose another folder", h.ConfigPath())
		}
		key, err = h.newIdentity()
	}
	if err != nil {
		return err
	}
	r := &register{Version: formatVersion, URL: strings.Join(list, ","), Tenants: []Tenant{{Name: DefaultTenant, ID: newID(), Quota: DefaultQuota()}}}
	config, _ := r.issue(key, &r.Tenants[0], Token{Name: "init"})
	if err := writeJSON(h.ConfigPath(), config); err != nil {
		return err
	}
	return writeJSON(h.path(tenantsFile), r) // last, so that an Init that is cut short can be repeated
}

func (h Home) newIdentity() (ed25519.PrivateKey, error) {
	_, key, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	der, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, err
	}
	return key, atomicfile.WriteFile(h.path(identityFile), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}), 0o600)
}

func (h Home) read(name string) ([]byte, error) {
	data, err := os.ReadFile(h.path(name))
	// Kubernetes updates a folder by turning a link and removing the old target, which
	// may fall in the middle of one lookup.
	if errors.Is(err, fs.ErrNotExist) && h.Shared != "" {
		data, err = os.ReadFile(h.path(name))
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w in %s", ErrNoRunner, filepath.Dir(h.path(name)))
	}
	return data, err
}

func (h Home) identity() (ed25519.PrivateKey, error) {
	data, err := h.read(identityFile)
	if err != nil {
		return nil, err
	}
	if block, _ := pem.Decode(data); block != nil {
		parsed, _ := x509.ParsePKCS8PrivateKey(block.Bytes)
		if key, ok := parsed.(ed25519.PrivateKey); ok {
			return key, nil
		}
	}
	return nil, fmt.Errorf("%s is not an Ed25519 key in PEM", h.path(identityFile))
}

func publicKey(key ed25519.PrivateKey) manifest.Bytes32 {
	return manifest.Bytes32(key.Public().(ed25519.PublicKey))
}

func (h Home) register() (*register, error) {
	data, err := h.read(tenantsFile)
	if err != nil {
		return nil, err
	}
	r, decoder := new(register), json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	if err := cmp.Or(decoder.Decode(r), r.check()); err != nil {
		return nil, fmt.Errorf("%s: %w", h.path(tenantsFile), err)
	}
	return r, nil
}

func writeJSON[T any](path string, value T) error {
	data, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	return atomicfile.WriteFile(path, append(data, '\n'), 0o600)
}

func (h Home) change(ctx context.Context, edit func(*register) error) error {
	if h.Shared != "" {
		return errShared
	} else if _, err := h.register(); err != nil {
		return err
	}
	unlock, err := cache.Lock(ctx, h.path("lock"), nil)
	if err != nil {
		return err
	}
	defer unlock()
	r, err := h.register()
	if err != nil {
		return err
	}
	if err := cmp.Or(edit(r), r.check()); err != nil {
		return err
	}
	return writeJSON(h.path(tenantsFile), r)
}

// Tenants lists them, in the order in which they were made.
func (h Home) Tenants() ([]Tenant, error) {
	r, err := h.register()
	if err != nil {
		return nil, err
	}
	return r.Tenants, nil
}

// CreateTenant adds one, with no token.
func (h Home) CreateTenant(ctx context.Context, name string, quota Quota) error {
	return h.change(ctx, func(r *register) error {
		r.Tenants = append(r.Tenants, Tenant{Name: name, ID: newID(), Quota: quota, Tokens: []Token{}})
		return nil
	})
}

// SetQuota lets edit change a tenant's quota. What the tenant has already, it keeps.
func (h Home) SetQuota(ctx context.Context, name string, edit func(*Quota)) error {
	return h.change(ctx, func(r *register) error {
		t, err := r.tenant(name)
		if err == nil {
			edit(&t.Quota)
		}
		return err
	})
}

// RemoveTenant revokes a tenant's tokens. The server destroys its VMs and files.
func (h Home) RemoveTenant(ctx context.Context, name string) error {
	return h.change(ctx, func(r *register) error {
		t, err := r.tenant(name)
		if err != nil {
			return err
		}
		r.Removed = append(r.Removed, t.ID)
		r.Tenants = slices.DeleteFunc(r.Tenants, func(t Tenant) bool { return t.Name == name })
		return nil
	})
}

// CreateToken returns the config of a new client, and its token's id. Of token it
// takes Name and Expires.
func (h Home) CreateToken(ctx context.Context, tenant string, token Token) (config Config, id string, err error) {
	if token.expired() {
		return config, "", errors.New("the token would have expired already")
	}
	key, err := h.identity()
	if err != nil {
		return config, "", err
	}
	err = h.change(ctx, func(r *register) error {
		t, err := r.tenant(tenant)
		if err == nil {
			config, id = r.issue(key, t, token)
		}
		return err
	})
	return config, id, err
}

func (r *register) issue(key ed25519.PrivateKey, tenant *Tenant, t Token) (Config, string) {
	t.ID, t.Created, t.Expires = newID(), time.Now().UTC().Truncate(time.Second), t.Expires.UTC()
	c := credential{text: strings.Join([]string{tokenLabel, publicKey(key).String(), t.ID, randomHex(32)}, ".")}
	t.SHA256 = c.hash()
	tenant.Tokens = append(tenant.Tokens, t)
	return Config{Version: formatVersion, URL: r.URL, Token: c.text}, t.ID
}

// RevokeToken also ends the token's connections, and so its VMs that are not kept.
func (h Home) RevokeToken(ctx context.Context, id string) error {
	if !idPattern().MatchString(id) {
		return errors.New(`a token's id is 16 hex digits, as "cloister serve token ls" shows it`)
	}
	return h.change(ctx, func(r *register) error {
		t, _, ok := r.token(id)
		if !ok {
			return fmt.Errorf("there is no token %s", id)
		}
		t.Tokens = slices.DeleteFunc(t.Tokens, func(t Token) bool { return t.ID == id })
		return nil
	})
}
