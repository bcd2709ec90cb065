package master

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"sync"
	"unicode/utf8"

	"golang.org/x/crypto/argon2"
	"golang.org/x/crypto/chacha20poly1305"
	"golang.org/x/text/unicode/norm"

	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/attest/shared/smallfile"
)

const (
	wrapLabel     = "cloister master key v1"
	saltSize      = 16
	minPassphrase = 12
)

// A keyFile holds 32 bytes, raw or in hex. Wrap makes it if it is absent.
type keyFile string

func (f keyFile) read() ([]byte, error) {
	data, err := smallfile.Read(string(f), 4096)
	if err != nil || len(data) == chacha20poly1305.KeySize && !utf8.Valid(data) {
		return data, err
	}
	key, err := hex.DecodeString(strings.TrimSpace(string(smallfile.Text(data))))
	if err != nil || len(key) != chacha20poly1305.KeySize {
		return nil, errors.New("the file must hold 32 random bytes, raw or as 64 hex digits")
	}
	return key, nil
}

func (f keyFile) Wrap(_ context.Context, secret []byte) ([]byte, error) {
	key, err := f.read()
	if errors.Is(err, fs.ErrNotExist) {
		key = random(chacha20poly1305.KeySize)
		err = atomicfile.WriteNew(string(f), func(w io.Writer) error {
			_, err := fmt.Fprintf(w, "%x\n", key)
			return err
		})
	}
	if err != nil {
		return nil, err
	}
	return seal(key, secret)
}

func (f keyFile) Unwrap(_ context.Context, wrapped []byte) ([]byte, error) {
	key, err := f.read()
	if err != nil {
		return nil, err
	}
	return open(key, wrapped)
}

// A passphrase is read once, since its file may be a pipe.
type passphrase func() (string, error)

func passphraseIn(path string) passphrase {
	return sync.OnceValues(func() (string, error) {
		data, err := smallfile.Read(path, 4096)
		return strings.TrimRight(string(smallfile.Text(data)), "\r\n"), err
	})
}

func passphraseFrom(variable string) passphrase {
	return func() (string, error) {
		if text := os.Getenv(variable); text != "" {
			return text, nil
		}
		return "", errors.New("the variable is not set")
	}
}

// stretch has the second set of parameters that RFC 9106 recommends.
func stretch(text string, salt []byte) []byte {
	return argon2.IDKey(norm.NFC.Bytes([]byte(text)), salt, 3, 64<<10, 4, chacha20poly1305.KeySize)
}

func (p passphrase) Wrap(_ context.Context, secret []byte) ([]byte, error) {
	text, err := p()
	if err != nil {
		return nil, err
	}
	if utf8.RuneCountInString(text) < minPassphrase {
		return nil, fmt.Errorf("a passphrase needs at least %d characters", minPassphrase)
	}
	salt := random(saltSize)
	sealed, err := seal(stretch(text, salt), secret)
	return append(salt, sealed...), err
}

func (p passphrase) Unwrap(_ context.Context, wrapped []byte) ([]byte, error) {
	text, err := p()
	if err != nil {
		return nil, err
	}
	if len(wrapped) < saltSize {
		return nil, ErrWrongKey
	}
	return open(stretch(text, wrapped[:saltSize]), wrapped[saltSize:])
}

func random(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.Read(b) // documented never to fail
	return b
}

func seal(key, secret []byte) ([]byte, error) {
	aead, err := chacha20poly1305.NewX(key)
	if err != nil {
		return nil, err
	}
	nonce := random(aead.NonceSize())
	return aead.Seal(nonce, nonce, secret, []byte(wrapLabel)), nil
}

func open(key, sealed []byte) ([]byte, error) {
	aead, err := chacha20poly1305.NewX(key)
	if err != nil {
		return nil, err
	}
	if n := aead.NonceSize(); len(sealed) >= n {
		if secret, err := aead.Open(nil, sealed[:n], sealed[n:], []byte(wrapLabel)); err == nil {
			return secret, nil
		}
	}
	return nil, ErrWrongKey
}
