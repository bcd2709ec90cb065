package conditions

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
	"github.com/cloister/cloister/policies/internal/rule"
)

var packagesField = field{
	Key: mapping.Key{Name: "packages", Schema: document.Named("packages", installerKeys.Schema().About("What the package gate may let through"))},
	covers: parts{
		"Network": {"Packages"}, "Packages": {"Pip", "NPM"}, "Index": {"URL", "Hosts", "Allow", "Deny", "Trust", "Lock", "Before"}, "Pin": {"Name", "Digests"},
	},
	read:  func(cs *Conditions, v document.Value) { cs.packages = readPackages(v) },
	judge: func(cs *Conditions, j job) finding { return cs.packages.judge(j.Network.Packages, j.now) },
	draft: func(d *draft) (string, string) { return both(draftPackages(d.Network.Packages)) },
	variables: func(j job) rule.Variables {
		return rule.Variables{"packages": rule.Of(packageIndexes(j.Network.Packages))}
	},
	readTest: func(j job, v document.Value) { j.Network.Packages = readTestPackages(v) },
}

var (
	ecosystems  = []manifest.Ecosystem{manifest.Pip, manifest.NPM}
	namesSchema = document.Some(document.TextSchema)
	indexKeys   = mapping.Keys{
		{Name: "index", Schema: document.Matching("^https://"), About: "The URL of the index", Advice: "give its URL, such as https://pypi.org/simple/"},
		{Name: "hosts", Schema: namesSchema, About: "Other hosts on which it may keep files"},
		{Name: "allow", Schema: namesSchema, About: "The only packages, or any"},
		{Name: "deny", Schema: namesSchema, About: "Packages that the job must deny"},
		{Name: "trust", Schema: namesSchema, About: "Near misses of popular names that the job may trust"},
		{Name: "lock", Schema: mapping.Hex, About: `The digest of the job's lock, from "cloister policy init"`},
		{Name: "min_age", Schema: document.Either(document.Matching(`^[0-9]+d$`), document.DurationSchema), About: "The job's minimum age must be this or more"},
	}
	installerKeys = func() (keys mapping.Keys) {
		index := indexKeys.Schema()
		index.AnyOf = []document.Schema{{Required: []string{"allow"}}, {Required: []string{"lock"}}}
		for _, e := range ecosystems {
			keys = append(keys, mapping.Key{Name: string(e), Schema: document.Named("index", index)})
		}
		return keys
	}()
)

const (
	day = 24 * time.Hour
	// ageSlack allows for an owner's clock that is ahead of the judge's.
	ageSlack = 5 * time.Minute
)

// packages holds the conditions for each installer that a job may use.
type packages map[manifest.Ecosystem]indexLimits

// indexLimits are the loosest settings that a job may have for one installer's index.
type indexLimits struct {
	manifest.Index // without Lock and Before
	lock           string
	minAge         time.Duration
}

func readPackages(v document.Value) packages {
	p, f := packages{}, installerKeys.Read(v)
	for _, e := range ecosystems {
		if value := f.Get(string(e)); value.Present() {
			p[e] = readIndex(value, e)
		}
	}
	return p
}

func readIndex(v document.Value, e manifest.Ecosystem) (t indexLimits) {
	f := indexKeys.Read(v)
	names := func(v document.Value, spell func(string) (string, bool)) (all []string) {
		for _, item := range v.Some() {
			text, isText := item.Text()
			name, ok := spell(text)
			if all = append(all, name); isText && (!ok || item.Is("any")) {
				item.Faultf("want the name of a package of %s, got %s", e, document.Quote(text))
			}
		}
		return all
	}
	index := f.Get("index")
	if url, ok := index.Text(); ok && !strings.HasPrefix(url, "https://") {
		index.Faultf("want a URL that starts with https://")
	} else {
		t.URL = strings.TrimRight(url, "/") + "/"
	}
	for _, item := range f.Get("hosts").Some() {
		host, _ := item.Text()
		t.Hosts = append(t.Hosts, strings.TrimSuffix(host, ":443"))
	}
	if lock := f.Get("lock"); lock.Present() {
		t.lock = fmt.Sprintf("%x", lock.Hex(`a lock's digest, from "cloister policy init"`, 32))
	} else {
		f.Need("allow", `list the packages, give a lock, or write "allow: any"`)
	}
	if allow := f.Get("allow"); !allow.Is("any") {
		t.Allow = names(allow, e.Pattern)
	}
	t.Deny, t.Trust = names(f.Get("deny"), e.Pattern), names(f.Get("trust"), e.Name)
	if age := f.Get("min_age"); age.Present() {
		text, _ := age.Text()
		if days, err := strconv.ParseUint(strings.TrimSuffix(text, "d"), 10, 15); err == nil && strings.HasSuffix(text, "d") {
			t.minAge = time.Duration(days) * day
		} else {
			t.minAge = age.Duration()
		}
	}
	return t
}

