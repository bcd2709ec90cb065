package remote

import (
	"errors"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/launcher/host"
)

func TestEveryRequestNeedsAValidToken(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	good := s.client()
	revoked, id := s.token(DefaultTenant)
	check(t, s.home.RevokeToken(t.Context(), id))
	expired, id := s.token(DefaultTenant)
	check(t, s.home.change(t.Context(), func(r *register) error {
		tokens := r.Tenants[0].Tokens
		tokens[len(tokens)-1].Expires = time.Now()
		return nil
	}))
	for name, token := range map[string]string{"none": "", "revoked": revoked, "expired": expired, "guessed": good.token[:len(good.token)-64] + strings.Repeat("0", 64)} {
		c := s.client()
		c.token = token
		for _, route := range []string{"GET runner", "GET roots/sim-snp", "PUT files/x", "PUT vms/ID", "GET vms/ID", "GET vms/ID/output", "DELETE vms/ID", "PUT vms/ID/keep", "PUT vms/ID/streams/hold", "POST vms/ID/streams/hold"} {
			method, path, _ := strings.Cut(strings.ReplaceAll(route, "ID", id), " ")
			if _, err := call[none](t.Context(), c, 0, method, path, none{}); !is(err, codeUnauthenticated) {
				t.Errorf("%s with the token %s: %v", route, name, err)
			}
		}
	}
	_, err := good.Hardware(t.Context())
	check(t, err)
	register, err := os.ReadFile(s.home.path(tenantsFile))
	check(t, err)
	if secret := good.token[len(good.token)-64:]; strings.Contains(s.said.String()+string(register), secret) {
		t.Error("a token is in the log or the register")
	}
}

func TestATokenIsShownOnlyToItsRunner(t *testing.T) {
	t.Parallel()
	ours, other := newSite(t), newSite(t)
	_, err := connectTo(t, other.address, ours.client().token).Hardware(t.Context())
	wantRefusal(t, err, codeUnauthenticated, "is not the token's runner")
	if strings.Contains(other.said.String(), `"msg":"request"`) {
		t.Errorf("the other server got a request: %s", other.said.String())
	}
}

func TestTenantsCannotReachEachOther(t *testing.T) {
	t.Parallel()
	s, spec := newSite(t), newSpec(t)
	ours, theirs := s.client(), s.tenant("other")
	vm := launch(t, ours, spec)
	id, err := ours.Keep(t.Context(), vm, time.Hour)
	check(t, err)

	_, found := theirs.Find(t.Context(), id)
	posing := theirs.newVM(id)
	posing.grace = time.Minute
	_, kept := theirs.Keep(t.Context(), posing, time.Nanosecond)
	_, dialled := posing.Dial()
	_, held := posing.open(t.Context(), holdStream)
	for what, err := range map[string]error{"find": found, "keep": kept, "dial": dialled, "hold": held, "remove": theirs.Remove(t.Context(), id)} {
		if !errors.Is(err, host.ErrNotFound) {
			t.Errorf("%s: %v", what, err)
		}
	}
	check(t, echo(dial(t, vm), "still here"))

	// Knowing a digest neither gives the file nor shows that it is there.
	request := describeAll(t, ours, spec)
	_, err = call[status](t.Context(), theirs, 0, http.MethodPut, "vms/"+id, request)
	if refused, _ := errors.AsType[*refusal](err); !is(err, codeMissing) || len(refused.Missing) != 4 {
		t.Errorf("a launch from another's files: %v", err)
	}
	_, err = call[status](t.Context(), ours, 0, http.MethodPut, "vms/"+newID(), request)
	check(t, err)
}

