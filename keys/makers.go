package keys

import (
	"context"
	"encoding/json"
	"slices"
	"strings"

	"github.com/cloister/cloister/keys/internal/store"
)

// maxMakers bounds a token's record.
const maxMakers = 100

// eachToken gives each token's name as Token.MadeBy spells it.
func eachToken(r reader, visit func(name string, t storedToken) error) error {
	return store.Each(r, tokenPrefix, func(record store.Record) error {
		t, err := decode[storedToken](r, record)
		if err != nil {
			return err
		}
		return visit(strings.TrimPrefix(record.Key, tokenPrefix), t)
	})
}

// endTokens deletes a token and all that descend from it, in any tenant. It returns the
// latter, and logs each of them with the time and actor of like.
func endTokens(w writer, tenant, id string, like Entry) (ended []string, err error) {
	root := keyOf("", tenant, id)
	w.tx.Delete(tokenPrefix + root)
	var entries []Entry
	if err := eachToken(w.reader, func(name string, t storedToken) error {
		if slices.Contains(t.MadeBy, root) {
			e := Entry{Time: like.Time, Actor: like.Actor, Address: like.Address, Action: "revoke_token", Token: &t.Token, Reason: "it descends from " + root}
			e.Tenant, _, _ = strings.Cut(name, "/")
			ended, entries = append(ended, name), append(entries, e)
		}
		return nil
	}); err != nil {
		return nil, err
	}
	for i, e := range entries {
		w.tx.Delete(tokenPrefix + ended[i])
		if _, err := appendEntry(w, e); err != nil {
			return nil, err
		}
	}
	return ended, nil
}

// traceMakers gives a MadeBy to the tokens that were stored without one. The log has it.
func (c *core) traceMakers(ctx context.Context) error {
	var untraced []string
	makers := make(map[string]string)
	if err := c.view(ctx, func(r reader) error {
		if err := eachToken(r, func(name string, t storedToken) error {
			if t.MadeBy == nil {
				untraced = append(untraced, name)
			}
			return nil
		}); err != nil || untraced == nil {
			return err
		}
		return store.Each(r, logPrefix, func(record store.Record) error {
			if e := (Entry{}); json.Unmarshal(record.Value, &e) == nil && e.Action == "create_token" && e.Token != nil {
				makers[keyOf("", e.Tenant, e.Token.ID)] = e.Actor
			}
			return nil
		})
	}); err != nil || untraced == nil {
		return err
	}
	return c.records.Update(ctx, func(tx *store.Tx) error {
		w := c.dataKey.writer(tx)
		for _, name := range untraced {
			t, ok, err := get[storedToken](w.reader, tokenPrefix+name)
			t.MadeBy = []string{}
			for maker := makers[name]; maker != "" && !slices.Contains(t.MadeBy, maker); maker = makers[maker] {
				t.MadeBy = append(t.MadeBy, maker)
			}
			if ok {
				err = put(w, tokenPrefix+name, t)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}
