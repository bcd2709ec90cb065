package keys

import (
	"fmt"

	"github.com/cloister/cloister/attest"
)

// A Code says what kind of Error a broker answered with.
type Code string

// The codes.
const (
	// Refused is the answer to a release whose conditions are not met.
	Refused Code = "refused"
	// Unauthenticated means that the token is absent, unknown, revoked or expired.
	Unauthenticated Code = "unauthenticated"
	// Forbidden means that the token is good, but not for this.
	Forbidden   Code = "forbidden"
	Invalid     Code = "invalid"
	NotFound    Code = "not_found"
	Conflict    Code = "conflict"
	TooLarge    Code = "too_large"
	RateLimited Code = "rate_limited"
	// Unavailable means that the broker failed. Only its own log says why.
	Unavailable Code = "unavailable"
	// VendorOutage means that the evidence could not be judged, as AMD's or Intel's service
	// failed. Nothing was spent or logged, so the same request may be sent again.
	VendorOutage Code = "vendor_outage"
)

// The checks that a broker makes besides a policy's own.
const (
	checkNonce    = "nonce"
	checkReleases = "release_max"
)

// An Error is a broker's answer that it will not do what was asked.
type Error struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`
	// Checks are those that a refused release failed.
	Checks []attest.Check `json:"checks,omitempty"`
	// RetryAfter is how many seconds to wait after a VendorOutage.
	RetryAfter int `json:"retry_after,omitempty"`

	// secret is the one whose policy refused, if any did.
	secret string
}

func (e *Error) Error() string { return e.Message }

func fail(code Code, format string, args ...any) *Error {
	return &Error{Code: code, Message: fmt.Sprintf(format, args...)}
}
