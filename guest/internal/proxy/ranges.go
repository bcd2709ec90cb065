//go:build linux && amd64

package proxy

import (
	"fmt"
	"io"
	"math"
	"net/http"
	"regexp"
	"strconv"
	"sync"
)

// A part is the range of bytes that a workload asked for. It could read a credential
// in pieces too short to be recognised, so the upstream is asked for a margin on each
// side, which is cut off once the whole has been masked.
type part struct {
	// A suffix has no first, and last is then its length.
	first, last, margin int64
	suffix              bool
}

const noEnd = math.MaxInt64 / 2

var oneRange = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^bytes=(\d{0,18})-(\d{0,18})$`) })

// widen returns nil if r is to get the whole resource, which a server may always send.
func widen(r *request, margin int64) *part {
	if r.method != http.MethodGet {
		return nil
	}
	name := "Range"
	if r.fields.get("X-Ms-Range") != "" { // Azure's, which overrules it
		r.fields.remove(name)
		name = "X-Ms-Range"
	}
	asked := oneRange().FindStringSubmatch(r.fields.get(name))
	if asked == nil || asked[1]+asked[2] == "" {
		r.fields.remove(name)
		return nil
	}
	p := &part{margin: margin, suffix: asked[1] == ""}
	p.first, _ = strconv.ParseInt(asked[1], 10, 64) // zero if absent
	p.last, _ = strconv.ParseInt(asked[2], 10, 64)
	from, to := fmt.Sprint(max(p.first-margin, 0)), fmt.Sprint(p.last+margin)
	if p.suffix {
		from = ""
	} else if asked[2] == "" {
		to, p.last = "", noEnd
	}
	r.fields.set(name, "bytes="+from+"-"+to)
	return p
}

// narrow makes r the head of a response for p alone. It returns nil unless a margin, or
// the resource's own end, lies on each side of what is left.
func (p *part) narrow(r *response) *piece {
	var start, end, size int64
	// An unknown size is "*".
	if n, _ := fmt.Sscanf(r.fields.get("Content-Range"), "bytes %d-%d/%d", &start, &end, &size); p == nil || n < 2 {
		return nil
	}
	total := "*"
	if size > 0 {
		total = fmt.Sprint(size)
	}
	first, last := p.first, min(p.last, end)
	if p.suffix {
		first, last = max(end+1-p.last, 0), end
	}
	if end+1 != size {
		last = min(last, end-p.margin)
	}
	if start > max(first-p.margin, 0) {
		return nil
	}
	shown, length := fmt.Sprintf("%d-%d", first, last), last+1-first
	if length <= 0 {
		r.status, shown, length = http.StatusRequestedRangeNotSatisfiable, "*", 0
	}
	r.fields.set("Content-Range", "bytes "+shown+"/"+total)
	r.fields.set("Content-Length", fmt.Sprint(length))
	// These are of the wider part.
	for _, name := range []string{"Transfer-Encoding", "Content-Md5", "Content-Digest", "X-Ms-Content-Crc64"} {
		r.fields.remove(name)
	}
	return &piece{skip: first - start, length: length}
}

// A piece is a writer that passes on length bytes, after it has dropped skip.
type piece struct {
	to           io.Writer
	skip, length int64
}

// of returns the writer for a body that goes to w. A nil piece is all of it.
func (p *piece) of(w io.Writer) io.Writer {
	if p == nil {
		return w
	}
	p.to = w
	return p
}

func (p *piece) Write(b []byte) (int, error) {
	skipped := min(p.skip, int64(len(b)))
	n := min(p.length, int64(len(b))-skipped)
	p.skip, p.length = p.skip-skipped, p.length-n
	_, err := p.to.Write(b[skipped:][:n])
	return len(b), err
}
