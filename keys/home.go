package keys

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/attest/shared/smallfile"
	"github.com/cloister/cloister/keys/internal/master"
	"github.com/cloister/cloister/keys/internal/store"
)

// The files in a Home's folder.
const (
	configFile = "broker.json"
	boltFile   = "broker.db"
	masterFile = "master.key"
	tokenFile  = "operator.token"
	markFolder = "mark"
	// urlFile is there while a server has boltFile open.
	urlFile = "url"
)

const (
	configVersion = 1
	boltStore     = "bolt"
	// busyWait is how long one command waits for another to close a bbolt file.
	busyWait = 10 * time.Second
)

// ErrNoBroker means that a Home has had no Init or Restore.
var ErrNoBroker = errors.New("there is no broker")

// A Home says where a broker keeps its records, and what unlocks them.
type Home struct {
	// Dir holds the settings, a bbolt store, and the mark by which an older store is
	// noticed. With Store, MasterKeys and PostgreSQL, Open needs nothing in it.
	Dir string
	// Store is "bolt" or a postgres:// URL. Empty means as saved, or else "bolt".
	Store string
	// MasterKeys are as docs/how-to/broker.md spells them. Init wraps the data key under each
	// and saves the name of the first; any one opens the store. Empty means as saved,
	// or else a file in Dir.
	MasterKeys []string
	// Marks, if set, is a folder outside Dir for a second mark, by which an older copy
	// of all of Dir is noticed. Brokers may share it.
	Marks string
}

// config is what Init saves. It holds no secret.
type config struct {
	Version int              `json:"version"`
	Key     manifest.Bytes32 `json:"key"`
	Store   string           `json:"store"`
	// MasterKeys has a second member only while Rekey is under way.
	MasterKeys []string `json:"master_keys"`
	// Marked says that the folder has had a mark, and so must have one.
	Marked bool `json:"marked,omitempty"`
}

func (h Home) path(name string) string { return filepath.Join(h.Dir, name) }

func (h Home) saved() (c config, err error) {
	data, err := smallfile.Read(h.path(configFile), 1<<20)
	if errors.Is(err, fs.ErrNotExist) {
		return c, fmt.Errorf("%w in %s", ErrNoBroker, h.Dir)
	} else if err != nil {
		return c, err
	}
	if err := json.Unmarshal(smallfile.Text(data), &c); err != nil {
		return c, fmt.Errorf("%s: %w", h.path(configFile), err)
	} else if c.Version != configVersion {
		return c, fmt.Errorf("%s has version %d, and this program reads version %d", h.path(configFile), c.Version, configVersion)
	}
	return c, nil
}

func (h Home) save(c config) error {
	c.Version = configVersion
	data, err := json.MarshalIndent(c, "", "  ")
	if err != nil {
		return err
	}
	return atomicfile.WriteFile(h.path(configFile), append(data, '\n'), 0o600)
}

// Key returns the identity of the broker in h.Dir, without opening its store.
func (h Home) Key() (manifest.Bytes32, error) {
	c, err := h.saved()
	return c.Key, err
}

func parseMasters(texts []string) ([]master.Spec, error) {
	var specs []master.Spec
	for _, text := range texts {
		spec, err := master.Parse(text)
		if err != nil {
			return nil, err
		}
		specs = append(specs, spec)
	}
	if len(specs) == 0 {
		return nil, errors.New("no master key was named")
	}
	return specs, nil
}

func checkStore(place string) error {
	if place == boltStore {
		return nil
	}
	u, err := url.Parse(place)
	if err != nil || u.Scheme != "postgres" && u.Scheme != "postgresql" {
		return errors.New(`a store is "bolt" or a URL that starts with postgres://`)
	}
	if _, has := u.User.Password(); has || u.Query().Has("password") || u.Query().Has("sslpassword") {
		return errors.New("others can read a password in the store's URL: put it in PGPASSWORD or ~/.pgpass")
	}
	return nil
}

