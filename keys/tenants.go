package keys

import (
	"context"
	"time"

	"github.com/cloister/cloister/keys/internal/audit"
)

// The tenants that every broker has.
const (
	// DefaultTenant is the one that an operator acts on, unless it names another.
	DefaultTenant = "default"
	// OperatorTenant has no secrets. Its log tells of tenants, backups and master
	// keys, and its tokens with ScopeAdmin may administer any tenant.
	OperatorTenant = "operator"
)

// A Tenant has secrets, tokens and a log that no other can see.
type Tenant struct {
	Name    string    `json:"name"`
	Created time.Time `json:"created"`
	// Removed is set once it has only its log left. Its name is not given out again.
	Removed time.Time `json:"removed,omitzero"`
}

type storedTenant struct {
	Tenant
	// Log is sealed with the rest, so a changed store cannot get a checkpoint signed.
	Log audit.Tree `json:"log"`
}

const tenantSyntax = `[a-z0-9][a-z0-9-]{0,62}`

var tenantName = lazyPattern(`^` + tenantSyntax + `$`)

func checkTenantName(name string) error {
	if !tenantName().MatchString(name) {
		return fail(Invalid, `a tenant needs a name of up to 63 lower-case letters, digits and "-", not starting with "-"`)
	}
	return nil
}

func tenantOf(r reader, name string) (storedTenant, error) {
	t, ok, err := get[storedTenant](r, tenantPrefix+name)
	if err == nil && !ok {
		err = fail(NotFound, "the broker has no tenant %q", name)
	}
	return t, err
}

// addTenant starts a tenant's log with first.
func addTenant(w writer, name string, first Entry) error {
	if _, exists, err := get[storedTenant](w.reader, tenantPrefix+name); err != nil {
		return err
	} else if exists {
		return fail(Conflict, "the broker has, or once had, a tenant %q", name)
	}
	if err := put(w, tenantPrefix+name, storedTenant{Tenant: Tenant{Name: name, Created: stamp(first.Time)}}); err != nil {
		return err
	}
	first.Tenant = name
	_, err := appendEntry(w, first)
	return err
}

func (b *Broker) createTenant(ctx context.Context, name string) (none, error) {
	if err := checkTenantName(name); err != nil {
		return none{}, err
	}
	_, err := b.change(ctx, "create_tenant", func(w writer, e *Entry) error {
		e.Subject = name
		return addTenant(w, name, *e)
	})
	return none{}, err
}

func (b *Broker) removeTenant(ctx context.Context, name string) (none, error) {
	if err := checkTenantName(name); err != nil {
		return none{}, err
	} else if name == OperatorTenant || name == DefaultTenant {
		return none{}, fail(Invalid, "every broker has the tenant %q", name)
	}
	_, err := b.change(ctx, "remove_tenant", func(w writer, e *Entry) error {
		e.Subject = name
		return endTenant(w, *e)
	})
	return none{}, err
}

// endTenant removes last.Subject, and ends its log with last.
func endTenant(w writer, last Entry) error {
	last.Tenant = last.Subject
	if _, err := appendEntry(w, last); err != nil {
		return err
	}
	for _, prefix := range []string{tokenPrefix, secretPrefix, policyPrefix, valuePrefix, latestPrefix, filePrefix, contentsPrefix} {
		if err := w.deleteAll(keyOf(prefix, last.Tenant, "")); err != nil {
			return err
		}
	}
	t, err := tenantOf(w.reader, last.Tenant)
	if err != nil {
		return err
	}
	t.Removed = stamp(last.Time)
	return put(w, tenantPrefix+last.Tenant, t)
}

func (b *Broker) tenants(ctx context.Context, _ none) (all []Tenant, err error) {
	err = b.view(ctx, func(r reader) (err error) {
		all, err = list[Tenant](r, tenantPrefix)
		return err
	})
	return all, err
}
