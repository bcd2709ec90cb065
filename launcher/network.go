package launcher

import (
	"cmp"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
)

// Network says where a workload may connect.
type Network struct {
	// Allow lists the rules. [manifest.ParseEgress] reads one from text.
	Allow []manifest.Egress
	// Roots are trusted for upstreams, besides the public ones.
	Roots []*x509.Certificate
	// Credentials are those of the job's Secrets that the workload can use and not
	// read. One with no Header is sent as "Authorization: Bearer", or with its Scheme.
	Credentials []manifest.Credential
	// MaxUpload and MaxDownload cap the bytes of all connections. Zero means no cap.
	MaxUpload, MaxDownload int64
	// Packages says what pip and npm may install.
	Packages Packages
}

// describeNetwork comes before describeSecrets.
func (p *plan) describeNetwork() (err error) {
	n, m := p.job.Network, &p.manifest.Network
	for _, e := range n.Allow {
		if !slices.ContainsFunc(p.manifest.Egress, func(other manifest.Egress) bool { return other.String() == e.String() }) {
			p.manifest.Egress = append(p.manifest.Egress, e)
		}
	}
	for _, root := range n.Roots {
		m.Roots = append(m.Roots, root.Raw)
	}
	for _, c := range n.Credentials {
		if c.Header == "" {
			c.Header, c.Scheme = "authorization", cmp.Or(c.Scheme, "Bearer")
		}
		c.Host, c.Header = manifest.FoldHost(c.Host), strings.ToLower(c.Header)
		m.Credentials = append(m.Credentials, c)
		i := slices.IndexFunc(p.job.Secrets, func(s Secret) bool { return s.Name == c.Secret })
		if i < 0 {
			return fmt.Errorf("a credential names none of the job's secrets: add --secret NAME=@FILE for the one that goes to %q", c.Host)
		} else if s := p.job.Secrets[i]; s.Broker == nil {
			if _, err := c.Text(s.Value); err != nil {
				return err
			}
		}
	}
	m.MaxUpload, m.MaxDownload = n.MaxUpload, n.MaxDownload
	m.Packages, err = n.Packages.describe()
	return err
}
