package host

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"

	"github.com/cloister/cloister/guest/wire"
)

// tunnel connects through an HTTP proxy. It asks by name, as proxies filter by name.
func (g *guestGateway) tunnel(ctx context.Context, proxy *url.URL, to wire.Destination) (net.Conn, wire.Reach) {
	port, known := map[string]string{"http": "80", "https": "443"}[proxy.Scheme]
	if !known {
		return nil, wire.ProxyFailed
	}
	raw, err := g.dial(ctx, net.JoinHostPort(proxy.Hostname(), cmp.Or(proxy.Port(), port)))
	if err != nil {
		return nil, wire.ProxyFailed
	}
	conn := raw
	if proxy.Scheme == "https" {
		conn = tls.Client(raw, &tls.Config{ServerName: proxy.Hostname()})
	}
	stop := context.AfterFunc(ctx, func() { _ = raw.Close() })
	if err := askProxy(conn, proxy.User, to); !stop() || err != nil {
		_ = raw.Close()
		return nil, wire.ProxyFailed
	}
	return conn, wire.Reached
}

// askProxy writes a destination that a rule has matched, and so is safe in a header.
func askProxy(conn net.Conn, user *url.Userinfo, to wire.Destination) error {
	request := fmt.Sprintf("CONNECT %s HTTP/1.1\r\nHost: %[1]s\r\n", to)
	if user != nil {
		password, _ := user.Password()
		request += "Proxy-Authorization: Basic " + base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password)) + "\r\n"
	}
	if _, err := io.WriteString(conn, request+"\r\n"); err != nil {
		return err
	}
	// A byte at a time, since what follows is the upstream's.
	var head []byte
	for next := make([]byte, 1); !bytes.HasSuffix(head, []byte("\r\n\r\n")); head = append(head, next...) {
		if _, err := io.ReadFull(conn, next); err != nil || len(head) > 16<<10 {
			return cmp.Or(err, errors.New("the answer is too long"))
		}
	}
	response, err := http.ReadResponse(bufio.NewReader(bytes.NewReader(head)), &http.Request{Method: http.MethodConnect})
	if err != nil {
		return err
	}
	if _ = response.Body.Close(); response.StatusCode/100 != 2 {
		return errors.New(response.Status)
	}
	return nil
}
