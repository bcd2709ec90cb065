package keys

import (
	"context"
	"errors"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/policies"
)

const (
	// MaxValueBytes bounds one version of a secret that a Server keeps.
	MaxValueBytes = 1 << 20
	maxVersions   = 100
	maxNameBytes  = 128
)

// A Secret is all that a broker tells of one: never its value.
type Secret struct {
	Name string `json:"name"`
	Kind Kind   `json:"kind,omitempty"`
	// Identity is set for that Kind.
	Identity IdentityTerms `json:"identity,omitzero"`
	// Version is the one that is released, or under which files are sealed. It is 0 if
	// that one was lost with a newer store.
	Version int `json:"version"`
	// Policy is "sha256:" and the digest of the policy's file. A key that has
	// none yet is released to nobody.
	Policy string `json:"policy"`
	// Versions are those that are kept, oldest first.
	Versions []Version `json:"versions"`
	// Latest is the highest number that the name has had. Numbers are not used
	// twice, even after a removal, because records of releases name them.
	Latest int `json:"latest"`
}

// A Version is one value of a secret.
type Version struct {
	Number   int       `json:"number"`
	Created  time.Time `json:"created"`
	Releases uint64    `json:"releases"`
}

func (s Secret) find(number int) int {
	return slices.IndexFunc(s.Versions, func(v Version) bool { return v.Number == number })
}

func (s Secret) noCurrent() *Error {
	return fail(Refused, `secret %q has no current version, since that was lost with a newer store: "cloister keys rotate" gives it one`, s.Name)
}

func (s Secret) released() wire.Released {
	return wire.Released{Name: s.Name, Version: s.Version, Policy: s.Policy, Kind: string(s.Kind)}
}

// A secretRequest is the argument of every operation on one secret.
type secretRequest struct {
	Name     string        `json:"name"`
	Value    []byte        `json:"value,omitempty"`
	Policy   []byte        `json:"policy,omitempty"`
	Version  int           `json:"version,omitempty"`
	Kind     Kind          `json:"kind,omitempty"`
	Identity IdentityTerms `json:"identity,omitzero"`
}

// checkName accepts what a manifest can name, if the token covers it. No error
// quotes a bad name, which may be a value typed by mistake.
func (b *Broker) checkName(name string) error {
	if len(name) > maxNameBytes || !secretName().MatchString(name) {
		return fail(Invalid, `a secret needs a name of up to %d letters, digits, "_", "-" and ".", not starting with "."`, maxNameBytes)
	}
	if !b.caller.token.covers(name) {
		return fail(Forbidden, "the token is not for the secret %q", name)
	}
	return nil
}

var secretName = lazyPattern(`^[\pL\p{Nd}_-][\pL\p{Nd}_.-]*$`)

func (b *Broker) secret(r reader, name string) (Secret, error) {
	if err := b.checkName(name); err != nil {
		return Secret{}, err
	}
	s, _, err := get[Secret](r, keyOf(secretPrefix, b.caller.tenant, name))
	if err == nil && len(s.Versions) == 0 {
		err = fail(NotFound, "secret %q: the broker has no such secret", name)
	}
	return s, err
}

func (b *Broker) save(w writer, s Secret) error {
	return put(w, keyOf(secretPrefix, b.caller.tenant, s.Name), s)
}

func (b *Broker) valueKey(name string, version int) string {
	return keyOf(valuePrefix, b.caller.tenant, name, strconv.Itoa(version))
}

func checkValue(value []byte) error {
	if len(value) == 0 {
		return fail(Invalid, "the value is empty")
	} else if len(value) > MaxValueBytes {
		return fail(TooLarge, "the value is larger than %dM", MaxValueBytes>>20)
	}
	return nil
}

// checkPolicy reports whether a secret of this kind may be given the policy in text.
func checkPolicy(text []byte, kind Kind) error {
	policy, err := policies.Parse("the policy", text)
	if err != nil {
		return fail(Invalid, "%v", err)
	} else if e := policy.Exposure(kind == SealingKey); e != nil {
		return fail(Invalid, "refused: %v", e)
	}
	return nil
}

func (b *Broker) putSecret(ctx context.Context, r secretRequest) (Secret, error) {
	if err := checkValue(r.Value); err != nil {
		return Secret{}, err
	}
	if err := checkPolicy(r.Policy, ""); err != nil {
		return Secret{}, err
	}
	return b.create(ctx, Secret{Name: r.Name, Policy: policyID(r.Policy)}, manifest.NewOpening(r.Value), r.Policy)
}

func (b *Broker) create(ctx context.Context, draft Secret, value manifest.Opening, text []byte) (s Secret, err error) {
	name := draft.Name
	if err := b.checkName(name); err != nil {
		return s, err
	}
	if b.caller.tenant == OperatorTenant {
		return s, fail(Invalid, "the tenant %q holds no secrets", OperatorTenant)
	}
	_, err = b.change(ctx, "put", func(w writer, e *Entry) (err error) {
		if s, _, err = get[Secret](w.reader, keyOf(secretPrefix, b.caller.tenant, name)); err != nil {
			return err
		} else if len(s.Versions) > 0 {
			return fail(Conflict, "secret %q exists: rotate it to give it a new value", name)
		}
		draft.Latest = s.Latest
		s = draft
		if err := put(w, keyOf(policyPrefix, b.caller.tenant, name), text); err != nil {
			return err
		}
		if err := b.addVersion(w, &s, value, e.Time); err != nil {
			return err
		}
		e.Secrets = []wire.Released{s.released()}
		return b.save(w, s)
	})
	return s, err
}

