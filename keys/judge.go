package keys

import (
	"context"
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"math"
	"strings"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/sim"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/policies"
)

// maxJudges bounds the policies that are kept parsed.
const maxJudges = 1024

// minRetryAfter is for an outage whose end the vendor does not name.
const minRetryAfter = 5 * time.Second

const checkWaivers = "release_allow"

// A judge is a policy with its verifier, which remembers good certificates.
type judge struct {
	policy   *policies.Policy
	verifier *attest.Verifier
	// given marks one from Broker.Put, which has no text to be read again from.
	given bool
	// localRoots counts the simulator roots that this installation had at the time.
	localRoots int
}

func policyID(text []byte) string { return fmt.Sprintf("sha256:%x", sha256.Sum256(text)) }

// localRoots looks until it finds some, as the first simulated run makes them.
func (c *core) localRoots() (roots []*x509.Certificate, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.simRoots == nil && c.simulator != "" {
		c.simRoots, err = sim.Roots(c.simulator)
	}
	return c.simRoots, err
}

// judgeOf refuses a stored policy that could not be set today.
func (b *Broker) judgeOf(r reader, s Secret) (*judge, error) {
	j, err := b.loadJudge(r, s)
	if err != nil || j.given {
		return j, err
	}
	if e := j.policy.Exposure(s.Kind == SealingKey); e != nil {
		e.Causes = nil // the caller may have no right to read the policy
		return nil, &Error{Code: Refused, Message: fmt.Sprintf("secret %q: refused: %v", s.Name, e), Checks: []attest.Check{{
			Name: checkWaivers, Expected: strings.Join(e.Waivers, ", "), Actual: "not waived",
			Hint: `the broker's admin reads the policy with "cloister keys policy NAME", and replaces it with --set`,
		}}}
	}
	return j, nil
}

func (b *Broker) loadJudge(r reader, s Secret) (*judge, error) {
	roots, err := b.localRoots()
	if err != nil {
		return nil, err
	}
	b.mu.Lock()
	j := b.judges[s.Policy]
	b.mu.Unlock()
	if j != nil && j.localRoots == len(roots) {
		return j, nil
	}
	text, err := b.policyText(r, s)
	if err != nil {
		return nil, err
	}
	policy, err := policies.Parse("the policy of "+s.Name, text)
	if err != nil {
		return nil, err
	}
	j = &judge{policy: policy, verifier: policy.Verifier(roots), localRoots: len(roots)}
	j.verifier.Source = b.source
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.judges) >= maxJudges {
		maps.DeleteFunc(b.judges, func(_ string, j *judge) bool { return !j.given })
	}
	b.judges[s.Policy] = j
	return j, nil
}

func (b *Broker) policyText(r reader, s Secret) ([]byte, error) {
	if s.Policy == "" {
		return nil, fail(Refused, `secret %q has no policy yet, and so is released to nobody: "cloister keys policy --set" gives it one`, s.Name)
	}
	text, err := need[[]byte](r, keyOf(policyPrefix, b.caller.tenant, s.Name))
	if err == nil && policyID(text) != s.Policy {
		err = fmt.Errorf("the stored policy of %q is not its current one", s.Name)
	}
	return text, err
}

// appraise returns nil if the policy accepts the guest and the job.
func (j *judge) appraise(ctx context.Context, name string, evidence *attest.Evidence, expect policies.Expect) (*attest.Result, error) {
	result, err := j.verifier.Verify(ctx, evidence)
	if err != nil {
		return nil, err
	}
	err = j.policy.Appraise(result, expect).Err()
	if refusal, ok := errors.AsType[*policies.Refusal](err); ok && refusal.Outage() != nil {
		err = &Error{
			Code: VendorOutage, Message: fmt.Sprintf("the broker could not judge the guest: %v; try again later", refusal.Outage()),
			RetryAfter: int(math.Ceil(max(refusal.Outage().RetryAfter, minRetryAfter).Seconds())),
		}
	} else if ok {
		err = &Error{Code: Refused, Message: fmt.Sprintf("secret %q: %v", name, refusal), Checks: refusal.Checks, secret: name}
	}
	return result, err
}

// deliver returns the delivery that m wants for a secret, if the policy has the same.
// The owner of a local secret wrote m, and so has chosen.
func (j *judge) deliver(name string, m *manifest.Manifest) (wire.Delivery, error) {
	if c := j.policy.JudgeDelivery(m, name); !c.OK && !j.given {
		return "", refuseBy(name, fmt.Sprintf("its policy delivers it as %s, and the job wants %s", c.Expected, c.Actual), c)
	}
	return wire.Delivery(m.Delivery(name)), nil
}

// refuseBy is a refusal by one of the broker's own checks of a secret's policy.
func refuseBy(name, reason string, check attest.Check) *Error {
	return &Error{Code: Refused, Message: fmt.Sprintf("secret %q: refused: %s", name, reason), Checks: []attest.Check{check}, secret: name}
}
