package main

import (
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/cloister/cloister/cmd/cloister/internal/jobfile"
)

// secretFlags name files that hold a secret, a token or variables. A runner's config
// has a token, and an MCP server's log may have the arguments of other sessions' calls.
var secretFlags = []string{"secret", "env-file", "broker-token-file", "host", "host-token-file", "token-file", "tls-key", "log"}

// secretFiles lists those that flags or file name, whether or not this command reads
// them, so that every command gives a folder the same digest. file may be nil.
func secretFiles(flags *pflag.FlagSet, file *jobfile.File) []string {
	files := []string{os.Getenv(hostVariable)}
	for _, name := range secretFlags {
		values := file.All(name)
		if flag := flags.Lookup(name); flag != nil {
			if list, ok := flag.Value.(pflag.SliceValue); ok {
				values = append(values, list.GetSlice()...)
			} else {
				values = append(values, flag.Value.String())
			}
		}
		for _, value := range values {
			if name == "secret" {
				_, value, _ = strings.Cut(value, "=@")
			}
			files = append(files, value)
		}
	}
	return onlyFiles(files...)
}

// onlyFiles passes over a runner's URL, and the empty value of a flag.
func onlyFiles(names ...string) []string {
	return slices.DeleteFunc(names, func(name string) bool {
		info, err := os.Stat(name)
		return err != nil || info.IsDir()
	})
}
