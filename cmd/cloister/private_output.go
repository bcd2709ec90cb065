package main

import (
	"io"
	"os"
)

// makePrivate is called before a token or a report is written to w. A shell makes the file of
// "> FILE" readable by everyone. One that has content is a log, and is left as it is.
func makePrivate(w io.Writer) {
	f, ok := w.(*os.File)
	if !ok {
		return
	}
	if info, err := f.Stat(); err == nil && info.Mode().IsRegular() && info.Size() == 0 {
		_ = f.Chmod(info.Mode().Perm() &^ 0o077) // it may be another's, or on a file system without modes
	}
}
