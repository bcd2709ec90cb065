package keys

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"os"
	"sync"
	"time"

	"golang.org/x/net/netutil"
	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/keys/internal/store"
)

const (
	// DefaultRate is how many requests a second a server takes from one token.
	DefaultRate = 100

	// GCPercent suits a process that is only a Server. Its heap is a few megabytes,
	// so at Go's default it would be collected every few dozen releases.
	GCPercent = 400

	// maxConnections bounds the memory that strangers can hold. Further ones wait.
	maxConnections = 4096
	idleTimeout    = time.Minute
	// headerTimeout is how long a new connection may go without a request.
	headerTimeout = 10 * time.Second
	// stopTimeout is how long requests that are under way may take after a stop.
	stopTimeout = 25 * time.Second
	watchEvery  = time.Second
)

// Options shape a Server. The zero value is usable.
type Options struct {
	// Source supplies what hardware evidence lacks. Nil means that it must come whole.
	Source attest.Source
	// Simulator is the folder of this installation's simulator. Any other's guests
	// pass only through a policy's simulator_roots.
	Simulator string
	// Rate replaces DefaultRate.
	Rate int
	// Logger hears of each request, and never of a secret or a token.
	Logger *slog.Logger
}

// A Server is a broker on the network.
type Server struct {
	core    *core
	rate    int
	logger  *slog.Logger
	metrics *metrics
	// noise bounds what strangers can write to logger.
	noise *rate.Limiter
	// strangers bounds the requests that need no token.
	strangers *rate.Limiter
	// urlFile is set if other processes can reach the store only through this one.
	urlFile string

	mu     sync.Mutex // guards quotas and all in them
	quotas map[string]*quota
}

// Open unlocks the broker in h. The caller must Close it.
func (h Home) Open(ctx context.Context, options Options) (*Server, error) {
	o, err := h.open(ctx)
	if err != nil {
		return nil, err
	}
	o.source, o.simulator = options.Source, options.Simulator
	s := &Server{
		core: o.core, rate: cmp.Or(options.Rate, DefaultRate), logger: cmp.Or(options.Logger, slog.New(slog.DiscardHandler)),
		metrics: newMetrics(), noise: rate.NewLimiter(1, 20), quotas: make(map[string]*quota),
	}
	s.strangers = newLimiter(s.rate)
	if o.place == boltStore {
		s.urlFile = h.path(urlFile)
	}
	return s, nil
}

// Key returns the broker's identity.
func (s *Server) Key() manifest.Bytes32 { return s.core.Key() }

// Close closes the store.
func (s *Server) Close() error { return s.core.store.Close() }

// Serve answers clients on api, over TLS. If monitor is not nil, it answers /healthz,
// /metrics and the identities' keys there in plain HTTP. Once ctx ends, it finishes
// the requests that are under way and returns.
func (s *Server) Serve(ctx context.Context, api, monitor net.Listener) error {
	config, err := s.tlsConfig()
	if err != nil {
		return err
	}
	if s.urlFile != "" {
		if err := atomicfile.WriteFile(s.urlFile, []byte(localURL(api.Addr())), 0o600); err != nil {
			return err
		}
		defer func() { _ = os.Remove(s.urlFile) }()
	}
	group, ctx := errgroup.WithContext(ctx)
	started := s.logger.With("url", "https://"+api.Addr().String(), "key", s.Key().String())
	routes := s.publicRoutes()
	routes.HandleFunc("POST /v1/{operation}", s.handle)
	group.Go(func() error {
		return s.serve(ctx, tls.NewListener(netutil.LimitListener(api, maxConnections), config), routes)
	})
	if monitor != nil {
		routes := s.publicRoutes()
		routes.Handle("GET /metrics", s.metrics)
		group.Go(func() error { return s.serve(ctx, monitor, routes) })
		started = started.With("monitor", "http://"+monitor.Addr().String())
	}
	started.Info("serving")
	group.Go(func() error { return s.watch(ctx) })
	defer s.logger.Info("stopped")
	return group.Wait()
}

// watch marks what other processes change in a shared store, and says when it is held.
func (s *Server) watch(ctx context.Context) error {
	for said := ""; ; {
		turn, cancel := context.WithTimeout(ctx, requestTimeout)
		err := s.core.watch(turn)
		if err == nil {
			err = s.usable(turn)
		}
		cancel()
		switch {
		case errors.Is(err, store.ErrReplaced):
			return store.ErrReplaced
		case err == nil:
			said = ""
		case err.Error() != said && ctx.Err() == nil:
			said = err.Error()
			s.logger.Error("unhealthy", "error", said)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(watchEvery):
		}
	}
}

// usable returns nil if the store can be read, and is not held.
func (s *Server) usable(ctx context.Context) error {
	return s.core.view(ctx, func(r reader) error {
		return cmp.Or(only(need[int64](r, horizonKey)), caller{}.checkStore(r, nil, true))
	})
}

func (s *Server) publicRoutes() *http.ServeMux {
	routes := http.NewServeMux()
	routes.HandleFunc("GET /healthz", s.health)
	routes.HandleFunc("GET /identity/{tenant}/{name}/jwks.json", s.serveJWKS(false))
	routes.HandleFunc("GET /identity/{tenant}/{name}"+simulatedSuffix+"/jwks.json", s.serveJWKS(true))
	return routes
}

func localURL(address net.Addr) string {
	if tcp, ok := address.(*net.TCPAddr); ok && tcp.IP.IsUnspecified() {
		address = &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: tcp.Port}
	}
	return "https://" + address.String()
}

func (s *Server) serve(ctx context.Context, l net.Listener, routes http.Handler) error {
	server := &http.Server{
		Handler: routes, MaxHeaderBytes: 8 << 10, ErrorLog: slog.NewLogLogger(throttled{s.logger.Handler(), s.noise}, slog.LevelWarn),
		ReadHeaderTimeout: headerTimeout, ReadTimeout: requestTimeout, WriteTimeout: requestTimeout, IdleTimeout: idleTimeout,
	}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(l) }()
	select {
	case err := <-failed:
		return errors.Join(err, server.Close())
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), stopTimeout)
	defer cancel()
	if server.Shutdown(grace) != nil {
		s.logger.Warn("requests were cut off by the stop")
	}
	return server.Close()
}

// tlsConfig shows the identity itself, which is what clients pin.
func (s *Server) tlsConfig() (*tls.Config, error) {
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: "Cloister key broker"},
		NotBefore: time.Unix(0, 0), NotAfter: time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC), // no expiry, by RFC 5280
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, s.core.key.Public(), s.core.key)
	return &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{cert}, PrivateKey: s.core.key}},
		MinVersion:   tls.VersionTLS13, SessionTicketsDisabled: true, DynamicRecordSizingDisabled: true,
	}, err
}

// health says whether the store can be reached and read, and is not held.
func (s *Server) health(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), 5*time.Second)
	defer cancel()
	if err := s.usable(ctx); errors.Is(err, errHeld) {
		http.Error(w, `the store is held until "cloister keys confirm"`, http.StatusServiceUnavailable)
		return
	} else if err != nil {
		if s.noise.Allow() {
			s.logger.Error("unhealthy", "error", err.Error())
		}
		http.Error(w, "the store cannot be read", http.StatusServiceUnavailable)
		return
	}
	_, _ = w.Write([]byte("ok\n"))
}

// throttled drops the records that are over a rate.
type throttled struct {
	slog.Handler
	limit *rate.Limiter
}

func (t throttled) Enabled(ctx context.Context, level slog.Level) bool {
	return t.Handler.Enabled(ctx, level) && t.limit.Allow()
}
