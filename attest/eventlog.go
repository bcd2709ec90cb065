package attest

import (
	"bytes"
	"crypto"
	"fmt"
	"slices"

	"github.com/cloister/cloister/attest/internal/eventlog"
	"github.com/cloister/cloister/attest/internal/tdx"
)

// checkCCEL replays the event logs, if there are any. A log numbers RTMR0 as 1.
// RTMR3 belongs to the running guest, so it counts only if the log extends it.
func (r *run) checkCCEL(q *tdx.Quote) {
	mismatch := func(l *eventlog.Log) string {
		for i, want := range q.RTMRs {
			register := eventlog.Register{Bank: crypto.SHA384, Index: i + 1}
			if got := l.Value(register); !bytes.Equal(got, want) && (i < 3 || l.Values[register] != nil) {
				return fmt.Sprintf("it gives RTMR%d %x, the quote has %x", i, got, want)
			}
		}
		return ""
	}
	// A guest may have a TPM too, whose log says nothing of RTMRs.
	logs := slices.DeleteFunc(slices.Clone(r.with.logs), func(l *eventlog.Log) bool {
		for register := range l.Values {
			if register.Bank != crypto.SHA384 {
				return mismatch(l) != ""
			}
		}
		return false
	})
	if log := r.checkEventLogs(logs, "the quote's RTMRs", mismatch); log != nil {
		r.Claims.TDX.Events = log.Events
	}
}

// checkEventLogs returns the first log in which mismatch finds nothing. Logs are
// not signed, so one that replays is the guest's and any other is a stray.
func (r *run) checkEventLogs(logs []*eventlog.Log, registers string, mismatch func(*eventlog.Log) string) *eventlog.Log {
	expected := "a log that replays to " + registers
	var fault string
	for _, l := range logs {
		if l.Err != nil {
			fault = "it cannot be read: " + l.Err.Error()
		} else if fault = mismatch(l); fault == "" {
			actual := fmt.Sprintf("%d events replay", l.Events)
			if others := len(slices.DeleteFunc(slices.Clone(logs), func(o *eventlog.Log) bool { return bytes.Equal(o.Raw, l.Raw) })); others > 0 {
				actual += fmt.Sprintf("; other logs passed over: %d", others)
			}
			r.check(CheckEventLog, true, expected, actual, "")
			r.used("eventlog.bin", l.Raw)
			return l
		}
	}
	if len(logs) > 0 {
		r.check(CheckEventLog, false, expected, fault, "the log is incomplete, altered or from another boot; get it again with the evidence")
	}
	return nil
}
