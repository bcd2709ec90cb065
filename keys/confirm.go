package keys

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/keys/internal/audit"
	"github.com/cloister/cloister/keys/internal/store"
)

// ErrNotHeld means that there is nothing to confirm.
var ErrNotHeld = errors.New("the broker is not held, so there is nothing to confirm")

// Losses is what is known of the time that a held store has lost.
type Losses struct {
	Cause Cause
	// Since is the time of the last entry that the store had.
	Since time.Time
	// Changes are in the order in which they were made.
	Changes []Loss
	// Releases were made, and a confirmation counts them again.
	Releases int
	// Secrets and Tokens are those that work after a confirmation, as TENANT/NAME and
	// TENANT/ID. Any of them may have been removed at a time that no mark knows of.
	Secrets, Tokens []string
}

// A Loss is one change that the store lacks.
type Loss struct {
	Entry Entry
	// Subject is TENANT/NAME for a secret, TENANT/ID for a token, or TENANT/* for a tenant.
	Subject string
	// Remedy says what a confirmation does about it, or what the operator must.
	Remedy string
}

// Confirmation shapes [Home.Confirm].
type Confirmation struct {
	// Keep has the Subjects of secrets and tenants whose lost removal is not to be repeated.
	Keep []string
	// DryRun changes nothing.
	DryRun bool
}

// Confirm lets a held store release again. First it repeats the removals, revocations and
// counts that the store is known to have lost. It takes a master key and no token, since
// an old store may accept a token that was revoked.
func (h Home) Confirm(ctx context.Context, c Confirmation) (losses Losses, err error) {
	o, err := h.open(ctx)
	if err != nil {
		return losses, err
	}
	defer func() { err = errors.Join(err, o.records.Close()) }()
	undo := errors.New("a dry run")
	if err := o.records.Update(ctx, func(tx *store.Tx) (err error) {
		if losses, err = o.confirm(o.dataKey.writer(tx), c.Keep); err == nil && c.DryRun {
			return undo
		}
		return err
	}); errors.Is(err, undo) {
		return losses, nil
	} else if err != nil {
		return losses, err
	}
	return losses, errors.Join(o.watch(ctx), o.records.Erase())
}

func (c *core) confirm(w writer, keep []string) (Losses, error) {
	h, held, err := get[hold](w.reader, holdKey)
	if err != nil {
		return Losses{}, err
	} else if !held {
		return Losses{}, ErrNotHeld
	}
	lost, err := h.lost(w.reader)
	if err != nil {
		return Losses{}, err
	}
	losses, unused := Losses{Cause: h.Cause, Since: h.Since}, slices.Clone(keep)
	for _, e := range lost {
		b, loss := &Broker{c, localCaller()}, Loss{Entry: e, Subject: e.subject()}
		if b.caller.tenant = e.Tenant; strings.HasPrefix(e.Action, "remove") && slices.Contains(keep, loss.Subject) {
			loss.Remedy, unused = "kept, as asked", slices.DeleteFunc(unused, func(s string) bool { return s == loss.Subject })
		} else if loss.Remedy, err = b.repeat(w, e); err != nil {
			return Losses{}, fmt.Errorf("repeat entry %d of the tenant %q: %w", e.Index, e.Tenant, err)
		}
		if e.Action == actionRelease {
			losses.Releases++
		} else if loss.Remedy != "" {
			losses.Changes = append(losses.Changes, loss)
		}
	}
	if len(unused) > 0 {
		return Losses{}, fmt.Errorf("no removal of %q was lost: name a secret as TENANT/NAME, or a tenant as TENANT/*", unused[0])
	}
	if err := losses.listLive(w.reader); err != nil {
		return Losses{}, err
	}
	w.tx.Delete(holdKey)
	for tenant := range h.From {
		e := Entry{Time: time.Now(), Tenant: tenant, Actor: localActor, Action: "confirm"}
		if kept := slices.DeleteFunc(slices.Clone(keep), func(s string) bool { return !strings.HasPrefix(s, tenant+"/") }); len(kept) > 0 {
			e.Reason = "kept " + strings.Join(kept, ", ")
		}
		if err := appendUnlessRemoved(w, e); err != nil {
			return Losses{}, err
		}
	}
	// The store has forgotten which nonces were spent, and which eras there were.
	return losses, errors.Join(w.deleteAll(noncePrefix), put(w, horizonKey, 0), put(w, eraKey, binary.BigEndian.Uint32(random(4))))
}

// lost returns the lost entries that did something, oldest first.
func (h hold) lost(r reader) (lost []Entry, err error) {
	tenants, err := list[Tenant](r, tenantPrefix)
	seen := make(map[manifest.Bytes32]bool) // two servers may add an entry at once
	for _, t := range tenants {
		err = errors.Join(err, eachEntry(r, t.Name, h.From[t.Name], func(line []byte) error {
			var report, e Entry
			if err := json.Unmarshal(line, &report); err != nil || report.Lost == nil {
				return err
			}
			leaf := audit.Leaf(report.Lost)
			err := json.Unmarshal(report.Lost, &e)
			if e.Outcome == outcomeOK && !seen[leaf] {
				lost, seen[leaf] = append(lost, e), true
			}
			return err
		}))
	}
	slices.SortStableFunc(lost, func(a, b Entry) int { return a.Time.Compare(b.Time) })
	return lost, err
}