func (b *Broker) addVersion(w writer, s *Secret, value manifest.Opening, now time.Time) error {
	if len(s.Versions) >= maxVersions {
		return fail(TooLarge, "secret %q has %d versions, which is the limit: remove an old one", s.Name, maxVersions)
	}
	floor, _, err := get[int](w.reader, floorKey)
	if err != nil {
		return err
	}
	s.Latest = max(s.Latest, floor) + 1
	s.Version, s.Versions = s.Latest, append(s.Versions, Version{Number: s.Latest, Created: stamp(now)})
	return put(w, b.valueKey(s.Name, s.Version), value)
}

// edit changes a secret that exists, and logs the given version or else the current one.
func (b *Broker) edit(ctx context.Context, action, name string, version int, apply func(writer, *Secret) error) (s Secret, err error) {
	_, err = b.change(ctx, action, func(w writer, e *Entry) (err error) {
		if s, err = b.secret(w.reader, name); err != nil {
			return err
		} else if version != 0 && s.find(version) < 0 {
			return fail(NotFound, "secret %q has no version %d", name, version)
		}
		if err := apply(w, &s); err != nil {
			return err
		}
		if e.Secrets = []wire.Released{s.released()}; version != 0 {
			e.Secrets[0].Version = version
		}
		return b.save(w, s)
	})
	return s, err
}

func (b *Broker) rotate(ctx context.Context, r secretRequest) (Secret, error) {
	return b.edit(ctx, "rotate", r.Name, 0, func(w writer, s *Secret) error {
		value, err := b.newValue(s.Kind, r.Value)
		if err != nil {
			return err
		}
		return b.addVersion(w, s, manifest.NewOpening(value), b.now())
	})
}

var errNoVersion = fail(Invalid, "versions start at 1")

func (b *Broker) revert(ctx context.Context, r secretRequest) (Secret, error) {
	if r.Version < 1 {
		return Secret{}, errNoVersion
	}
	return b.edit(ctx, "revert", r.Name, r.Version, func(_ writer, s *Secret) error {
		s.Version = r.Version
		return nil
	})
}

func (b *Broker) setPolicy(ctx context.Context, r secretRequest) (Secret, error) {
	// The kind is read first, so that a large policy is not parsed while the store is locked.
	var before Secret
	err := b.view(ctx, func(from reader) (err error) {
		before, err = b.secret(from, r.Name)
		return err
	})
	if err == nil {
		err = checkPolicy(r.Policy, before.Kind)
	}
	if err != nil {
		return Secret{}, err
	}
	return b.edit(ctx, "set_policy", r.Name, 0, func(w writer, s *Secret) error {
		s.Policy = policyID(r.Policy)
		return put(w, keyOf(policyPrefix, b.caller.tenant, s.Name), r.Policy)
	})
}

func (b *Broker) remove(ctx context.Context, r secretRequest) (Secret, error) {
	return b.edit(ctx, "remove", r.Name, 0, func(w writer, s *Secret) error {
		return b.dropVersions(w, s, func(int) bool { return true })
	})
}

// dropVersions deletes those that drop selects, and with the last one the policy.
func (b *Broker) dropVersions(w writer, s *Secret, drop func(number int) bool) (err error) {
	s.Versions = slices.DeleteFunc(s.Versions, func(v Version) bool {
		if drop(v.Number) {
			w.tx.Delete(b.valueKey(s.Name, v.Number))
			err = errors.Join(err, w.deleteAll(keyOf(filePrefix, b.caller.tenant, s.Name, strconv.Itoa(v.Number), "")))
		}
		return drop(v.Number)
	})
	if s.find(s.Version) < 0 {
		s.Version = 0
	}
	if len(s.Versions) == 0 {
		w.tx.Delete(keyOf(policyPrefix, b.caller.tenant, s.Name))
		s.Policy, s.Versions = "", nil
	}
	return err
}

func (b *Broker) removeVersion(ctx context.Context, r secretRequest) (Secret, error) {
	if r.Version < 1 {
		return Secret{}, errNoVersion
	}
	return b.edit(ctx, "remove_version", r.Name, r.Version, func(w writer, s *Secret) error {
		if r.Version == s.Version {
			return fail(Conflict, "version %d is the one that %q releases: rotate first, or remove the whole secret", r.Version, s.Name)
		}
		return b.dropVersions(w, s, func(number int) bool { return number == r.Version })
	})
}

func (b *Broker) secrets(ctx context.Context, _ none) (all []Secret, err error) {
	err = b.view(ctx, func(r reader) (err error) {
		all, err = list[Secret](r, keyOf(secretPrefix, b.caller.tenant, ""))
		return err
	})
	return slices.DeleteFunc(all, func(s Secret) bool { return len(s.Versions) == 0 || !b.caller.token.covers(s.Name) }), err
}

func (b *Broker) policy(ctx context.Context, request secretRequest) (text []byte, err error) {
	err = b.view(ctx, func(r reader) error {
		s, err := b.secret(r, request.Name)
		if err == nil {
			text, err = b.policyText(r, s)
		}
		return err
	})
	return text, err
}

// lazyPattern spares every start of a program the compiling.
func lazyPattern(pattern string) func() *regexp.Regexp {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(pattern) })
}
