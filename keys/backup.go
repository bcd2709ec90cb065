package keys

import (
	"bufio"
	"context"
	"crypto/hkdf"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"hash"
	"io"
	"os"
	"strings"

	"github.com/cloister/cloister/attest/shared/smallfile"
	"github.com/cloister/cloister/keys/internal/master"
	"github.com/cloister/cloister/keys/internal/store"
)

const backupFormat = "cloister broker backup v1"

// A backup is JSON Lines: the format with the keyring, the other records as they
// are stored, and a MAC over all of those lines.
type backupLine struct {
	Format string `json:"format,omitempty"`
	Key    string `json:"key,omitempty"`
	Value  []byte `json:"value,omitempty"`
	MAC    []byte `json:"mac,omitempty"`
}

func (k dataKey) backupMAC() (hash.Hash, error) {
	key, err := hkdf.Key(sha256.New, k, nil, backupFormat, sha256.Size)
	return hmac.New(sha256.New, key), err
}

// backup goes by way of a file, so that a slow reader holds no transaction open.
func (b *Broker) backup(ctx context.Context, w io.Writer) error {
	if _, err := b.change(ctx, "backup", func(writer, *Entry) error { return nil }); err != nil {
		return err
	}
	spool, err := os.CreateTemp("", "cloister-backup-")
	if err != nil {
		return err
	}
	// Where an open file can be removed, not even a kill leaves it behind.
	removed := os.Remove(spool.Name()) == nil
	defer func() {
		if _ = spool.Close(); !removed {
			_ = os.Remove(spool.Name())
		}
	}()
	if err := b.view(ctx, func(r reader) error { return writeBackup(r, spool) }); err != nil {
		return err
	}
	if _, err := spool.Seek(0, io.SeekStart); err != nil {
		return err
	}
	_, err = io.Copy(w, spool)
	return err
}

func writeBackup(r reader, w io.Writer) error {
	// After a rotation by another broker, the MAC would be under a key that is gone.
	if _, err := need[identity](r, identityKey); err != nil {
		return err
	}
	mac, err := r.dataKey.backupMAC()
	if err != nil {
		return err
	}
	ring, err := r.Get(keyringKey)
	if err != nil {
		return err
	}
	out := bufio.NewWriter(w)
	lines := json.NewEncoder(io.MultiWriter(out, mac))
	if err := lines.Encode(backupLine{Format: backupFormat, Key: keyringKey, Value: ring}); err != nil {
		return err
	}
	for _, prefix := range []string{sealedPrefix, logPrefix} {
		if err := store.Each(r, prefix, func(r store.Record) error { return lines.Encode(backupLine{Key: r.Key, Value: r.Value}) }); err != nil {
			return err
		}
	}
	return errors.Join(lines.Encode(backupLine{MAC: mac.Sum(nil)}), out.Flush())
}

// readBackup returns nothing of a backup that is not whole and unedited.
func readBackup(ctx context.Context, from io.Reader, masters []master.Spec) (dataKey, []store.Record, error) {
	const maxLine = 16 << 20
	var key dataKey
	var mac hash.Hash
	var records []store.Record
	lines := bufio.NewScanner(smallfile.TextReader(from))
	lines.Buffer(nil, maxLine)
	for lines.Scan() {
		var line backupLine
		err := json.Unmarshal(lines.Bytes(), &line)
		switch {
		case mac == nil && line.Format != backupFormat && strings.HasPrefix(line.Format, "cloister broker backup"):
			return nil, nil, fmt.Errorf("the file is a %q, and this program reads a %q", line.Format, backupFormat)
		case mac == nil && line.Format != backupFormat:
			return nil, nil, errors.New("the file is not a broker's backup")
		case err != nil:
			return nil, nil, fmt.Errorf("the backup is damaged or cut short at line %d", len(records)+1)
		case mac == nil:
			if key, _, err = unwrap(ctx, line.Value, masters); err != nil {
				return nil, nil, err
			}
			if mac, err = key.backupMAC(); err != nil {
				return nil, nil, err
			}
		case line.MAC != nil && hmac.Equal(line.MAC, mac.Sum(nil)):
			return key, records, nil
		case line.MAC != nil:
			return nil, nil, errors.New("the backup was changed after it was made")
		}
		mac.Write(lines.Bytes())
		mac.Write([]byte{'\n'})
		records = append(records, store.Record{Key: line.Key, Value: line.Value})
	}
	if err := lines.Err(); errors.Is(err, bufio.ErrTooLong) {
		return nil, nil, fmt.Errorf("the file is not a whole backup: line %d is longer than %dM", len(records)+1, maxLine>>20)
	} else if err != nil {
		return nil, nil, fmt.Errorf("read the backup: %w", err)
	}
	return nil, nil, errors.New("the backup is cut short")
}
