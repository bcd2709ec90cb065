package remote

import (
	"errors"
	"net"
	"testing"
	"time"

	"github.com/cloister/cloister/launcher/host"
)

// vanish ends a connection as the death of its process would, with no word to the runner.
func vanish(c net.Conn) { c.(conn).Fail(net.ErrClosed) }

func TestAKilledClientOnThisMachineIsFreedAtOnce(t *testing.T) {
	t.Parallel()
	s := newSite(t, func(s *site) { s.options.Grace = time.Hour })
	near := s.client()
	vm, guest := launch(t, near, newSpec(t)), <-s.runner.vms
	id, err := near.Keep(t.Context(), vm, time.Hour)
	check(t, err)
	far, err := connectTo(t, newCable(t, s.address).address, near.token).Find(t.Context(), id)
	check(t, err)
	killed, impatient, proxied := dial(t, vm), dial(t, vm), dial(t, far)
	check(t, errors.Join(echo(killed, "x"), echo(impatient, "x"), echo(proxied, "x")))

	// A client that gives up a silent connection is still there.
	impatient.(conn).Detach()
	vanish(proxied)
	vanish(killed)
	eventually(t, "the guest has lost one connection", func() bool { return guest.guest.NumStreams() == 2 })
	check(t, echo(impatient, "again"))
	if n := guest.guest.NumStreams(); n != 2 {
		t.Errorf("the guest has %d connections, but one behind a proxy may only have been cut", n)
	}
}

func TestANewcomerDisplacesOnlyAClientThatIsAway(t *testing.T) {
	t.Parallel()
	s := newSite(t, func(s *site) { s.options.Grace = time.Hour })
	vm := launch(t, connectTo(t, newCable(t, s.address).address, s.client().token), newSpec(t))
	guest, attended := <-s.runner.vms, dial(t, vm)
	most := host.MaxClients(newSpec(t).Memory)
	for range most + 2*host.SpareConnections {
		killed := dial(t, vm)
		check(t, echo(killed, "x"))
		vanish(killed)
	}
	eventually(t, "the guest has room", func() bool { return guest.guest.NumStreams() <= most })
	check(t, echo(attended, "still here"))
}
