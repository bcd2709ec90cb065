//go:build linux && amd64

package guest

import (
	"time"

	"github.com/cloister/cloister/guest/wire"
)

// farewell is how long the last answers get to reach the owner before the VM ends.
const farewell = 3 * time.Second

// expire calls end when the time has come. end must return once the workload is gone,
// and report whether there is a reason to stay besides /out. With none, the VM ends.
func (s *session) expire(e wire.Expiry, end func() (wanted bool)) {
	if e.AfterMS <= 0 {
		return
	}
	time.AfterFunc(time.Duration(e.AfterMS)*time.Millisecond, func() {
		if !end() && !s.sealed() && isEmpty(outDir) {
			time.Sleep(farewell)
			_ = s.halt()
		}
	})
}
