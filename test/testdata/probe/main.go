// Command probe is the only program of the test images. It prints how it was
// started, and the owner and content of each file that it is given.
package main

import (
	"fmt"
	"os"
	"syscall"
)

func main() {
	dir, _ := os.Getwd()
	fmt.Println(os.Args, dir, os.Getuid(), os.Getenv("GREETING"))
	for _, name := range os.Args[1:] {
		data, err := os.ReadFile(name)
		if err != nil {
			fmt.Println(err)
			continue
		}
		var stat syscall.Stat_t
		_ = syscall.Stat(name, &stat)
		fmt.Printf("%s: owner %d, %d links, %.20s\n", name, stat.Uid, stat.Nlink, data)
	}
}
