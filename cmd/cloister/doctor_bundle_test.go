package main

import (
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/launcher/bundle"
)

func TestDoctorSaysWhenAnUpdateIsDue(t *testing.T) {
	for want, status := range map[string]bundle.Status{
		"due: they are 40 days old":     {Due: true},
		"due: Debian has bash 2, sed 3": {Due: true, Checked: true, Newer: []string{"bash 2", "sed 3"}},
		"nothing newer":                 {Checked: true},
		"a substitute":                  {Source: bundle.Substitute},
	} {
		status.Kernel, status.Date = bundle.Slim, time.Now().Add(-40*24*time.Hour)
		var out strings.Builder
		if err := writeBundles(&out, []bundle.Status{status}); err != nil || !strings.Contains(out.String(), want) ||
			strings.Contains(out.String(), "setup --kernel slim --update") != status.Due {
			t.Errorf("want %q, got %q, %v", want, out.String(), err)
		}
	}
}
