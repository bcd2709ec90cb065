package remote

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/net/netutil"
	"golang.org/x/time/rate"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/launcher/internal/cache"
)

const (
	maxConnections = 4096
	// farewell is how long clients get to hear of a stop.
	farewell = 2 * time.Second
)

// Options shape a Server.
type Options struct {
	// Runner starts the VMs. If it has host.Local's Check, a launch that must fail
	// does so before any upload.
	Runner host.Runner
	// Holder, if set, returns a command that calls [Hold] with a runner like Runner. Each
	// VM then gets such a process, and those that are kept outlive the server. The next
	// server of the same Home adopts them.
	Holder func() *exec.Cmd
	// Platforms are the ones that tenants may ask for.
	Platforms []attest.Platform
	// Simulator is the folder of the roots that Runner signs under.
	Simulator string
	// ScratchDir is on the file system where Runner makes scratch disks.
	ScratchDir string
	// CPUs and Memory bound all guests together. They default to this machine's
	// processors, and four fifths of its memory or of its cgroup's limit.
	CPUs   int
	Memory int64
	// PoolMemory bounds the VMs that are booted ahead. It defaults to a quarter of
	// Memory, and if it is negative there are none.
	PoolMemory int64
	// Grace replaces DefaultGrace.
	Grace time.Duration
	// Drain is how long VMs may go on once the server is to stop.
	Drain time.Duration
	// Logger hears of each request and VM, and never of a token.
	Logger *slog.Logger
}

// A Server is a runner on the network.
type Server struct {
	options Options
	holders holderDir
	key     ed25519.PrivateKey
	roster  *roster
	store   *store // nil on a private runner, which reads its user's files in place
	shelves shelves
	machine machine
	metrics *metrics
	ledger  ledger
	log     *slog.Logger
	// noise bounds what strangers can write to log.
	noise  *rate.Limiter
	unlock func()
	// running counts VMs and streams.
	running sync.WaitGroup

	mu       sync.Mutex // guards all below, and all in them
	accounts map[string]*account
	stopping bool
	// busy is when the server last had a VM or a request.
	busy time.Time
	// reclaiming is what the kernel has yet to take back from VMs that have ended.
	reclaiming usage
	// keyWanted is when a job last had to wait for a key.
	keyWanted time.Time
}

// An account is what one tenant has.
type account struct {
	name     string
	vms      map[string]*vm
	pools    map[poolKey]*pool
	streams  map[streamID]*stream
	rate     *rate.Limiter
	requests int
}

// Open takes the runner in h, which one server can do at a time. The caller must Close it.
func (h Home) Open(ctx context.Context, options Options) (*Server, error) {
	s, err := h.newServer(options)
	if err != nil {
		return nil, err
	}
	if err := h.checkShared(options.Platforms); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(h.Dir, 0o700); err != nil {
		return nil, err
	}
	if s.unlock, err = tryLock(ctx, h.path(serveLock), time.Second); err != nil {
		return nil, fmt.Errorf("another server has the runner in %s: %w", h.Dir, err)
	}
	s.shelves.dir = h.path("checkpoints")
	if s.store, err = openStore(h.path("files"), s.machine.freeDisk); err == nil {
		err = s.ledger.open(h)
	}
	if err == nil && options.Holder != nil {
		err = s.holders.prepare()
	}
	if err != nil {
		s.unlock()
		return nil, err
	}
	return s, nil
}

func tryLock(ctx context.Context, path string, patience time.Duration) (func(), error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	unlock, err := cache.Lock(ctx, path, nil)
	if errors.Is(err, context.DeadlineExceeded) {
		err = errors.New("it is locked")
	}
	return unlock, err
}

func (h Home) newServer(o Options) (*Server, error) {
	key, err := h.identity()
	if err != nil {
		return nil, err
	}
	s := &Server{
		holders: h.holders(), key: key, roster: &roster{home: h}, machine: thisMachine, metrics: newMetrics(), noise: rate.NewLimiter(1, 20),
		log: cmp.Or(o.Logger, slog.New(slog.DiscardHandler)), accounts: make(map[string]*account), busy: time.Now(),
	}
	s.ledger.current.Open = make(map[string]host.Usage)
	if _, err := s.roster.current(); err != nil {
		return nil, err
	}
	total, _, err := s.machine.memory()
	if err != nil {
		return nil, err
	}
	o.CPUs, o.Memory = cmp.Or(o.CPUs, runtime.NumCPU()), cmp.Or(o.Memory, total/5*4)
	o.PoolMemory = cmp.Or(o.PoolMemory, o.Memory/4)
	o.Grace, o.ScratchDir = cmp.Or(o.Grace, DefaultGrace), cmp.Or(o.ScratchDir, h.Dir)
	switch s.options = o; {
	case o.Grace < minGrace || o.Grace > maxGrace:
		return nil, fmt.Errorf("the grace time must be from %v to %v", minGrace, maxGrace)
	case o.CPUs < 0 || o.Memory < 0 || o.Drain < 0:
		return nil, errors.New("CPUs, memory and the time to drain must not be negative")
	case o.Runner == nil || len(o.Platforms) == 0:
		return nil, errors.New("a server needs a runner and a platform")
	}
	return s, nil
}

// Close lets another server have the home.
func (s *Server) Close() { s.unlock() }