// predates reports whether a version was made after a later hold, and so is not what e is about.
func (e Entry) predates(version int) bool { return int64(version) > e.Time.UnixMilli() }

// refuseRetired keeps a held store from giving out the public half of a version that
// may have been removed or replaced in what it has lost.
func (b *Broker) refuseRetired(r reader, name string, version int) error {
	h, held, err := get[hold](r, holdKey)
	if err != nil || !held {
		return err
	}
	lost, err := h.lost(r)
	if slices.ContainsFunc(lost, func(e Entry) bool {
		about := e.subject() == keyOf("", b.caller.tenant, name) || e.subject() == keyOf("", b.caller.tenant, "*")
		return about && (strings.HasPrefix(e.Action, "remove") || e.Action == "rotate") && !e.predates(version)
	}) {
		return errHeld
	}
	return err
}

func (e Entry) subject() string {
	switch {
	case len(e.Secrets) > 0:
		return e.Tenant + "/" + e.Secrets[0].Name
	case e.Token != nil:
		return e.Tenant + "/" + e.Token.ID
	case e.Subject != "":
		return e.Subject + "/*"
	}
	return ""
}

// repeat does again what e took away or used up. It returns the Remedy, or "" if the
// operator need not hear of e.
func (b *Broker) repeat(w writer, e Entry) (string, error) {
	own := e.Tenant == OperatorTenant // each of these has a twin in the tenant's log
	switch {
	case e.Action == actionRelease:
		return "", b.recount(w, e)
	case e.Action == actionRecord && !e.Checkpoint.Fork:
		return "", b.noteLatest(w, manifest.Checkpoint{Sandbox: e.Checkpoint.Sandbox, Manifest: e.Manifest, Version: e.Checkpoint.Version})
	case e.Action == "revoke_token" && e.Token != nil:
		return "revoked again, with the tokens that it made", only(endTokens(w, e.Tenant, e.Token.ID, Entry{Time: time.Now(), Actor: localActor}))
	case e.Action == "create_token":
		return "lost: make another", nil
	case e.Action == "create_tenant" && own:
		return "lost: make it again", nil
	case e.Action == "remove_tenant" && own:
		t, ok, err := get[Tenant](w.reader, tenantPrefix+e.Subject)
		if ok && t.Removed.IsZero() {
			err = endTenant(w, Entry{Time: time.Now(), Actor: localActor, Action: e.Action, Subject: e.Subject})
		}
		return "removed again", err
	case e.Action == "rekey" && own:
		return "lost: the earlier master keys open the store, so rekey it again", nil
	case len(e.Secrets) == 1 && slices.Contains([]string{"put", "rotate", "revert", "set_policy", "remove", "remove_version"}, e.Action):
		return b.repeatEdit(w, e)
	}
	return "", nil
}

func (b *Broker) repeatEdit(w writer, e Entry) (remedy string, err error) {
	then := e.Secrets[0]
	s, exists, err := get[Secret](w.reader, keyOf(secretPrefix, e.Tenant, then.Name))
	if err != nil {
		return "", err
	}
	switch e.Action {
	case "remove":
		remedy = "removed again"
		err = b.dropVersions(w, &s, func(version int) bool { return !e.predates(version) })
	case "remove_version":
		remedy = fmt.Sprintf("version %d is removed again", then.Version)
		err = b.dropVersions(w, &s, func(version int) bool { return version == then.Version })
	case "set_policy":
		text, _, err := get[[]byte](w.reader, keyOf(policyPrefix, e.Tenant, then.Name))
		if err != nil {
			return "", err
		}
		if s.Policy, remedy = "", "lost: the policy that it replaced is withdrawn, so set one again"; policyID(text) == then.Policy {
			s.Policy, remedy = then.Policy, "the store has that policy"
		}
	default:
		if remedy = fmt.Sprintf("version %d is lost", then.Version); Kind(then.Kind) == SealingKey {
			remedy += ", with any file sealed under it"
		}
		switch {
		case s.find(then.Version) >= 0:
			remedy = fmt.Sprintf("version %d is current again", then.Version)
			if !e.predates(s.Version) {
				s.Version = then.Version
			}
		case len(s.Versions) > 0 && !e.predates(s.Version):
			s.Version, remedy = 0, remedy+"; the version that it replaced is not current again, so rotate"
		}
	}
	if err != nil || !exists {
		return remedy, err
	}
	return remedy, b.save(w, s)
}

func (l *Losses) listLive(r reader) error {
	return errors.Join(
		store.Each(r, secretPrefix, func(record store.Record) error {
			s, err := decode[Secret](r, record)
			if len(s.Versions) > 0 {
				l.Secrets = append(l.Secrets, strings.TrimPrefix(record.Key, secretPrefix))
			}
			return err
		}),
		store.Each(r, tokenPrefix, func(record store.Record) error {
			l.Tokens = append(l.Tokens, strings.TrimPrefix(record.Key, tokenPrefix))
			return nil
		}))
}
