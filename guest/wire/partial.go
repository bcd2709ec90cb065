package wire

import (
	"crypto/sha256"
	"fmt"
	"path"
	"strings"
)

// PartialName returns the path under which a file is saved if its workload was cut
// short. A name with no room for the suffix has its end replaced by a digest.
func PartialName(name string) string {
	const suffix, maxName, digestBytes = ".partial", 255, 8
	dir, base := path.Split(name)
	if len(base)+len(suffix) > maxName {
		sum := sha256.Sum256([]byte(base))
		base = fmt.Sprintf("%s~%x", strings.ToValidUTF8(base[:maxName-len(suffix)-2*digestBytes-1], ""), sum[:digestBytes])
	}
	return dir + base + suffix
}