// errServed means that a server has the bbolt file, and has said where it listens.
var errServed = errors.New("the broker is being served, and a bbolt store is for one process: stop that one first")

func (h Home) openStore(ctx context.Context, place string) (store.Store, error) {
	if err := checkStore(place); err != nil {
		return nil, err
	} else if place != boltStore {
		return store.Postgres(ctx, place)
	}
	for start := time.Now(); ; time.Sleep(20 * time.Millisecond) {
		records, err := store.Bolt(h.path(boltFile))
		if err == nil {
			_ = os.Remove(h.path(urlFile)) // left by a server that was killed
		}
		if !errors.Is(err, store.ErrBusy) || time.Since(start) > busyWait || ctx.Err() != nil {
			return records, err
		}
		if _, err := os.Stat(h.path(urlFile)); err == nil {
			return nil, errServed
		}
	}
}

// Init makes a broker with a new identity, and returns that.
func (h Home) Init(ctx context.Context) (manifest.Bytes32, error) {
	return h.create(ctx, func(masters []master.Spec) (dataKey, func(writer) error, error) {
		key := newDataKey()
		ring, err := wrap(ctx, key, masters)
		return key, func(w writer) error {
			w.tx.Put(keyringKey, ring)
			return found(w)
		}, err
	})
}

// Restore makes a broker from a backup, whole or not at all, and returns its identity.
// It needs one of the master keys that the broker had at the time. The broker releases
// nothing until [Home.Confirm].
func (h Home) Restore(ctx context.Context, backup io.Reader) (manifest.Bytes32, error) {
	return h.create(ctx, func(masters []master.Spec) (dataKey, func(writer) error, error) {
		key, records, err := readBackup(ctx, backup, masters)
		return key, func(w writer) error {
			for _, r := range records {
				w.tx.Put(r.Key, r.Value)
			}
			return errors.Join(placeHold(w, Restored, nil), reopen(w))
		}, err
	})
}

// create fills a store that must be empty, in one transaction.
func (h Home) create(ctx context.Context, prepare func([]master.Spec) (dataKey, func(writer) error, error)) (id manifest.Bytes32, err error) {
	if _, err := h.saved(); !errors.Is(err, ErrNoBroker) {
		return id, cmp.Or(err, fmt.Errorf("there is a broker in %s already", h.Dir))
	}
	if h.Store = cmp.Or(h.Store, boltStore); len(h.MasterKeys) == 0 {
		h.MasterKeys = []string{"file:" + h.path(masterFile)}
	}
	masters, err := parseMasters(h.MasterKeys)
	if err := cmp.Or(err, checkStore(h.Store)); err != nil {
		return id, err
	}
	if err := os.MkdirAll(h.Dir, 0o700); err != nil {
		return id, err
	}
	key, fill, err := prepare(masters)
	if err != nil {
		return id, err
	}
	records, err := h.openStore(ctx, h.Store)
	if err != nil {
		return id, err
	}
	defer func() { err = errors.Join(err, records.Close()) }()
	if err := records.Update(ctx, func(tx *store.Tx) error {
		if first, err := tx.Scan("", "", 1); err != nil || len(first) > 0 {
			return cmp.Or(err, errors.New("the store holds a broker already: to use that, name the store and a master key of it"))
		}
		return fill(key.writer(tx))
	}); err != nil {
		return id, err
	}
	c, err := openCore(ctx, records, key)
	if err != nil {
		return id, err
	}
	settings := config{Key: c.Key(), Store: h.Store, MasterKeys: []string{masters[0].Text}}
	// A restored broker has had marks, and any that are at hand say what it has lost.
	if err := c.view(ctx, func(r reader) (err error) {
		_, settings.Marked, err = get[hold](r, holdKey)
		return err
	}); err != nil {
		return id, err
	}
	if err := h.save(settings); err != nil {
		return id, err
	}
	if err := h.attachMarks(ctx, &opened{core: c, place: h.Store, config: &settings}); err != nil {
		return id, err
	}
	operator := Broker{c, localCaller()}
	operator.caller.tenant = OperatorTenant
	issued, err := operator.createToken(ctx, Token{Name: tokenFile, Scopes: []Scope{ScopeAdmin}})
	if err != nil {
		return id, err
	}
	return c.Key(), atomicfile.WriteFile(h.path(tokenFile), []byte(issued.Credential+"\n"), 0o600)
}

