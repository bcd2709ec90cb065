package host

import (
	"context"
	"net"

	"github.com/cloister/cloister/attest/manifest"
)

// A Gateway makes the connections that guests ask for.
type Gateway struct{}

func (g Gateway) serve(context.Context, net.Conn, []manifest.Egress) {}
