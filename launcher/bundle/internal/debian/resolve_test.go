package debian

import (
	"fmt"
	"strings"
	"testing"
)

// indexOf takes lines of "name version fields", with ";" between fields.
func indexOf(t *testing.T, lines ...string) *Index {
	var text strings.Builder
	for _, line := range lines {
		f := strings.SplitN(line+" ", " ", 3)
		fmt.Fprintf(&text, "Package: %s\nVersion: %s\nFilename: pool/%[1]s_%[3]s_all.deb\nSize: 1\nSHA256: %064[4]d\n%s\n\n",
			f[0], f[1], f[1][strings.Index(f[1], ":")+1:], 0, strings.ReplaceAll(strings.TrimSpace(f[2]), ";", "\n"))
	}
	x := &Index{newest: map[string]*entry{}}
	must(t, parseIndex(strings.NewReader(text.String()), "trixie", x.add))
	return x
}

func TestResolve(t *testing.T) {
	for name, c := range map[string]struct {
		index         []string
		want, refusal string
	}{
		"depends and pre-depends": {[]string{"a 1 Depends: b:any;Pre-Depends: c (>= 1);Recommends: d", "b 1", "c 2", "d 1"}, "a=1 b=1 c=2", ""},
		"cycle":                   {[]string{"a 1 Depends: b", "b 1 Depends: a"}, "a=1 b=1", ""},
		"newest by Debian's rule": {[]string{"a 1.9", "a 1.10", "a 1.10~rc1"}, "a=1.10", ""},
		"epoch":                   {[]string{"a 1:1", "a 2"}, "a=1:1", ""},
		"first alternative":       {[]string{"a 1 Depends: c | b", "b 1", "c 1"}, "a=1 c=1", ""},
		"alternative too old":     {[]string{"a 1 Depends: c (>> 1) | b (<= 1)", "b 1", "c 1"}, "a=1 b=1", ""},
		"alternative at hand":     {[]string{"a 1 Depends: b, c | b", "b 1", "c 1"}, "a=1 b=1", ""},
		"virtual":                 {[]string{"a 1 Depends: v", "c 1 Provides: v", "b 1 Provides: w, v"}, "a=1 b=1", ""},
		"virtual with a version":  {[]string{"a 1 Depends: v (= 2)", "b 2 Provides: v", "c 1 Provides: v (= 2)"}, "a=1 c=1", ""},
		"left out":                {[]string{"a 1 Depends: dpkg (>= 1)", "dpkg 1"}, "a=1", ""},
		"missing":                 {[]string{"b 1"}, "", "no package a"},
		"missing dependency":      {[]string{"a 1 Depends: b"}, "", `a needs "b"`},
		"wrong version":           {[]string{"a 1 Depends: b (<< 2)", "b 2"}, "", `a needs "b (<< 2)"`},
		"unreadable dependency":   {[]string{"a 1 Depends: b (", "b 2"}, "", `a needs "b ("`},
		"path out of the pool":    {[]string{"a 1 Filename: pool/../a_1_all.deb"}, "", "not a path in the archive's pool"},
		"path of another version": {[]string{"a 1 Filename: pool/a_0_all.deb"}, "", "not the file of version 1"},
		"no hash":                 {[]string{"a 1 SHA256: none"}, "", "not a SHA-256"},
		"too large":               {[]string{"a 1 Size: 99999999999999999999"}, "", "size"},
	} {
		t.Run(name, func(t *testing.T) {
			packages, err := indexOf(t, c.index...).Resolve([]string{"a"}, []string{"dpkg"})
			if c.refusal != "" {
				wantError(t, err, c.refusal)
				return
			}
			var got []string
			for _, p := range packages {
				got = append(got, p.Name+"="+p.Version)
			}
			if err != nil || strings.Join(got, " ") != c.want {
				t.Errorf("got %v, %v; want %s", got, err, c.want)
			}
		})
	}
}

func TestTarget(t *testing.T) {
	x := indexOf(t, "meta 1 Depends: k1 (= 1)", "meta 2 Depends: k2 (= 2)", "k1 1", "k2 2 Depends: absent", "two 1 Depends: k1, k2", "early 1 Depends: k3")
	if p, err := x.Target("meta"); err != nil || p.Name != "k2" {
		t.Errorf("target = %v, %v", p, err)
	}
	for meta, refusal := range map[string]string{"two": "names 2 packages", "early": `needs "k3"`, "none": "no package none"} {
		_, err := x.Target(meta)
		wantError(t, err, refusal)
	}
}
