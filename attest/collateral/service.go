package collateral

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/cloister/cloister/attest"
)

const (
	maxBody        = 1 << 20
	maxAttempts    = 4
	requestTimeout = 20 * time.Second
	// maxWait is the longest that a request waits, in all, for its turn.
	maxWait = 25 * time.Second
	// kdsInterval is how often AMD's service gives one address a VCEK.
	kdsInterval = 10 * time.Second
	// silenceLife is how long a service counts as silent, unless it answers.
	silenceLife = time.Minute
)

var (
	errNotFound    = errors.New("not found")
	errSilent      = errors.New("it gave no answer in time")
	errRateLimited = errors.New("rate limited")
)

// A service is one vendor's server, or a mirror.
type service struct {
	name, base string
	client     *http.Client
	// interval parts paced requests. backoff is the first pause after a refusal
	// that names none.
	interval, backoff time.Duration
	// pause holds back every request, after a Retry-After. silence runs after one was waited for in vain.
	pause, silence *timer

	mu       sync.Mutex
	nextTurn time.Time
}

// newService returns nil for an empty base.
func newService(name, base, cacheDir string) (*service, error) {
	if base == "" {
		return nil, nil
	}
	u, err := url.Parse(base)
	if err != nil || u.Scheme != "https" && u.Scheme != "http" || u.Host == "" || strings.ContainsAny(base, "?#") {
		return nil, fmt.Errorf("the address for %s is not of the form https://HOST[/PATH]", name)
	}
	s := &service{name: name, base: apiRoots.ReplaceAllString(base, ""), backoff: 500 * time.Millisecond}
	s.client = &http.Client{Timeout: requestTimeout, CheckRedirect: sameOrigin}
	switch s.base {
	case AMDKDS:
		s.interval, s.backoff = kdsInterval, kdsInterval
	case IntelPCS:
	default:
		s.name = "the mirror at " + u.Host
	}
	s.pause, s.silence = newTimer(cacheDir, s.base, ".pause"), newTimer(cacheDir, s.base, ".silence")
	return s, nil
}

// sameOrigin keeps a mirror from sending us to a host that nobody named.
func sameOrigin(r *http.Request, via []*http.Request) error {
	if first := via[0].URL; r.URL.Scheme != first.Scheme || r.URL.Host != first.Host {
		return errors.New("it redirects to another host")
	}
	if len(via) > 3 {
		return errors.New("it redirects too often")
	}
	return nil
}

// get returns the body and any issuer chain. It tries again while the service
// is busy, for up to maxWait.
func (s *service) get(ctx context.Context, r route) ([][]byte, error) {
	deadline := time.Now().Add(maxWait)
	for attempt := 1; ; attempt++ {
		if err := s.awaitTurn(r.paced, deadline); err != nil {
			return nil, err
		}
		status, header, body, err := s.do(ctx, r.url)
		if os.IsTimeout(err) {
			return nil, errSilent
		} else if err != nil {
			return nil, err
		}
		if status < http.StatusInternalServerError && status != http.StatusTooManyRequests {
			s.silence.stop()
		}
		refusal := fmt.Errorf("status %d %s", status, http.StatusText(status))
		switch status {
		case http.StatusOK:
			files := [][]byte{body}
			for _, name := range r.chainHeaders {
				if chain := header.Get(name); chain != "" {
					files = append(files, []byte(chain))
				}
			}
			return files, nil
		case http.StatusNotFound, http.StatusBadRequest, http.StatusGone:
			return nil, fmt.Errorf("%w (%w)", errNotFound, refusal)
		case http.StatusTooManyRequests:
			refusal = fmt.Errorf("%w (%w)", errRateLimited, refusal)
		case http.StatusInternalServerError, http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		default:
			return nil, refusal
		}
		s.pause.extend(retryAfter(header.Get("Retry-After"), s.backoff<<(attempt-1)))
		if attempt == maxAttempts {
			return nil, refusal
		}
	}
}

func (s *service) do(ctx context.Context, address string) (status int, header http.Header, body []byte, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return 0, nil, nil, err
	}
	response, err := s.client.Do(request)
	if failure, ok := errors.AsType[*url.Error](err); ok {
		return 0, nil, nil, failure.Err // without the URL, which is long and may hold a user name
	} else if err != nil {
		return 0, nil, nil, err
	}
	body, err = io.ReadAll(io.LimitReader(response.Body, maxBody+1))
	if err = errors.Join(err, response.Body.Close()); err == nil && len(body) > maxBody {
		err = fmt.Errorf("its answer is larger than %d MiB", maxBody>>20)
	}
	return response.StatusCode, response.Header, body, err
}

// decoded removes the two encodings that Intel's services add: URL escapes in the headers
// that hold certificates, and the hex in which a PCCS serves revocation lists.
func decoded(files [][]byte) (plain [][]byte) {
	for _, file := range files {
		text := strings.TrimSpace(string(file))
		if der, err := hex.DecodeString(text); err == nil {
			file = der
		} else if strings.HasPrefix(text, "-----BEGIN") {
			// Not QueryUnescape: base64 has a "+" of its own.
			if text, err = url.PathUnescape(strings.NewReplacer("-BEGIN+", "-BEGIN ", "-END+", "-END ").Replace(text)); err == nil {
				file = []byte(text)
			}
		}
		plain = append(plain, file)
	}
	return plain
}

// retryAfter reads seconds or a date.
func retryAfter(header string, otherwise time.Duration) time.Duration {
	if seconds, err := strconv.ParseUint(header, 10, 64); err == nil {
		return time.Duration(min(seconds, uint64(longestPause.Seconds()))) * time.Second
	}
	if date, err := http.ParseTime(header); err == nil {
		return min(time.Until(date), longestPause)
	}
	return otherwise
}

// outage names the service in err, and says when r could next be sent.
func (s *service) outage(r route, err error) *attest.Outage {
	s.mu.Lock()
	defer s.mu.Unlock()
	return &attest.Outage{Err: fmt.Errorf("%s: %w", s.name, err), RetryAfter: max(time.Until(s.turn(r.paced)), 0)}
}

// awaitTurn sleeps until a request may go, or fails at once if that is after
// deadline. It looks again on waking, since a pause may have grown.
func (s *service) awaitTurn(paced bool, deadline time.Time) error {
	for {
		turn, now := s.takeTurn(paced)
		if now {
			return nil
		}
		if turn.After(deadline) {
			return fmt.Errorf("%w: try again in %s", errRateLimited, time.Until(turn).Round(time.Second))
		}
		time.Sleep(time.Until(turn))
	}
}

func (s *service) takeTurn(paced bool) (turn time.Time, now bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if turn = s.turn(paced); time.Now().Before(turn) {
		return turn, false
	}
	if paced {
		s.nextTurn = time.Now().Add(s.interval)
	}
	return turn, true
}

// turn needs s.mu held.
func (s *service) turn(paced bool) time.Time {
	turn := s.pause.until()
	if paced && s.nextTurn.After(turn) {
		return s.nextTurn
	}
	return turn
}
