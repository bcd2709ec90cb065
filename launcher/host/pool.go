package host

import "time"

// A Pool asks a runner to keep VMs of one Spec booted ahead, and to hand over one of
// those if it has any. Each is used once. A runner may keep fewer, or none.
type Pool struct {
	// Size is at most MaxPool. Zero means no pool.
	Size int
	// Idle is how long the pool lasts after its latest use.
	Idle time.Duration
}

// MaxPool bounds a Pool's Size.
const MaxPool = 64

// Warm reports whether vm was started ahead, for a Pool. A VM says so with a method
// of the same name.
func Warm(vm VM) bool {
	w, ok := vm.(interface{ Warm() bool })
	return ok && w.Warm()
}
