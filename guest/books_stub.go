//go:build linux && amd64

package guest

type books struct{}

func (s *session) discreet(err error) error { return err }
