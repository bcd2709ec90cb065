package keys

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/cloister/cloister/attest/manifest"
)

const (
	tenantHeader = "Cloister-Tenant"
	maxAnswer    = 64 << 20

	outageRetries = 2
	// outagePatience leaves the last try the time that a verifier may wait for a vendor.
	outagePatience = requestTimeout / 2
)

// Connect returns a client of the server at address, which must hold the key that
// token names. It does not touch the network.
func Connect(address, token string) (*Client, error) {
	credential, err := parseCredential(token)
	if err != nil {
		return nil, err
	}
	if !strings.Contains(address, "://") {
		address = "https://" + address
	}
	base, err := url.Parse(address)
	if err != nil || base.Scheme != "https" || base.Host == "" || base.User != nil || base.RawQuery != "" || base.Fragment != "" {
		return nil, errors.New("a broker's URL is https://HOST:PORT, with no token in it")
	}
	r := &remote{base: base, token: credential.text, client: &http.Client{
		Transport: &http.Transport{
			Proxy:               http.ProxyFromEnvironment,
			DialContext:         (&net.Dialer{Timeout: 10 * time.Second}).DialContext,
			TLSClientConfig:     pinned(credential.broker),
			TLSHandshakeTimeout: 10 * time.Second,
			// The pool may hold a connection that has had no request, which the server ends soonest.
			IdleConnTimeout:     headerTimeout / 2,
			MaxIdleConnsPerHost: maxInFlight,
			DisableCompression:  true,
			WriteBufferSize:     32 << 10,
		},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
	return &Client{key: credential.broker, link: r}, nil
}

// pinned trusts one key and no authority. The handshake proves that the server holds it.
func pinned(key manifest.Bytes32) *tls.Config {
	return &tls.Config{
		MinVersion:         tls.VersionTLS13,
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			if shown, ok := state.PeerCertificates[0].PublicKey.(ed25519.PublicKey); !ok || manifest.Bytes32(shown) != key {
				return fmt.Errorf("the server there is not the token's broker %s, and was sent nothing", key)
			}
			return nil
		},
	}
}

type remote struct {
	base   *url.URL
	token  string
	client *http.Client
}

func (r *remote) send(ctx context.Context, tenant, name string, in []byte, out io.Writer) error {
	if len(in) > maxRequest {
		return errTooLarge
	}
	if tenant != "" {
		if err := checkTenantName(tenant); err != nil {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, operations[name].timeout()+5*time.Second)
	defer cancel()
	// Nothing was done for a request that was over the rate or met an outage, so it can be sent again.
	start, outages := time.Now(), 0
	for backoff := 100 * time.Millisecond; ; backoff *= 2 {
		err := r.post(ctx, tenant, name, in, out)
		e, ok := errors.AsType[*Error](err)
		pause := backoff
		if ok && e.Code == VendorOutage {
			pause = time.Duration(min(e.RetryAfter, 3600)) * time.Second
			if outages++; outages > outageRetries || time.Since(start)+pause > outagePatience {
				return err
			}
		} else if !ok || e.Code != RateLimited || pause > 2*time.Second {
			return err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return err
		}
	}
}

func (r *remote) post(ctx context.Context, tenant, name string, in []byte, out io.Writer) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, r.base.JoinPath("v1", name).String(), bytes.NewReader(in))
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+r.token)
	if tenant != "" {
		request.Header.Set(tenantHeader, tenant)
	}
	response, err := r.client.Do(request)
	if err != nil {
		return fmt.Errorf("reach the broker at %s: %w", r.base, errors.Unwrap(err))
	}
	defer func() { _ = response.Body.Close() }()
	body := io.LimitReader(response.Body, maxAnswer)
	if response.StatusCode != http.StatusOK {
		answer := new(Error)
		if json.NewDecoder(body).Decode(answer) != nil || answer.Code == "" {
			return fmt.Errorf("the broker at %s answered %s", r.base, response.Status)
		}
		return answer
	}
	if operations[name].long {
		body = response.Body
	}
	if _, err := io.Copy(out, body); err != nil {
		return fmt.Errorf("take the broker's answer: %w", err)
	}
	return nil
}

func (r *remote) close() error {
	r.client.CloseIdleConnections()
	return nil
}
