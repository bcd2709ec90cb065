package keys

import "testing"

func TestAnOpenPolicyNeedsAWaiver(t *testing.T) {
	ctx, c := t.Context(), serve(t, newHome(t, ""), Options{}).operator
	const pinned = "manifest: {image: 0101010101010101010101010101010101010101010101010101010101010101, command: [], limits: any"
	header := unwaivedText(goodMeasurement, "manifest: any\nrelease: {delivery: 'header:api.test'}")
	putSecret(t, c, "pinned", "1", unwaivedText(goodMeasurement, pinned+"}"))
	putSecret(t, c, "credential", "1", header)
	must(c.CreateSealingKey(ctx, "files", nil, nil))

	for waiver, terms := range map[string]string{"[any_code]": "manifest: any", "[local_secrets]": pinned + ", secrets: {salt: local}}"} {
		open := unwaivedText(goodMeasurement, terms)
		wantError(t, only(c.Put(ctx, "new", []byte("1"), open)), Invalid, waiver)
		wantError(t, only(c.CreateSealingKey(ctx, "new", nil, open)), Invalid, waiver)
		wantError(t, only(c.CreateIdentity(ctx, "new", IdentityTerms{Audience: "https://a.test"}, open)), Invalid, waiver)
		wantError(t, c.SetPolicy(ctx, "pinned", open), Invalid, waiver)
		check(t, c.SetPolicy(ctx, "pinned", unwaivedText(goodMeasurement, terms+"\nrelease: {allow: "+waiver+"}")))
	}
	// The workload reads a sealed file, whatever the policy says of delivery.
	wantError(t, c.SetPolicy(ctx, "files", header), Invalid, "[any_code]")
	wantError(t, only(c.CreateSealingKey(ctx, "new", nil, header)), Invalid, "[any_code]")
}
