package wire

import (
	"path"
	"strings"
	"testing"
	"unicode/utf8"
)

func TestPartialName(t *testing.T) {
	if fits := "a/" + strings.Repeat("b", 247); PartialName(fits) != fits+".partial" {
		t.Errorf("a name that fits became %q", PartialName(fits))
	}
	long := "a/b" + strings.Repeat("é", 126)
	one, other := PartialName(long+"1"), PartialName(long+"2")
	if one == other || len(path.Base(one)) > 255 || !strings.HasPrefix(one, "a/bé") || !strings.HasSuffix(one, ".partial") || !utf8.ValidString(one) {
		t.Errorf("two long names became %q and %q", one, other)
	}
}
