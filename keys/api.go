package keys

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/policies"
)

// An operation is POST /v1/NAME, with JSON each way. See serveRelease for the exception.
type operation struct {
	scope Scope
	// operator marks one that concerns the whole broker.
	operator bool
	// long marks one whose answer has no bound.
	long bool
	// frequent marks one that is spared Broker.guard: it gives nothing away before a
	// Broker.change, which checks the same.
	frequent bool
	run      func(ctx context.Context, b *Broker, in []byte, out io.Writer) error
}

type none struct{}

var operations = map[string]operation{
	"needs":      {scope: ScopeRelease, run: unary((*Broker).serveNeeds)},
	"challenge":  {scope: ScopeRelease, frequent: true, run: unary((*Broker).serveChallenge)},
	"release":    {scope: ScopeRelease, frequent: true, run: serveRelease},
	actionRecord: {scope: ScopeRelease, run: unary((*Broker).serveRecord)},

	"secrets":        {scope: ScopeRead, run: unary((*Broker).secrets)},
	"policy":         {scope: ScopeRead, run: unary((*Broker).policy)},
	"put":            {scope: ScopeWrite, run: unary((*Broker).putSecret)},
	"rotate":         {scope: ScopeWrite, run: unary((*Broker).rotate)},
	"revert":         {scope: ScopeWrite, run: unary((*Broker).revert)},
	"remove":         {scope: ScopeWrite, run: unary((*Broker).remove)},
	"remove_version": {scope: ScopeWrite, run: unary((*Broker).removeVersion)},
	"set_policy":     {scope: ScopeAdmin, run: unary((*Broker).setPolicy)},

	"create_key": {scope: ScopeAdmin, run: unary((*Broker).createKey)},
	"public_key": {scope: ScopeRead, run: unary((*Broker).publicKey)},
	"files":      {scope: ScopeRead, run: unary((*Broker).sealedFiles)},
	"unseal":     {scope: ScopeAdmin, run: unary((*Broker).unseal)},
	"jwks":       {scope: ScopeRead, run: unary((*Broker).jwks)},

	"tokens":       {scope: ScopeAdmin, run: unary((*Broker).tokens)},
	"create_token": {scope: ScopeAdmin, run: unary((*Broker).createToken)},
	"revoke_token": {scope: ScopeAdmin, run: unary((*Broker).revokeToken)},

	"checkpoint": {scope: ScopeLog, run: unary((*Broker).checkpoint)},
	"log":        {scope: ScopeLog, long: true, run: stream((*Broker).export)},

	"tenants":       {scope: ScopeAdmin, operator: true, run: unary((*Broker).tenants)},
	"create_tenant": {scope: ScopeAdmin, operator: true, run: unary((*Broker).createTenant)},
	"remove_tenant": {scope: ScopeAdmin, operator: true, run: unary((*Broker).removeTenant)},
	"backup":        {scope: ScopeBackup, operator: true, long: true, run: stream((*Broker).backup)},
}

func unary[In, Out any](f func(*Broker, context.Context, In) (Out, error)) func(context.Context, *Broker, []byte, io.Writer) error {
	return func(ctx context.Context, b *Broker, body []byte, w io.Writer) error {
		var in In
		// A field of a later version may be a restriction, so none is ignored.
		decoder := json.NewDecoder(bytes.NewReader(body))
		decoder.DisallowUnknownFields()
		if err := decoder.Decode(&in); err != nil {
			return fail(Invalid, "the request is malformed: %.200v", err)
		}
		out, err := f(b, ctx, in)
		if err != nil {
			return err
		}
		return json.NewEncoder(w).Encode(out)
	}
}

func stream(f func(*Broker, context.Context, io.Writer) error) func(context.Context, *Broker, []byte, io.Writer) error {
	return func(ctx context.Context, b *Broker, _ []byte, w io.Writer) error { return f(b, ctx, w) }
}

