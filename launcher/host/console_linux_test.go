package host_test

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/policies"
)

// A consoleRunner boots its own command line, with a serial port.
type consoleRunner struct {
	*host.Local
	cmdline string
}

func (r consoleRunner) Launch(ctx context.Context, spec host.Spec) (host.VM, error) {
	spec.Cmdline, spec.Console = r.cmdline, io.Discard
	return r.Local.Launch(ctx, spec)
}

// Its measurement is not the bundle's, and the agent refuses even an owner who trusts it.
func TestAGuestWithAConsoleAcceptsNoManifest(t *testing.T) {
	if testing.Short() {
		t.Skip("boots VMs")
	}
	client, spec := realGuest(t)
	bundle, err := client.Bundle(t.Context(), attest.SimSNP)
	check(t, err)
	boot := bundle.Boot(string(attest.SimSNP), 1)
	boot.Cmdline = strings.Replace(spec.Cmdline, "console=null", "console=ttyS0", 1)
	measurement, err := bundle.Predict(string(attest.SimSNP), boot)
	check(t, err)
	trusting, err := policies.Pin(attest.SimSNP, measurement, nil)
	check(t, err)
	client.Runner = consoleRunner{&host.Local{Accel: "tcg", CacheDir: t.TempDir(), SimulatorDir: client.Dirs.Simulator()}, boot.Cmdline}
	for want, policy := range map[string]*policies.Policy{"measurement": nil, "has a console, so it accepts no manifest": trusting} {
		_, err := client.Run(t.Context(), launcher.Job{Platform: attest.SimSNP, Policy: policy, Command: []string{"true"}, Limits: launcher.Limits{Memory: spec.Memory}})
		if wantMatch(t, err, want); !errors.As(err, new(*launcher.RefusedError)) {
			t.Errorf("%v is no refusal", err)
		}
	}
}
