//go:build linux && amd64

// Command cloister-guest is PID 1 of a Cloister guest. "cloister setup" packs it
// into the initrd; it is of no use on a host.
package main

import "github.com/cloister/cloister/guest"

func main() { guest.Main() }
