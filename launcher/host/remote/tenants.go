package remote

import (
	"crypto/subtle"
	"io/fs"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"

	"golang.org/x/time/rate"
)

const (
	// A tenant gets requestRate requests a second, and maxRequests at once.
	requestRate = 200
	maxRequests = 256
)

var errUnauthenticated = refuse(codeUnauthenticated, "the runner does not accept the token: it is unknown, revoked or expired")

// A roster is a home's register as it is now.
type roster struct {
	home Home

	mu   sync.Mutex
	seen fs.FileInfo
	last *register
}

func (r *roster) current() (*register, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	info, err := os.Stat(r.home.path(tenantsFile))
	if err == nil && r.last != nil && r.seen != nil && os.SameFile(info, r.seen) && info.ModTime().Equal(r.seen.ModTime()) && info.Size() == r.seen.Size() {
		return r.last, nil
	}
	r.seen = info
	r.last, err = r.home.register()
	return r.last, err
}

// A caller is someone who has been authenticated.
type caller struct {
	*Tenant
	token   string // its id
	account *account
}

func (s *Server) authenticate(r *http.Request) (caller, error) {
	text, _ := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
	given, err := parseCredential(text)
	if err != nil {
		return caller{}, errUnauthenticated
	}
	register, err := s.roster.current()
	if err != nil {
		return caller{}, err
	}
	tenant, token, ok := register.token(given.id)
	if hash := given.hash(); !ok || subtle.ConstantTimeCompare(hash[:], token.SHA256[:]) != 1 || token.expired() {
		return caller{}, errUnauthenticated
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return caller{tenant, token.ID, s.account(tenant)}, nil
}

// account needs the lock.
func (s *Server) account(tenant *Tenant) *account {
	if s.accounts[tenant.ID] == nil {
		s.accounts[tenant.ID] = &account{
			name: tenant.Name, vms: make(map[string]*vm), pools: make(map[poolKey]*pool), streams: make(map[streamID]*stream),
			rate: rate.NewLimiter(requestRate, 2*requestRate),
		}
	}
	return s.accounts[tenant.ID]
}

// revoke ends what tokens and tenants that are gone have left behind.
func (s *Server) revoke() {
	if register := s.revokeVMs(); register != nil && s.store != nil {
		s.store.removeAllBut(func(id string) bool {
			latest, err := s.roster.current() // a tenant may have been made, and have uploaded, since
			return err != nil || latest.has(id)
		})
		s.shelves.remove(register.Removed)
	}
}

func (r *register) has(id string) bool {
	return slices.ContainsFunc(r.Tenants, func(t Tenant) bool { return t.ID == id })
}

func (s *Server) revokeVMs() *register {
	s.mu.Lock()
	defer s.mu.Unlock()
	register, err := s.roster.current()
	if err != nil {
		return nil // a slip in editing the file ends nobody's job
	}
	for id, a := range s.accounts {
		for _, v := range a.vms {
			if !register.has(id) {
				v.end(errRevoked)
			}
		}
		for _, st := range a.streams {
			if _, token, ok := register.token(st.token); !ok || token.expired() {
				st.cancel(errRevoked)
			}
		}
	}
	return register
}
