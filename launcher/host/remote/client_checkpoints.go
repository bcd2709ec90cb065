package remote

import (
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/launcher/host"
)

// Shelf implements host.Shelver.
func (c *Client) Shelf() host.Shelf {
	if c.private {
		return nil
	}
	return shelf{c}
}

type shelf struct{ client *Client }

var errStalled = errors.New("the transfer of the checkpoint has stalled")

func checkpointPath(digest manifest.Bytes32) string { return "checkpoints/" + digest.String() }

func (s shelf) Put(ctx context.Context, digest manifest.Bytes32, size int64, content io.Reader) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stalled := time.AfterFunc(requestTimeout, func() { cancel(errStalled) })
	defer stalled.Stop()
	var done int64
	body := readerFunc(func(p []byte) (int, error) {
		n, err := content.Read(p)
		if done += int64(n); done < size {
			stalled.Reset(requestTimeout)
		} else {
			stalled.Reset(10 * requestTimeout) // the runner flushes the file before it answers
		}
		s.client.progress("storing the checkpoint", done, size)
		return n, err
	})
	request := s.client.request(ctx, http.MethodPut, checkpointPath(digest), io.NopCloser(body), size)
	request.Header.Set("Expect", "100-continue")
	response, err := s.client.send(request, http.StatusOK)
	if err != nil {
		return err
	}
	return response.Body.Close()
}

func (s shelf) Get(ctx context.Context, digest manifest.Bytes32) (io.ReadCloser, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	stalled := time.AfterFunc(requestTimeout, func() { cancel(errStalled) })
	defer stalled.Stop()
	response, err := s.client.send(s.client.request(ctx, http.MethodGet, checkpointPath(digest), http.NoBody, 0), http.StatusOK) //nolint:bodyclose // the download does
	if is(err, codeNotFound) {
		err = host.ErrNoCheckpoint
	}
	if err != nil {
		cancel(nil)
		return nil, err
	}
	return download{response.Body, stalled, cancel}, nil
}

// A download gives up on a Read that gets nothing for too long.
type download struct {
	body    io.ReadCloser
	stalled *time.Timer
	cancel  context.CancelCauseFunc
}

func (d download) Read(p []byte) (int, error) {
	d.stalled.Reset(requestTimeout)
	defer d.stalled.Stop()
	return d.body.Read(p)
}

func (d download) Close() error {
	defer d.cancel(nil)
	return d.body.Close()
}

func (s shelf) Delete(ctx context.Context, digest manifest.Bytes32) error {
	_, err := call[none](ctx, s.client, 0, http.MethodDelete, checkpointPath(digest), none{})
	return err
}
