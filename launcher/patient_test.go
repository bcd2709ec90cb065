package launcher

import (
	"context"
	"errors"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cloister/cloister/launcher/host"
)

// A talker sends a byte a second to others, until a time.
type talker struct {
	host.VM
	since time.Time
	until time.Duration
}

func (v talker) Usage(context.Context) (host.Usage, error) {
	return host.Usage{BytesOut: int64(min(time.Since(v.since), v.until).Seconds())}, nil
}

func TestARequestWaitsItsTurnOnlyWhileItsGuestAnswersOthers(t *testing.T) {
	for name, c := range map[string]struct {
		talks, answers time.Duration
		want           error
	}{
		"a busy guest":        {time.Hour, 5 * time.Minute, nil},
		"one that has hung":   {30 * time.Second, 2 * time.Minute, errGuestSilent},
		"one that never ends": {time.Hour, 20 * time.Minute, errGuestSilent},
	} {
		synctest.Test(t, func(t *testing.T) {
			near, far := net.Pipe()
			defer time.AfterFunc(c.answers, func() { _, _ = far.Write([]byte{1}) }).Stop()
			conn := &patientConn{Conn: near, shared: talker{since: time.Now(), until: c.talks}}
			if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, c.want) {
				t.Errorf("%s: got %v, want %v", name, err, c.want)
			}
		})
	}
}
