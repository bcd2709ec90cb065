package main

import (
	"slices"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/cloister/cloister/launcher"
)

func TestServeKeepsTenantsFromTheHostsOwnServices(t *testing.T) {
	t.Setenv("CLOISTER_HOME", t.TempDir())
	local, err := new(serveRunnerFlags).shared()
	if err != nil {
		t.Fatal(err)
	}
	if !local.Gateway.PublicOnly {
		t.Error("tenants can reach private addresses")
	}
	if got := serveCommand().Flag("listen").DefValue; got != "127.0.0.1:7444" {
		t.Errorf("it listens on %s", got)
	}
}

func TestAProxysPasswordIsNotAmongAPrivateRunnersArguments(t *testing.T) {
	t.Setenv("HTTPS_PROXY", "http://other.example")
	for proxy, want := range map[string]string{"http://me:canary@proxy.example": "HTTPS_PROXY=http://me:canary@proxy.example", "none": "--upstream-proxy=none"} {
		flags := new(pflag.FlagSet)
		new(runnerFlags).add(flags)
		if err := flags.Parse([]string{"--upstream-proxy", proxy}); err != nil {
			t.Fatal(err)
		}
		args, env := privateSettings(launcher.Dirs{}, changedRunnerFlags(flags))
		if strings.Contains(strings.Join(args, " "), "canary") || !slices.Contains(args, want) && env[len(env)-1] != want {
			t.Errorf("%s: the arguments are %q, and the environment %q", proxy, args, env)
		}
	}
}
