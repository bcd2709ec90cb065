package policies

import (
	"strings"
	"testing"
)

func TestExposure(t *testing.T) {
	const command, sealed = "[python3, job.py]", "  recipients: age1a"
	// data lets one more input vary, under a command and with further lines.
	data := func(input, line string, more ...string) []string {
		return []string{"  inputs:\n", "  inputs:\n    - {" + input + "}\n", command, line, "", strings.Join(more, "\n")}
	}
	const file, folder = "data: in.txt", "data: scans, folder: true"
	for want, cases := range map[string][][]string{
		"": {
			{},
			{"strict", "any"},
			{"MODE: strict", "NODE_ENV: any, DATA_PATH: any"},
			{"strict", "any", command, `[sh, -c, 'echo "$MODE"']`},
			data(file, "[python3, job.py, in.txt]"),
			data(file, "[python3, -m, json.tool, in.txt]"),
			data(file, `[python3, -c, 'print(open("in.txt").read())']`),
			data(file, "[sh, -c, 'cat in.txt | python3 eval.py']"),
			data(file, "[awk, -f, job.py, in.txt]"),
			data(file, "[grep, -f, in.txt, p.csv]"),
			data(folder, "[sh, -c, 'cat scans/*.txt']"),
			data(folder, "[python3, job.py, scans]"),
			data(folder, "[sh, -c, 'cd scans && ../tool a/b; /bin/ls']"),
			data(folder, "[go, run, job.go, scans]"),
			data(`data: "*.csv"`, command),
			{command, "any", "", sealed},
			{command, "any", "", `release: {delivery: "header:a.test"}`},
			{command, "any", "", "release: {allow: any_code}"},
			{"salt: $HEX", "salt: local", "", "release: {allow: local_secrets}"},
		},
		allowAnyCode: {
			{"$MEASUREMENT", "any"},
			{"$MEASUREMENT", "any", "", sealed + "\nrelease: {delivery: \"header:a.test\"}"},
			{"image: $HEX", "image: any"},
			{command, "any"},
			{command, "any", "", "  recipients: any"},
			{command, "any", "", "  recipients: [age1a, unset]"},
			{command, "any", "", sealed + "\n  egress: [\"a.test:443\"]"},
			{command, "any", "", sealed + "\n  packages: {pip: {index: \"https://i.test/\", allow: any}}"},
			{command, "any", "", "release: {allow: local_secrets}"},
			{"\n    - {code: job.py, digest: $HEX}\n    - {sealed: p.csv, key: k, broker: $HEX, digest: $HEX}", " any"},
			{"{MODE: strict}", "any"},
			{"MODE: strict", "LD_PRELOAD: any"},
			{"MODE: strict", "AWKPATH: any"},
			{"MODE: strict", "_JAVA_OPTIONS: any"},
			{"strict", "any", command, `[sh, -c, 'cd /; $MODE']`},
			{"strict", "any", command, `[sh, -c, 'eval "${MODE}"']`},
			{"strict", "any", command, `[sh, -c, 'python3 -c "$MODE"']`},
			{"", "  interactive: true"},
			{"", "  interactive: true\n  restore: true"},
			{"code: job.py, digest: $HEX", "data: job.py"},
			{"code: job.py, digest: $HEX", "sealed: job.py, key: k, broker: $HEX"},
			data(`data: "*.py"`, command),
			data("data: Makefile", "[make]"),
			data("data: .env", command),
			data(file+", executable: true", command),
			data(file, "[sh, in.txt]"),
			data(file, "[env, A=b, /usr/bin/python3.12, -W, ignore, /sandbox/in.txt]"),
			data(file, "[bash, -ec, 'true && . ./in.txt']"),
			data(file, "[sh, -c, 'sh <in.txt']"),
			data(file, "[sh, -c, 'cat in.txt | sh']"),
			data(file, "[sh, -c, 'chmod +x in.txt; ./in.txt']"),
			data(file, `[python3, -c, 'exec(open("in.txt").read())']`),
			data(file, "[awk, -f, in.txt, p.csv]"),
			data(file, "[sh, ../in.txt]", "  workdir: /sandbox/sub"),
			data(`data: "*.txt"`, "[sh, a.txt]"),
			append(data(file, command), "MODE: strict", "BASH_ENV: in.txt"),
			append(data(folder, command), "MODE: strict", `PYTHONPATH: "/opt:/sandbox/scans/lib"`),
			data(folder, "[sh, -c, 'PYTHONPATH=scans python3 job.py']"),
			data(folder, "[sh, -c, 'cd scans && python3 -m http.server']"),
			data(folder, "[sh, -c, 'cd scans && ./run']"),
			data(folder, "[sh, -c, 'cd scans; npm test']"),
			data(folder, "[python3, -m, pip, install, --no-index, ./scans]"),
			data(folder, "[python3, scans/run.py]"),
			data(folder, "[python3, -m, scans.run]"),
			data(folder, command, "  workdir: /sandbox/scans"),
			data(folder, command, "  workdir: any"),
			data("data: csv, folder: true", command),
		},
		allowLocalSecrets: {
			{"salt: $HEX", "salt: local"},
			{"salt: $HEX", "salt: [$HEX, local]"},
			{"salt: $HEX", "salt: any"},
			{"{salt: $HEX}", "any", "", sealed},
			{"{salt: $HEX}", "any", command, "any", "", "release: {allow: any_code}"},
		},
		allowAnyCode + ", " + allowLocalSecrets: {{"{salt: $HEX}", "any", command, "any"}},
	} {
		for _, edits := range cases {
			e := oneJob(t, edits...).Exposure(false)
			if (e == nil) != (want == "") || e != nil && !strings.Contains(e.Error(), `"allow: [`+want+`]"`) {
				t.Errorf("%q: got %v, want the waivers %q", edits, e, want)
			}
		}
	}
}

func TestDraftWaivesOnlyWhatItIsAskedTo(t *testing.T) {
	r := authentic("snp")
	live := reviewedJob()
	live.Manifest.Interactive, live.Manifest.Recipients = true, nil
	for _, job := range []*Job{nil, live} {
		d := Draft{Platform: r.Platform, Seen: &r.Claims, Job: job}
		if mustParse(t, render(t, d)).Exposure(false) == nil {
			t.Errorf("a broker would take:\n%s", render(t, d))
		}
		d.Waivers = []string{allowAnyCode}
		if e := mustParse(t, render(t, d)).Exposure(false); e != nil {
			t.Error(e)
		}
	}
	for _, waivers := range [][]string{nil, {allowLocalSecrets}} {
		p := mustParse(t, render(t, Draft{Template: "regulated", Platform: r.Platform, Seen: &r.Claims, Job: reviewedJob(), Waivers: waivers}))
		if p.MaxReleasesPerFile() != 10 || len(p.release.allowed) != len(waivers) {
			t.Errorf("regulated has %+v", p.release)
		}
	}
}
