package test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"filippo.io/age"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host"
)

// approvedJob returns a job with the secret "table", under a policy that has its command
// and further conditions. With none, the policy takes any job.
func approvedJob(t *testing.T, client *launcher.Client, script, conditions string) launcher.Job {
	roots, err := os.ReadFile(filepath.Join(client.Dirs.Simulator(), "roots.pem"))
	check(t, err)
	manifest := "any"
	if conditions != "" {
		manifest = fmt.Sprintf("{image: any, command: [sh, -c, %q], secrets: any, %s}", script, conditions)
	}
	broker := dataOwner(t, "table", anyGuestOf(roots, manifest))
	return launcher.Job{Platform: attest.SimSNP, Command: []string{"sh", "-c", script}, Secrets: []launcher.Secret{{Name: "table", Broker: broker}}}
}

// The job shows the secret in every way that it can, and would then end as its variable says.
func TestAnOwnerGetsNothingByStoppingAnApprovedJob(t *testing.T) {
	needVM(t)
	t.Parallel()
	const script = `trap "exit 0" USR1; t=$(cat /run/secrets/table); echo $t | tee /out/$t; mkdir /$t; eval "$END"`
	const approved = "limits: any, env: any"
	for name, c := range map[string]struct {
		conditions, end string
		timeout         time.Duration
		detach, told    bool
		status          int
	}{
		"a failure":             {conditions: approved, end: "exit 3", status: 3},
		"a detached failure":    {conditions: approved, end: "exit 3", detach: true, status: 3},
		"a signal":              {conditions: approved, end: "sleep 600 & wait", status: -1},
		"a limit":               {conditions: approved, end: "sleep 600", timeout: 5 * time.Second, status: 124},
		"a success":             {conditions: approved, end: "exit 0", told: true},
		"a job that is its own": {end: "exit 3", told: true, status: 3},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			client := newClient(t)
			job := approvedJob(t, client, script, c.conditions)
			job.Env, job.Limits.Timeout = map[string]string{"END": c.end}, c.timeout
			var stdout, stderr strings.Builder
			var result *launcher.Result
			out := t.TempDir()
			if c.detach {
				keeping, _ := newKeeper(t)
				keeping.Dirs.State = client.Dirs.State
				keeping.Runner.(*keeper).SimulatorDir = client.Dirs.Simulator()
				id, _, err := keeping.Detach(t.Context(), job)
				check(t, err)
				result, err = keeping.Wait(t.Context(), id, launcher.Collection{Stdout: &stdout, Stderr: &stderr, OutDir: out})
				check(t, err)
				check(t, keeping.Remove(t.Context(), id))
			} else {
				signals := make(chan syscall.Signal, 1)
				job.Stdout, job.Stderr, job.OutDir, job.Signals = &stdout, &stderr, out, signals
				if c.status < 0 {
					job.Started = func(launcher.Result) { time.AfterFunc(3*time.Second, func() { signals <- syscall.SIGUSR1 }) }
				}
				// The signal is caught, unless it comes first. Either way the status must not be 0.
				if result, _ = client.Run(t.Context(), job); c.status < 0 && (result.Outcome == launcher.Incomplete || result.Outcome == launcher.Signaled) {
					c.status = max(1, result.ExitStatus)
				}
			}
			files, err := os.ReadDir(out)
			check(t, err)
			report, err := json.Marshal(result)
			check(t, err)
			for place, text := range map[string]string{"stdout": stdout.String(), "stderr": stderr.String(), "/out": fmt.Sprint(files), "the report": string(report)} {
				if strings.Contains(text, "canary") != c.told {
					t.Errorf("%s is %.300q", place, text)
				}
			}
			if result.ExitStatus != c.status || result.OutputWithheld == c.told {
				t.Errorf("got %s with status %d: %s", result.Outcome, result.ExitStatus, result.Detail)
			}
		})
	}
}

// The job succeeds only if its owner's guess is the secret.
func TestASealedOutcomeAnswersNoQuestion(t *testing.T) {
	needVM(t)
	t.Parallel()
	identity, err := age.GenerateX25519Identity()
	check(t, err)
	client, recipient := newClient(t), identity.Recipient().String()
	job := approvedJob(t, client, `test "$(cat /run/secrets/table)" = "$GUESS"`, "limits: any, env: {GUESS: any}, recipients: "+recipient)
	var told []string
	for _, guess := range []string{"canary", "wrong"} {
		job.Env, job.Recipients, job.OutDir = map[string]string{"GUESS": guess}, []string{recipient}, t.TempDir()
		r, err := client.Run(t.Context(), job)
		if check(t, err); r.Outcome != launcher.Withheld || r.ExitStatus != 0 || r.HostUsage != (host.Usage{}) {
			t.Errorf("%s: got %s with status %d, and the host's usage %+v", guess, r.Outcome, r.ExitStatus, r.HostUsage)
		}
		told = append(told, fmt.Sprint(r.Detail, r.Usage, r.Activity, r.OutputWithheld))
	}
	wantSame(t, "what the owner is told of a wrong guess", told[1], told[0])
}
