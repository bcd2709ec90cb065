//go:build unix

package wire

import (
	"archive/tar"
	"bytes"
	"crypto/ed25519"
	"encoding/json"
	"errors"
	"io"
	"net"
	"path/filepath"
	"reflect"
	"testing"

	"filippo.io/age"

	"github.com/cloister/cloister/attest/activity"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/test/fuzztest"
)

// Frames take exactly their own bytes, and a message that was read is sent on unchanged.
func FuzzFrames(f *testing.F) {
	messages := []Message{
		&Failure{Message: "no", Refused: true}, &Ready{Version}, &Hello{OwnerVersion, Keys{Encryption: []byte{1}}, []byte{2}},
		&Job{Manifest: []byte("{}"), Disclosure: manifest.Disclosure{{1}: {}}, Mode: Sandbox, Receipt: &ReceiptRequest{Collateral: [][]byte{{1}}}},
		&Challenge{}, &Evidence{[]byte{1}}, &Release{[]byte{1}, []byte{2}, SignedRecord{Payload: []byte{3}}}, &Started{}, &Signal{9}, &Resize{24, 80},
		&Exit{Outcome: Exited, Activity: activity.Log{Denials: []activity.Denial{{Count: 1}}}}, &Account{Receipt: []byte(`{"a":1}`)},
		&Request{Exec: &Exec{Args: []string{"sh"}, Env: [][]byte{[]byte("A=b")}}}, &Checkpointed{Proofs: map[manifest.Bytes32]manifest.Bytes32{{1}: {2}}},
	}
	kinds := map[Type]reflect.Type{}
	for _, m := range messages {
		var seed bytes.Buffer
		c := NewConn(&seed)
		fuzztest.Must(f, errors.Join(c.Send(m), c.SendBytes(Stdout, []byte("out"))))
		f.Add(seed.Bytes())
		kinds[m.frameType()] = reflect.TypeOf(m).Elem()
	}
	var in, out bytes.Buffer
	from, to := NewConn(&in), NewConn(&out)
	f.Fuzz(func(t *testing.T, data []byte) {
		in, out = *bytes.NewBuffer(data), bytes.Buffer{}
		from.r.Reset(&in)
		for {
			var frame Frame
			var err error
			fuzztest.Allocates(t, maxMessage+8*len(data), func() { frame, err = from.Next() })
			if err != nil {
				break
			}
			fuzztest.Must(t, to.SendBytes(frame.Type, frame.Body))
			if kind := kinds[frame.Type]; kind != nil {
				checkMessage(t, frame, func() Message { return reflect.New(kind).Interface().(Message) })
			}
		}
		if !bytes.HasPrefix(data, out.Bytes()) {
			t.Fatalf("the frames are sent on as %q", out.Bytes())
		}
	})
}

func checkMessage(t *testing.T, frame Frame, blank func() Message) {
	var bodies [3][]byte
	for i := range bodies {
		m := blank()
		err := frame.Decode(m)
		if err != nil && i == 0 {
			return
		}
		fuzztest.Must(t, err)
		if exit, ok := m.(*Exit); ok {
			if c := exit.Coarse(); c.Code > 1 || !reflect.DeepEqual(c, Exit{Outcome: c.Outcome, Code: c.Code}) || len(exit.Public().Activity.Denials) > 0 {
				t.Fatalf("%+v tells too much", c)
			}
		}
		if frame.Body, err = json.Marshal(m); err != nil {
			return // such as a time that JSON reads and does not write
		}
		bodies[i] = frame.Body
	}
	// The first pass may still drop an empty list.
	if !bytes.Equal(bodies[1], bodies[2]) {
		t.Fatalf("%s becomes %s", bodies[1], bodies[2])
	}
}

// contained returns a Visitor that fails t unless each entry is new, lies directly in
// an earlier folder and fits the disk. It notes each entry with its content.
func contained(t *testing.T, disk int64, all *[]Entry, contents *bytes.Buffer) Visitor {
	kinds := map[string]manifest.Kind{}
	return func(e Entry, content io.Reader) error {
		inside := e.Path == "." && len(kinds) == 0 || filepath.IsLocal(e.Path) && filepath.Clean(e.Path) == e.Path && kinds[filepath.Dir(e.Path)] == manifest.Folder
		if disk -= e.Size; kinds[e.Path] != 0 || !inside || e.Size < 0 || disk < 0 || e.IsFile() != (content != nil) {
			t.Fatalf("admitted %+v after %v", e, kinds)
		}
		kinds[e.Path], *all = e.Kind, append(*all, e)
		if content == nil {
			return nil
		}
		n, err := contents.ReadFrom(content)
		if err == nil && n != e.Size {
			t.Fatalf("%+v has %d bytes", e, n)
		}
		return err
	}
}

// A tree stays inside its folder, and has one encoding.
func FuzzReceiveTree(f *testing.F) {
	f.Add(encode(f, folder("."), folder("a"), file("a/b", 3), link("c", "a")).Bytes())
	f.Add(encode(f, folder("."), link("a", ".."), file("a/b", 0)).Bytes())
	f.Add(encode(f, folder("."), folder("a"), folder("a/a"), file("a/a/a", 1), Entry{Kind: Skipped, Path: "a/b", Target: "why"}, file("a.b", 0)).Bytes())
	f.Add(encode(f, Entry{Kind: manifest.Executable, Path: ".", Size: 2, Mode: 0o700}).Bytes())
	var stream bytes.Buffer
	c := NewConn(&stream)
	f.Fuzz(func(t *testing.T, data []byte) {
		stream = *bytes.NewBuffer(data)
		c.r.Reset(&stream)
		var entries []Entry
		var contents bytes.Buffer
		if c.ReceiveTree(1<<10, contained(t, 1<<10, &entries, &contents)) != nil {
			return
		}
		stream = bytes.Buffer{}
		fuzztest.Must(t, c.SendTree(func(send Visitor) (err error) {
			for _, e := range entries {
				err = errors.Join(err, send(e, io.LimitReader(&contents, e.Size)))
			}
			return err
		}))
		if !bytes.HasPrefix(data, stream.Bytes()) {
			t.Fatalf("the same tree is also %q", stream.Bytes())
		}
	})
}

