package oci

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
)

const manifestTypes = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, " +
	"application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json"

// greetingLimit is for the first request and the token together.
const greetingLimit = 75 * time.Second

// ErrUnreachable marks a failure that says nothing about the image: the registry
// did not answer, or was out of service.
var ErrUnreachable = errors.New("cannot reach the registry")

// Remote is an image in a registry.
type Remote struct {
	ref       name.Reference
	guard     *guard
	backoff   transport.Backoff
	client    *http.Client // nil until the first request
	anonymous bool
}

// OpenRemote parses a reference, and contacts nobody. The caller must call Close.
func OpenRemote(ref string) (*Remote, error) {
	parsed, err := name.ParseReference(ref)
	if err != nil || strings.Contains(ref, "://") {
		return nil, errors.New("it is neither an existing path nor a reference of the form [REGISTRY/]name[:TAG][@sha256:DIGEST], with the name in lower case")
	}
	return &Remote{ref: parsed, guard: newGuard(parsed.Context().RegistryStr()), backoff: backoff}, nil
}

// Close releases the connections.
func (r *Remote) Close() { r.guard.next.CloseIdleConnections() }

// Name returns the reference in full, with its defaults filled in.
func (r *Remote) Name() string { return r.ref.Name() }

// Resolve returns the digest that the reference names now.
// It needs no network if the reference has one.
func (r *Remote) Resolve(ctx context.Context) (string, error) {
	if d, ok := r.ref.(name.Digest); ok {
		return d.DigestStr(), nil
	}
	// Registries that ration pulls do not count a HEAD.
	resp, err := r.request(ctx, http.MethodHead, "manifests/"+r.ref.Identifier(), "")
	if err != nil {
		return "", err
	}
	_ = resp.Body.Close() // it is empty
	if digest := resp.Header.Get("Docker-Content-Digest"); resp.StatusCode == http.StatusOK && validDigest.MatchString(digest) {
		return digest, nil
	}
	// A GET would tell more of any other failure.
	if code := resp.StatusCode; slices.Contains(busyStatuses, code) && code != http.StatusInternalServerError {
		return "", r.explain(ctx, &transport.Error{StatusCode: code})
	}
	return readDocument(ctx, r, "the manifest", descriptor{file: r.ref.Identifier(), manifest: true}, new(json.RawMessage))
}

// ResolveWithin is Resolve for a caller who can do without: after limit the registry counts as unreachable.
func (r *Remote) ResolveWithin(ctx context.Context, limit time.Duration) (string, error) {
	brief, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	digest, err := r.Resolve(brief)
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		return "", fmt.Errorf("%w %s: it gave no answer in %v", ErrUnreachable, r.ref.Context().RegistryStr(), limit)
	}
	return digest, err
}

// Image reads the documents of the image with the given digest.
func (r *Remote) Image(ctx context.Context, digest string) (*Image, error) {
	return load(ctx, r, digest)
}

func (r *Remote) open(ctx context.Context, d descriptor) (io.ReadCloser, error) {
	return r.openAt(ctx, d, 0)
}

func (r *Remote) openAt(ctx context.Context, d descriptor, offset int64) (io.ReadCloser, error) {
	// A descriptor's own URLs are ignored: they would let an image aim this machine anywhere.
	path := "blobs/" + d.Digest
	if d.manifest {
		path = "manifests/" + d.file + d.Digest
	}
	body := &download{ctx: ctx, remote: r, path: path, size: d.Size, offset: offset, tries: r.backoff}
	if err := body.resume(body.get()); err != nil {
		return nil, err
	}
	return body, nil
}

// request takes the value of a Range header, or none.
func (r *Remote) request(ctx context.Context, method, path, span string) (*http.Response, error) {
	if r.client == nil {
		if err := r.connect(ctx); err != nil {
			return nil, err
		}
	}
	repo := r.ref.Context()
	u := url.URL{Scheme: "https", Host: repo.RegistryStr(), Path: "/v2/" + repo.RepositoryStr() + "/" + path}
	req, err := http.NewRequestWithContext(ctx, method, u.String(), nil)
	if err != nil {
		return nil, err
	}
	if strings.HasPrefix(path, "manifests/") {
		req.Header.Set("Accept", manifestTypes)
	}
	if span != "" {
		req.Header.Set("Range", span)
	}
	resp, err := r.client.Do(req)
	if err != nil {
		return nil, r.explain(ctx, err)
	}
	return resp, nil
}

