package conditions

import (
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
	"github.com/cloister/cloister/policies/internal/rule"
)

var egressField = field{
	Key: mapping.Key{Name: "egress", Schema: document.Named("egress",
		document.List(document.Either(destinationSchema, egressKeys.Schema())).About("The only places to which the job may connect"))},
	covers:    parts{"Manifest": {"Egress"}, "Egress": {"Host", "Port", "HostVisible", "Methods", "Path"}},
	read:      func(cs *Conditions, v document.Value) { cs.egress = readEgress(v) },
	judge:     func(cs *Conditions, j job) finding { return judgeEgress(cs.egress, j.Egress) },
	draft:     func(d *draft) (string, string) { return both(draftEgress(d.Egress)) },
	variables: func(j job) rule.Variables { return rule.Variables{"egress": rule.Of(destinations(j.Egress))} },
	readTest:  func(j job, v document.Value) { j.Egress = readEgress(v) },
}

var destinationSchema = document.Matching(`^\S+:[0-9]+$`)

var egressKeys = mapping.Keys{
	{Name: "to", Schema: destinationSchema, About: "HOST:PORT", Advice: "give HOST:PORT"},
	{Name: "host_visible", Schema: document.BoolSchema, About: "The host may read this traffic"},
	{Name: "methods", Schema: document.Some(document.TextSchema), About: "The only HTTP methods"},
	{Name: "path", Schema: document.TextSchema, About: "The only path, with all below it"},
}

func readEgress(v document.Value) []manifest.Egress {
	var rules []manifest.Egress
	for _, item := range v.List() {
		var e manifest.Egress
		if item.IsMap() {
			f := egressKeys.Read(item)
			item, e.HostVisible = f.Get("to"), f.Get("host_visible").Bool()
			for _, method := range f.Get("methods").Some() {
				text, _ := method.Text()
				e.Methods = append(e.Methods, strings.ToUpper(text))
			}
			if methods := f.Get("methods"); methods.Present() && len(e.Methods) == 0 {
				methods.Faultf("lists nothing; leave the key out to allow every method")
			}
			slices.Sort(e.Methods)
			e.Path, _ = f.Get("path").Text()
		}
		text, ok := item.Text()
		if !ok {
			continue
		}
		host, port, err := net.SplitHostPort(text)
		n, _ := strconv.Atoi(port) // zero is refused below
		if err != nil || host == "" || strings.Contains(host, " ") || n < 1 || n > 65535 {
			item.Faultf("want HOST:PORT such as api.example.com:443, got %s; leave the key out to allow no egress", document.Quote(text))
			continue
		}
		e.Host, e.Port = manifest.FoldHost(host), uint16(n)
		if _, isRange := e.Range(); isRange && !e.HostVisible {
			item.Faultf(`the agent cannot verify an address; write {to: %s, host_visible: true}`, strconv.Quote(text))
		} else if err := e.Validate(); err != nil {
			item.Faultf("%s %v", document.Quote(text), err)
		}
		rules = append(rules, e)
	}
	return rules
}

func destinations(rules []manifest.Egress) []string {
	var all []string
	for _, e := range rules {
		all = append(all, e.Destination())
	}
	return all
}

// judgeEgress compares hosts as text, so a wildcard or a range in a manifest needs
// the same one in the policy.
func judgeEgress(allowed, rules []manifest.Egress) finding {
	var problems []string
	for _, e := range rules {
		listed := slices.DeleteFunc(slices.Clone(allowed), func(a manifest.Egress) bool { return a.Port != e.Port || a.Host != manifest.FoldHost(e.Host) })
		switch to := document.Quote(e.Destination()); {
		case manifest.Within(e, listed):
		case len(listed) == 0:
			problems = append(problems, to+" is not in the policy")
		case e.HostVisible && !slices.ContainsFunc(listed, func(a manifest.Egress) bool { return a.HostVisible }):
			problems = append(problems, to+" is visible to the host, which the policy does not allow")
		default:
			problems = append(problems, to+" allows more methods or paths than the policy does")
		}
	}
	// A rule for one name narrows a wildcard, so a job may not leave it out.
	for _, a := range allowed {
		for _, e := range manifest.Match(rules, a.Host, a.Port) {
			if e.Host != a.Host && !manifest.Within(e, manifest.Match(allowed, a.Host, a.Port)) {
				problems = append(problems, document.Quote(e.Destination())+" covers "+document.Quote(a.Host)+", which needs the policy's narrower rule")
			}
		}
	}
	return finding{Expected: list(destinations(allowed)), Actual: list(destinations(rules))}.unless("egress to", problems)
}

func draftEgress(rules []manifest.Egress) (text string) {
	for _, e := range rules {
		text += "\n- to: " + scalar(e.Destination())
		if e.HostVisible {
			text += "\n  host_visible: true"
		}
		if len(e.Methods) > 0 {
			text += "\n  methods: " + flow(e.Methods)
		}
		if e.Path != "" {
			text += "\n  path: " + scalar(e.Path)
		}
	}
	return text
}
