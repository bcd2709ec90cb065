package policies

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/shared/smallfile"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/conditions"
	"github.com/cloister/cloister/policies/internal/mapping"
	"github.com/cloister/cloister/policies/internal/platforms"
)

// A testCase is a job or a piece of evidence, and what the policy's author
// expects the policy to make of it.
type testCase struct {
	name string
	// refusedBy names a check that must fail. Empty means that none may.
	refusedBy string

	job *Job

	evidence   string
	collateral []string
	at         time.Time
}

var (
	knownChecks = checkNames()
	testKeys    = mapping.Keys{
		{Name: "accept", Schema: document.TextSchema, About: "The name of a case that the policy must accept"},
		{Name: "refuse", Schema: document.TextSchema, About: "The name of a case that the policy must refuse"},
		{Name: "because", Schema: document.Words(knownChecks...), About: "The check that must fail"},
		{Name: "job", Schema: testJobSchema, About: "A job, in the keys of manifest with one value each"},
		{Name: "like", Schema: document.TextSchema, About: "An earlier case whose job this one starts from"},
		{Name: "evidence", Schema: document.TextSchema, About: "A report or a quote, relative to the policy"},
		{Name: "collateral", Schema: document.List(document.TextSchema), About: "Folders of certificates and lists for the evidence"},
		{Name: "at", Schema: dateSchema, About: "The time at which to judge the evidence"},
	}
)

func testSchema() document.Schema {
	s := testKeys.Schema()
	s.AllOf = []document.Schema{
		{OneOf: []document.Schema{{Required: []string{"accept"}}, {Required: []string{"refuse", "because"}}}},
		{OneOf: []document.Schema{{Required: []string{"job"}}, {Required: []string{"evidence"}}}},
	}
	return document.Named("test", s)
}

func readCases(list document.Value) []testCase {
	var cases []testCase
	jobs, disclosure := map[string]manifest.Manifest{}, manifest.Disclosure{}
	names := map[string]bool{}
	for _, item := range list.List() {
		f := testKeys.Read(item)
		if !item.IsMap() {
			continue
		}
		c := readExpectation(item, f)
		if names[c.name] && c.name != "" {
			item.Faultf("another test is called %s; rename one", document.Quote(c.name))
		}
		names[c.name] = true
		switch job := f.Get("job"); {
		case job.Present() == f.Get("evidence").Present():
			item.Faultf(`give either "job" or "evidence"`)
		case job.Present():
			like, named := f.Get("like").Text()
			base, found := jobs[like]
			if named && !found {
				f.Get("like").Faultf("no earlier test with a job is called %s", document.Quote(like))
			}
			m := conditions.ReadTest(job, base, disclosure)
			jobs[c.name], c.job = m, &Job{&m, disclosure}
			forbidKeys(f, "evidence", "collateral", "at")
		default:
			c.evidence, _ = f.Get("evidence").Text()
			c.at = f.Get("at").Time()
			for _, v := range f.Get("collateral").List() {
				dir, _ := v.Text()
				c.collateral = append(c.collateral, dir)
			}
			forbidKeys(f, "job", "like")
		}
		cases = append(cases, c)
	}
	return cases
}

func forbidKeys(f document.Fields, owner string, keys ...string) {
	for _, key := range keys {
		if v := f.Get(key); v.Present() {
			v.Faultf("applies only to a test with %q", owner)
		}
	}
}

func readExpectation(item document.Value, f document.Fields) testCase {
	var c testCase
	switch accept, refuse := f.Get("accept"), f.Get("refuse"); {
	case accept.Present() == refuse.Present():
		item.Faultf(`start each test with either "accept: NAME" or "refuse: NAME"`)
	case accept.Present():
		c.name, _ = accept.Text()
		forbidKeys(f, "refuse", "because")
	default:
		c.name, _ = refuse.Text()
		// A test that any refusal satisfied would pass for the wrong reason.
		c.refusedBy = f.Need("because", "name the check that must fail, such as measurement or manifest_env").Word(knownChecks...)
	}
	return c
}

// A TestResult is the outcome of one of a policy's own tests.
type TestResult struct {
	Name string
	// Err is nil if the policy did what the test expects.
	Err error
}

// Test runs the cases under the policy's "tests" key, without a VM or the
// network. A job is judged by the conditions on the manifest, and evidence by the rest
// of the policy. Files that the cases name are relative to dir. For localSimRoots see
// [Policy.Verifier].
func (p *Policy) Test(ctx context.Context, dir string, localSimRoots []*x509.Certificate) []TestResult {
	var results []TestResult
	for _, c := range p.cases {
		verdict, err := p.try(ctx, c, dir, localSimRoots)
		if err == nil {
			err = c.compare(verdict)
		}
		results = append(results, TestResult{c.name, err})
	}
	return results
}

func (p *Policy) try(ctx context.Context, c testCase, dir string, simRoots []*x509.Certificate) (Verdict, error) {
	if c.job != nil {
		a := new(appraisal)
		a.Add(attest.Check{Name: platforms.CheckManifest, OK: true}, "")
		a.judgeConditions(p.conditions, *c.job)
		return a.conclude(), nil
	}
	within := func(path string) string {
		if path = filepath.FromSlash(path); filepath.IsAbs(path) {
			return path
		}
		return filepath.Join(dir, path)
	}
	data, err := smallfile.Read(within(c.evidence), attest.MaxSize)
	if err != nil {
		return Verdict{}, err
	}
	evidence, err := attest.Parse(data)
	if err != nil {
		return Verdict{}, fmt.Errorf("%s: %w", c.evidence, err)
	}
	for _, folder := range c.collateral {
		if err := evidence.AttachDir(within(folder)); err != nil {
			return Verdict{}, err
		}
	}
	verifier := p.Verifier(simRoots)
	if !c.at.IsZero() {
		verifier.Now = func() time.Time { return c.at }
	}
	result, err := verifier.Verify(ctx, evidence)
	if err != nil {
		return Verdict{}, err
	}
	return p.appraiseMachine(result, Expect{Time: c.at}).conclude(), nil
}

func (c testCase) compare(v Verdict) error {
	switch {
	case c.refusedBy == "" && !v.Accepted:
		return fmt.Errorf("should be accepted, but was not: %w", v.Err())
	case c.refusedBy == "":
		return nil
	case v.Accepted:
		return errors.New("should be refused, but was accepted")
	case !slices.ContainsFunc(v.Checks, func(check attest.Check) bool { return check.Name == c.refusedBy && !check.OK }):
		return fmt.Errorf("should fail the check %s, but failed another: %w", c.refusedBy, v.Err())
	}
	return nil
}
