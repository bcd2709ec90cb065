package launcher

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

// makeFiles makes each file, with its folders, in the working directory.
func makeFiles(t *testing.T, names ...string) {
	for _, name := range names {
		check(t, errors.Join(os.MkdirAll(filepath.Dir(name), 0o755), os.WriteFile(name, nil, 0o644)))
	}
}

func TestWhatOverwriteMayReplace(t *testing.T) {
	t.Chdir(t.TempDir())
	makeFiles(t, "old/file", "data/raw/rows", "holder/input", "conf/policy", "repo/.git/config", "keys/state/key", "target")
	check(t, errors.Join(os.Symlink("holder", "alias"), os.Mkdir("linked", 0o755), os.Symlink("../target", "linked/input"), os.MkdirAll("mount/lost+found", 0o700)))
	client := &Client{Dirs: Dirs{State: "keys/state", Cache: t.TempDir()}}
	job := Job{Inputs: []Input{{Path: "data"}, {Path: "alias/input"}, {Path: "linked/input"}}, Protected: []string{"conf/policy"}}
	for dir, want := range map[string]string{
		"new": "", "mount": "", "data/new": "", "old": "",
		"data": "which the job reads", "data/raw": "which the job reads", "holder": "which the job reads", "alias": "which the job reads",
		"linked": "which the job reads", "conf": "which the job reads",
		".": "the working directory", "..": "the working directory", "repo": "a git repository", "keys": "Cloister's keys",
	} {
		job.OutDir, job.Overwrite = dir, true
		if err := client.checkDestination(job, ""); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", dir, err, want)
		}
		job.Overwrite = false
		if err := client.checkDestination(job, ""); (err == nil) != (want == "" && dir != "old") || err != nil && !strings.Contains(err.Error(), "--overwrite") {
			t.Errorf("%s, without Overwrite: got %v", dir, err)
		}
	}
}

func TestOnlyASuccessReplacesEarlierOutput(t *testing.T) {
	for name, c := range map[string]struct {
		overwrite, whole bool
		result           Result
		inside, beside   string
	}{
		"a success":                  {true, true, Result{Outcome: Exited}, "new", ""},
		"a failure":                  {true, true, Result{Outcome: Exited, ExitStatus: 1}, "old", "new"},
		"a timeout":                  {true, true, Result{Outcome: TimedOut}, "old", "new"},
		"output that is not whole":   {true, false, Result{Outcome: Exited}, "old", "new"},
		"an outcome that is sealed":  {true, true, Result{Outcome: Withheld}, "new", "old"},
		"a folder filled since then": {false, true, Result{Outcome: Exited}, "old", "new"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Chdir(t.TempDir())
			makeFiles(t, "out/old")
			d := &destination{client: &Client{Warn: func(string) {}}, outDir: "out", draft: draftPrefix + "1", overwrite: c.overwrite}
			dir, err := d.open()
			check(t, err)
			makeFiles(t, filepath.Join(dir, "new"))
			err = d.close(true, c.whole, &c.result)
			beside, _ := filepath.Glob("out.*/*")
			if (err == nil) != c.overwrite || !slices.Equal(list(t, "out"), []string{c.inside}) || filepath.Base(strings.Join(beside, "")) != filepath.Base(c.beside) {
				t.Errorf("got %v, with %q inside and %q beside", err, list(t, "out"), beside)
			}
			if _, err := os.Stat(filepath.Join(c.result.SavedIn, "new")); err != nil {
				t.Errorf("SavedIn: %v", err)
			}
		})
	}
}

func TestOutputIsSavedElsewhereIfItsFolderIsGone(t *testing.T) {
	t.Chdir(t.TempDir())
	makeFiles(t, "file")
	d := &destination{client: &Client{Warn: func(string) {}, Unclaimed: "absent", Dirs: Dirs{State: "state"}}, outDir: "file/out"}
	dir, err := d.open()
	check(t, err)
	makeFiles(t, filepath.Join(dir, "new"))
	var r Result
	if err := d.close(true, true, &r); err == nil || filepath.Dir(r.SavedIn) != filepath.Join("state", "unclaimed") {
		t.Errorf("got %v, and the output in %q", err, r.SavedIn)
	}
}