// The tar of a sealed folder stays inside its folder too.
func FuzzReadTar(f *testing.F) {
	f.Add(fuzztest.TarScript, []byte(nil))
	f.Add("d a/\nf a/b\nx a/c\ns b a\nf b/c", []byte{2, 1, 0, '7'})
	f.Fuzz(func(t *testing.T, entries string, script []byte) {
		var seen []Entry
		archive := fuzztest.Edit(fuzztest.Tar(entries), script)
		fuzztest.Allocates(t, 8<<20+64*len(archive), func() { _ = ReadTar(bytes.NewReader(archive), 1<<10, contained(t, 1<<10, &seen, new(bytes.Buffer))) })
		if len(script) >= 4 {
			return
		}
		r := tar.NewReader(bytes.NewReader(archive))
		for _, e := range seen[1:] {
			if h, err := r.Next(); err != nil || h.Typeflag != tar.TypeReg && h.Typeflag != tar.TypeDir && h.Typeflag != tar.TypeSymlink {
				t.Fatalf("admitted %+v as %+v: %v", h, e, err)
			}
		}
	})
}

// A stream for egress gives up exactly its own bytes.
func FuzzEgressStream(f *testing.F) {
	f.Add(append(Destination{"a.example", 443}.Append(nil), "\x00\x02hi\x00\x01!\x00\x00rest"...))
	f.Fuzz(func(t *testing.T, data []byte) {
		stream := bytes.NewReader(data)
		to, err := ReadDestination(stream)
		if err != nil {
			return
		}
		if !bytes.Equal(to.Append(nil), data[:len(data)-stream.Len()]) {
			t.Fatalf("read %+v", to)
		}
		payload, err := io.ReadAll(&Chunks{Conn: streamOf{from: stream}})
		if err != nil {
			return
		}
		var again bytes.Buffer
		out := &Chunks{Conn: streamOf{from: &again, to: &again}}
		_, err = out.Write(payload)
		fuzztest.Must(t, errors.Join(err, out.CloseWrite()))
		back, err := io.ReadAll(out)
		if err != nil || !bytes.HasSuffix(data[:len(data)-stream.Len()], []byte{0, 0}) || !bytes.Equal(back, payload) {
			t.Fatalf("read %q, and left %d bytes: %v", payload, stream.Len(), err)
		}
	})
}

type streamOf struct {
	net.Conn
	from io.Reader
	to   io.Writer
}

func (s streamOf) Read(p []byte) (int, error)  { return s.from.Read(p) }
func (s streamOf) Write(p []byte) (int, error) { return s.to.Write(p) }

// A release or its record opens only if no byte of it has changed.
func FuzzRelease(f *testing.F) {
	public, broker := signer(1)
	key, err := NewEncryptionKey()
	fuzztest.Must(f, err)
	guest, c, digest := Keys{Encryption: key.PublicKey().Bytes()}, Challenge{public, manifest.Bytes32{2}}, manifest.Bytes32{3}
	sound, err := SealRelease(broker, digest, c.Nonce, guest, []Grant{{Name: "salt", Delivery: AsFile}})
	fuzztest.Must(f, err)
	sound.Record, err = SignRecord(broker, Record{Manifest: digest, Nonce: c.Nonce, Secrets: []Released{{Name: "salt", Version: 1}}})
	fuzztest.Must(f, err)
	for i, script := range fuzztest.Scripts() {
		f.Add(uint8(i), script)
	}
	f.Fuzz(func(t *testing.T, which uint8, script []byte) {
		r := *sound
		part := []*[]byte{&r.Sealed, &r.Signature, &r.Record.Payload, &r.Record.Signature}[which%4]
		*part = fuzztest.Edit(*part, script)
		var err error
		if which%4 < 2 {
			_, err = r.Open(digest, c, key)
		} else {
			_, err = r.Record.OpenFor(digest, c, guest)
		}
		if same := reflect.DeepEqual(&r, sound); same != (err == nil) {
			t.Fatalf("unchanged: %v, and the error is %v", same, err)
		}
		if which%4 == 2 { // what a broker may sign is still held to this release
			r.Record.Signature = ed25519.Sign(broker, labelled(recordLabel, r.Record.Payload))
			if got, err := r.Record.OpenFor(digest, c, guest); err == nil && (got.Manifest != digest || got.Nonce != c.Nonce || got.Version != RecordVersion) {
				t.Fatalf("accepted %+v", got)
			}
		}
	})
}

// A checkpoint opens only if no byte of it has changed.
func FuzzCheckpoint(f *testing.F) {
	key := CheckpointKey{manifest.Bytes32{1}}
	var sound bytes.Buffer
	fuzztest.Must(f, key.Seal(&sound, false, func(w io.Writer) error { _, err := io.WriteString(w, "files"); return err }))
	for _, script := range fuzztest.Scripts() {
		f.Add(script)
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		file := fuzztest.Edit(sound.Bytes(), script)
		r, err := age.Decrypt(bytes.NewReader(file), key)
		if err == nil {
			_, err = io.Copy(io.Discard, r)
		}
		if same := bytes.Equal(file, sound.Bytes()); same != (err == nil) {
			t.Fatalf("unchanged: %v, and the error is %v", same, err)
		}
	})
}
