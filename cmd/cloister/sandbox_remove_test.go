package main

import (
	"testing"
	"time"

	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host"
)

func TestATTLDoesNotHideALoss(t *testing.T) {
	expired, live := launcher.Kept{Expires: time.Now().Add(-time.Minute)}, launcher.Kept{Expires: time.Now().Add(time.Hour)}
	if !endedEmpty(expired, host.ErrNotFound) {
		t.Error("a VM that ended at its ttl counts as lost")
	}
	if endedEmpty(expired, host.ErrLost) || endedEmpty(live, host.ErrNotFound) {
		t.Error("a lost VM counts as one that had no output")
	}
}
