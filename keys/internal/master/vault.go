package master

import (
	"bytes"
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
)

// A vault is a key in a transit engine. It reads the variables of Vault's own
// client: VAULT_TOKEN, VAULT_NAMESPACE and VAULT_CACERT.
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
	token := strings.TrimSpace(os.Getenv("VAULT_TOKEN"))
	if token == "" {
		return transit{}, errors.New("VAULT_TOKEN is not set")
	}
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
	request.Header.Set("X-Vault-Token", token)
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
	if err != nil || response.StatusCode != http.StatusOK {
		return transit{}, fmt.Errorf("%s: Vault answered %s: %s", verb, response.Status, strings.Join(strings.Fields(strings.Join(out.Errors, "; ")), " "))
	}
	return out.Data, nil
}

func vaultClient() (*http.Client, error) {
	config := new(tls.Config)
	if name := os.Getenv("VAULT_CACERT"); name != "" {
		pem, err := os.ReadFile(name)
		if err != nil {
			return nil, fmt.Errorf("VAULT_CACERT: %w", err)
		}
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("VAULT_CACERT: %s holds no certificate", name)
		}
	}
	return &http.Client{
		Timeout:   30 * time.Second,
		Transport: &http.Transport{Proxy: http.ProxyFromEnvironment, TLSClientConfig: config, DisableKeepAlives: true},
		// A redirect would take the token and the key along.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}, nil
}
