package conditions

import (
	"cmp"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
	"github.com/cloister/cloister/policies/internal/rule"
)

var limitsField = field{
	Key: mapping.Key{
		Name: "limits", About: "For each limit a value, {min: , max: } or any",
		Schema: mapping.OrAny(limitKeys.Schema()), Advice: `give cpus, memory, disk and pids, or write "limits: any"`,
	},
	covers: parts{"Manifest": {"Limits"}, "Limits": {"CPUs", "Memory", "Disk", "PIDs", "TimeoutMS", "CPUTimeMS", "Output"}},
	read:   func(cs *Conditions, v document.Value) { cs.limits = readLimits(v) },
	judge:  func(cs *Conditions, j job) finding { return cs.limits.judge(j.Limits) },
	draft: func(d *draft) (text, _ string) {
		for _, dim := range dimensions {
			text += "\n" + dim.key + ": " + dim.show(dim.of(d.Limits))
		}
		return both(text)
	},
	variables: func(j job) rule.Variables {
		values := map[string]int64{}
		for _, dim := range dimensions {
			values[dim.key] = dim.of(j.Limits)
		}
		return rule.Variables{"limits": rule.Of(values)}
	},
	testSchema: new(testLimitKeys.Schema()),
	readTest: func(j job, v document.Value) {
		f := testLimitKeys.Read(v)
		for _, dim := range dimensions {
			if value := f.Get(dim.key); value.Present() {
				dim.set(&j.Limits, dim.read(value))
			}
		}
	},
}

// Limits are judged from below as well as above: an owner who can stop a job
// half way, for want of time or disk, chooses what it leaves behind.
type limits map[string]span

type span struct{ least, most int64 }

// unbounded stands for the absence of an optional limit.
const unbounded = math.MaxInt64

// A dimension is one field of manifest.Limits.
type dimension struct {
	key string
	unit
	// An optional limit must be unset in a manifest if a policy leaves it out.
	optional bool
	of       func(manifest.Limits) int64
	set      func(*manifest.Limits, int64)
}

type unit struct {
	schema document.Schema
	read   func(document.Value) int64
	show   func(int64) string
}

var (
	countUnit = unit{document.Number(0, math.MaxInt32), func(v document.Value) int64 { return int64(v.Uint(math.MaxInt32)) }, showCount}
	sizeUnit  = unit{document.SizeSchema, document.Value.Size, showSize}
	timeUnit  = unit{document.DurationSchema, func(v document.Value) int64 { return v.Duration().Milliseconds() }, showTime}
)

var dimensions = []dimension{{
	key: "cpus", unit: countUnit,
	of:  func(l manifest.Limits) int64 { return int64(l.CPUs) },
	set: func(l *manifest.Limits, n int64) { l.CPUs = int(n) },
}, {
	key: "memory", unit: sizeUnit,
	of:  func(l manifest.Limits) int64 { return l.Memory },
	set: func(l *manifest.Limits, n int64) { l.Memory = n },
}, {
	key: "disk", unit: sizeUnit,
	of:  func(l manifest.Limits) int64 { return l.Disk },
	set: func(l *manifest.Limits, n int64) { l.Disk = n },
}, {
	key: "pids", unit: countUnit,
	of:  func(l manifest.Limits) int64 { return int64(l.PIDs) },
	set: func(l *manifest.Limits, n int64) { l.PIDs = int(n) },
}, {
	key: "timeout", unit: timeUnit, optional: true,
	of:  func(l manifest.Limits) int64 { return cmp.Or(l.TimeoutMS, unbounded) },
	set: func(l *manifest.Limits, n int64) { l.TimeoutMS = n % unbounded },
}, {
	key: "cpu_time", unit: timeUnit, optional: true,
	of:  func(l manifest.Limits) int64 { return cmp.Or(l.CPUTimeMS, unbounded) },
	set: func(l *manifest.Limits, n int64) { l.CPUTimeMS = n % unbounded },
}, {
	key: "max_output", unit: sizeUnit, optional: true,
	of:  func(l manifest.Limits) int64 { return cmp.Or(l.Output, unbounded) },
	set: func(l *manifest.Limits, n int64) { l.Output = n % unbounded },
}}

