package master

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path"
	"strings"
	"time"

	"github.com/cloister/cloister/attest/shared/smallfile"
)

// A vault is a key in a transit engine. It reads the variables of Vault's own
// client: VAULT_TOKEN, VAULT_NAMESPACE and those of vaultTLS.
type vault struct {
	server      url.URL
	mount, name string
}

func newVault(address string) (*vault, error) {
	u, err := url.Parse(address)
	if err != nil || u.Host == "" || u.User != nil || u.RawQuery != "" || !strings.Contains(strings.Trim(u.Path, "/"), "/") {
		return nil, errors.New("a key in Vault is vault:https://HOST:PORT/MOUNT/KEY")
	}
	if local := u.Hostname() == "localhost" || net.ParseIP(u.Hostname()).IsLoopback(); u.Scheme != "https" && (u.Scheme != "http" || !local) {
		return nil, errors.New("a Vault on another machine needs https")
	}
	mount, name := path.Split(strings.Trim(u.Path, "/"))
	return &vault{url.URL{Scheme: u.Scheme, Host: u.Host}, mount, name}, nil
}

type transit struct {
	Plaintext  []byte `json:"plaintext,omitempty"`
	Ciphertext string `json:"ciphertext,omitempty"`
}

func (v *vault) Wrap(ctx context.Context, secret []byte) ([]byte, error) {
	out, err := v.call(ctx, "encrypt", transit{Plaintext: secret})
	return []byte(out.Ciphertext), err
}

func (v *vault) Unwrap(ctx context.Context, wrapped []byte) ([]byte, error) {
	out, err := v.call(ctx, "decrypt", transit{Ciphertext: string(wrapped)})
	return out.Plaintext, err
}

func (v *vault) call(ctx context.Context, verb string, in transit) (transit, error) {
	client, err := vaultClient()
	if err != nil {
		return transit{}, err
	}
	body, err := json.Marshal(in)
	if err != nil {
		return transit{}, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, v.server.JoinPath("v1", v.mount, verb, v.name).String(), bytes.NewReader(body))
	if err != nil {
		return transit{}, err
	}
	// A Vault Proxy or Agent may require the first, and may add a token of its own.
	request.Header.Set("X-Vault-Request", "true")
	token := strings.TrimSpace(os.Getenv("VAULT_TOKEN"))
	if token != "" {
		request.Header.Set("X-Vault-Token", token)
	}
	if namespace := os.Getenv("VAULT_NAMESPACE"); namespace != "" {
		request.Header.Set("X-Vault-Namespace", namespace)
	}
	response, err := client.Do(request)
	if err != nil {
		return transit{}, err
	}
	defer func() { _ = response.Body.Close() }()
	var out struct {
		Data   transit  `json:"data"`
		Errors []string `json:"errors"`
	}
	err = json.NewDecoder(io.LimitReader(response.Body, 1<<20)).Decode(&out)
	switch status := response.StatusCode; {
	case status == http.StatusOK && err == nil:
		return out.Data, nil
	case status == http.StatusTemporaryRedirect:
		out.Errors = []string{fmt.Sprintf("it is a standby that forwards nothing, and names %.200q: give the active node's address", response.Header.Get("Location"))}
	case status == http.StatusNotFound:
		out.Errors = append(out.Errors, "the address ends in MOUNT/KEY, as in /transit/cloister, with no /v1 and no /keys")
	case token == "" && (status == http.StatusForbidden || status == http.StatusBadRequest):
		out.Errors = append(out.Errors, "VAULT_TOKEN is not set")
	}
	return transit{}, fmt.Errorf("%s: Vault answered %s: %s", verb, response.Status, strings.Join(strings.Fields(strings.Join(out.Errors, "; ")), " "))
}

func vaultTLS() (*tls.Config, error) {
	const maxPEM = 1 << 20
	config := &tls.Config{ServerName: os.Getenv("VAULT_TLS_SERVER_NAME")}
	if cert, key := os.Getenv("VAULT_CLIENT_CERT"), os.Getenv("VAULT_CLIENT_KEY"); cert != "" || key != "" {
		certPEM, certErr := smallfile.Read(cert, maxPEM)
		keyPEM, keyErr := smallfile.Read(key, maxPEM)
		pair, err := tls.X509KeyPair(certPEM, keyPEM)
		if err := cmp.Or(certErr, keyErr, err); err != nil {
			return nil, fmt.Errorf("VAULT_CLIENT_CERT and VAULT_CLIENT_KEY: %w", err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	if name := os.Getenv("VAULT_CACERT"); name != "" {
		pem, err := smallfile.Read(name, maxPEM)
		if err != nil {
			return nil, fmt.Errorf("VAULT_CACERT: %w", err)
		}
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("VAULT_CACERT: %s holds no certificate", name)
		}
	}
	return config, nil
}

func vaultClient() (*http.Client, error) {
	config, err := vaultTLS()
	if err != nil {
		return nil, err
	}
	return &http.Client{
		Timeout:   30 * time.Second,
		Transport: &http.Transport{Proxy: http.ProxyFromEnvironment, TLSClientConfig: config, DisableKeepAlives: true},
		// A redirect would take the token and the key along.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}, nil
}