func (r *Remote) connect(ctx context.Context) error {
	repo := r.ref.Context()
	auth, err := credentials(ctx, repo)
	if err != nil {
		return fmt.Errorf("read Docker's credentials for %s: %w", repo.RegistryStr(), err)
	}
	r.anonymous = auth == authn.Anonymous
	// The greeting is a few bytes, so it gets a deadline on top of the guard's limits.
	greeting, cancel := context.WithTimeout(ctx, greetingLimit)
	defer cancel()
	t, err := transport.NewWithContext(greeting, repo.Registry, auth, retrying(r.guard, r.backoff), []string{repo.Scope(transport.PullScope)})
	if err != nil {
		return r.explain(ctx, err)
	}
	r.client = &http.Client{Transport: t}
	return nil
}

// credentials returns when ctx ends, which the keychain does not while a credential helper runs.
func credentials(ctx context.Context, repo name.Repository) (authn.Authenticator, error) {
	var auth authn.Authenticator
	done := make(chan error, 1)
	go func() {
		var err error
		auth, err = authn.Resolve(ctx, authn.DefaultKeychain, repo)
		done <- err
	}()
	select {
	case err := <-done:
		return auth, err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// explain turns a failed request into its cause and its cure.
func (r *Remote) explain(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	host := r.ref.Context().RegistryStr()
	if bad, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return fmt.Errorf("the certificate of %s is not trusted (%w); add its authority to the system's, or name it in SSL_CERT_FILE", host, bad.Err)
	}
	if refusal, ok := errors.AsType[*transport.Error](err); ok {
		return r.explainStatus(host, refusal)
	}
	if stall, ok := errors.AsType[stallError](err); ok {
		return fmt.Errorf("%w %s: %w; check the network and HTTPS_PROXY", ErrUnreachable, host, stall)
	}
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return fmt.Errorf("%w %s: %w; check its name, the network and HTTPS_PROXY", ErrUnreachable, host, op)
	}
	if errors.Is(err, errPlainHTTP) || errors.Is(err, http.ErrSchemeMismatch) && !r.guard.loopback {
		return fmt.Errorf(`%s: %w; serve it over HTTPS, or copy the image to a folder with "skopeo copy"`, host, errPlainHTTP)
	}
	if u, ok := errors.AsType[*url.Error](err); ok {
		err = u.Err // the URL of a redirect can hold a token
	}
	if timeout, ok := errors.AsType[net.Error](err); ok && timeout.Timeout() || passing(err) {
		return fmt.Errorf("%w %s: %w; check the network and HTTPS_PROXY", ErrUnreachable, host, err)
	}
	return fmt.Errorf("registry %s: %w", host, err)
}

func (r *Remote) explainStatus(host string, refusal *transport.Error) error {
	status := fmt.Sprintf("%d %s", refusal.StatusCode, http.StatusText(refusal.StatusCode))
	if len(refusal.Errors) > 0 {
		status += fmt.Sprintf(": %.200s", refusal.Errors[0].Message)
	}
	switch code := refusal.StatusCode; {
	case (code == http.StatusUnauthorized || code == http.StatusForbidden) && r.anonymous:
		return fmt.Errorf(`%s has no such public image (%s); check the name, or run "docker login %[1]s"`, host, status)
	case code == http.StatusUnauthorized || code == http.StatusForbidden:
		return fmt.Errorf(`%s refused the credentials in Docker's configuration (%s); check the name, or run "docker login %[1]s"`, host, status)
	case code == http.StatusNotFound:
		return fmt.Errorf("not found on %s (%s); check the name and the tag", host, status)
	case slices.Contains(busyStatuses, code) || code >= http.StatusInternalServerError:
		return fmt.Errorf("%w %s: it answers %s; try again later", ErrUnreachable, host, status)
	}
	return fmt.Errorf("%s answers %s; check that it is a registry", host, status)
}
