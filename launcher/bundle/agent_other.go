//go:build !linux

package bundle

import (
	"io/fs"
	"time"
)

// fileIdentity calls every file new, so the agent is hashed each time.
func fileIdentity(fs.FileInfo) (uint64, time.Time) { return 0, time.Now() }
