package oci

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
)

// longestPause is the longest Retry-After that is waited out.
const longestPause = time.Minute

// The library's pauses do not end with a context, so each is short.
var backoff = transport.Backoff{Duration: 250 * time.Millisecond, Factor: 2, Jitter: 0.1, Steps: 5}

// busyStatuses are those that go-containerregistry's own pulls try again.
var busyStatuses = []int{408, 429, 499, 500, 502, 503, 504, 522}

// retrying puts go-containerregistry's retries over next.
func retrying(next http.RoundTripper, backoff transport.Backoff) http.RoundTripper {
	p := &pausing{next: next}
	return transport.NewRetry(p, transport.WithRetryBackoff(backoff),
		transport.WithRetryStatusCodes(busyStatuses...),
		transport.WithRetryPredicate(func(err error) bool { return passing(err) && p.left() <= longestPause }))
}

// passing reports whether a registry that is there was busy, or dropped the connection.
// One that cannot be reached, or has been silent, is not waited for again.
func passing(err error) bool {
	_, busy := errors.AsType[*transport.Error](err)
	if _, dropped := errors.AsType[droppedError](err); busy || dropped {
		return true
	}
	// These are for a handshake.
	op, ok := errors.AsType[*net.OpError](err)
	return ok && (op.Op == "read" || op.Op == "write") || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
}

// pausing holds requests back after a Retry-After, which the library does not read.
type pausing struct {
	next  http.RoundTripper
	until atomic.Int64 // in Unix milliseconds
}

func (p *pausing) left() time.Duration { return time.Until(time.UnixMilli(p.until.Load())) }

func (p *pausing) RoundTrip(req *http.Request) (*http.Response, error) {
	if p.left() > longestPause {
		return nil, &transport.Error{StatusCode: http.StatusTooManyRequests}
	} else if err := sleep(req.Context(), p.left()); err != nil {
		return nil, err
	}
	resp, err := p.next.RoundTrip(req)
	if err == nil && (resp.StatusCode == http.StatusTooManyRequests || resp.StatusCode >= http.StatusInternalServerError) {
		header := resp.Header.Get("Retry-After")
		if seconds, err := strconv.ParseUint(header, 10, 32); err == nil {
			p.until.Store(time.Now().UnixMilli() + 1 + 1000*int64(seconds))
		} else if date, err := http.ParseTime(header); err == nil {
			p.until.Store(date.UnixMilli())
		}
	}
	return resp, err
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err()
}
