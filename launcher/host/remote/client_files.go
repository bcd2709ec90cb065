package remote

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"github.com/cloister/cloister/attest/shared/atomicfile"
)

// describe names the file at path as the runner wants it named. memo is where its
// digest is remembered. A wrong one can only make a run fail: the guest's evidence
// and dm-verity say what was booted.
func (c *Client) describe(ctx context.Context, path string) (f file, memo string, err error) {
	if path, err = filepath.Abs(path); err != nil || c.private {
		return file{Path: path}, "", err
	}
	info, err := os.Stat(path)
	if err != nil {
		return f, "", err
	}
	f.Size = info.Size()
	// A file that is new may change again within one tick of its clock.
	if c.Cache != "" && time.Since(info.ModTime()) > 2*time.Second {
		memo = filepath.Join(c.Cache, fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, path, " ", f.Size, info.ModTime().UnixNano()))))
		if text, err := os.ReadFile(memo); err == nil && f.SHA256.UnmarshalText(text) == nil {
			return f, memo, nil
		}
	}
	if f.SHA256, err = digestOfFile(ctx, path); err != nil {
		return f, "", cmp.Or(context.Cause(ctx), err)
	}
	if memo != "" && os.MkdirAll(c.Cache, 0o755) == nil {
		_ = atomicfile.WriteFile(memo, []byte(f.SHA256.String()), 0o644) // failing costs only time
	}
	return f, memo, nil
}

// upload starts again after a lost connection, and sends nothing if another client
// has meanwhile sent the file.
func (c *Client) upload(ctx context.Context, path string, f file) error {
	for {
		err := persist(ctx, patience(DefaultGrace, c.hasPeers.Load()), func() error { return c.uploadOnce(ctx, path, f) })
		// However long another client takes over the same file, this one would too.
		if !is(err, codeLater) {
			return err
		}
	}
}

func (c *Client) uploadOnce(ctx context.Context, path string, f file) error {
	source, err := os.Open(path)
	if err != nil {
		return refuse(codeFailed, "%v", err)
	}
	defer func() { _ = source.Close() }()
	if info, err := source.Stat(); err != nil || info.Size() != f.Size {
		return refuse(codeFailed, "it has changed since it was hashed")
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stalled := time.AfterFunc(requestTimeout, func() { cancel(errors.New("the upload has stalled")) })
	defer stalled.Stop()
	var done int64
	body := readerFunc(func(p []byte) (int, error) {
		n, err := source.Read(p)
		if done += int64(n); done < f.Size {
			stalled.Reset(requestTimeout)
		} else {
			stalled.Reset(10 * requestTimeout) // the runner flushes the file before it answers
		}
		c.progress("uploading "+filepath.Base(path), done, f.Size)
		return n, err
	})
	request := c.request(ctx, http.MethodPut, "files/"+f.SHA256.String(), io.NopCloser(body), f.Size)
	request.Header.Set("Expect", "100-continue")
	response, err := c.send(request, http.StatusOK)
	if err != nil {
		return err
	}
	_, _ = io.CopyN(io.Discard, response.Body, maxMessage) // so that the connection is used again
	return response.Body.Close()
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }
