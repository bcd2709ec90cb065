package vmm

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/launcher/host/internal/jail"
)

// Nothing reaps this process, as nothing can while the kernel takes back its memory. A
// folder that has a file stands for its cgroup: neither can be removed until it is empty.
func TestKillDoesNotWaitForMemoryAndLeavesNoCgroup(t *testing.T) {
	cgroup := t.TempDir()
	member := filepath.Join(cgroup, "member")
	p := &Process{cmd: exec.Command("sleep", "600"), cgroup: jail.Cgroup(cgroup), done: make(chan struct{})}
	if err := os.WriteFile(member, nil, 0o600); err != nil {
		t.Fatal(err)
	} else if err := p.cmd.Start(); err != nil {
		t.Fatal(err)
	}
	p.Kill()
	if err := p.cmd.Wait(); fmt.Sprint(err) != "signal: killed" {
		t.Errorf("the process ended with %v", err)
	}
	if err := os.Remove(member); err != nil {
		t.Fatal(err)
	}
	for began := time.Now(); time.Since(began) < time.Minute; time.Sleep(10 * time.Millisecond) {
		if _, err := os.Stat(cgroup); err != nil {
			return
		}
	}
	t.Error("the cgroup is left")
}

func TestACgroupTellsOfALackOfMemory(t *testing.T) {
	dir := t.TempDir()
	for kills, want := range map[string]bool{"0": false, "1": true, "10": true} {
		if err := os.WriteFile(dir+"/memory.events", []byte("max 9\noom 1\noom_kill "+kills+"\n"), 0o600); err != nil {
			t.Fatal(err)
		} else if got := jail.Cgroup(dir).OutOfMemory(); got != want {
			t.Errorf("after %s kills: got %v", kills, got)
		}
	}
}

func TestOutputHasNoRegisters(t *testing.T) {
	const dump = `KVM internal error. Suberror: 1
extra data[0]: 0x000000005ec2e75e
emulation failure
RAX=000000005ec2e75e RBX=0000000000000000 RCX=0000000000000000 RDX=0000000000000000
R8 =000000005ec2e75e R9 =0000000000000000
ES =0000 000000005ec2e75e 00000000 00000000
GDT=     000000005ec2e75e 0000007f
Opmask00=000000005ec2e75e
XMM00=000000005ec2e75e 0000000000000000
Code=5e c2 e7 5e <0f> 0b
`
	const want = "KVM internal error. Suberror: 1\nemulation failure\nat gpa=0xfee00000"
	for _, before := range []string{"", strings.Repeat("RAX=000000005ec2e75e RBX=000000005ec2e75e\n", 1000)} {
		var output tail
		_, _ = fmt.Fprint(&output, before, dump, "at gpa=0xfee00000\r")
		if got := output.String(); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
