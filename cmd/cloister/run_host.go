package main

import (
	"github.com/spf13/pflag"

	"github.com/cloister/cloister/launcher"
)

// hostFlags name a remote runner.
type hostFlags struct{}

func (f *hostFlags) add(*pflag.FlagSet) {}

// apply sets client's Runner, if the flags name one. lasting says that the VM
// must be able to outlive this process.
func (f *hostFlags) apply(client *launcher.Client, lasting bool) error { return nil }

// reconnect sets client's Runner to the one that apply called runnerName, unless
// the flags name another.
func (f *hostFlags) reconnect(client *launcher.Client, runnerName string) error { return nil }
