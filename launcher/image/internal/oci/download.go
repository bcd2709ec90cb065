package oci

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
)

// A download is a blob's body, which goes on where a connection broke off.
// go-containerregistry has no such thing. The blob's digest shows whether the pieces fit.
type download struct {
	ctx    context.Context
	remote *Remote
	path   string
	size   int64 // as the descriptor claims, or 0

	body   io.ReadCloser
	offset int64
	err    error // once it has been given up
	// unframed marks a body whose early end looks like its proper one.
	unframed bool
	// noRanges is set once the registry has refused or mistaken a range.
	noRanges bool
	// tries is what is left of the backoff. It and stalled start anew with each byte.
	tries   transport.Backoff
	stalled bool
}

// get sets d.body to the bytes from d.offset on.
func (d *download) get() error {
	span := ""
	if d.offset > 0 && d.offset < d.size && !d.noRanges {
		span = fmt.Sprintf("bytes=%d-%d", d.offset, d.size-1)
	}
	resp, err := d.remote.request(d.ctx, http.MethodGet, d.path, span) //nolint:bodyclose // it becomes d.body
	if err != nil {
		// A connection that is refused in the middle of a blob may be a registry that restarts.
		if _, silent := errors.AsType[stallError](err); silent || d.body == nil {
			d.tries.Steps = 0
		}
		return err
	}
	d.body, d.unframed = resp.Body, resp.ContentLength < 0 && resp.ProtoMajor == 1 && resp.TransferEncoding == nil
	partial := resp.StatusCode == http.StatusPartialContent
	switch {
	case span != "" && partial && strings.HasPrefix(resp.Header.Get("Content-Range"), fmt.Sprintf("bytes %d-%d/", d.offset, d.size-1)):
		return nil
	case span != "" && (partial || slices.Contains([]int{http.StatusBadRequest, http.StatusRequestedRangeNotSatisfiable, http.StatusNotImplemented}, resp.StatusCode)):
		d.noRanges = true
		_ = d.Close() // it is unread
		return d.get()
	}
	if err = transport.CheckError(resp, http.StatusOK); err != nil {
		err, d.tries.Steps = d.remote.explain(d.ctx, err), 0 // the transport has tried again already
	} else if _, err = io.CopyN(io.Discard, resp.Body, d.offset); err != nil {
		err = d.brokeOff(err)
	}
	if err != nil {
		_ = d.Close() // err has what it said
	}
	return err
}

func (d *download) Read(p []byte) (int, error) {
	for d.err == nil {
		n, err := d.body.Read(p)
		if d.offset += int64(n); n > 0 {
			d.tries, d.stalled = d.remote.backoff, false
		}
		if errors.Is(err, io.EOF) && d.unframed && d.offset < d.size {
			err = io.ErrUnexpectedEOF
		}
		if err == nil || errors.Is(err, io.EOF) {
			return n, err
		}
		_ = d.Close() // it has failed
		if d.err = d.resume(d.brokeOff(err)); n > 0 {
			return n, nil
		}
	}
	return 0, d.err
}

// resume tries for as long as the failure says nothing about the blob.
func (d *download) resume(err error) error {
	for errors.Is(err, ErrUnreachable) && d.tries.Steps > 0 {
		if err = sleep(d.ctx, d.tries.Step()); err == nil {
			err = d.get()
		}
	}
	return err
}

// brokeOff does not wrap err, since a decompressor would take an EOF for the layer's own.
func (d *download) brokeOff(err error) error {
	if _, silent := errors.AsType[stallError](err); silent {
		// If a new connection is silent too, it is the registry that is slow, and worth one long wait.
		if d.stalled {
			d.tries.Steps = 0
		}
		d.stalled, d.remote.guard.stallLimit = true, d.remote.guard.answerLimit
	}
	return fmt.Errorf("%w %s: the download broke off (%s); check the network and try again", ErrUnreachable, d.remote.ref.Context().RegistryStr(), err.Error())
}

func (d *download) Close() error { return d.body.Close() }
