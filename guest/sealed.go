//go:build linux && amd64

package guest

import (
	"errors"
	"io"
	"syscall"

	"filippo.io/age"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// receiveSealed opens an input as it arrives. The owner may not read it, so no
// error quotes the plaintext. Nor is one that depends on the plaintext told of a
// file that was changed or cut, or the owner could probe it piece by piece.
func (s *session) receiveSealed(u *unpacker, name string, input manifest.Input, key []byte) error {
	var links wire.Links
	var damaged, unpacking error
	disk := s.manifest.Limits.Disk
	// The disk bounds the plaintext. age and tar add far less than this to it.
	err := s.receiveTree(input, 2*disk+(8<<20), func(e wire.Entry, content io.Reader) error {
		if !e.IsFile() || (e.Kind == manifest.Executable && !input.Sealed.Folder) != input.Executable {
			return refuse(wrongMode)
		}
		var plain io.Reader
		if plain, damaged = age.Decrypt(content, age.NewInjectedFileKeyIdentity(key)); damaged != nil {
			return nil //nolint:nilerr // told below, once the rest has arrived
		}
		if input.Sealed.Folder {
			// The modes and times inside are those of whoever sealed it, and always hold.
			unpacking = wire.ReadTar(plain, disk, func(inner wire.Entry, content io.Reader) error {
				if links.Add(inner); inner.Path == "." {
					inner.ModTime = e.ModTime
				}
				return u.create(name, inner, content)
			})
		} else {
			unpacking = u.create(name, e, plain)
		}
		// Only its last chunk shows that a file is whole. age keeps an earlier error.
		_, damaged = io.Copy(io.Discard, plain)
		return nil
	})
	switch {
	case err != nil:
		return err
	case damaged != nil:
		return refuse("it is not whole as it was sealed: it is damaged, cut short or has another file's header")
	case errors.Is(unpacking, syscall.ENOSPC):
		return errors.New("what it holds does not fit on the guest's disk: raise --disk")
	case unpacking != nil:
		return errors.New(`what it holds cannot be unpacked: it is not as "cloister seal" writes it, or is too large for --disk`)
	case len(links.Leaving()) > 0:
		return refuse("it holds a link that leads outside it: whoever sealed it must put a copy in the link's place, and seal it again")
	}
	return nil
}
