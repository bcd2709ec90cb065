package collateral

import (
	"os"
	"sync"
	"time"
)

// longestPause bounds a timer, so that a wild value does not shut a service out for good.
const longestPause = time.Hour

// A timer holds a time to come, for all processes that share its file.
type timer struct {
	file string // empty for this process alone

	mu  sync.Mutex
	end time.Time
}

func newTimer(cacheDir, key, suffix string) *timer {
	if cacheDir == "" {
		return new(timer)
	}
	return &timer{file: cachePath(cacheDir, key, suffix)}
}

func (t *timer) until() time.Time {
	t.mu.Lock()
	defer t.mu.Unlock()
	if text, err := os.ReadFile(t.file); err == nil {
		if end, err := time.Parse(time.RFC3339Nano, string(text)); err == nil && end.After(t.end) && time.Until(end) <= longestPause {
			return end
		}
	}
	return t.end
}

func (t *timer) running() bool { return time.Now().Before(t.until()) }

// extend lets t run for at least d.
func (t *timer) extend(d time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if end := time.Now().Add(d); end.After(t.end) {
		if t.end = end; t.file != "" {
			writeIfPossible(t.file, []byte(end.UTC().Format(time.RFC3339Nano)))
		}
	}
}

func (t *timer) stop() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.end = time.Time{}
	_ = os.Remove(t.file) // there seldom is one
}