func (p packages) judge(m manifest.Packages, now time.Time) finding {
	var allowed, problems []string
	for _, e := range ecosystems {
		t, listed := p[e]
		if listed {
			allowed = append(allowed, string(e)+"="+t.URL)
		}
		switch x := m.Index(e); {
		case x.URL == "":
		case !listed:
			problems = append(problems, string(e)+" is not in the policy")
		default:
			for _, problem := range t.problems(x, now) {
				problems = append(problems, string(e)+" "+problem)
			}
		}
	}
	return finding{Expected: list(allowed), Actual: list(packageIndexes(m))}.unless("the package gate for", problems)
}

func (t indexLimits) problems(x *manifest.Index, now time.Time) (found []string) {
	unless := func(ok bool, before, text, after string) {
		if !ok {
			found = append(found, before+" "+document.Quote(text)+after)
		}
	}
	const unlisted = ", which is not in the policy"
	unless(x.URL == t.URL, "reads", x.URL, unlisted)
	for _, host := range x.Hosts {
		unless(slices.Contains(t.Hosts, host), "reads from", host, unlisted)
	}
	if len(t.Allow) > 0 {
		// A job's names are bounded by its allow list or, without one, by its lock.
		names := x.Allow
		if len(names) == 0 {
			for _, pin := range x.Lock {
				names = append(names, pin.Name)
			}
		}
		unless(len(names) > 0, "allows", "*", unlisted)
		for _, name := range names {
			unless(manifest.MatchPackage(t.Allow, name), "allows", name, unlisted)
		}
	}
	for _, name := range t.Deny {
		unless(manifest.MatchPackage(x.Deny, name), "does not deny", name, ", as the policy requires")
	}
	for _, name := range x.Trust {
		unless(slices.Contains(t.Trust, name), "trusts", name, unlisted)
	}
	unless(t.lock == "" || t.lock == lockDigest(x), "has the lock", cmp.Or(lockDigest(x), "none"), unlisted)
	if t.minAge > 0 {
		unless(x.Before != 0 && x.Before <= now.Add(ageSlack-t.minAge).Unix(), "has a minimum age below", ageText(t.minAge), ", which the policy requires")
	}
	return found
}

func ageText(age time.Duration) string {
	if age%day == 0 {
		return strconv.Itoa(int(age/day)) + "d"
	}
	return age.String()
}

// packageIndexes lists a job's indexes as INSTALLER=URL.
func packageIndexes(m manifest.Packages) (all []string) {
	for _, e := range ecosystems {
		if x := m.Index(e); x.URL != "" {
			all = append(all, string(e)+"="+x.URL)
		}
	}
	return all
}

func draftPackages(m manifest.Packages) (text string) {
	for _, e := range ecosystems {
		x := m.Index(e)
		if x.URL == "" {
			continue
		}
		block := "\nindex: " + scalar(x.URL)
		for _, l := range []struct {
			key   string
			items []string
		}{{"hosts", x.Hosts}, {"allow", x.Allow}, {"deny", x.Deny}, {"trust", x.Trust}} {
			if len(l.items) > 0 {
				block += "\n" + l.key + ": " + flow(l.items)
			}
		}
		if len(x.Lock) > 0 {
			block += "\nlock: " + x.LockDigest()
		} else if len(x.Allow) == 0 {
			block += "\nallow: any"
		}
		if age := time.Since(time.Unix(x.Before, 0)).Truncate(time.Minute); x.Before != 0 && age > 0 {
			block += "\nmin_age: " + ageText(age)
		}
		text += "\n" + mapping.Entry(string(e), block)
	}
	return text
}

// readTestPackages reads the job of a policy's test, which is spelled like the conditions.
func readTestPackages(v document.Value) (m manifest.Packages) {
	for e, t := range readPackages(v) {
		if t.lock != "" {
			t.Lock = []manifest.Pin{{Digests: []string{t.lock}}}
		}
		if t.minAge > 0 {
			t.Before = time.Now().Add(-t.minAge).Unix()
		}
		*m.Index(e) = t.Index
	}
	return m
}

// lockDigest returns the digest of x's lock. A test's job has only the digest,
// and keeps it in a pin with no name, which no valid manifest has.
func lockDigest(x *manifest.Index) string {
	if len(x.Lock) == 1 && x.Lock[0].Name == "" && len(x.Lock[0].Digests) == 1 {
		return x.Lock[0].Digests[0]
	}
	return x.LockDigest()
}
