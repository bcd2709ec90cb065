package terms

import "slices"

// Varies reports whether two jobs that t allows can differ in something that the
// workload sees. Labels, recipients and the owner's key do not reach it. Nor does it
// count that a job may go without a listed destination or writable folder: that gives
// the workload nothing of the owner's choosing.
func (t *Terms) Varies() bool {
	return slices.ContainsFunc([]choice{t.image, t.skipEntrypoint, t.workdir}, choice.varies) ||
		t.command.anything || len(t.command.lines) > 1 ||
		t.env.varies() || t.inputs.varies() || t.limits.vary() ||
		t.secrets.varies() || len(t.OwnersSecrets()) > 0 ||
		t.interactive || t.writable.anything || len(t.packages.unlocked()) > 0
}

func (c choice) varies() bool {
	return c.anything || len(c.values) > 1 || c.unset && len(c.values) > 0
}

func (t table) varies() bool {
	return t.anything || slices.ContainsFunc(t.names, func(name string) bool { return t.choices[name].varies() })
}

func (in inputs) varies() bool {
	return in.anything || slices.ContainsFunc(slices.Concat(in.code, in.data), func(c input) bool {
		return len(c.digests) != 1 || c.optional || c.pattern != nil
	})
}

func (l limits) vary() bool {
	return slices.ContainsFunc(dimensions, func(dim dimension) bool {
		s, bounded := l[dim.key]
		return !bounded || s.least != s.most
	})
}

// unlocked lists the installers for which the job's owner may choose the versions.
func (p packages) unlocked() (installers []string) {
	for _, e := range ecosystems {
		if t, listed := p[e]; listed && t.lock == "" {
			installers = append(installers, string(e))
		}
	}
	return installers
}
