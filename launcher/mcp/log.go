package mcp

import (
	"encoding/json"
	"fmt"
	"io"
	"sync"
	"time"
)

const logVersion = 1

// A Log says where calls are recorded, as JSON Lines. A call that cannot be recorded is refused.
type Log struct {
	// To is nil for no log.
	To io.Writer
	// Arguments records their values, which may be private, besides their names.
	Arguments bool
}

// A record is one line of the log.
type record struct {
	Version int       `json:"version"`
	Time    time.Time `json:"time"`
	Event   string    `json:"event"`
	// Client is the start of the SHA-256 of an HTTP client's token.
	Client    string `json:"client,omitempty"`
	Simulated bool   `json:"simulated"`

	// Call joins a call to its result.
	Call      int64           `json:"call,omitempty"`
	Tool      string          `json:"tool,omitempty"`
	Names     []string        `json:"argument_names,omitempty"`
	Arguments json.RawMessage `json:"arguments,omitempty"`
	Bytes     int             `json:"bytes,omitempty"`
	Outcome   string          `json:"outcome,omitempty"`
	Millis    int64           `json:"ms,omitempty"`

	Sandbox  string `json:"sandbox,omitempty"`
	Manifest string `json:"manifest,omitempty"`
	Detail   string `json:"detail,omitempty"`
}

type logger struct {
	Log
	mu sync.Mutex // keeps lines whole
}

func (l *logger) write(r record) error {
	if l.To == nil {
		return nil
	}
	r.Version, r.Time = logVersion, time.Now().UTC()
	line := visible(r) + "\n"
	l.mu.Lock()
	defer l.mu.Unlock()
	if _, err := io.WriteString(l.To, line); err != nil {
		return fmt.Errorf("the call log cannot be written: %w", err)
	}
	return nil
}
