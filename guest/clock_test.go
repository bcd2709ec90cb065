//go:build linux && amd64

package guest

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestNobodyPutsTheClockBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const day = 24 * time.Hour
		var c clock
		start := time.Now().Round(0)
		for _, step := range []struct {
			name             string
			told, wait, want time.Duration
		}{
			{"a slow owner", -400 * day, 0, 0},
			{"the host's time passes", -400 * day, day, day},
			{"a broker is ahead of the host", 10 * day, 0, 10 * day},
			{"time is added to the broker's", 0, day, 11 * day},
			{"an owner repeats what has passed", 10*day + time.Hour, 0, 11 * day},
			{"the owner returns to a stalled guest", 50 * day, day, 51 * day},
		} {
			c.raise(start.Add(step.told))
			c.raise(time.Time{})
			time.Sleep(step.wait)
			if got := c.now().Sub(start); got != step.want {
				t.Errorf("%s: the clock is at %v, want %v", step.name, got, step.want)
			}
		}
	})
}
