package test

import (
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// slowProgram builds a cloister whose runner tells guests a time half an hour ago. The owner
// does so too, when it connects if $SLOW_JOB is set, and in requests if $SLOW_REQUEST is.
func slowProgram(t *testing.T) string {
	const slow = ".Add(-30 * time.Minute)"
	changes := map[string][2]string{}
	change := func(file, text, standIn string) {
		name, err := filepath.Abs(filepath.Join("..", "launcher", file))
		check(t, err)
		changes[name] = [2]string{text, standIn}
	}
	change("host/local.go", "UnixNano: time.Now()", "UnixNano: time.Now()"+slow)
	change("attest.go", "job.Time = time.Now()", `job.Time = ownersTime("SLOW_JOB", time.Now())`)
	change("sandbox_request.go", "request.Time = time.Now()", `request.Time = ownersTime("SLOW_REQUEST", time.Now())`)
	change("slow.go", "", `package launcher
		import ("os"; "time")
		func ownersTime(name string, now time.Time) time.Time {
			if os.Getenv(name) != "" { return now`+slow+` }
			return now
		}`)
	program := buildChanged(t, "cloister", changes)
	check(t, os.Link(filepath.Join(binDir, "cloister-guest"), filepath.Join(filepath.Dir(program), "cloister-guest")))
	return program
}

func TestASlowRunnerRevivesNoCertificate(t *testing.T) {
	needVM(t)
	t.Parallel()
	u, program, home := startUpstreams(t), slowProgram(t), ownHome(t, t.TempDir())
	cloister := func(env string, args ...string) *exec.Cmd {
		cmd := exec.Command(program, args...)
		cmd.Env = slices.Concat(os.Environ(), []string{"CLOISTER_HOME=" + home, "NO_PROXY=", "no_proxy="}, strings.Fields(env))
		return cmd
	}
	job := slices.Concat([]string{"--simulate", "--allow", "expired.test"}, u.flags(map[string]string{"expired.test:443": u.expired}))
	fetch := func(path, env string, wantSent bool, args ...string) {
		t.Helper()
		said, _ := cloister(env, slices.Concat(args, []string{"--", "python3", "-c", `import http.client, sys
c = http.client.HTTPSConnection("expired.test"); c.request("GET", sys.argv[1]); print(c.getresponse().read())`, path})...).CombinedOutput()
		if sent := strings.Contains(u.heard.String(), path); sent != wantSent || strings.Contains(string(said), "certificate has expired") == wantSent {
			t.Errorf("%s: sent is %v: %s", path, sent, said)
		}
	}
	const slowJob, slowRequest = "SLOW_JOB=1 ", "SLOW_REQUEST=1 "

	fetch("/the-owner-knows", "", false, append([]string{"run"}, job...)...)
	fetch("/a-broker-knows", slowJob, false, slices.Concat([]string{"run", "--secret", "T=@" + savedFile(t, []byte(canary)), "--credential", "T=expired.test"}, job)...)

	created, err := cloister(slowJob+slowRequest, append([]string{"sandbox", "create"}, job...)...).Output()
	check(t, err)
	id := strings.TrimSpace(string(created))
	t.Cleanup(func() { _ = cloister("", "sandbox", "rm", "--discard", id).Run() })
	// A connection that stayed open after this control would carry the next request.
	u.HandleFunc("/nobody-knows", func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Connection", "close") })
	fetch("/nobody-knows", slowJob+slowRequest, true, "sandbox", "exec", id)
	fetch("/a-later-request-knows", slowJob, false, "sandbox", "exec", id)
	fetch("/the-owner-takes-it-back", slowJob+slowRequest, false, "sandbox", "exec", id)
}