func TestAnInterruptedCollectionCanBeRepeated(t *testing.T) {
	t.Chdir(t.TempDir())
	client, draft := &Client{Warn: func(string) {}}, draftPrefix+"1"
	for _, name := range []string{"half", "whole"} {
		check(t, client.checkDestination(Job{OutDir: "out"}, draft))
		d := &destination{client: client, outDir: "out", draft: draft, repeatable: true}
		dir, err := d.open()
		check(t, err)
		makeFiles(t, filepath.Join(dir, name))
		check(t, d.close(name == "whole", true, new(Result)))
	}
	if got := list(t, "out"); !slices.Equal(got, []string{"whole"}) {
		t.Errorf("got %q", got)
	}
}

func TestOverwriteFindsWhatAJobReadsHoweverItIsSpelled(t *testing.T) {
	top := t.TempDir()
	t.Chdir(top)
	makeFiles(t, "disk/project/job", "disk/data/rows", "disk/images/app.tar", "disk/old/file")
	check(t, os.Symlink("disk/project", "project"))
	t.Chdir(filepath.Join(top, "project")) // as a shell does, this keeps the link in $PWD
	client := &Client{Dirs: Dirs{State: t.TempDir(), Cache: t.TempDir()}}
	job := Job{Inputs: []Input{{Path: "../data"}}, Image: "../images/app.tar:app:v2", Overwrite: true}
	for dir, refused := range map[string]bool{"../data": true, top + "/disk/data": true, top + "/project/../data": true, "../images": true, "../old": false} {
		job.OutDir = dir
		if err := client.checkDestination(job, ""); (err != nil) != refused || refused && !strings.Contains(err.Error(), "which the job reads") {
			t.Errorf("%s: got %v", dir, err)
		}
	}
}

func TestOverwriteRemovesNoFileThatIsAStream(t *testing.T) {
	t.Chdir(t.TempDir())
	makeFiles(t, "out/logs/run.txt", "other/file")
	check(t, os.Symlink("out", "link"))
	file, err := os.Open("out/logs/run.txt")
	check(t, err)
	defer func() { _ = file.Close() }()
	client := &Client{Dirs: Dirs{State: t.TempDir(), Cache: t.TempDir()}}
	for _, job := range []Job{{Stdin: file}, {Stdout: file}, {Stderr: file}} {
		for dir, refused := range map[string]bool{"out": true, "link": true, "other": false} {
			job.OutDir, job.Overwrite = dir, true
			if err := client.checkDestination(job, ""); (err != nil) != refused || refused && !strings.Contains(err.Error(), "run.txt") {
				t.Errorf("%s: got %v", dir, err)
			}
		}
	}
}

func TestUnclaimedOutputIsNotPutInAnInput(t *testing.T) {
	state := t.TempDir()
	t.Chdir(t.TempDir())
	makeFiles(t, "data/rows")
	for input, want := range map[string]string{".": filepath.Join(state, "unclaimed"), "data": "."} {
		var vg verifiedGuest
		vg.plan = &plan{Client: &Client{Unclaimed: ".", Dirs: Dirs{State: state}}, job: Job{Inputs: []Input{{Path: input}}}}
		if dir, err := vg.destination().open(); err != nil || filepath.Dir(dir) != want {
			t.Errorf("with the input %q, got %q and %v", input, dir, err)
		}
	}
}

func TestTwoRunsDeliverToOneFolderInTurn(t *testing.T) {
	t.Chdir(t.TempDir())
	client := &Client{Warn: func(string) {}, Progress: func(string, int64, int64) {}, Dirs: Dirs{Cache: t.TempDir()}}
	var runs sync.WaitGroup
	for _, name := range []string{"a", "b"} {
		runs.Go(func() {
			d := &destination{client: client, outDir: "out", draft: draftPrefix + name}
			defer d.takeTurn(t.Context())()
			dir, err := d.open()
			time.Sleep(200 * time.Millisecond) // a large file has no name until it is whole
			if err := errors.Join(err, os.WriteFile(filepath.Join(dir, name), nil, 0o600)); err != nil {
				t.Error(err)
			}
			_ = d.close(true, true, new(Result)) // which fails for the second
		})
	}
	runs.Wait()
	if beside, _ := filepath.Glob("out.failed-*/*"); len(list(t, "out")) != 1 || len(beside) != 1 {
		t.Errorf("got %q inside and %q beside", list(t, "out"), beside)
	}
}
