package master

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"time"

	"github.com/google/go-tpm/tpm2"
)

// A tpm is the path of a TPM 2.0's device or Unix socket. It seals under the
// owner's storage key, which the TPM derives afresh, so nothing is left in it.
type tpm string

type sealedObject struct {
	// Parent is the storage key's name. An impostor on the bus has another.
	Parent  []byte `json:"parent"`
	Public  []byte `json:"public"`
	Private []byte `json:"private"`
}

func (t tpm) Wrap(ctx context.Context, secret []byte) ([]byte, error) {
	s, err := t.begin(ctx)
	if err != nil {
		return nil, err
	}
	defer s.end()
	created, err := tpm2.Create{
		ParentHandle: tpm2.AuthHandle{Handle: s.parent.Handle, Name: s.parent.Name, Auth: s.encrypted(tpm2.AESEncryption(128, tpm2.EncryptIn))},
		InSensitive: tpm2.TPM2BSensitiveCreate{Sensitive: &tpm2.TPMSSensitiveCreate{
			Data: tpm2.NewTPMUSensitiveCreate(&tpm2.TPM2BSensitiveData{Buffer: secret}),
		}},
		InPublic: tpm2.New2B(tpm2.TPMTPublic{
			Type: tpm2.TPMAlgKeyedHash, NameAlg: tpm2.TPMAlgSHA256,
			ObjectAttributes: tpm2.TPMAObject{FixedTPM: true, FixedParent: true, UserWithAuth: true, NoDA: true},
		}),
	}.Execute(s)
	if err != nil {
		return nil, fmt.Errorf("seal: %w", err)
	}
	return json.Marshal(sealedObject{s.parent.Name.Buffer, created.OutPublic.Bytes(), created.OutPrivate.Buffer})
}

func (t tpm) Unwrap(ctx context.Context, wrapped []byte) ([]byte, error) {
	s, err := t.begin(ctx)
	if err != nil {
		return nil, err
	}
	defer s.end()
	var object sealedObject
	if json.Unmarshal(wrapped, &object) != nil || !bytes.Equal(object.Parent, s.parent.Name.Buffer) {
		return nil, ErrWrongKey
	}
	loaded, err := tpm2.Load{
		ParentHandle: s.parent,
		InPublic:     tpm2.BytesAs2B[tpm2.TPMTPublic](object.Public),
		InPrivate:    tpm2.TPM2BPrivate{Buffer: object.Private},
	}.Execute(s)
	if err != nil {
		return nil, fmt.Errorf("load the sealed key: %w", err)
	}
	defer s.flush(loaded.ObjectHandle)
	unsealed, err := tpm2.Unseal{
		ItemHandle: tpm2.AuthHandle{Handle: loaded.ObjectHandle, Name: loaded.Name, Auth: s.encrypted(tpm2.AESEncryption(128, tpm2.EncryptOut))},
	}.Execute(s)
	if err != nil {
		return nil, fmt.Errorf("unseal: %w", err)
	}
	return unsealed.OutData.Buffer, nil
}

// A tpmSession is an open TPM with its storage key loaded.
type tpmSession struct {
	conn   io.ReadWriteCloser
	parent tpm2.NamedHandle
	public *tpm2.TPMTPublic
}

func (t tpm) open(ctx context.Context) (io.ReadWriteCloser, error) {
	switch info, err := os.Stat(string(t)); {
	case err != nil:
		return nil, err
	case info.Mode()&fs.ModeCharDevice != 0:
		return os.OpenFile(string(t), os.O_RDWR, 0)
	case info.Mode()&fs.ModeSocket == 0:
		return nil, errors.New("it is neither a device nor a socket")
	}
	conn, err := new(net.Dialer).DialContext(ctx, "unix", string(t))
	if err != nil {
		return nil, err
	}
	return conn, conn.SetDeadline(time.Now().Add(time.Minute))
}

func (t tpm) begin(ctx context.Context) (*tpmSession, error) {
	conn, err := t.open(ctx)
	if err != nil {
		return nil, err
	}
	s := &tpmSession{conn: conn}
	primary, err := tpm2.CreatePrimary{PrimaryHandle: tpm2.TPMRHOwner, InPublic: tpm2.New2B(tpm2.ECCSRKTemplate)}.Execute(s)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("make the storage key: %w", err), conn.Close())
	}
	// The name is worked out here, so that it vouches for the key that salts sessions.
	var name *tpm2.TPM2BName
	s.parent.Handle = primary.ObjectHandle
	if s.public, err = primary.OutPublic.Contents(); err == nil {
		name, err = tpm2.ObjectName(s.public)
	}
	if err != nil {
		s.end()
		return nil, err
	}
	s.parent.Name = *name
	return s, nil
}

// encrypted keeps the secret from whoever listens on the TPM's bus.
func (s *tpmSession) encrypted(direction tpm2.AuthOption) tpm2.Session {
	return tpm2.HMAC(tpm2.TPMAlgSHA256, 16, direction, tpm2.Salted(s.parent.Handle, *s.public))
}

// Send implements go-tpm's transport. A device answers in one read, and a socket may not.
func (s *tpmSession) Send(command []byte) ([]byte, error) {
	const headerSize, maxResponse = 10, 4096
	for pause := time.Millisecond; ; pause *= 2 {
		if _, err := s.conn.Write(command); err != nil {
			return nil, err
		}
		response := make([]byte, maxResponse)
		n, err := io.ReadAtLeast(s.conn, response, headerSize)
		if err != nil {
			return nil, err
		}
		size := int(binary.BigEndian.Uint32(response[2:]))
		if size < n || size > maxResponse {
			return nil, errors.New("the answer is not a TPM's")
		}
		if _, err := io.ReadFull(s.conn, response[n:size]); err != nil {
			return nil, err
		}
		if code := binary.BigEndian.Uint32(response[6:]); code != uint32(tpm2.TPMRCRetry) || pause > time.Second {
			return response[:size], nil
		}
		time.Sleep(pause)
	}
}

// flush frees one of the TPM's few slots. If that fails, the next use says so.
func (s *tpmSession) flush(handle tpm2.TPMHandle) {
	_, _ = tpm2.FlushContext{FlushHandle: handle}.Execute(s)
}

func (s *tpmSession) end() {
	s.flush(s.parent.Handle)
	_ = s.conn.Close()
}
