// Command bare is the least init that can be saved and restored. It says that it is
// ready, says so again when told to start, and then does nothing.
package main

import (
	"syscall"
	"time"
)

func main() {
	_ = syscall.Mount("devtmpfs", "/dev", "devtmpfs", 0, "")
	for ; ; time.Sleep(10 * time.Millisecond) {
		for _, port := range []string{"/dev/vport0p1", "/dev/vport1p1"} {
			link, err := syscall.Open(port, syscall.O_RDWR, 0)
			for err == nil {
				if _, err = syscall.Write(link, []byte("\x02\x00\x00\x00\x0d"+`{"version":1}`)); err == nil {
					_, err = syscall.Read(link, make([]byte, 64))
				}
			}
		}
	}
}
