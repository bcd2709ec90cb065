package launcher

import (
	"os"
	"path/filepath"
	"strings"
)

// withoutClimbs returns a name for the same file that package filepath can work on. That
// takes "link/.." for ".", where the system takes it for the parent of the link's target.
func withoutClimbs(name string) string {
	last := strings.LastIndex("/"+name+"/", "/../")
	if last < 0 {
		return name
	}
	head, err := filepath.EvalSymlinks(name[:last+2])
	if err != nil {
		return name
	}
	return head + name[last+2:]
}

// absolute leaves out names that are empty.
func absolute(names ...string) (all []string) {
	wd, _ := os.Getwd() // which may be spelled with links
	for _, name := range names {
		if strings.Contains("/"+name+"/", "/../") && !filepath.IsAbs(name) {
			name = wd + "/" + name
		}
		if abs, err := filepath.Abs(withoutClimbs(name)); err == nil && name != "" {
			all = append(all, abs)
		}
	}
	return all
}

// holds reports whether inner is outer or lies below it, as it is spelled or as its links lead.
func holds(outer, inner string) bool {
	want, err := os.Stat(outer)
	if err != nil {
		return false
	}
	for _, spelled := range absolute(inner) {
		resolved, _ := filepath.EvalSymlinks(spelled)
		for _, name := range []string{spelled, resolved} {
			for below := ""; name != below; name, below = filepath.Dir(name), name {
				if info, err := os.Stat(name); err == nil && os.SameFile(info, want) {
					return true
				}
			}
		}
	}
	return false
}
