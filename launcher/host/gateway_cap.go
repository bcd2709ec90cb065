package host

import (
	"errors"
	"io"
	"sync/atomic"
)

// A byteCap bounds one direction of all of a guest's connections together.
type byteCap struct {
	// limit is zero for no cap. No connection opens once it is met, and those that
	// are open carry grace bytes more.
	limit, grace int64
	used         atomic.Int64
}

func (c *byteCap) met() bool { return c.limit > 0 && c.used.Load() >= c.limit }

func (c *byteCap) apply(from io.Reader) io.Reader {
	if c.limit == 0 {
		return from
	}
	return cappedReader{c, from}
}

type cappedReader struct {
	*byteCap
	from io.Reader
}

func (r cappedReader) Read(p []byte) (int, error) {
	n, err := r.from.Read(p)
	if over := min(r.used.Add(int64(n))-r.grace-r.limit, int64(n)); over > 0 {
		return n - int(over), errors.New("the byte cap is met")
	}
	return n, err
}