// perform is the one way from a request to an operation.
func (c *core) perform(ctx context.Context, who caller, tenant, name string, in []byte, out io.Writer) error {
	op, ok := operations[name]
	if !ok {
		return fail(Invalid, "the broker has no such operation; it may be older than this client")
	}
	b := &Broker{c, who}
	err := b.authorize(ctx, op, tenant)
	if err == nil && !op.frequent {
		err = b.guard(ctx)
	}
	if err == nil {
		// These log their own refusals.
		if err = op.run(ctx, b, in, out); op.scope == ScopeRelease {
			return err
		}
	}
	if denial, ok := errors.AsType[*Error](err); ok && denial.Code == Forbidden {
		return b.logRefusal(ctx, name, Entry{}, denial)
	}
	return err
}

func (b *Broker) authorize(ctx context.Context, op operation, tenant string) (err error) {
	switch {
	case op.operator && b.caller.home != OperatorTenant:
		return fail(Forbidden, "that needs a token of the tenant %q", OperatorTenant)
	case op.scope == ScopeRelease && b.caller.home == OperatorTenant:
		// Whose secrets a guest gets is never the request's to say.
		b.caller.tenant = OperatorTenant
		return fail(Forbidden, "an operator's token releases nothing: use a tenant's token with the scope %q", ScopeRelease)
	case !b.caller.token.has(op.scope):
		return fail(Forbidden, "the token lacks the scope %q", op.scope)
	case op.operator:
		tenant = OperatorTenant
	}
	if b.caller, err = b.caller.actIn(tenant); err != nil || b.caller.tenant == b.caller.home {
		return err
	}
	_, err = b.tree(ctx) // says so if there is no such tenant
	return err
}

// A jobRequest has the manifest in its canonical form, so that a field which this
// broker does not know is refused.
type jobRequest struct {
	Manifest   []byte              `json:"manifest"`
	Disclosure manifest.Disclosure `json:"disclosure,omitempty"`
	Nonce      manifest.Bytes32    `json:"nonce,omitzero"`
	Guest      wire.Keys           `json:"guest,omitzero"`
	Collateral [][]byte            `json:"collateral,omitempty"`
}

func (b *Broker) readJob(ctx context.Context, r jobRequest) (policies.Job, error) {
	m, err := manifest.Parse(r.Manifest)
	if err != nil {
		return policies.Job{}, b.logRefusal(ctx, actionRelease, Entry{}, fail(Invalid, "%.1000v", err))
	}
	return policies.Job{Manifest: m, Disclosure: r.Disclosure}, nil
}

func (b *Broker) serveNeeds(ctx context.Context, r jobRequest) ([]manifest.Commitment, error) {
	job, err := b.readJob(ctx, r)
	if err != nil {
		return nil, err
	}
	return b.Needs(ctx, job)
}

func (b *Broker) serveChallenge(ctx context.Context, _ none) (wire.Challenge, error) {
	return b.Challenge(ctx)
}

// serveRelease takes one line of JSON, and after it the evidence as it is. That is most
// of the request, and in JSON it would cost a tenth of the whole release.
func serveRelease(ctx context.Context, b *Broker, body []byte, w io.Writer) error {
	line, evidence, _ := bytes.Cut(body, []byte("\n"))
	return unary(func(b *Broker, ctx context.Context, r jobRequest) (*wire.Release, error) {
		job, err := b.readJob(ctx, r)
		if err != nil {
			return nil, err
		}
		return b.Release(ctx, Request{Nonce: r.Nonce, Guest: r.Guest, Evidence: evidence, Job: job, Collateral: r.Collateral})
	})(ctx, b, line, w)
}

// direct is the link of whoever has opened the store.
type direct struct{ *core }

func (d direct) send(ctx context.Context, tenant, name string, in []byte, out io.Writer) error {
	return d.perform(ctx, localCaller(), tenant, name, in, out)
}

func (d direct) close() error { return d.store.Close() }
