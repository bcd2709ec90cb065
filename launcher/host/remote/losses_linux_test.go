package remote

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher/host"
)

// crash keeps a VM, and has its VMM fail.
func crash(t *testing.T, c *Client, runner *echoRunner) (id string) {
	vm, guest := launch(t, c, newSpec(t)), <-runner.vms
	id, err := c.Keep(t.Context(), vm, time.Hour)
	check(t, err)
	vm.Destroy()
	check(t, guest.guest.Close())
	return id
}

func tellsOfCrash(t *testing.T, c *Client, id string) bool {
	_, err := c.Find(t.Context(), id)
	return errors.Is(err, host.ErrNotFound) && errors.Is(err, host.ErrLost) && strings.Contains(err.Error(), "the VMM crashed")
}

func TestOnlyItsTenantHearsWhyAVMWasLost(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	c := s.client()
	id := crash(t, c, s.runner)
	eventually(t, "the cause is told", func() bool { return tellsOfCrash(t, c, id) })
	if tellsOfCrash(t, s.tenant("other"), id) {
		t.Error("another tenant is told too")
	}
}

func TestAPrivateRunnerThatHasExitedStillTellsOfALoss(t *testing.T) {
	t.Parallel()
	p := Private{Home: Home{Dir: t.TempDir()}, Name: newID()}
	c, err := p.Connect(t.Context(), nil)
	check(t, err)
	runner, stopped := &echoRunner{vms: make(chan *echoVM, 1)}, make(chan error, 1)
	go func() {
		stopped <- p.Serve(t.Context(), Options{Runner: runner, Platforms: []attest.Platform{attest.SimSNP}})
	}()
	eventually(t, "it listens", func() bool { _, err := os.Stat(p.path(".sock")); return err == nil })
	id := crash(t, c, runner)
	if check(t, <-stopped); !tellsOfCrash(t, c, id) {
		t.Error("the cause went with the runner")
	}
}

func TestALossIsToldThatNoPrivateRunnerSaw(t *testing.T) {
	t.Parallel()
	p := Private{Home: Home{Dir: t.TempDir()}, Name: newID()}
	c, err := p.Connect(t.Context(), nil)
	check(t, errors.Join(err, p.holders().prepare()))
	for want, end := range map[string]*heldEnd{
		"the VMM crashed":         {Reason: errHalted.word, Failure: "the VMM crashed"},
		errHolderStopped.sentence: {Reason: errStopped.word},
		errHolderLost.sentence:    nil,
		errAbsent.Error():         {Reason: errExpired.word},
	} {
		r := keptRecord{Version: holderVersion, TenantID: newID(), VM: newID(), End: end}
		check(t, writeJSON(p.holders().path(newID()).record(), r))
		if _, err := c.Find(t.Context(), r.VM); !errors.Is(err, host.ErrNotFound) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestOnlyTheLatestLossesAreRemembered(t *testing.T) {
	l := losses(t.TempDir())
	for i := range maxLosses {
		check(t, os.WriteFile(filepath.Join(string(l), fmt.Sprint(i)), []byte("old"), 0o600))
	}
	check(t, os.Chtimes(filepath.Join(string(l), "7"), time.Time{}, time.Now().Add(-time.Hour)))
	check(t, l.write("new", "why"))
	for name, want := range map[string]string{"7": "no such VM", "8": "old", "new": "why"} {
		if err := l.explain(name, errNoVM); !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", name, err, want)
		}
	}
}
