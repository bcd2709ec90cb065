package manifest

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"
)

func lockedIndex() Index {
	return Index{
		URL: "https://index.test:8443/simple/", Hosts: []string{"files.test"}, Allow: []string{"a-*"}, Deny: []string{"a-b"}, Trust: []string{"c"},
		Lock: []Pin{{"a", []string{"sha1:" + strings.Repeat("0", 40)}}}, Before: 1,
	}
}

// Policies hold the digest of a lock, and receipts the encoding.
func TestPackagesFormat(t *testing.T) {
	p := Packages{Pip: lockedIndex()}
	text, err := json.Marshal(p)
	const want = `{"pip":{"url":"https://index.test:8443/simple/","hosts":["files.test"],"allow":["a-*"],"deny":["a-b"],"trust":["c"],` +
		`"lock":[{"name":"a","digests":["sha1:0000000000000000000000000000000000000000"]}],"before":1}}`
	if err != nil || string(text) != want || p.Pip.LockDigest() != "9f4a26750c8e118e091e0ca4beca665ec5e372f725fcc7cfb2a80ce93eadb77c" {
		t.Errorf("got %s, %s, %v", text, p.Pip.LockDigest(), err)
	}
	if h := p.Hosts(); len(h) != 2 || fmt.Sprint(h[0].Host, h[0].Port, h[1].Host, h[1].Port) != "files.test443index.test8443" {
		t.Errorf("the hosts are %v", h)
	}
}

func TestPackagesValidation(t *testing.T) {
	for i, c := range []struct {
		spoil func(*Index)
		want  string
	}{
		{func(*Index) {}, "<nil>"},
		{func(x *Index) { x.URL = "" }, "terms but no index"},
		{func(x *Index) { x.URL = "http://index.test/" }, "needs an https URL"},
		{func(x *Index) { x.URL = "https://me:pw@index.test/" }, "needs an https URL"},
		{func(x *Index) { x.URL = "https://index.test/?a=/" }, "needs an https URL"},
		{func(x *Index) { x.URL = "https://index.test/simple" }, "needs an https URL"},
		{func(x *Index) { x.Hosts[0] = "*.test" }, "needs each host"},
		{func(x *Index) { x.Hosts[0] = "files.test:443" }, "needs each host"},
		{func(x *Index) { x.Hosts[0] = "files.test:" }, "needs each host"},
		{func(x *Index) { x.Deny[0] = "A_b" }, "normal form"},
		{func(x *Index) { x.Trust[0] = "c*" }, "normal form"},
		{func(x *Index) { x.Lock = append(x.Lock, x.Lock...) }, "out of order"},
		{func(x *Index) { x.Lock[0].Digests = nil }, "malformed"},
		{func(x *Index) { x.Lock[0].Digests[0] = "md5:" }, "malformed"},
		{func(x *Index) { x.Before = -1 }, "cut-off"},
	} {
		var f faults
		x := lockedIndex()
		c.spoil(&x)
		Packages{Pip: x}.validate(&f)
		if got := fmt.Sprint(errors.Join(f...)); !strings.Contains(got, c.want) {
			t.Errorf("%d: got %s, want %s", i, got, c.want)
		}
	}
}
