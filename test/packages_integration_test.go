//go:build integration

package test

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestIntegrationNPMThroughTheGate(t *testing.T) {
	needVM(t)
	x := newPackageIndex(t)
	x.addTarball(t, "@co/ledger", "1.0.0", longAgo, `{"abacus": "^1"}`)
	x.addTarball(t, "@co/ledger", "1.1.0", justNow, `{}`)
	x.addTarball(t, "abacus", "1.0.0", longAgo, `{}`)
	x.addTarball(t, "abacus", "1.1.0", justNow, `{}`)
	x.addTarball(t, "lodahs", "1.0.0", longAgo, `{}`)
	flags, out := append(x.flags, "--image", debianImage(t, "npm"), "--packages", "npm="+npmIndex), t.TempDir()

	output, report := installing(t, `npm install @co/ledger && cat node_modules/@co/ledger/index.js node_modules/abacus/index.js && cp package*.json /out && ! npm install lodahs`,
		append(flags, "--package-min-age", "7d", "--out", out)...)
	requireAll(t, "npm's output", output, `= "@co/ledger 1.0.0"`, `= "abacus 1.0.0"`, "near miss of the popular lodash (to allow it: --trust-package npm:lodahs)")
	want := []string{"@co/ledger 1.0.0", "abacus 1.0.0"}
	if !slices.Equal(report.installs(), want) || report.refusals() != 1 || strings.Contains(x.asked(), "lodahs") {
		t.Errorf("the report has %+v, and the index was asked:\n%s", report.Activity, x.asked())
	}

	// The lock is the one that npm has just written.
	lock := filepath.Join(out, "package-lock.json")
	_, report = installing(t, "npm ci", append(flags, "--package-lock", lock, "--in", lock, "--in", filepath.Join(out, "package.json"))...)
	if !slices.Equal(report.installs(), want) || report.refusals() > 0 {
		t.Errorf("the report has %+v", report.Activity)
	}
}

func TestIntegrationImageBuildReplacesAnOlderVersion(t *testing.T) {
	needVM(t)
	dir := t.TempDir()
	for _, version := range []string{"1.0", "2.0"} {
		filename, data, _ := wheel(t, "ledger", version)
		writeIn(t, dir, version+"/"+filename, string(data))
	}
	upgraded := buildImage(t, dir, "--wheels", "2.0", "--from", buildImage(t, dir, "--wheels", "1.0").RootHash)
	if direct := buildImage(t, dir, "--wheels", "2.0"); upgraded.RootHash != direct.RootHash {
		t.Errorf("something of 1.0 is left in %s", upgraded.RootHash)
	}
}
