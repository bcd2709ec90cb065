package remote

import (
	"time"

	"github.com/cloister/cloister/attest"
)

// keyPriority is how long no pool grows after a spare has had to give up its key. The job
// that needs the key asks again sooner.
const keyPriority = 5 * time.Second

// keyCount is how many of the processor's keys a guest takes. A machine has only one kind.
func keyCount(platform attest.Platform) int64 {
	if platform.Confidential() {
		return 1
	}
	return 0
}

// freeKeys needs the lock. The kernel knows of other programs' guests, and not yet of
// those that have just been admitted.
func (s *Server) freeKeys(platform attest.Platform) int64 {
	total, free := s.machine.keys(platform)
	total -= s.reclaiming.keys
	for _, a := range s.accounts {
		for _, v := range a.vms {
			if v.booting() || v.failure == nil {
				total -= v.size.keys
			}
		}
	}
	return min(total, free)
}

// claimKey needs the lock, and returns nil if a new guest can have the key that it needs.
// Unlike memory, a key cannot be used by two for a moment, so a job waits for a spare's.
func (s *Server) claimKey(platform attest.Platform) error {
	if keyCount(platform) == 0 || s.freeKeys(platform) > 0 {
		return nil
	}
	later := refuse(codeLater, "the runner is freeing one of its %s", keysOf(platform))
	var largest *pool
	for _, a := range s.accounts {
		for _, v := range a.vms {
			if v.size.keys > 0 && v.ctx.Err() != nil {
				s.keyWanted = time.Now()
				return later
			}
		}
		for _, p := range a.pools {
			if keyCount(p.request.Platform) > 0 && len(p.spares) > 0 && (largest == nil || len(p.spares) > len(largest.spares)) {
				largest = p
			}
		}
	}
	if largest == nil {
		return lacks(keysOf(platform), "1")
	}
	largest.shrink(len(largest.spares)-1, errEvicted)
	s.keyWanted = time.Now()
	return later
}

// hasSpareKey needs the lock, and reports whether a pool may take the key that its guest needs.
func (s *Server) hasSpareKey(platform attest.Platform) bool {
	return keyCount(platform) == 0 || time.Since(s.keyWanted) > keyPriority && s.freeKeys(platform) > 0
}

func keysOf(platform attest.Platform) string { return "keys for " + string(platform) + " guests" }
