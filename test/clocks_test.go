//go:build soak

package test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"
)

// useSkewedProgram gives the test a cloister whose clock is ahead by $SKEW. A static Go
// program reads the time from the kernel's own page, so only its build can mislead it.
func useSkewedProgram(t *testing.T) {
	source := filepath.Join(goList(t, "-f", "{{.Dir}}", "time")[0][0], "time.go")
	program := buildChanged(t, "cloister", map[string][2]string{
		source: {"sec, nsec, mono := runtimeNow()", "sec, nsec, mono := runtimeNow()\nsec += skew"},
		filepath.Join(filepath.Dir(source), "skew.go"): {"", `package time
import "syscall"
var skew = func() int64 { text, _ := syscall.Getenv("SKEW"); d, _ := ParseDuration(text); return int64(d / Second) }()`},
	})
	honest := binDir
	binDir = filepath.Dir(program)
	t.Cleanup(func() { binDir = honest })
	check(t, os.Link(filepath.Join(honest, "cloister-guest"), filepath.Join(binDir, "cloister-guest")))
}

const twoDays, tenYears = "48h", "87660h"

// Each party was set up at the right time, and then has its clock changed.
func TestSoakWrongClocks(t *testing.T) {
	needVM(t)
	useSkewedProgram(t)
	g := newKillingGround(t)
	skew := func(runner, broker string) {
		for _, server := range []*exec.Cmd{g.runner.cmd, g.broker} {
			_, _ = server.Process.Kill(), server.Wait()
		}
		g.runner.env, g.brokerEnv = []string{"SKEW=" + runner}, []string{"SKEW=" + broker}
		g.runner.serve(t, runnerFlags...)
		g.serveBroker(t)
	}
	as := func(skew string, args ...string) (int, string) {
		cmd := runCommand(t)
		cmd.Args = append(cmd.Args[:1], args...)
		cmd.Env = append(cmd.Env, "SKEW="+skew, "CLOISTER_BROKER_TOKEN="+g.token)
		said, _ := cmd.CombinedOutput()
		return cmd.ProcessState.ExitCode(), string(said)
	}
	remote := []string{"--simulate", "--host", g.runner.address, "--host-token-file", g.runner.config}
	receipt := filepath.Join(t.TempDir(), "receipt.json")

	run := slices.Concat([]string{"run", "--broker", g.brokerAt, "--secret", "salt", "--receipt", receipt}, remote, []string{"date", "+year %Y"})
	year := func(ahead int) int { return time.Now().Add(time.Duration(ahead) * 8766 * time.Hour).Year() }
	for _, c := range []struct {
		owner, runner, broker string
		status                int
		says                  string
	}{
		{owner: twoDays}, {owner: "-" + twoDays}, {owner: tenYears},
		{owner: "-" + tenYears, status: 123, says: fmt.Sprintf(`valid at %d-.*\n.*is not valid until %d-`, year(-10), year(-1))},
		{runner: twoDays}, {runner: "-" + twoDays},
		{runner: tenYears, says: fmt.Sprint("year ", year(10))}, {runner: "-" + tenYears, says: fmt.Sprint("year ", year(-10))},
		{broker: twoDays}, {broker: tenYears}, {broker: "-" + twoDays},
		{broker: "-" + tenYears, status: 123, says: "failed check: cert_validity"},
		{says: fmt.Sprint("year ", year(0))},
	} {
		skew(c.runner, c.broker)
		if status, said := as(c.owner, run...); status != c.status || !regexp.MustCompile(c.says).MatchString(said) {
			t.Errorf("%+v: status %d: %s", c, status, said)
		}
	}

	roots, err := g.runner.command("serve", "roots").Output()
	check(t, err)
	policy := savedFile(t, []byte(anyGuestOf(roots, "any")))
	must := func(skew string, args ...string) string {
		status, said := as(skew, args...)
		if status != 0 {
			t.Fatalf("%q, %s ahead: status %d: %s", args, skew, status, said)
		}
		return said
	}
	create := func(skew string) string {
		words := strings.Fields(must(skew, append([]string{"sandbox", "create"}, remote...)...))
		return words[len(words)-1]
	}
	sandbox := func(skew, verb, id string, command ...string) {
		must(skew, append([]string{"sandbox", verb, "--host-token-file", g.runner.config, id}, command...)...)
	}
	id := create("")
	for _, skew := range []string{"-" + twoDays, twoDays, tenYears, ""} {
		must(skew, "verify", receipt, "--policy", policy, "--simulate")
		must(skew, "sandbox", "ls")
		sandbox(skew, "rm", create(skew))
		sandbox(skew, "exec", id, "--", "true")
	}

	// Only once the runner has lost it too is the owner's key given up.
	skew("", "")
	ticket := filepath.Join(sharedHome(t), "state", "kept", id+".json")
	for _, c := range []struct {
		skew string
		kept bool
	}{{"", true}, {twoDays, false}} {
		sandbox(c.skew, "rm", create(c.skew))
		if _, err := os.Stat(ticket); (err == nil) != c.kept {
			t.Errorf("%q ahead, the ticket: %v", c.skew, err)
		}
	}
}
