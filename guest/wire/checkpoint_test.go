package wire

import (
	"errors"
	"io"
	"testing"
)

func TestAFailedCheckpointIsPaddedToo(t *testing.T) {
	sent := func(size int) (total Tally) {
		err := CheckpointKey{}.Seal(&total, true, func(w io.Writer) error {
			_, _ = w.Write(make([]byte, size))
			return io.ErrShortWrite
		})
		if !errors.Is(err, io.ErrShortWrite) {
			t.Errorf("got %v", err)
		}
		return total
	}
	if a, b := sent(600<<10), sent(900<<10); a != b {
		t.Errorf("the owner can tell the sizes apart: %d and %d", a, b)
	}
}
