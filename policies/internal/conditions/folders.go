package conditions

import (
	"path"

	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
	"github.com/cloister/cloister/policies/internal/rule"
)

var folderSchema = document.Matching("^/")

func readFolder(v document.Value) (string, bool) {
	s, ok := v.Text()
	if ok && !path.IsAbs(s) {
		v.Faultf("want an absolute path such as /sandbox, got %s", document.Quote(s))
	}
	return path.Clean(s), true
}

var workdirField = field{
	Key:        mapping.Key{Name: "workdir", About: "The folders in which the command may start", Schema: choiceSchema(folderSchema)},
	covers:     parts{"Manifest": {"WorkDir"}},
	read:       func(cs *Conditions, v document.Value) { cs.workdir = readChoice(v, readFolder) },
	judge:      func(cs *Conditions, j job) finding { return cs.workdir.judge(j.WorkDir) },
	draft:      func(d *draft) (string, string) { return bothIf(d.WorkDir != "", scalar(d.WorkDir)) },
	variables:  func(j job) rule.Variables { return rule.Variables{"workdir": rule.Of(j.WorkDir)} },
	testSchema: &folderSchema,
	readTest:   func(j job, v document.Value) { j.WorkDir, _ = readFolder(v) },
}

var writableField = field{
	Key:    mapping.Key{Name: "writable", About: "The folders that --writable may name", Schema: choiceSchema(folderSchema)},
	covers: parts{"Manifest": {"Writable"}},
	read:   func(cs *Conditions, v document.Value) { cs.writable = readChoice(v, readFolder) },
	judge: func(cs *Conditions, j job) finding {
		var problems []string
		for _, dir := range j.Writable {
			if !cs.writable.allows(dir, true) {
				problems = append(problems, document.Quote(dir)+" is not in the policy")
			}
		}
		return finding{Expected: cs.writable.String(), Actual: list(j.Writable)}.unless("the writable folder", problems)
	},
	draft:      func(d *draft) (string, string) { return bothIf(len(d.Writable) > 0, flow(d.Writable)) },
	variables:  func(j job) rule.Variables { return rule.Variables{"writable": rule.Of(j.Writable)} },
	testSchema: new(document.List(folderSchema)),
	readTest:   func(j job, v document.Value) { j.Writable = readEach(v, readFolder) },
}
