//go:build linux

package main

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"testing"
)

// The stand-in's consent means something only if it can refuse.
func TestRequestsAreChecked(t *testing.T) {
	specFile = "../../../../../shared/platforms/firecracker.yaml"
	api, err := loadSpec()
	if errors.Is(err, fs.ErrNotExist) {
		t.Skip("Firecracker's API description is not here")
	} else if err != nil {
		t.Fatal(err)
	}
	for _, test := range [][3]string{
		{"/machine-config", `{"vcpu_count":1,"mem_size_mib":9}`, "<nil>"},
		{"/machine-config", `{"vcpu_count":33,"mem_size_mib":9}`, "vcpu_count may not be 33"},
		{"/machine-config", `{"vcpu_count":1,"mem_size_mib":9,"ht_enabled":true}`, "ht_enabled is unknown"},
		{"/drives/a", `{"drive_id":"a"}`, "lacks is_root_device"},
		{"/vsock", `{"guest_cid":3,"uds_path":null}`, "uds_path may not be null"},
		{"/actions", `{"action_type":"Start"}`, `may not be "Start"`},
		{"/disks/a", `{}`, "has no PUT /disks/a"},
	} {
		if err := api.check("PUT", test[0], []byte(test[1])); !strings.Contains(fmt.Sprint(err), test[2]) {
			t.Errorf("%s %s: got %v, want %s", test[0], test[1], err, test[2])
		}
	}
}
