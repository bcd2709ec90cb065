//go:build linux && amd64

package guest

import (
	"crypto/tls"
	"net"

	"github.com/cloister/cloister/guest/wire"
)

// serve turns connections away until one proves to be the owner's, and returns
// when that run is over: a VM never serves a second time.
func (a *agent) serve(connections net.Listener) error {
	for {
		raw, err := connections.Accept()
		if err != nil {
			return err
		}
		secure := tls.Server(raw, a.tls)
		conn := wire.NewConn(secure)
		s, err := a.admit(secure, conn)
		if err != nil {
			_ = conn.Send(failure(err))
			_ = secure.Close()
			continue
		}
		if err = s.run(); err != nil {
			_ = conn.Send(failure(err))
		}
		// The host ends the VM once the owner has read everything. Ending it
		// before that would lose what is still on its way.
		_, _ = connections.Accept()
		return err
	}
}
