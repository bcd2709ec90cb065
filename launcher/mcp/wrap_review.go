package mcp

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/cloister/cloister/launcher"
)

// Bounds of a server's list of tools.
const (
	maxTools = 2000
	maxPages = 100
	// maxKeyPath bounds the keys that lead to one value of a definition, together.
	maxKeyPath = 1000
)

// A Review compares what a server says now with its pins. All its text is safe to print.
type Review struct {
	// Approved says that the server would be served.
	Approved bool `json:"approved"`
	// Digest is that of the exposed definitions as they are now. [Wrapper.Approve] takes it.
	Digest string `json:"digest"`
	// Difference has a line for each value that is gone, after "-", or new, after "+".
	Difference string `json:"difference"`
	// Faults are what must be put right before the server can be approved.
	Faults []string `json:"faults"`
	// Hidden names the tools that the server has and does not get to expose.
	Hidden    []string `json:"hidden"`
	Simulated bool     `json:"simulated"`

	seen pins
}

// Review starts the server as it would be served, asks for its definitions, and ends it.
func (w *Wrapper) Review(ctx context.Context) (review *Review, err error) {
	pinned, err := w.check()
	if err != nil {
		return nil, err
	}
	trial := *w
	trial.Job.OutDir, trial.Job.Discard, trial.Job.Receipt = "", true, false
	_, err = trial.with(ctx, func(ctx context.Context, p *peer, started launcher.Result) (err error) {
		ctx, cancel := context.WithTimeoutCause(ctx, answerTime, errSilent)
		defer cancel()
		if review, err = w.review(ctx, p, pinned); err == nil {
			review.Simulated = started.Simulated
		}
		return err
	})
	return review, err
}

// Approve pins the server's definitions, provided that they still have the digest of the
// Review that the operator read.
func (w *Wrapper) Approve(ctx context.Context, digest string) (*Review, error) {
	if len(w.Tools) == 0 {
		return nil, errors.New("there is nothing to approve: name the tools to expose with --tool")
	} else if len(digest) != 64 || strings.Trim(digest, "0123456789abcdef") != "" {
		return nil, fmt.Errorf("--approve %s: want the 64 hex digits that --review prints", quote(digest))
	}
	review, err := w.Review(ctx)
	switch {
	case err != nil:
		return nil, err
	case len(review.Faults) > 0:
		return nil, errors.New(strings.Join(review.Faults, "\n"))
	case review.Digest != digest:
		return nil, &launcher.RefusedError{Err: errors.New("refused: the server's definitions do not have that digest: review them again")}
	}
	review.Approved = true
	return review, review.seen.write(w.Pins)
}

func (w *Wrapper) review(ctx context.Context, p *peer, pinned pins) (*Review, error) {
	listed, err := p.listTools(ctx)
	if err != nil {
		return nil, fmt.Errorf("list the tools: %w", err)
	}
	r := &Review{Faults: []string{}, Hidden: []string{}, seen: pins{Version: pinsVersion, Tools: map[string]definition{}}}
	if w.Instructions && len(p.instructions) > maxDefinition {
		r.Faults = append(r.Faults, fmt.Sprintf("the server's instructions are larger than %dK", maxDefinition>>10))
	} else if w.Instructions {
		r.seen.Instructions = p.instructions
	}
	for _, name := range slices.Sorted(maps.Keys(listed)) {
		if !isPlainName(name) {
			r.Hidden = append(r.Hidden, quote(name))
		} else if !slices.Contains(w.Tools, name) {
			r.Hidden = append(r.Hidden, name)
		}
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(w.Tools))) {
		if d, err := readDefinition(listed[name]); err != nil {
			r.Faults = append(r.Faults, fmt.Sprintf("the tool %q %v", name, err))
		} else {
			r.seen.Tools[name] = d
		}
	}
	pinned, r.Digest = pinned.only(w.Tools, w.Instructions), r.seen.digest()
	if r.Approved = len(w.Tools) > 0 && len(r.Faults) == 0 && r.Digest == pinned.digest(); !r.Approved {
		r.Difference = difference(pinned, r.seen)
	}
	return r, nil
}

// listTools returns each definition that the server gives under each name.
func (p *peer) listTools(ctx context.Context) (map[string][]json.RawMessage, error) {
	listed, count, size, cursor := map[string][]json.RawMessage{}, 0, 0, ""
	for range maxPages {
		var page struct {
			Tools      []json.RawMessage
			NextCursor string
		}
		if err := p.call(ctx, "tools/list", params{Cursor: cursor}, &page, nil); err != nil {
			return nil, err
		}
		for _, raw := range page.Tools {
			if count, size = count+1, size+len(raw); count > maxTools || size > maxMessage {
				return nil, fmt.Errorf("the server has more than %d, or more than %dM of them", maxTools, maxMessage>>20)
			}
			var named struct{ Name string }
			_ = json.Unmarshal(raw, &named) // one without a name cannot be exposed
			listed[named.Name] = append(listed[named.Name], raw)
		}
		if cursor = page.NextCursor; cursor == "" {
			return listed, nil
		}
	}
	return nil, fmt.Errorf("the server's list has more than %d pages", maxPages)
}

func readDefinition(given []json.RawMessage) (d definition, err error) {
	switch {
	case len(given) == 0:
		return d, errors.New("is not among the server's")
	case len(given) > 1:
		return d, errors.New("is defined more than once")
	case len(given[0]) > maxDefinition:
		return d, fmt.Errorf("has a definition larger than %dK", maxDefinition>>10)
	case json.Unmarshal(given[0], &d) != nil:
		return d, errors.New("has a definition that cannot be read")
	}
	if d = d.canonical(); !flatten("", decodeTree(encode(d)), func(string, string) {}) {
		return d, errors.New("has a definition that is nested too deeply to review")
	}
	return d, d.usable()
}

// difference shows every value by its keys, so that each line can be judged alone.
func difference(before, after pins) string {
	values := func(p pins) map[string]string {
		all := map[string]string{}
		add := func(path, value string) { all[path] = value }
		if p.Instructions != "" {
			flatten("(instructions)", p.Instructions, add)
		}
		for name, d := range p.Tools {
			flatten(pathKey(name), decodeTree(encode(d)), add)
		}
		return all
	}
	was, is := values(before), values(after)
	var lines []string
	for _, path := range slices.Compact(slices.Sorted(slices.Values(slices.AppendSeq(slices.Collect(maps.Keys(was)), maps.Keys(is))))) {
		if was[path] != "" && was[path] != is[path] {
			lines = append(lines, "- "+path+": "+was[path])
		}
		if is[path] != "" && was[path] != is[path] {
			lines = append(lines, "+ "+path+": "+is[path])
		}
	}
	return strings.Join(lines, "\n")
}

// flatten visits each value that is no object with keys. It reports whether it reached them all.
func flatten(path string, tree any, visit func(path, value string)) bool {
	object, _ := tree.(map[string]any)
	if len(path) > maxKeyPath {
		return false
	} else if len(object) == 0 {
		visit(path, visible(tree))
	}
	for key, value := range object {
		if !flatten(path+"."+pathKey(key), value, visit) {
			return false
		}
	}
	return true
}

func pathKey(key string) string {
	if isPlainName(strings.TrimPrefix(key, "$")) && !strings.Contains(key, ".") {
		return key
	}
	return visible(key)
}
