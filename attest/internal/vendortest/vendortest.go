// Package vendortest answers for AMD's KDS and Intel's PCS in tests, by the
// routes and headers that the vendors document.
package vendortest

import (
	"fmt"
	"net/http"
	"net/url"
	"path"
	"strings"
)

// Files is what there is to serve, under the names of attest.Result.Collateral.
// A VCEK is under the path and query of its request.
type Files map[string][]byte

var intelRoutes = map[string]struct{ file, header string }{
	"/tdx/certification/v4/tcb":         {"tcb_info.json", "TCB-Info-Issuer-Chain"},
	"/tdx/certification/v4/qe/identity": {"qe_identity.json", "SGX-Enclave-Identity-Issuer-Chain"},
	"/sgx/certification/v4/pckcrl":      {"pck_crl.der", "SGX-PCK-CRL-Issuer-Chain"},
	"/IntelSGXRootCA.der":               {"root_crl.der", ""},
}

// Get answers a URL without a network. It is go-tdx-guest's getter.
func (f Files) Get(address string) (map[string][]string, []byte, error) {
	u, err := url.Parse(address)
	if err != nil {
		return nil, nil, err
	}
	header, name := http.Header{}, u.RequestURI()
	if route, ok := intelRoutes[u.Path]; ok {
		if name = route.file; route.header != "" {
			chain := f[strings.TrimSuffix(name, path.Ext(name))+"_issuer_chain.pem"]
			header.Set(route.header, strings.ReplaceAll(url.QueryEscape(string(chain)), "+", "%20"))
		}
	} else if file, ok := map[string]string{"crl": "crl.der", "cert_chain": "cert_chain.pem"}[path.Base(u.Path)]; ok {
		name = file
	}
	if f[name] == nil {
		return nil, nil, fmt.Errorf("nothing at %s", address)
	}
	return header, f[name], nil
}

func (f Files) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	header, body, err := f.Get(r.URL.String())
	if err != nil {
		http.NotFound(w, r)
		return
	}
	for name, values := range header {
		w.Header()[name] = values
	}
	_, _ = w.Write(body) // the client reports what it misses
}

// KDS is go-sev-guest's getter.
type KDS struct{ Files Files }

// Get answers a URL without a network.
func (k KDS) Get(address string) ([]byte, error) {
	_, body, err := k.Files.Get(address)
	return body, err
}
