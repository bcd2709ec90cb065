// Package collateral finds certificates, revocation lists and TCB documents.
package collateral

import (
	"context"
	"errors"

	"github.com/cloister/cloister/attest"
)

// The vendors' services.
const (
	AMDKDS   = "https://kdsintf.amd.com"
	IntelPCS = "https://api.trustedservices.intel.com"
)

// Options say where collateral may come from. The zero value names no place.
type Options struct {
	// CacheDir keeps what was fetched. Empty means memory only.
	CacheDir string
	// KDS and PCS are base URLs: AMDKDS, IntelPCS or a mirror. Empty means
	// that the service is never contacted, so leave both empty to be offline.
	KDS, PCS string
}

// A Client is an attest.Source.
type Client struct{}

// New returns a Client.
func New(o Options) (*Client, error) { return nil, errors.ErrUnsupported }

// Fetch implements attest.Source.
func (c *Client) Fetch(ctx context.Context, r attest.Request, usable func([][]byte) bool) ([][]byte, error) {
	return nil, errors.ErrUnsupported
}

// Save writes files, such as attest.Result.Collateral, into dir.
func Save(dir string, files []attest.File) error { return errors.ErrUnsupported }
