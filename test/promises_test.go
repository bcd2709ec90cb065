package test

import (
	"flag"
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

var update = flag.Bool("update", false, "add new promises to testdata/promises")

// keepPromises fails unless have holds each line of a golden file, and the file each
// line of documented. docs/compatibility.md says when a line may go.
func keepPromises(t *testing.T, name string, have, documented []string) {
	path := filepath.Join("testdata", "promises", name)
	text, err := os.ReadFile(path)
	check(t, err)
	recorded := strings.Split(strings.TrimSpace(string(text)), "\n")
	if *update {
		recorded = slices.Compact(slices.Sorted(slices.Values(append(recorded, documented...))))
		check(t, os.WriteFile(path, []byte(strings.Join(recorded, "\n")+"\n"), 0o644))
	}
	for _, line := range recorded {
		if !slices.Contains(have, line) {
			t.Errorf("a promise is broken: %s", line)
		}
	}
	for _, line := range documented {
		if !slices.Contains(recorded, line) {
			t.Errorf("a new promise, which -update records: %s", line)
		}
	}
}

// manualText returns the README and the pages of the manual.
func manualText(t *testing.T) string {
	text, err := os.ReadFile("../README.md")
	check(t, err)
	check(t, filepath.WalkDir("../docs", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || filepath.Ext(path) != ".md" {
			return err
		}
		page, err := os.ReadFile(path)
		text = append(text, page...)
		return err
	}))
	return string(text)
}

// goList returns the fields of a line for each package.
func goList(t *testing.T, args ...string) (rows [][]string) {
	cmd := exec.Command("go", append([]string{"list"}, args...)...)
	cmd.Dir, cmd.Env = "..", append(os.Environ(), "CGO_ENABLED=0")
	out, err := cmd.Output()
	check(t, err)
	for line := range strings.Lines(string(out)) {
		rows = append(rows, strings.Split(strings.TrimSuffix(line, "\n"), "\t"))
	}
	return rows
}

func TestTheGoAPIIsAsRecorded(t *testing.T) {
	t.Parallel()
	// These flags find the programs' packages already compiled.
	exports, public := map[string]string{}, []string(nil)
	for _, row := range goList(t, "-trimpath", "-export", "-deps", "-f", "{{.ImportPath}}\t{{.Name}}\t{{.Export}}", "./...") {
		if exports[row[0]] = row[2]; strings.HasPrefix(row[0], module) && row[1] != "main" && !strings.Contains(row[0], "/internal/") {
			public = append(public, row[0])
		}
	}
	compiled := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })
	shown := regexp.MustCompile(`\b[a-z]+\.[A-Z]\w*`).FindAllString(manualText(t), -1)
	var lines, documented []string
	for _, path := range public {
		pkg, err := compiled.Import(path)
		check(t, err)
		for _, name := range pkg.Scope().Names() {
			for i, line := range describeObject(pkg.Scope().Lookup(name)) {
				line = strings.TrimPrefix(path, module) + ": " + line
				// The first line is the name's own. Add its fields and methods to the file as programs need them.
				if lines = append(lines, line); i == 0 && slices.Contains(shown, pkg.Name()+"."+name) {
					documented = append(documented, line)
				}
			}
		}
	}
	keepPromises(t, "go.txt", lines, documented)
}

func describeObject(o types.Object) (lines []string) {
	if !o.Exported() {
		return nil
	}
	short := func(p *types.Package) string {
		if p == o.Pkg() {
			return ""
		}
		return p.Name()
	}
	show := func(t types.Type) string { return types.TypeString(withoutNames(t), short) }
	switch o.(type) {
	case *types.Func:
		return []string{"func " + o.Name() + strings.TrimPrefix(show(o.Type()), "func")}
	case *types.Const, *types.Var:
		return []string{types.ObjectString(o, short)}
	}
	if s, ok := o.Type().Underlying().(*types.Struct); ok {
		lines = []string{"type " + o.Name() + " struct"}
		for field := range s.Fields() {
			if field.Exported() {
				lines = append(lines, fmt.Sprintf("field %s.%s %s", o.Name(), field.Name(), show(field.Type())))
			}
		}
	} else if types.IsInterface(o.Type()) {
		lines = []string{"type " + o.Name() + " interface"}
	} else if alias, ok := o.Type().(*types.Alias); ok {
		lines = []string{"type " + o.Name() + " = " + show(alias.Rhs())}
	} else {
		lines = []string{"type " + o.Name() + " " + show(o.Type().Underlying())}
	}
	for method := range types.NewMethodSet(types.NewPointer(o.Type())).Methods() {
		if m := method.Obj(); m.Exported() {
			lines = append(lines, fmt.Sprintf("method %s.%s%s", o.Name(), m.Name(), strings.TrimPrefix(show(m.Type()), "func")))
		}
	}
	return lines
}

