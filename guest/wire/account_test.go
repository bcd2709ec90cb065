package wire

import (
	"io"
	"testing"

	"filippo.io/age"
)

func TestPadded(t *testing.T) {
	const k, m = 1 << 10, 1 << 20
	for size, want := range map[int64]int64{
		1: 64 * k, 64 * k: 64 * k, 64*k + 1: 128 * k, 33 * m: 64 * m, 64 * m: 64 * m, 64*m + 1: 72 * m, 127 * m: 128 * m, 2048*m + 1: 2304 * m,
	} {
		if got := padded(size); got != want {
			t.Errorf("padded(%d) = %d, want %d", size, got, want)
		}
	}
}

type endless struct{}

func (endless) Read(p []byte) (int, error) { return len(p), nil }

// BenchmarkSealedOutput shows the archive beside age alone. B/op must not grow with the size.
func BenchmarkSealedOutput(b *testing.B) {
	const size = 128<<20 - 4096 // so that next to no padding is timed
	id, err := age.GenerateX25519Identity()
	if err != nil {
		b.Fatal(err)
	}
	for name, seal := range map[string]func(io.Reader) error{
		"age": func(r io.Reader) error {
			w, _ := age.Encrypt(io.Discard, id.Recipient())
			if _, err := io.Copy(w, r); err != nil {
				return err
			}
			return w.Close()
		},
		"archive": func(r io.Reader) error {
			a, _ := NewArchive(io.Discard, []age.Recipient{id.Recipient()})
			if err := a.AddFile("file", size, r); err != nil {
				return err
			}
			return a.Close()
		},
	} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(size)
			b.ReportAllocs()
			for b.Loop() {
				if err := seal(io.LimitReader(endless{}, size)); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
