package main

import (
	"github.com/spf13/pflag"

	"github.com/cloister/cloister/attest/activity"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host"
)

// networkFlags say where a job may connect.
type networkFlags struct{}

func (f *networkFlags) add(*pflag.FlagSet) {}

func (f *networkFlags) apply(*launcher.Job) error { return nil }

// gatewayFlags say how a runner reaches what its jobs may connect to.
type gatewayFlags struct{}

func (f *gatewayFlags) add(*pflag.FlagSet) {}

func (f *gatewayFlags) gateway() (host.Gateway, error) { return host.Gateway{}, nil }

// sayActivity tells a person what was denied.
func sayActivity(activity.Log) {}
