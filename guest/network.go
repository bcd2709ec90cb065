//go:build linux && amd64

package guest

import "github.com/cloister/cloister/guest/confine"

// openNetwork gives the workload its way out, if the manifest has one. The
// activity log is complete once stop has returned.
func (s *session) openNetwork(*confine.Spec) (stop func(), err error) {
	if len(s.manifest.Egress) > 0 {
		return nil, refuse("this agent does not offer egress")
	}
	return func() {}, nil
}
