//go:build soak

package test

import "testing"

func TestSoakRestart(t *testing.T) { restartUnder(t, 20) }
