package main

import (
	"os"
	"testing"
)

func TestServeKeepsTenantsFromTheHostsOwnServices(t *testing.T) {
	t.Setenv("CLOISTER_HOME", t.TempDir())
	t.Setenv("CLOISTER_VSOCK", "")
	local, err := new(serveRunnerFlags).shared()
	if err != nil {
		t.Fatal(err)
	}
	if vsock := os.Getenv("CLOISTER_VSOCK"); !local.Gateway.PublicOnly || vsock != "off" {
		t.Errorf("PublicOnly is %v, and vsock %q", local.Gateway.PublicOnly, vsock)
	}
	if got := serveCommand().Flag("listen").DefValue; got != "127.0.0.1:7444" {
		t.Errorf("it listens on %s", got)
	}
}
