package test

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"
)

// TestBrokerScript runs the scripts of a broker that need no VM.
func TestBrokerScript(t *testing.T) {
	t.Parallel()
	testscript.Run(t, brokerParams(t, "testdata/broker/script"))
}

// TestBrokerVM has a data owner and an analyst, as processes with separate homes.
func TestBrokerVM(t *testing.T) {
	needVM(t)
	t.Parallel()
	testscript.Run(t, brokerParams(t, "testdata/broker/vm"))
}

// brokerParams starts a script in a home of its own. $ANALYST is one that can boot guests.
func brokerParams(t *testing.T, dir string) testscript.Params {
	params := scriptParams(t, dir)
	setup := params.Setup
	params.Setup = func(env *testscript.Env) error {
		err := setup(env)
		env.Setenv("ANALYST", env.Getenv("CLOISTER_HOME"))
		env.Setenv("CLOISTER_HOME", filepath.Join(env.WorkDir, "owner"))
		env.Values[brokerProcess{}] = new(brokerProcess)
		return err
	}
	params.Cmds["broker"] = func(ts *testscript.TestScript, neg bool, args []string) {
		switch p := ts.Value(brokerProcess{}).(*brokerProcess); {
		case !neg && len(args) > 0 && args[0] == "serve":
			p.serve(ts, args[1:])
		case !neg && len(args) == 1 && args[0] == "stop":
			ts.Check(p.cmd.Process.Signal(syscall.SIGTERM))
			ts.Check(p.cmd.Wait())
		case !neg && len(args) == 1 && args[0] == "kill":
			p.kill()
		default:
			ts.Fatalf("usage: broker serve [flags] | stop | kill")
		}
	}
	// setenv NAME gives a variable the last command's output.
	params.Cmds["setenv"] = func(ts *testscript.TestScript, _ bool, args []string) {
		ts.Setenv(args[0], strings.TrimSpace(ts.ReadFile("stdout")))
	}
	return params
}

type brokerProcess struct{ cmd *exec.Cmd }

// serve sets $URL, and leaves what the server says in serve.log.
func (p *brokerProcess) serve(ts *testscript.TestScript, flags []string) {
	log, err := os.Create(ts.MkAbs("serve.log"))
	ts.Check(err)
	p.cmd = exec.Command(filepath.Join(binDir, "cloister"), append([]string{"keys", "serve", "--offline", "--listen", "127.0.0.1:0"}, flags...)...)
	p.cmd.Dir, p.cmd.Env, p.cmd.Stderr = ts.MkAbs("."), []string{"CLOISTER_HOME=" + ts.Getenv("CLOISTER_HOME")}, log
	ts.Check(p.cmd.Start())
	ts.Defer(p.kill)
	ts.Check(log.Close())
	for start := time.Now(); time.Since(start) < time.Minute; time.Sleep(10 * time.Millisecond) {
		if line, _, whole := bytes.Cut([]byte(ts.ReadFile("serve.log")), []byte("\n")); whole {
			var first struct{ URL string }
			if err := json.Unmarshal(line, &first); err != nil {
				ts.Fatalf("the server said %s", line)
			}
			ts.Setenv("URL", first.URL)
			return
		}
	}
	ts.Fatalf("the server does not start")
}

func (p *brokerProcess) kill() {
	_ = p.cmd.Process.Kill() // unless it has ended
	_ = p.cmd.Wait()         // reports the kill
}