// Serve answers clients on api, over TLS. If monitor is not nil, it answers /healthz
// and /metrics there in plain HTTP. Once ctx ends it starts no more VMs, waits for
// the others until Options.Drain has passed, destroys the rest, and returns. It neither
// waits for nor destroys those that can outlive it.
func (s *Server) Serve(ctx context.Context, api, monitor net.Listener) error {
	config, err := s.tlsConfig()
	if err != nil {
		return err
	}
	failed := make(chan error, 2)
	started := s.log.With(
		"url", "https://"+api.Addr().String(), "key", publicKey(s.key).String(), "platforms", s.options.Platforms,
		"cpus", s.options.CPUs, "memory", s.options.Memory, "grace", s.options.Grace.String(),
	)
	if monitor != nil {
		started = started.With("monitor", "http://"+monitor.Addr().String())
	}
	started.Info("serving")
	if err := s.adoptAll(); err != nil {
		return fmt.Errorf("find the VMs of the runner before: %w", err)
	}
	servers := []*http.Server{s.listen(tls.NewListener(netutil.LimitListener(api, maxConnections), config), s.routes(), failed)}
	if monitor != nil {
		routes := http.NewServeMux()
		routes.HandleFunc("GET /metrics", s.serveMetrics)
		routes.HandleFunc("GET /healthz", s.health)
		servers = append(servers, s.listen(monitor, routes, failed))
	}
	if s.store != nil {
		s.running.Go(func() { s.store.scrub(ctx, s.log) })
	}
	err = s.tend(ctx, failed)
	defer s.log.Info("stopped", "outliving", s.endAll())
	s.saveUsage()
	last, cancel := context.WithTimeout(context.WithoutCancel(ctx), farewell)
	defer cancel()
	for _, server := range servers {
		_ = server.Shutdown(last) // or else Close cuts requests off
		err = errors.Join(err, server.Close())
	}
	return err
}

func (s *Server) listen(l net.Listener, routes http.Handler, failed chan<- error) *http.Server {
	server := &http.Server{
		Handler: routes, MaxHeaderBytes: 8 << 10, ErrorLog: slog.NewLogLogger(throttled{s.log.Handler(), s.noise}, slog.LevelWarn),
		ReadHeaderTimeout: headerTimeout, ReadTimeout: requestTimeout, WriteTimeout: requestTimeout, IdleTimeout: idleTimeout,
	}
	go func() { failed <- server.Serve(l) }()
	return server
}

// tend returns when it is time to end all VMs.
func (s *Server) tend(ctx context.Context, failed <-chan error) error {
	ticker := time.NewTicker(250 * time.Millisecond)
	defer ticker.Stop()
	var drained <-chan time.Time
	var d drain
	for stop := ctx.Done(); ; {
		select {
		case err := <-failed:
			return err
		case <-drained:
			s.tellCutShort()
			return nil
		case <-stop:
			stop, drained = nil, time.After(s.options.Drain)
			s.mu.Lock()
			s.stopping = true
			s.mu.Unlock()
			d.deadline = time.Now().Add(s.options.Drain)
		case <-ticker.C:
			s.revoke()
			s.saveUsage()
			s.fillPools()
		}
		if drained != nil {
			s.tell(&d)
		}
		if s.finished() {
			return nil
		}
	}
}

func (s *Server) finished() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if awaited, outliving := s.awaited(); len(awaited) > 0 || !s.stopping && (outliving > 0 || s.spares().vms > 0) {
		s.busy = time.Now()
		return false
	}
	s.stopping = s.stopping || s.private() && time.Since(s.busy) > privateIdle
	return s.stopping
}

// endAll returns the number of VMs that it has left running.
func (s *Server) endAll() (outliving int) {
	s.mu.Lock()
	s.stopping = true
	var streams []*stream
	for _, a := range s.accounts {
		for id, st := range a.streams {
			// Cut off without a word, its client waits for the next server.
			if v := a.vms[id.vm]; v != nil && s.outlives(v) {
				st.Fail(errLeft)
			}
			streams = append(streams, st)
		}
		for _, v := range a.vms {
			if s.outlives(v) {
				outliving++
				v.end(errLeft)
			}
			v.end(errStopped)
		}
	}
	s.mu.Unlock()
	cut := time.AfterFunc(farewell, func() {
		for _, st := range streams {
			st.Fail(errStopped)
		}
	})
	defer cut.Stop()
	s.running.Wait()
	return outliving
}

// tlsConfig shows the identity itself, which is what clients pin.
func (s *Server) tlsConfig() (*tls.Config, error) {
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: "Cloister runner"},
		NotBefore: time.Unix(0, 0), NotAfter: time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC), // no expiry, by RFC 5280
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, s.key.Public(), s.key)
	return &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{cert}, PrivateKey: s.key}},
		MinVersion:   tls.VersionTLS13, SessionTicketsDisabled: true, DynamicRecordSizingDisabled: true,
	}, err
}

func (s *Server) offers(platform attest.Platform) error {
	if !slices.Contains(s.options.Platforms, platform) {
		return refuse(codeForbidden, "the runner does not offer the platform %.32q, only %v", platform, s.options.Platforms)
	}
	return nil
}

// health says whether a launch could be considered.
func (s *Server) health(w http.ResponseWriter, _ *http.Request) {
	s.mu.Lock()
	stopping := s.stopping
	s.mu.Unlock()
	if _, err := s.roster.current(); err != nil {
		if s.noise.Allow() {
			s.log.Error("unhealthy", "error", err.Error())
		}
		http.Error(w, "the tenants cannot be read", http.StatusServiceUnavailable)
	} else if stopping {
		http.Error(w, "stopping", http.StatusServiceUnavailable)
	} else {
		_, _ = w.Write([]byte("ok\n"))
	}
}

// throttled drops the records that are over a rate.
type throttled struct {
	slog.Handler
	limit *rate.Limiter
}

func (t throttled) Enabled(ctx context.Context, level slog.Level) bool {
	return t.Handler.Enabled(ctx, level) && t.limit.Allow()
}
