package cache

import (
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/windows"
)

// Windows removes no file that is open, so to have it open is to hold it.

func lockShared(*os.File) {}

func lockExclusive(path string) (f *os.File, held bool) {
	name, err := windows.UTF16PtrFromString(path)
	if err != nil {
		return nil, false
	}
	h, err := windows.CreateFile(name, windows.GENERIC_READ, 0, nil, windows.OPEN_EXISTING, 0, 0)
	if err == nil {
		_ = windows.CloseHandle(h)
	}
	return nil, errors.Is(err, windows.ERROR_SHARING_VIOLATION)
}

func allocated(info fs.FileInfo) int64 { return info.Size() }