// limitKeys are the keys under "limits" in the conditions, and testLimitKeys those in a test's job.
var limitKeys, testLimitKeys = func() (spans, values mapping.Keys) {
	for _, dim := range dimensions {
		value, advice := dim.schema, `give a value, {min: ..., max: ...} or "any"`
		if dim.optional {
			value, advice = document.Either(document.Words("unset"), value), ""
		}
		value = document.Named(dim.key, value)
		spans = append(spans, mapping.Key{Name: dim.key, Advice: advice, Schema: mapping.OrAny(value, document.Object(document.Keys{"min": value, "max": value}).NotEmpty())})
		values = append(values, mapping.Key{Name: dim.key, Schema: value})
	}
	return spans, values
}()

func readLimits(v document.Value) limits {
	if v.Is("any") {
		return nil
	}
	f, l := limitKeys.Read(v), limits{}
	for _, dim := range dimensions {
		l[dim.key] = dim.readSpan(f.Get(dim.key))
	}
	return l
}

func (dim dimension) read(v document.Value) int64 {
	if dim.optional && (!v.Present() || v.Is("unset")) {
		return unbounded
	}
	return dim.unit.read(v)
}

func (dim dimension) readSpan(v document.Value) span {
	s := span{0, unbounded}
	if v.Is("any") {
		return s
	}
	if !v.IsMap() {
		n := dim.read(v)
		return span{n, n}
	}
	f := v.Fields("min", "max")
	if f.Get("min").Present() {
		s.least = dim.read(f.Get("min"))
	}
	if f.Get("max").Present() {
		s.most = dim.read(f.Get("max"))
	}
	if s == (span{0, unbounded}) {
		v.Faultf(`give min or max, or write "any"`)
	} else if s.least > s.most {
		v.Faultf("min is above max, which would refuse everything")
	}
	return s
}

func (l limits) judge(given manifest.Limits) finding {
	var expected, actual, problems []string
	for _, dim := range dimensions {
		n := dim.of(given)
		actual = append(actual, dim.key+" "+dim.show(n))
		if s, bounded := l[dim.key]; bounded && s != (span{0, unbounded}) {
			expected = append(expected, dim.key+" "+dim.showSpan(s))
			if n < s.least || n > s.most {
				problems = append(problems, fmt.Sprintf("%s is %s, and the policy has %s", dim.key, dim.show(n), dim.showSpan(s)))
			}
		}
	}
	return finding{Expected: cmp.Or(strings.Join(expected, ", "), "any"), Actual: strings.Join(actual, ", ")}.unless("the limit on", problems)
}

func (dim dimension) showSpan(s span) string {
	switch {
	case s.least == s.most:
		return dim.show(s.least)
	case s.least == 0:
		return "at most " + dim.show(s.most)
	case s.most == unbounded:
		return "at least " + dim.show(s.least)
	}
	return dim.show(s.least) + " to " + dim.show(s.most)
}

func showCount(n int64) string { return strconv.FormatInt(n, 10) }

func showSize(n int64) string {
	if n == unbounded {
		return "unset"
	}
	unit := ""
	for _, next := range []string{"K", "M", "G", "T"} {
		if n == 0 || n%1024 != 0 {
			break
		}
		n, unit = n/1024, next
	}
	return showCount(n) + unit
}

func showTime(ms int64) string {
	switch {
	case ms == unbounded:
		return "unset"
	case ms > math.MaxInt64/int64(time.Millisecond):
		return showCount(ms) + "ms"
	}
	return (time.Duration(ms) * time.Millisecond).String()
}
