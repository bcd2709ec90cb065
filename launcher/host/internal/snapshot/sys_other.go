//go:build !linux

package snapshot

import (
	"io/fs"
	"os"
)

// Only Linux launches VMs. Since no folder is ours, no Store opens.

func identity(fs.FileInfo) string            { return "" }
func ours(fs.FileInfo) bool                  { return false }
func allocated(info fs.FileInfo) int64       { return info.Size() }
func nextData(_ *os.File, at, _ int64) int64 { return at }
func heldElsewhere(*os.File, Key) bool       { return false }
