package jobfile

import (
	"os"
	"strings"

	"github.com/spf13/pflag"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/cmd/cloister/internal/flagtext"
)

// A key is a flag as a job file has it. Most need nothing but the flag's own type.
type key struct {
	*pflag.Flag
	traits
}

// traits are what a flag's type and usage do not tell.
type traits struct {
	// refusal says why no file may have the key.
	refusal string
	// words are the only values.
	words []string
	// locate makes the paths in a value relative to the file.
	locate func(dir folder, text string) (string, error)
	// pairs says that NAME=VALUE items may be written as "NAME: VALUE" lines.
	pairs bool
	// name, if set, makes an item of a flag replace only the file's item of that name.
	name func(text string) string
	// adds says that a flag's items follow the file's, and replace none.
	adds bool
	// variables are those of the environment that take the key's place.
	variables []string
	// server is the key whose value this one is the token for.
	server string
}

const (
	noConsent    = "only a command line can agree to a run that hides nothing from its host: remove this, and give --simulate"
	noCheckpoint = "a checkpoint brings settings of its own, its platform among them: remove this, and give --from"
	noApproval   = "a wrapped server is reviewed and approved from the command line: remove this"
)

var allTraits = map[string]traits{
	"config":         {refusal: "one job file cannot name another"},
	"simulate":       {refusal: noConsent},
	"simulate-fault": {refusal: "a fault is injected from the command line: remove this, and give --simulate-fault"},
	"from":           {refusal: noCheckpoint},
	"older":          {refusal: noCheckpoint},
	"files-only":     {refusal: noCheckpoint},
	"review":         {refusal: noApproval},
	"approve":        {refusal: noApproval},
	"json":           {refusal: noApproval},

	"platform": {words: attest.Platforms().Confidential().Names()},
	"kernel":   {words: []string{"stock", "slim"}, variables: []string{"CLOISTER_KERNEL"}},
	"vmm":      {words: []string{"qemu", "firecracker"}},
	"accel":    {words: []string{"kvm", "tcg"}},

	"image":  {locate: folder.image},
	"out":    {locate: folder.file},
	"in":     {locate: folder.input, name: inputName},
	"secret": {locate: folder.secret, name: beforeEquals},

	"env":          {pairs: true, name: beforeEquals},
	"label":        {pairs: true, name: beforeEquals},
	"credential":   {pairs: true, name: beforeEquals},
	"extra-image":  {pairs: true, name: beforeEquals, locate: folder.namedImage},
	"allow-map":    {name: beforeEquals},
	"env-file":     {adds: true},
	"deny-package": {adds: true},

	"host":              {locate: folder.server, variables: []string{"CLOISTER_HOST"}},
	"host-token-file":   {server: "host", variables: []string{"CLOISTER_HOST_TOKEN"}},
	"broker":            {variables: []string{"CLOISTER_BROKER"}},
	"broker-token-file": {server: "broker", variables: []string{"CLOISTER_BROKER_TOKEN"}},
	"token-file":        {variables: []string{"CLOISTER_MCP_TOKEN"}},
	"upstream-proxy":    {variables: []string{"HTTPS_PROXY", "https_proxy"}},
}

// keysOf returns one for each flag, in order of name.
func keysOf(flags *pflag.FlagSet) (keys []key) {
	flags.VisitAll(func(flag *pflag.Flag) {
		k := key{flag, allTraits[flag.Name]}
		if placeholder, _ := pflag.UnquoteUsage(flag); placeholder == "FILE" {
			k.locate = folder.file
		}
		keys = append(keys, k)
	})
	return keys
}

func (k key) isList() bool {
	_, ok := k.Value.(pflag.SliceValue)
	return ok
}

func beforeEquals(text string) string {
	name, _, _ := strings.Cut(text, "=")
	return name
}

// inputName is the name in /sandbox. That of an input at fault is the text itself.
func inputName(text string) string {
	in, err := flagtext.Input(text)
	if err != nil {
		return text
	}
	name, err := in.SandboxName()
	if err != nil {
		return text
	}
	// A file that is being replaced need not be here, and then cannot show that it is sealed.
	if _, err := os.Stat(in.Path); err != nil && in.Name == "" {
		return strings.TrimSuffix(name, ".age")
	}
	return name
}
