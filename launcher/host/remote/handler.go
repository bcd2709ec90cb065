package remote

import (
	"crypto/x509"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"slices"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/sim"
)

// A handler answers, unless it returns an error.
type handler func(w http.ResponseWriter, r *http.Request, c caller) error

func (s *Server) routes() http.Handler {
	routes := http.NewServeMux()
	routes.HandleFunc("GET /healthz", s.health)
	routes.Handle("GET /v1/runner", s.guard("about", answer(s.about)))
	routes.Handle("GET /v1/roots/{platform}", s.guard("roots", answer(s.roots)))
	routes.Handle("GET /v1/pools/{manifest}", s.guard("pool", answer(s.hasPool)))
	routes.Handle("PUT /v1/files/{sha256}", s.guard("upload", s.upload))
	routes.Handle("PUT /v1/vms/{vm}", s.guard("launch", answer(s.launch)))
	routes.Handle("GET /v1/vms/{vm}", s.guard("status", answer(s.status)))
	routes.Handle("GET /v1/vms/{vm}/output", s.guard("output", answer(s.output)))
	routes.Handle("DELETE /v1/vms/{vm}", s.guard("remove", answer(s.remove)))
	routes.Handle("PUT /v1/vms/{vm}/keep", s.guard("keep", answer(s.keep)))
	routes.Handle("PUT /v1/vms/{vm}/state", s.guard("state", answer(s.setState)))
	routes.Handle("PUT /v1/vms/{vm}/streams/{stream}", s.guard("open", s.attach))
	routes.Handle("POST /v1/vms/{vm}/streams/{stream}", s.guard("resume", s.attach))
	s.routeCheckpoints(routes)
	return routes
}

// guard authenticates, limits, counts and logs a request.
func (s *Server) guard(operation string, h handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		began, outcome := time.Now(), "ok"
		record := []slog.Attr{slog.String("operation", operation), slog.String("address", r.RemoteAddr)}
		c, err := s.authenticate(r)
		if err == nil {
			record = append(record, slog.String("tenant", c.Name), slog.String("token", c.token))
			if id := r.PathValue("vm"); idPattern().MatchString(id) {
				record = append(record, slog.String("vm", id))
			}
			err = s.limited(c, func() error { return h(w, r, c) })
		}
		if err != nil {
			refused, ok := errors.AsType[*refusal](err)
			if !ok {
				refused = refuse(codeFailed, "the runner failed, and its log says why")
			}
			outcome, record = string(refused.Code), append(record, slog.String("error", err.Error()))
			if c.Tenant == nil {
				w.Header().Set("Connection", "close")
			}
			reply(w, statuses[refused.Code], refused)
		}
		s.metrics.observe(operation, outcome, time.Since(began))
		if c.Tenant != nil && outcome != string(codeLater) || s.noise.Allow() {
			s.log.LogAttrs(r.Context(), slog.LevelInfo, "request", append(record, slog.String("outcome", outcome), slog.Int64("ms", time.Since(began).Milliseconds()))...)
		}
	})
}

func (s *Server) limited(c caller, run func() error) error {
	s.mu.Lock()
	if c.account.requests >= maxRequests || !c.account.rate.Allow() {
		s.mu.Unlock()
		return refuse(codeLater, "the tenant %q sends too many requests", c.Name)
	}
	c.account.requests++
	s.busy = time.Now()
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		c.account.requests--
		s.busy = time.Now()
	}()
	return run()
}

func reply[T any](w http.ResponseWriter, status int, body T) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // the client asks again
}

// answer makes a handler of a function that takes and returns JSON.
func answer[In, Out any](f func(*http.Request, caller, In) (Out, error)) handler {
	return func(w http.ResponseWriter, r *http.Request, c caller) error {
		var in In
		decoder := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxMessage))
		decoder.DisallowUnknownFields()
		if err := decoder.Decode(&in); err != nil && !errors.Is(err, io.EOF) {
			return refuse(codeInvalid, "the runner cannot read the request, and may be of another release: %.200s", err.Error())
		}
		out, err := f(r, c, in)
		if err == nil {
			reply(w, http.StatusOK, out)
		}
		return err
	}
}

func (s *Server) about(*http.Request, caller, none) (a about, _ error) {
	if i := slices.IndexFunc(s.options.Platforms, attest.Platform.Confidential); i >= 0 {
		a.Hardware = s.options.Platforms[i]
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	a.Stopping = s.stopping
	return a, nil
}

func (s *Server) roots(r *http.Request, _ caller, _ none) (list rootList, _ error) {
	platform := attest.Platform(r.PathValue("platform"))
	if err := s.offers(platform); err != nil {
		return list, err
	}
	roots, err := Roots(s.options.Simulator, platform)
	for _, root := range roots {
		list.Roots = append(list.Roots, root.Raw)
	}
	return list, err
}

// Roots returns those of a platform that has no TEE, for the installation whose
// simulator is in dir. It makes them on first use.
func Roots(dir string, platform attest.Platform) ([]*x509.Certificate, error) {
	switch {
	case platform.Simulated():
		authority, err := sim.Open(dir)
		if err != nil {
			return nil, err
		}
		return authority.Roots(), nil
	case platform.PolicyNamesRoot():
		maker, err := sim.OpenTPMMaker(dir)
		if err != nil {
			return nil, err
		}
		return []*x509.Certificate{maker.Root}, nil
	}
	return nil, refuse(codeInvalid, "the roots of %s are its vendor's, and no runner's", platform)
}

func (s *Server) upload(w http.ResponseWriter, r *http.Request, c caller) error {
	var digest manifest.Bytes32
	switch {
	case s.private():
		return refuse(codeForbidden, "a private runner takes no uploads")
	case digest.UnmarshalText([]byte(r.PathValue("sha256"))) != nil || r.ContentLength <= 0:
		return refuse(codeInvalid, "an upload needs a SHA-256 and a length")
	}
	body := &uploadBody{r.Body, http.NewResponseController(w), time.Now(), 0}
	s.mu.Lock()
	promised := s.used().scratch
	s.mu.Unlock()
	err := s.store.put(c.Tenant, file{SHA256: digest, Size: r.ContentLength}, promised, body)
	s.metrics.uploaded.Add(body.count)
	_ = body.control.SetWriteDeadline(time.Now().Add(requestTimeout))
	if err == nil {
		reply(w, http.StatusOK, none{})
	}
	return err
}

// slowestUpload is in bytes a second. It bounds how long an upload holds its room.
const slowestUpload = 16 << 10

// An uploadBody may take long, as long as it moves.
type uploadBody struct {
	body    io.Reader
	control *http.ResponseController
	began   time.Time
	count   int64
}

func (u *uploadBody) Read(p []byte) (int, error) {
	allowed := time.Duration(u.count/slowestUpload)*time.Second - time.Since(u.began)
	_ = u.control.SetReadDeadline(time.Now().Add(requestTimeout + min(0, allowed)))
	n, err := u.body.Read(p)
	u.count += int64(n)
	if err != nil && !errors.Is(err, io.EOF) {
		err = refuse(codeInvalid, "the upload stopped after %d bytes: %v", u.count, err)
	}
	return n, err
}
