package manifest

import "slices"

// Within reports whether rules together permit all the traffic that e does. It compares no
// destinations: the caller passes the rules that apply to e's.
//
// A rule that the agent verifies can be within a host-visible one, and an HTTP rule within
// one for raw TCP, but never the other way round.
func Within(e Egress, rules []Egress) bool {
	methods := e.Methods
	if len(methods) == 0 {
		methods = []string{""} // which only a rule for every method permits
	}
	return !slices.ContainsFunc(methods, func(method string) bool {
		return !slices.ContainsFunc(rules, func(a Egress) bool {
			return (a.HostVisible || !e.HostVisible) && (e.IsHTTP() || !a.IsHTTP()) && a.Permits(method, e.Path)
		})
	})
}