func TestRevocationEndsWhatIsUnderWay(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	token, id := s.token(DefaultTenant)
	conn, guest := dial(t, launch(t, connectTo(t, s.address, token), newSpec(t))), <-s.runner.vms
	check(t, s.home.RevokeToken(t.Context(), id))
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, host.ErrRunnerGone) || !strings.Contains(err.Error(), "revoked") {
		t.Errorf("got %v", err)
	}
	<-guest.Done()

	leaver := s.tenant("leaver")
	kept, err := leaver.Keep(t.Context(), launch(t, leaver, newSpec(t)), time.Hour)
	check(t, err)
	check(t, s.home.RemoveTenant(t.Context(), "leaver"))
	if _, err := s.tenant("leaver").Find(t.Context(), kept); !errors.Is(err, host.ErrNotFound) {
		t.Errorf("a namesake finds the VM: %v", err)
	}
	<-(<-s.runner.vms).Done()
	eventually(t, "only the default tenant has files", func() bool { return len(s.files()) == 4 })
}

func TestABrokenRegisterRefusesAndEndsNothing(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	c := s.client()
	conn := dial(t, launch(t, c, newSpec(t)))
	check(t, os.WriteFile(s.home.path(tenantsFile), []byte("{"), 0o600))
	s.revoke()
	_, err := c.Hardware(t.Context())
	wantRefusal(t, err, codeFailed, "its log says why")
	if status, _ := s.get("/healthz"); status != http.StatusServiceUnavailable || len(s.files()) != 4 {
		t.Errorf("health is %d, with %d files", status, len(s.files()))
	}
	check(t, echo(conn, "still here"))
}

func TestATenantsRateIsItsOwn(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	ours, theirs := s.client(), s.tenant("other")
	ask := func(c *Client) error {
		response, err := c.send(c.request(t.Context(), http.MethodGet, "runner", nil, 0), http.StatusOK)
		if err != nil {
			return err
		}
		return response.Body.Close()
	}
	check(t, ask(ours))
	s.mu.Lock()
	for _, a := range s.accounts {
		a.rate.SetLimit(1e-9)
		a.rate.SetBurst(1)
	}
	s.mu.Unlock()
	check(t, ask(ours))
	wantRefusal(t, ask(ours), codeLater, "too many requests")
	check(t, ask(theirs))
}

func TestInitKeepsARunnerAndItsFilesPrivate(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	if err := s.home.Init(t.Context(), ""); !errors.Is(err, fs.ErrExist) {
		t.Errorf("a second Init: %v", err)
	}
	for _, name := range []string{identityFile, tenantsFile, configFile} {
		if info, err := os.Stat(s.home.path(name)); err != nil || info.Mode().Perm() != 0o600 {
			t.Errorf("%s: %v, %v", name, info, err)
		}
	}
	if _, err := s.home.Open(t.Context(), s.options); err == nil || !strings.Contains(err.Error(), "another server") {
		t.Errorf("a second server: %v", err)
	}
}

func TestVersion1FilesAreRead(t *testing.T) {
	t.Parallel()
	home := Home{Dir: t.TempDir()}
	check(t, os.CopyFS(home.Dir, os.DirFS("testdata/v1")))
	text, err := os.ReadFile(filepath.Join(home.Dir, configFile))
	check(t, err)
	config, err := ReadConfig(home.ConfigPath())
	check(t, err)
	_, err = connectTo(t, serveHome(t, home).address, config.Token).Hardware(t.Context())
	check(t, err)

	wide := "\xff\xfe" + strings.Join(strings.Split(string(text), ""), "\x00") + "\x00"
	for name, content := range map[string]string{"UTF-16": wide, "BOM and CRLF": "\ufeff" + strings.ReplaceAll(string(text), "\n", "\r\n"), "a token": config.Token + "\r\n"} {
		if got, err := ReadConfig(writeFile(t, content)); err != nil || got.Token != config.Token {
			t.Errorf("%s: %v", name, err)
		}
	}
	for content, want := range map[string]string{string(text[:len(text)-9]): "cut short", "": "cut short", `{"version":2}`: "version 2"} {
		if _, err := ReadConfig(writeFile(t, content)); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), tokenLabel) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
