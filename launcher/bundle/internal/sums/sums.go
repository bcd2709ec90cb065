// Package sums vouches for a folder of files by one signed list of their hashes.
//
// The list is sha256sum's and the signature OpenSSH's, so that a download can be
// checked before any program in it is run.
package sums

import (
	"bytes"
	"context"
	"crypto/rsa"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/hiddeco/sshsig"
	"golang.org/x/crypto/ssh"

	"github.com/cloister/cloister/attest/shared/smallfile"
	"github.com/cloister/cloister/launcher/bundle/internal/debian"
)

const (
	listName      = "SHA256SUMS"
	signatureName = listName + ".sig"
	// namespace keeps what the same key signs elsewhere, such as a commit, from counting.
	namespace = "cloister-release"
	maxSize   = 1 << 20
)

// ErrRefused is wrapped by the error for a signature or a file that fails its check.
var ErrRefused = errors.New("refused")

// Write lists every file in dir.
func Write(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	var list []byte
	for _, e := range entries {
		if e.Name() == listName || e.Name() == signatureName {
			continue
		}
		sum, err := debian.SumFile(filepath.Join(dir, e.Name()))
		if err != nil {
			return err
		}
		list = fmt.Appendf(list, "%s  %s\n", sum.SHA256, e.Name())
	}
	return os.WriteFile(filepath.Join(dir, listName), list, 0o644)
}

// Sign has ssh-keygen sign the list, so the key may have a passphrase or be in an agent.
func Sign(ctx context.Context, dir, keyFile string) error {
	list, err := os.ReadFile(filepath.Join(dir, listName))
	if err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, "ssh-keygen", "-q", "-Y", "sign", "-n", namespace, "-f", keyFile)
	cmd.Stdin, cmd.Stderr = bytes.NewReader(list), os.Stderr
	signature, err := cmd.Output()
	if err != nil {
		return fmt.Errorf("sign with ssh-keygen: %w", err)
	}
	return os.WriteFile(filepath.Join(dir, signatureName), signature, 0o644)
}

// A Folder has a list that a trusted key signed.
type Folder struct {
	// Signer is that key's fingerprint.
	Signer string

	dir  string
	sums map[string]string
}

var (
	linePattern        = regexp.MustCompile(`^([0-9a-f]{64})  (\w[\w.+~-]*)\n$`)
	fingerprintPattern = regexp.MustCompile(`^SHA256:[A-Za-z0-9+/]{43}$`)
)

// Open checks the list's signature. key is a fingerprint, or the path of a file
// of public keys.
func Open(dir, key string) (*Folder, error) {
	trusted, err := fingerprints(key)
	if err != nil {
		return nil, fmt.Errorf("the publisher's key: %w", err)
	}
	list, err := smallfile.Read(filepath.Join(dir, listName), maxSize)
	if err != nil {
		return nil, fmt.Errorf("not the folder of a release: %w", err)
	}
	f := &Folder{dir: dir, sums: map[string]string{}}
	if f.Signer, err = verify(list, filepath.Join(dir, signatureName), trusted); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrRefused, err)
	}
	for line := range strings.Lines(string(list)) {
		m := linePattern.FindStringSubmatch(line)
		if m == nil || f.sums[m[2]] != "" {
			return nil, fmt.Errorf("%s has a malformed or repeated line: %.120q", listName, line)
		}
		f.sums[m[2]] = m[1]
	}
	return f, nil
}

func verify(list []byte, path string, trusted []string) (signer string, err error) {
	text, err := readText(path)
	if errors.Is(err, fs.ErrNotExist) {
		return "", fmt.Errorf("it is not signed: there is no %s", path)
	} else if err != nil {
		return "", err
	}
	signature, err := sshsig.Unarmor(text)
	if err != nil {
		return "", fmt.Errorf("%s is not an SSH signature: %w", path, err)
	}
	// The stranger's fingerprint is not shown, lest it be pasted in as the cure.
	if signer = ssh.FingerprintSHA256(signature.PublicKey); !slices.Contains(trusted, signer) {
		return "", fmt.Errorf("it is signed by another key than %s", strings.Join(trusted, " or "))
	}
	if weak(signature.PublicKey) {
		return "", errors.New("it is signed by a weak key: DSA, or RSA of under 2048 bits")
	}
	if err := sshsig.Verify(bytes.NewReader(list), signature, signature.PublicKey, signature.HashAlgorithm, namespace); err != nil {
		return "", fmt.Errorf("the signature is not that of this %s as a release: %w", listName, err)
	}
	return signer, nil
}

func weak(key ssh.PublicKey) bool {
	if plain, ok := key.(ssh.CryptoPublicKey); ok {
		if r, ok := plain.CryptoPublicKey().(*rsa.PublicKey); ok {
			return r.N.BitLen() < 2048
		}
	}
	return key.Type() == "ssh-dss"
}

// fingerprints never quotes the file, which may be a private key given by mistake.
func fingerprints(key string) (found []string, err error) {
	if fingerprintPattern.MatchString(key) {
		return []string{key}, nil
	} else if strings.HasPrefix(key, "SHA256:") {
		return nil, fmt.Errorf(`%.60q is not a whole fingerprint, as "ssh-keygen -l" prints it`, key)
	}
	text, err := readText(key)
	if err != nil {
		return nil, err
	}
	for i, line := range strings.Split(string(text), "\n") {
		if line = strings.TrimSpace(line); line == "" || line[0] == '#' {
			continue
		}
		// An option, such as an expiry, would be a promise that is not kept.
		public, _, options, _, err := ssh.ParseAuthorizedKey([]byte(line))
		if err != nil || options != nil {
			return nil, fmt.Errorf(`%s:%d: want an SSH public key as in a .pub file, such as "ssh-ed25519 AAAA..."`, key, i+1)
		}
		found = append(found, ssh.FingerprintSHA256(public))
	}
	if found == nil {
		return nil, fmt.Errorf("%s holds no key", key)
	}
	return found, nil
}

func readText(path string) ([]byte, error) {
	text, err := smallfile.ReadText(path, maxSize)
	return []byte(smallfile.UnixLines(text)), err
}

// Read returns a small file, if it is as listed.
func (f *Folder) Read(name string) (data []byte, err error) {
	_, err = f.check(name, func(path string) (debian.Blob, error) {
		data, err = smallfile.Read(path, maxSize)
		return debian.Sum(data), err
	})
	if err != nil {
		return nil, err
	}
	return data, nil
}

// Path returns where a large file is, if it is as listed now. It may change
// afterwards, so the caller must also check what it reads.
func (f *Folder) Path(name string) (string, error) { return f.check(name, debian.SumFile) }

func (f *Folder) check(name string, sum func(path string) (debian.Blob, error)) (string, error) {
	want, ok := f.sums[name]
	if !ok {
		return "", fmt.Errorf("%w: %s does not list %.100q", ErrRefused, listName, name)
	}
	path := filepath.Join(f.dir, name)
	got, err := sum(path)
	if errors.Is(err, fs.ErrNotExist) {
		return "", fmt.Errorf("%w: download it into that folder too", err)
	} else if err == nil && got.SHA256 != want {
		return "", fmt.Errorf("%w: %s is not the file that was signed: expected SHA-256 %s, actual %s", ErrRefused, path, want, got.SHA256)
	}
	return path, err
}
