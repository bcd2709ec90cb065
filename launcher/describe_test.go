package launcher

import (
	"bytes"
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/keys"
)

func TestLimitsHaveDefaults(t *testing.T) {
	for disk := int64(50_000 * mib); disk < 50_200*mib; disk += mib / 3 {
		if _, err := (Limits{Memory: memoryFor(disk), Disk: disk}).resolve(); err != nil {
			t.Errorf("the memory that is advised for a disk does not do: %v", err)
		}
	}
	for given, want := range map[Limits]manifest.Limits{
		{}:                                {CPUs: 1, Memory: 1024 * mib, Disk: 512 * mib, PIDs: 1024},
		{Memory: 256 * mib}:               {CPUs: 1, Memory: 256 * mib, Disk: 102 * mib, PIDs: 1024},
		{Memory: minMemory}:               {CPUs: 1, Memory: minMemory, Disk: 44 * mib, PIDs: 1024},
		{Disk: 2048 * mib}:                {CPUs: 1, Memory: 1024 * mib, Disk: 2048 * mib, PIDs: 1024},
		{Disk: 200 << 30}:                 {CPUs: 1, Memory: 2048 * mib, Disk: 200 << 30, PIDs: 1024},
		{CPUTime: time.Second, Output: 5}: {CPUs: 1, Memory: 1024 * mib, Disk: 512 * mib, PIDs: 1024, CPUTimeMS: 1000, Output: 5},
		{Timeout: time.Nanosecond}:        {CPUs: 1, Memory: 1024 * mib, Disk: 512 * mib, PIDs: 1024, TimeoutMS: 1},
	} {
		if got, err := given.resolve(); err != nil || got != want {
			t.Errorf("%+v gives %+v, %v; want %+v", given, got, err, want)
		}
	}
}

// None of these gets as far as the bundle, so none needs the network.
func TestMistakesAreFoundBeforeAnythingIsBuilt(t *testing.T) {
	t.Chdir(t.TempDir())
	check(t, errors.Join(os.WriteFile("big", make([]byte, 2*mib), 0o644), os.WriteFile("a", nil, 0o644)))
	for want, job := range map[string]Job{
		`input "gone.csv": no such file`:       {Inputs: []Input{{Path: "gone.csv"}}},
		"not a regular file or a folder":       {Inputs: []Input{{Path: os.DevNull}}},
		`"../a" is not a path below /sandbox`:  {Inputs: []Input{{Path: "a", Name: "../a"}}},
		"overlap at /sandbox/a:":               {Inputs: []Input{{Path: "a"}, {Path: "big", Name: "/sandbox/a"}}},
		"overlap at /sandbox/a/b":              {Inputs: []Input{{Path: "a"}, {Path: "big", Name: "a/b"}}},
		"overlap at /sandbox/x":                {Inputs: []Input{{Path: "a", Name: "x/y/z"}, {Path: "big", Name: "x"}}},
		"need 3M and the guest's disk has 1M":  {Inputs: []Input{{Path: "big"}}, Limits: Limits{Disk: mib}},
		"needs at least --memory 192M":         {Limits: Limits{Memory: 64 * mib}},
		"needs at least --memory 1024M":        {Limits: Limits{Memory: 512 * mib, Disk: 100 << 30}},
		"at most --disk 1024G":                 {Limits: Limits{Disk: 2 << 40}},
		`"var" is not an absolute path`:        {Writable: []string{"var"}},
		"writable cannot include /run/secrets": {Writable: []string{"/run/x/../secrets/a"}},
		"lower --memory":                       {Limits: Limits{Memory: 1 << 49}},
		"--pids must be from":                  {Limits: Limits{PIDs: -1}},
		"must not be negative":                 {Limits: Limits{Timeout: -1}},
		`results to "a": it is not a folder`:   {OutDir: "a"},
		`results to "a/b": not a directory`:    {OutDir: "a/b"},
		`secret "a/b" needs a name`:            {Secrets: []Secret{{Name: "a/b"}}},
		`secret "s" is given twice`:            {Secrets: []Secret{{Name: "s"}, {Name: "s"}}},
		"both a value and a broker":            {Secrets: []Secret{{Name: "s", Value: []byte("x"), Broker: new(keys.Client)}}},
		"secrets past 4M":                      {Secrets: []Secret{{Name: "s", Value: make([]byte, MaxSecretBytes+1)}}},
		`variable "A" has a NUL`:               {Env: map[string]string{"A": "\x00"}},
		"command must be UTF-8":                {Command: []string{"\xff"}},
		"text with no NUL":                     {Command: []string{"a\x00b"}},
		`unknown fault "bug"`:                  {Fault: "bug"},
	} {
		job.Platform = attest.SimSNP
		client := Client{Dirs: Dirs{Cache: "cache", State: "state"}, Agent: "no such agent"}
		result, err := client.Run(t.Context(), job)
		if err == nil || !strings.Contains(err.Error(), want) || result.Outcome != Failed || result.ExitStatus != 125 {
			t.Errorf("got %v (%s, %d), want %q", err, result.Outcome, result.ExitStatus, want)
		}
	}
	if names := list(t, "."); len(names) != 2 {
		t.Errorf("left behind: %q", names)
	}
}

func TestTheManifestHidesValues(t *testing.T) {
	t.Chdir(t.TempDir())
	check(t, os.WriteFile("jane-doe.csv", []byte("abc"), 0o644))
	p, err := (&Client{Dirs: Dirs{Cache: "cache", State: "state"}}).draft(Job{
		Command: []string{"find-patient", "900-12-3456"},
		Env:     map[string]string{"TOKEN": "hunter2"}, Inputs: []Input{{Path: "jane-doe.csv"}}, Secrets: []Secret{{Name: "salt", Value: []byte("pepper")}},
	})
	check(t, err)
	check(t, p.describeInputs(t.Context()))
	encoded, err := p.manifest.Encode()
	check(t, err)
	const digestOfABC = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
	for _, private := range []string{"find-patient", "900-12-3456", "hunter2", "jane-doe", "pepper", digestOfABC} {
		if bytes.Contains(encoded, []byte(private)) {
			t.Errorf("the manifest shows %q", private)
		}
	}
	if got, _ := p.disclosure.Open(p.manifest.Inputs[0].Content); got != "sha256:"+digestOfABC {
		t.Errorf("the input's digest opens as %q", got)
	}
	if _, ok := p.disclosure.Open(p.manifest.Secrets[0].Value); ok {
		t.Error("a secret is in the disclosure, and so would bypass the broker")
	}
}

func TestDefaultDirs(t *testing.T) {
	for _, c := range []struct {
		home, cache string
		want        Dirs
	}{
		{"", "", Dirs{"/u/.cache/cloister", "/u/.local/state/cloister"}},
		{"", "relative", Dirs{"/u/.cache/cloister", "/u/.local/state/cloister"}},
		{"", "/c", Dirs{"/c/cloister", "/u/.local/state/cloister"}},
		{"/h", "/c", Dirs{"/h/cache", "/h/state"}},
	} {
		t.Setenv("HOME", "/u")
		t.Setenv("XDG_STATE_HOME", "")
		t.Setenv("XDG_CACHE_HOME", c.cache)
		t.Setenv("CLOISTER_HOME", c.home)
		if got, err := DefaultDirs(); err != nil || got != c.want {
			t.Errorf("%+v: got %+v, %v", c, got, err)
		}
	}
}
