package keys

import (
	"slices"
	"testing"
)

func TestRevokingATokenEndsThoseThatItMade(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), serve(t, newHome(t, ""), Options{})
	made := func(by *Client, tenant string) (*Client, Token) {
		// What a request says of its makers is ignored.
		text, token, err := in(by, tenant).CreateToken(ctx, Token{Scopes: []Scope{ScopeAdmin}, MadeBy: []string{localActor}})
		check(t, err)
		return connect(t, s.url, text), token
	}
	parent, root := made(s.operator, OperatorTenant)
	child, between := made(parent, DefaultTenant)
	grandchild, last := made(child, "")
	sibling, _ := made(s.operator, DefaultTenant)
	if want := append([]string{"default/" + between.ID, "operator/" + root.ID}, root.MadeBy...); !slices.Equal(last.MadeBy, want) {
		t.Errorf("made by %q, want %q", last.MadeBy, want)
	}

	if ended := must(in(s.operator, OperatorTenant).RevokeTokens(ctx, root.ID)); len(ended) != 2 {
		t.Errorf("ended %q", ended)
	}
	for _, c := range []*Client{parent, child, grandchild} {
		wantError(t, only(c.Secrets(ctx)), Unauthenticated, "revoked")
	}
	if e := lastEntry(t, sibling); e.Action != "revoke_token" || e.Reason != "it descends from operator/"+root.ID {
		t.Errorf("the tenant's log ends in %+v", e)
	}
}
