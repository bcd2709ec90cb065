package manifest

import (
	"strings"
	"testing"
)

func TestWithin(t *testing.T) {
	for _, c := range []struct {
		rule, allowed string
		want          bool
	}{
		{"a.test", "a.test", true},
		{"a.test", "tcp://a.test:443", true},
		{"a.test/v1", "http://a.test:443/v1", true},
		{"http://a.test", "tcp://a.test:80", true},
		{"tcp://a.test:443", "a.test", false},
		{"http://a.test:443", "a.test", false},
		{"tcp://a.test:80", "http://a.test", false},
		{"a.test", "http://a.test:443/v1", false},

		{"GET,POST a.test/x", "GET a.test;POST a.test", true},
		{"GET,POST a.test/x", "GET a.test/x;POST a.test/y", false},
		{"GET,POST http://a.test:443", "GET http://a.test:443;POST a.test", false},
		{"a.test", "GET a.test;POST a.test", false},
		{"a.test/v10", "a.test/v1", false},
	} {
		var rules []Egress
		for text := range strings.SplitSeq(c.rule+";"+c.allowed, ";") {
			e, err := ParseEgress(text)
			if rules = append(rules, e); err != nil {
				t.Fatal(err)
			}
		}
		if got := Within(rules[0], rules[1:]); got != c.want || Within(rules[0], nil) {
			t.Errorf("%q within %q: got %v, and within no rules %v", c.rule, c.allowed, got, Within(rules[0], nil))
		}
	}
}
