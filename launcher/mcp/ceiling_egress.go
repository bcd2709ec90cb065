package mcp

import (
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
)

// narrowEgress reads a model's rules, and refuses unless all that they permit, most does.
func narrowEgress(most []manifest.Egress, texts []string) ([]manifest.Egress, error) {
	if len(texts) > manifest.MaxEgress {
		return nil, badArgument("allow", "has more than %d rules", manifest.MaxEgress)
	}
	var rules []manifest.Egress
	spelledOut := map[string]bool{}
	for _, text := range texts {
		e, err := manifest.ParseEgress(text)
		if err != nil {
			return nil, badArgument("allow", "has %s, which %v", quote(text), err)
		}
		above := governing(most, e)
		if !manifest.Within(e, ofKind(e, above)) {
			return nil, badArgument("allow", "has %s, which is not within what is allowed: %s", quote(text), list(ruleTexts(most)))
		}
		if rules = append(rules, e); above[0].Host != e.Host {
			spelledOut[e.Host] = true
		}
	}
	// A wildcard stands for only so many names, as each can carry data to the resolver.
	if len(spelledOut) > manifest.MaxWildcardNames {
		return nil, badArgument("allow", "names more than %d hosts of wildcards", manifest.MaxWildcardNames)
	}
	// A rule for one name hides a wildcard's, so to leave it out may widen.
	for _, a := range most {
		for _, e := range manifest.Match(rules, a.Host, a.Port) {
			if !manifest.Within(e, ofKind(e, manifest.Match(most, a.Host, a.Port))) {
				return nil, badArgument("allow", "has %s, which covers %s: add %s", quote(e.String()), a.Host, quote(a.String()))
			}
		}
	}
	return rules, nil
}

// governing returns the rules of most that would judge e's connections. A part of a range
// has none: a rule reaches private and metadata addresses by being narrow, so 10.0.0.0/8
// allows what 0.0.0.0/0 does not.
func governing(most []manifest.Egress, e manifest.Egress) []manifest.Egress {
	if _, isRange := e.Range(); !isRange && !strings.HasPrefix(e.Host, "*.") {
		return manifest.Match(most, e.Host, e.Port)
	}
	return slices.DeleteFunc(slices.Clone(most), func(a manifest.Egress) bool { return a.Host != e.Host || a.Port != e.Port })
}

// ofKind returns the rules that are of e's kind: https, http or tcp. A model may not change
// the kind, because an https rule would bring the host's credential to a port that had none.
func ofKind(e manifest.Egress, rules []manifest.Egress) []manifest.Egress {
	return slices.DeleteFunc(slices.Clone(rules), func(a manifest.Egress) bool { return a.HostVisible != e.HostVisible || a.IsHTTP() != e.IsHTTP() })
}

// verifies reports whether an https rule reaches host.
func verifies(rules []manifest.Egress, host string) bool {
	return slices.ContainsFunc(rules, func(e manifest.Egress) bool {
		matched := manifest.Match(rules, manifest.FoldHost(host), e.Port)
		return len(matched) > 0 && !matched[0].HostVisible
	})
}

func ruleTexts(rules []manifest.Egress) []string {
	texts := []string{}
	for _, e := range rules {
		texts = append(texts, e.String())
	}
	return texts
}
