package erofs

import (
	"maps"
	"slices"
)

const direntSize = 12

var direntTypes = map[uint16]byte{TypeFile: 1, TypeDir: 2, TypeFIFO: 5, TypeSymlink: 7}

// directory encodes dir. Each block holds fixed-size entries, then their names.
// The kernel bisects both blocks and entries, so even "." and ".." take their
// place in byte order, after a name such as "-".
func directory(dir *Node) []byte {
	names := slices.AppendSeq([]string{".", ".."}, maps.Keys(dir.Children))
	slices.Sort(names)

	var b []byte
	for len(names) > 0 {
		b = append(b, zeros[:roundUp(int64(len(b)), BlockSize)-int64(len(b))]...)
		count, used := 0, 0
		for count < len(names) && used+direntSize+len(names[count]) <= BlockSize {
			used += direntSize + len(names[count])
			count++
		}
		nameOffset := count * direntSize
		for _, name := range names[:count] {
			n := dir.Children[name]
			switch name {
			case ".":
				n = dir
			case "..":
				n = dir.parent
			}
			b = le.AppendUint64(b, n.nid)
			b = le.AppendUint16(b, uint16(nameOffset))
			b = append(b, direntTypes[n.Type()], 0)
			nameOffset += len(name)
		}
		for _, name := range names[:count] {
			b = append(b, name...)
		}
		names = names[count:]
	}
	return b
}