// withoutNames leaves out the names of parameters, on which no caller depends.
func withoutNames(t types.Type) types.Type {
	tuple := func(named *types.Tuple) *types.Tuple {
		var bare []*types.Var
		for v := range named.Variables() {
			bare = append(bare, types.NewParam(token.NoPos, nil, "", withoutNames(v.Type())))
		}
		return types.NewTuple(bare...)
	}
	if s, ok := t.(*types.Signature); ok {
		return types.NewSignatureType(nil, nil, nil, tuple(s.Params()), tuple(s.Results()), s.Variadic())
	}
	return t
}

// TestTheJSONFieldsAndRoutesAreAsRecorded finds only that a field's name is gone from the
// source. The scripts and the fixtures of stored formats say where each field belongs.
func TestTheJSONFieldsAndRoutesAreAsRecorded(t *testing.T) {
	t.Parallel()
	route := regexp.MustCompile(`^(GET|PUT|POST|DELETE) /\S*$`)
	var fields, routes []string
	for _, row := range goList(t, "-f", "{{.ImportPath}}\t{{.Dir}}\t{{join .GoFiles \"\\t\"}}", "./...") {
		pkg := strings.TrimPrefix(row[0], module)
		for _, name := range row[2:] {
			file, err := parser.ParseFile(token.NewFileSet(), filepath.Join(row[1], name), nil, parser.SkipObjectResolution)
			check(t, err)
			for node := range ast.Preorder(file) {
				switch n := node.(type) {
				case *ast.Field:
					if key, _, _ := strings.Cut(reflect.StructTag(unquote(n.Tag)).Get("json"), ","); key != "" && key != "-" {
						fields = append(fields, key)
					}
				case *ast.BasicLit:
					if text := unquote(n); route.MatchString(text) {
						routes = append(routes, pkg+": "+text)
					}
				case *ast.KeyValueExpr:
					if key, ok := n.Key.(*ast.BasicLit); ok && pkg == "keys" && name == "api.go" {
						routes = append(routes, "keys: POST /v1/"+unquote(key))
					}
				}
			}
		}
	}
	quoted := strings.Join(regexp.MustCompile("`[a-z0-9_.]+`").FindAllString(manualText(t), -1), "")
	shown := strings.FieldsFunc(quoted, func(r rune) bool { return r == '`' || r == '.' })
	keepPromises(t, "json.txt", fields, slices.DeleteFunc(shown, func(word string) bool { return !slices.Contains(fields, word) }))
	keepPromises(t, "routes.txt", routes, routes)
}

func unquote(literal *ast.BasicLit) (text string) {
	if literal != nil {
		text, _ = strconv.Unquote(literal.Value) // empty for a number
	}
	return text
}

func TestTheFlagsAreAsRecorded(t *testing.T) {
	t.Parallel()
	var (
		subcommands = regexp.MustCompile(`(?s)Available Commands:\n(.*?)\n\n`)
		flagLine    = regexp.MustCompile(`(?m)^  (?:-\w,|   ) --[\w-]+(?: \S+)?`)
		lines       []string
	)
	for queue := []string{""}; len(queue) > 0; queue = queue[1:] {
		help, err := exec.Command(filepath.Join(binDir, "cloister"), append(strings.Fields(queue[0]), "--help")...).Output()
		check(t, err)
		lines = append(lines, "cloister"+queue[0])
		_, flags, _ := strings.Cut(string(help), "Flags:\n")
		for _, f := range flagLine.FindAllString(flags, -1) {
			if !strings.HasSuffix(f, "--help") {
				lines = append(lines, "cloister"+queue[0]+" "+strings.TrimSpace(f))
			}
		}
		if listed := subcommands.FindSubmatch(help); listed != nil {
			for line := range strings.Lines(string(listed[1])) {
				queue = append(queue, queue[0]+" "+strings.Fields(line)[0])
			}
		}
	}
	keepPromises(t, "flags.txt", lines, lines)
}
