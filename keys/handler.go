package keys

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"golang.org/x/time/rate"
)

const (
	// maxRequest has room for the largest manifest, in base64, with its evidence.
	maxRequest = 8 << 20
	// maxInFlight bounds one tenant's requests that are under way.
	maxInFlight    = 128
	requestTimeout = time.Minute
	// tenantShare is how many tokens' worth of requests one tenant gets.
	tenantShare = 10
)

var errTooLarge = fail(TooLarge, "the request is larger than %dM", maxRequest>>20)

var statuses = map[Code]int{
	Refused: http.StatusForbidden, Unauthenticated: http.StatusUnauthorized, Forbidden: http.StatusForbidden,
	Invalid: http.StatusBadRequest, NotFound: http.StatusNotFound, Conflict: http.StatusConflict,
	TooLarge: http.StatusRequestEntityTooLarge, RateLimited: http.StatusTooManyRequests, Unavailable: http.StatusServiceUnavailable,
	VendorOutage: http.StatusServiceUnavailable,
}

func (op operation) timeout() time.Duration {
	if op.long {
		return time.Hour
	}
	return requestTimeout
}

// A response knows whether it is too late for an error.
type response struct {
	http.ResponseWriter
	begun bool
}

func (r *response) Write(p []byte) (int, error) {
	r.begun = true
	return r.ResponseWriter.Write(p)
}

func (s *Server) handle(w http.ResponseWriter, r *http.Request) {
	start, name := time.Now(), r.PathValue("operation")
	if _, known := operations[name]; !known {
		name = "unknown" // a metric's labels must be few
	}
	timeout := operations[name].timeout()
	ctx, cancel := context.WithTimeout(r.Context(), timeout)
	defer cancel()
	_ = http.NewResponseController(w).SetWriteDeadline(start.Add(timeout + time.Second)) // or the server's own stands
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")

	out := &response{ResponseWriter: w}
	address, _, _ := net.SplitHostPort(r.RemoteAddr)
	who, err := s.core.authenticate(ctx, strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "))
	if who.address = address; err == nil {
		err = s.admit(ctx, who, name, r, out)
	}

	outcome, level := outcomeOK, slog.LevelInfo
	fields := []slog.Attr{slog.String("operation", name), slog.String("address", address)}
	if who.home != "" {
		fields = append(fields, slog.String("actor", who.actor()))
	}
	answer, told := errors.AsType[*Error](err)
	if err != nil && !told {
		answer, level = fail(Unavailable, "the broker failed; its operator can see why"), slog.LevelError
		fields = append(fields, slog.String("error", err.Error()))
	}
	if told && answer.Code == VendorOutage {
		level, fields = slog.LevelWarn, append(fields, slog.String("error", answer.Message))
		w.Header().Set("Retry-After", strconv.Itoa(answer.RetryAfter))
	}
	if err != nil {
		outcome = string(answer.Code)
	}
	s.metrics.observe(name, outcome, time.Since(start))
	if unbounded := who.home == "" || outcome == string(RateLimited); !unbounded || s.noise.Allow() {
		s.logger.LogAttrs(ctx, level, "request", append(fields, slog.String("outcome", outcome), slog.Int64("ms", time.Since(start).Milliseconds()))...)
	}
	if err != nil && out.begun {
		panic(http.ErrAbortHandler) // so that half an answer does not pass for a whole one
	} else if err != nil {
		w.WriteHeader(statuses[answer.Code])
		_ = json.NewEncoder(w).Encode(answer)
	}
}

// admit reads a request only once its caller is known, and within its quota.
func (s *Server) admit(ctx context.Context, who caller, name string, r *http.Request, out *response) error {
	leave, err := s.enter(who)
	if err != nil {
		return err
	}
	defer leave()
	if r.ContentLength > maxRequest {
		return errTooLarge
	}
	body := bytes.NewBuffer(make([]byte, 0, bytes.MinRead+min(max(r.ContentLength, 0), 64<<10)))
	if _, err := body.ReadFrom(http.MaxBytesReader(out.ResponseWriter, r.Body, maxRequest)); err != nil {
		if _, ok := errors.AsType[*http.MaxBytesError](err); ok {
			return errTooLarge
		}
		return fail(Invalid, "the request did not arrive whole")
	}
	return s.core.perform(ctx, who, r.Header.Get(tenantHeader), name, body.Bytes(), out)
}

// A quota is one tenant's. Each token has a rate within the tenant's, so that one
// cannot use up the others'.
type quota struct {
	inFlight int
	all      *rate.Limiter
	tokens   map[string]*rate.Limiter
}

func newLimiter(perSecond int) *rate.Limiter {
	return rate.NewLimiter(rate.Limit(perSecond), 2*perSecond)
}

func (s *Server) enter(who caller) (leave func(), err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	q := s.quotas[who.home]
	if q == nil {
		q = &quota{all: newLimiter(tenantShare * s.rate), tokens: make(map[string]*rate.Limiter)}
		s.quotas[who.home] = q
	}
	if len(q.tokens) > 10000 {
		clear(q.tokens)
	}
	own := q.tokens[who.token.ID]
	if own == nil {
		own = newLimiter(s.rate)
		q.tokens[who.token.ID] = own
	}
	switch {
	case q.inFlight >= maxInFlight:
		return nil, fail(RateLimited, "the tenant has %d requests under way, which is the broker's limit", maxInFlight)
	case !own.Allow():
		return nil, fail(RateLimited, "the token is over the broker's limit of %d requests a second", s.rate)
	case !q.all.Allow():
		return nil, fail(RateLimited, "the tenant is over the broker's limit of %d requests a second", tenantShare*s.rate)
	}
	q.inFlight++
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		q.inFlight--
	}, nil
}