// An opened store has been unlocked.
type opened struct {
	*core
	place  string
	master master.Spec
	// config is that of the folder, if this is the store that it describes.
	config *config
}

func (h Home) open(ctx context.Context) (_ *opened, err error) {
	saved, err := h.saved()
	if err != nil && (!errors.Is(err, ErrNoBroker) || h.Store == "" || len(h.MasterKeys) == 0) {
		return nil, err
	}
	o := &opened{place: cmp.Or(h.Store, saved.Store)}
	if o.place == saved.Store {
		o.config = &saved
	}
	if len(h.MasterKeys) == 0 {
		h.MasterKeys = saved.MasterKeys
	}
	masters, err := parseMasters(h.MasterKeys)
	if err != nil {
		return nil, err
	}
	records, err := h.openStore(ctx, o.place)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = records.Close()
		}
	}()
	var ring []byte
	if err := records.View(ctx, func(r store.Reader) (err error) {
		ring, err = r.Get(keyringKey)
		return err
	}); err != nil || ring == nil {
		return nil, cmp.Or(err, fmt.Errorf("%w in the store", ErrNoBroker))
	}
	var key dataKey
	if key, o.master, err = unwrap(ctx, ring, masters); err != nil {
		return nil, err
	}
	if o.core, err = openCore(ctx, records, key); err != nil {
		return nil, err
	}
	if o.config != nil && saved.Key != o.Key() {
		return nil, fmt.Errorf("the store holds the broker %s, and %s expects %s", o.Key(), h.path(configFile), saved.Key)
	}
	if err := h.attachMarks(ctx, o); err != nil {
		return nil, err
	}
	return o, o.traceMakers(ctx)
}

// Rekey encrypts the store anew under other master keys, whole or not at all. The
// identity stays. Servers of a shared store answer nothing more until restarted.
func (h Home) Rekey(ctx context.Context, masterKeys []string) (err error) {
	masters, err := parseMasters(masterKeys)
	if err != nil {
		return err
	}
	o, err := h.open(ctx)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, o.records.Close()) }()
	key := newDataKey()
	ring, err := wrap(ctx, key, masters)
	if err != nil {
		return err
	}
	remember := func(names ...string) error {
		if o.config == nil {
			return nil
		}
		o.config.MasterKeys = names
		return h.save(*o.config)
	}
	// Wherever this is interrupted, the settings name a key that opens the store.
	if err := remember(o.master.Text, masters[0].Text); err != nil {
		return err
	}
	if err := o.records.Update(ctx, func(tx *store.Tx) error { return rekey(tx, o.dataKey, key, ring) }); err != nil {
		return err
	}
	o.dataKey = key
	return errors.Join(remember(masters[0].Text), o.watch(ctx), o.records.Erase())
}

// Client returns an operator's client: straight to the store or, if a server has
// that to itself, through the server.
func (h Home) Client(ctx context.Context) (*Client, error) {
	o, err := h.open(ctx)
	if err == nil {
		c := &Client{key: o.Key(), link: direct{o.core}}
		if err := o.view(ctx, func(r reader) error {
			held, _, err := get[hold](r, holdKey)
			c.Held = held.Cause
			return err
		}); err != nil {
			return nil, errors.Join(err, c.Close())
		}
		return c, nil
	} else if !errors.Is(err, errServed) {
		return nil, err
	}
	address, err := smallfile.Read(h.path(urlFile), 4096)
	if err != nil {
		return nil, err
	}
	token, err := ReadToken(h.path(tokenFile))
	if err != nil {
		return nil, err
	}
	return Connect(string(address), token)
}
