// Package remote puts a host.Runner on the network. A [Server] offers one to its
// tenants, and a [Client] is one again.
//
// Neither trusts the other. What passes between an owner and its guest has TLS of
// its own, and the server only relays it. docs/how-to/runner.md lists the requests.
package remote

import (
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"net/http"
	"regexp"
	"sync"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/launcher/host"
)

const (
	streamProtocol = "cloister-stream/1"
	receivedHeader = "Cloister-Received"
	// addressHeader is the client's own end of the connection, as the client sees it.
	addressHeader = "Cloister-Address"
	// holdStream carries nothing. A VM that is not kept lives as long as it does.
	holdStream = "hold"
	maxMessage = 256 << 10

	// requestTimeout bounds a request, or in an upload the time without progress.
	requestTimeout = 30 * time.Second
	idleTimeout    = time.Minute
	// headerTimeout is how long a new connection may go without a request.
	headerTimeout = 10 * time.Second

	// DefaultGrace is how long a VM waits for a client whose connection is lost.
	DefaultGrace = 2 * time.Minute
	minGrace     = time.Second
	maxGrace     = time.Hour
)

type about struct {
	Hardware attest.Platform `json:"hardware,omitempty"`
	Stopping bool            `json:"stopping,omitempty"`
}

type rootList struct {
	Roots [][]byte `json:"roots"`
}

// A launchRequest is a host.Spec with files in place of paths.
type launchRequest struct {
	Platform attest.Platform   `json:"platform"`
	Manifest manifest.Bytes32  `json:"manifest"`
	Firmware file              `json:"firmware"`
	Kernel   file              `json:"kernel"`
	Initrd   file              `json:"initrd"`
	RootDisk file              `json:"root_disk"`
	Cmdline  string            `json:"cmdline"`
	CPUs     int               `json:"cpus"`
	Memory   int64             `json:"memory"`
	Scratch  int64             `json:"scratch,omitempty"`
	Egress   []manifest.Egress `json:"egress,omitempty"`
	Fault    host.Fault        `json:"fault,omitempty"`
	Cold     bool              `json:"cold,omitempty"`
	Pool     int               `json:"pool,omitempty"`
	PoolIdle Duration          `json:"pool_idle,omitempty"`

	MaxUpload   int64 `json:"max_upload,omitempty"`
	MaxDownload int64 `json:"max_download,omitempty"`

	spare bool // the runner's own request, for a pool
}

type file struct {
	SHA256 manifest.Bytes32 `json:"sha256"`
	Size   int64            `json:"size"`
	// Path stands in for both, on a private runner alone.
	Path string `json:"path,omitempty"`
}

func (r *launchRequest) files() [4]*file {
	return [...]*file{&r.Firmware, &r.Kernel, &r.Initrd, &r.RootDisk}
}

func (r *launchRequest) size() usage {
	return usage{1, int64(r.CPUs), r.Memory, r.Scratch, keyCount(r.Platform)}
}

func paths(s *host.Spec) [4]*string {
	return [...]*string{&s.Firmware, &s.Kernel, &s.Initrd, &s.RootDisk}
}

func requestFor(s host.Spec) launchRequest {
	return launchRequest{
		Platform: s.Platform, Manifest: s.Manifest, Cmdline: s.Cmdline, CPUs: s.CPUs, Memory: s.Memory,
		Scratch: s.Scratch, Egress: s.Egress, Fault: s.Fault, Cold: s.Cold, Pool: s.Pool.Size, PoolIdle: Duration(s.Pool.Idle),
		MaxUpload: s.MaxUpload, MaxDownload: s.MaxDownload,
	}
}

// spec leaves the paths empty.
func (r *launchRequest) spec() host.Spec {
	return host.Spec{
		Platform: r.Platform, Manifest: r.Manifest, Cmdline: r.Cmdline, CPUs: r.CPUs, Memory: r.Memory,
		Scratch: r.Scratch, Egress: r.Egress, Fault: r.Fault, Cold: r.Cold, Spare: r.spare, MaxUpload: r.MaxUpload, MaxDownload: r.MaxDownload,
	}
}

