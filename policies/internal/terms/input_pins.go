package terms

// PinsInput reports whether t lists the digests that the input of that name may have.
func (t *Terms) PinsInput(name string) bool {
	c := t.inputs.find(name)
	return c != nil && len(c.digests) > 0
}
