package collateral

import (
	"fmt"
	"regexp"
	"slices"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/internal/snp"
)

// Intel serves its root's list from another host. Despite the name, it is a CRL.
const intelRootCRL = "https://certificates.trustedservices.intel.com/IntelSGXRootCA.der"

const earlyUpdate = "update=early"

// apiRoots end a service's address as the vendors' own tools are given it, such
// as pccs_url in sgx_default_qcnl.conf. Every route has its own.
var apiRoots = regexp.MustCompile(`(/(sgx|tdx)/certification/v4|/v[cl]ek/v1)?/*$`)

// A route is one place where a request may be answered.
type route struct {
	service *service
	url     string
	// key names the answer in the cache, whichever mirror gave it.
	key string
	// chainHeaders may hold the issuer's certificates.
	chainHeaders []string
	// paced marks the requests that AMD limits.
	paced bool
}

func (s *service) route(path string, chainHeaders ...string) route {
	r := route{service: s, key: path, chainHeaders: chainHeaders}
	if s != nil {
		r.url = s.base + path
	}
	return r
}

// routes lists where to look for r, in order.
func (c *Client) routes(r attest.Request) ([]route, error) {
	product := slices.Contains([]string{snp.Milan, snp.Genoa, snp.Turin}, r.Product)
	hierarchy := product && (r.Signer == snp.VCEK || r.Signer == snp.VLEK)
	switch {
	case r.Kind == attest.KindVCEK && product:
		return []route{c.vcek(r.Product, r)}, nil
	case r.Kind == attest.KindVCEK && r.Product == "":
		return []route{c.vcek(snp.Milan, r), c.vcek(snp.Genoa, r)}, nil
	case r.Kind == attest.KindAMDChain && hierarchy:
		return []route{c.kds.route("/" + r.Signer + "/v1/" + r.Product + "/cert_chain")}, nil
	case r.Kind == attest.KindAMDCRL && hierarchy:
		return []route{c.kds.route("/" + r.Signer + "/v1/" + r.Product + "/crl")}, nil

	case r.Kind == attest.KindTCBInfo:
		return c.editions(r.Update, "/tdx/certification/v4/tcb?fmspc="+r.FMSPC.String(), "&", "TCB-Info-Issuer-Chain", "SGX-TCB-Info-Issuer-Chain"), nil
	case r.Kind == attest.KindQEIdentity:
		return c.editions(r.Update, "/tdx/certification/v4/qe/identity", "?", "SGX-Enclave-Identity-Issuer-Chain"), nil
	case r.Kind == attest.KindPCKCRL && (r.CA == "platform" || r.CA == "processor"):
		return []route{c.pcs.route("/sgx/certification/v4/pckcrl?ca="+r.CA+"&encoding=der", "SGX-PCK-CRL-Issuer-Chain")}, nil
	case r.Kind == attest.KindRootCRL:
		file := c.pcs.route("/IntelSGXRootCA.der")
		if c.pcs != nil && c.pcs.base == IntelPCS {
			file.url = intelRootCRL
			return []route{file}, nil
		}
		// Intel's caching service, the PCCS, has a route of its own for it.
		pccs := c.pcs.route("/sgx/certification/v4/rootcacrl")
		pccs.key = file.key
		return []route{file, pccs}, nil
	}
	return nil, fmt.Errorf("no service answers the request %+v", r)
}

// editions picks Intel's early or standard document. Offline, a standard one in the cache
// is better than none.
func (c *Client) editions(update attest.TCBUpdate, path, separator string, chainHeaders ...string) []route {
	early, standard := c.pcs.route(path+separator+earlyUpdate, chainHeaders...), c.pcs.route(path, chainHeaders...)
	switch {
	case c.early, update == attest.EarlyUpdate && c.pcs != nil:
		return []route{early}
	case update == attest.StandardUpdate:
		return []route{standard}
	case c.pcs == nil:
		return []route{early, standard}
	}
	early.service = nil // only if it is cached
	return []route{standard, early}
}

func (c *Client) vcek(product string, r attest.Request) route {
	query := fmt.Sprintf("blSPL=%d&teeSPL=%d&snpSPL=%d&ucodeSPL=%d", r.TCB.Bootloader, r.TCB.TEE, r.TCB.SNP, r.TCB.Microcode)
	if product == snp.Turin {
		query = fmt.Sprintf("fmcSPL=%d&%s", r.TCB.FMC, query)
	}
	route := c.kds.route(fmt.Sprintf("/vcek/v1/%s/%s?%s", product, r.HWID, query))
	route.paced = true
	return route
}