type status struct {
	// VMM and Accel are empty while the VM boots.
	VMM      string     `json:"vmm,omitempty"`
	Accel    string     `json:"accel,omitempty"`
	Restored bool       `json:"restored,omitempty"`
	Warm     bool       `json:"warm,omitempty"`
	Kept     bool       `json:"kept,omitempty"`
	Stopping bool       `json:"stopping,omitempty"`
	GraceMS  int64      `json:"grace_ms"`
	State    host.State `json:"state,omitempty"`
	Usage    host.Usage `json:"usage,omitzero"`
}

type vmmOutput struct {
	Output string `json:"output"`
}

type keepRequest struct {
	TTL Duration `json:"ttl"`
}

type none struct{}

// A Duration reads like "90s" in JSON.
type Duration time.Duration

// MarshalText implements encoding.TextMarshaler.
func (d Duration) MarshalText() ([]byte, error) { return []byte(time.Duration(d).String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Duration) UnmarshalText(text []byte) error {
	parsed, err := time.ParseDuration(string(text))
	*d = Duration(parsed)
	return err
}

type code string

const (
	codeInvalid         code = "invalid"
	codeUnauthenticated code = "unauthenticated"
	codeForbidden       code = "forbidden"
	codeNotFound        code = "not_found"
	codePaused          code = "paused"
	codeCrowded         code = "crowded"
	codeMissing         code = "missing_files"
	// codeBusy may pass when other VMs have ended, and codeTooLarge never will.
	codeBusy     code = "busy"
	codeTooLarge code = "too_large"
	// codeLater says that nothing was done, and that the request may be sent again.
	codeLater    code = "later"
	codeStopping code = "stopping"
	codeDied     code = "died_booting"
	codeFailed   code = "failed"
)

var statuses = map[code]int{
	codeInvalid: http.StatusBadRequest, codeUnauthenticated: http.StatusUnauthorized, codeForbidden: http.StatusForbidden,
	codeNotFound: http.StatusNotFound, codeMissing: http.StatusConflict, codeBusy: http.StatusServiceUnavailable,
	codeTooLarge: http.StatusUnprocessableEntity, codeLater: http.StatusTooManyRequests, codeStopping: http.StatusServiceUnavailable,
	codeDied: http.StatusBadGateway, codeFailed: http.StatusInternalServerError, codePaused: http.StatusConflict,
	codeCrowded: http.StatusServiceUnavailable,
}

// A refusal is the body of every answer that is not a success.
type refusal struct {
	Code    code               `json:"code"`
	Message string             `json:"message"`
	Missing []manifest.Bytes32 `json:"missing,omitempty"`
	// Longest is the tenant's limit, if a VM was to be kept for longer.
	Longest Duration `json:"longest,omitempty"`
	// Lost says that a VM which is not found has ended unasked.
	Lost bool `json:"lost,omitempty"`
}

func refuse(c code, format string, args ...any) *refusal {
	return &refusal{Code: c, Message: fmt.Sprintf(format, args...)}
}

func (r *refusal) Error() string { return r.Message }

func (r *refusal) Unwrap() error {
	if r.Longest > 0 {
		return &host.KeepLimitError{Longest: time.Duration(r.Longest)}
	} else if r.Lost {
		return host.ErrLost
	}
	return map[code]error{codeNotFound: host.ErrNotFound, codeDied: host.ErrDiedBooting, codeBusy: ErrBusy, codePaused: host.ErrPaused, codeCrowded: host.ErrCrowded}[r.Code]
}

func lazyPattern(pattern string) func() *regexp.Regexp {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(pattern) })
}

// idPattern is that of VMs, streams, tokens and tenants' folders.
var idPattern = lazyPattern(`^[0-9a-f]{16}$`)

func newID() string { return randomHex(8) }

func randomHex(bytes int) string {
	b := make([]byte, bytes)
	_, _ = rand.Read(b) // documented never to fail
	return hex.EncodeToString(b)
}
