package main

import (
	"bytes"
	"encoding/json"
	"flag"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/txtar"
	"github.com/santhosh-tekuri/jsonschema/v6"
	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"

	"github.com/cloister/cloister/policies"
	"github.com/cloister/cloister/policies/document"
)

var update = flag.Bool("update", false, "rewrite docs/schemas")

func TestTheSchemasInTheDocsAreThoseOfTheProgram(t *testing.T) {
	for kind, schema := range schemas() {
		path := "../../docs/schemas/" + kind + ".schema.json"
		if *update {
			must(t, os.WriteFile(path, schema(), 0o666))
		}
		if have, _ := os.ReadFile(path); !bytes.Equal(have, schema()) {
			t.Errorf("%s is out of date: run go test ./cmd/cloister -run Schema -update", path)
		}
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// validator judges YAML as an editor would. Compiling holds the schema to JSON Schema's own.
func validator(t *testing.T, kind string) func(text []byte) error {
	t.Helper()
	source, err := jsonschema.UnmarshalJSON(bytes.NewReader(schemas()[kind]()))
	must(t, err)
	compiler := jsonschema.NewCompiler()
	must(t, compiler.AddResource(kind, source))
	schema, err := compiler.Compile(kind)
	must(t, err)
	return func(text []byte) error {
		var typed any
		must(t, yaml.Unmarshal(text, &typed))
		asJSON, err := json.Marshal(typed)
		must(t, err)
		value, err := jsonschema.UnmarshalJSON(bytes.NewReader(asJSON))
		must(t, err)
		return schema.Validate(value)
	}
}

func loadJobFile(t *testing.T, text []byte) error {
	path := filepath.Join(t.TempDir(), "cloister.yaml")
	must(t, os.WriteFile(path, text, 0o600))
	_, err := jobFormat().Load(path)
	return err
}

var yamlBlock = regexp.MustCompile("(?s)```yaml\n(.*?)```")

// yamlInTree finds files, the fixtures of scripts, and the examples in pages.
func yamlInTree(t *testing.T) map[string][]byte {
	found := map[string][]byte{}
	must(t, filepath.WalkDir("../..", func(path string, e fs.DirEntry, err error) error {
		if err != nil || !slices.Contains([]string{".yaml", ".txtar", ".md"}, filepath.Ext(path)) || e.IsDir() {
			return err
		}
		data, err := os.ReadFile(path)
		switch filepath.Ext(path) {
		case ".yaml":
			found[path] = data
		case ".txtar":
			for _, file := range txtar.Parse(data).Files {
				found[path+":"+file.Name] = file.Data
			}
		default:
			for i, block := range yamlBlock.FindAllSubmatch(data, -1) {
				found[path+":"+string(rune('1'+i))] = block[1]
			}
		}
		return err
	}))
	maps.DeleteFunc(found, func(_ string, data []byte) bool { return !regexp.MustCompile(`(?m)^version: 1$`).Match(data) })
	return found
}

func TestTheSchemasAcceptEveryValidFileInTheTree(t *testing.T) {
	job, policy, count := validator(t, "job"), validator(t, "policy"), map[string]int{}
	for name, text := range yamlInTree(t) {
		var err error
		if _, fault := policies.Parse(name, text); fault == nil {
			err = policy(text)
			count["policies"]++
		} else if fault := loadJobFile(t, text); fault == nil {
			err = job(text)
			count["jobs"]++
		} else if strings.HasPrefix(name, "../../docs/") && strings.HasSuffix(name, "cloister.yaml") {
			err = fault
		}
		if err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
	if count["policies"] < 10 || count["jobs"] < 1 {
		t.Errorf("found only %v", count)
	}
}

func TestTheSchemasRefuseWhatTheProgramDoes(t *testing.T) {
	job, policy := validator(t, "job"), validator(t, "policy")
	for _, line := range []string{
		"simulate: true", "platform: sim-snp", "platform: tpm", "from: abc", "config: x", "memroy: 1G", "memory: lots", "cpus: two", "cpus: -1",
		"timeout: 30", "tty: maybe", "policy: [a, b]", "policy:", "secret: salt=hunter2", "secret: {salt: x}", "env: {A: [b]}", "command: python3 a.py",
	} {
		text := []byte("version: 1\n" + line)
		if job(text) == nil || loadJobFile(t, text) == nil {
			t.Errorf("a job file with %q: the schema says %v, and the program %v", line, job(text), loadJobFile(t, text))
		}
	}
	valid, err := os.ReadFile("../../policies/testdata/v1.yaml")
	must(t, err)
	for _, c := range [][2]string{
		{"version: 1\n", "version: 2\n"}, {"expires: 2031-01-01", "expires: soon"}, {"vmpl: 0", "vmpl: 4"}, {"vmpl: 0", "vmpl: []"},
		{"allow: []", "allow: [sha1]"}, {"microcode: 84", "microcode: 256"}, {"UpToDate,", "Revoked,"}, {"image: e1", "image: sha256:e1"},
		{"[unset, /sandbox]", "sandbox"}, {"- api.example.com:443", "- api.example.com"}, {"age1beta", "ssh-rsa"}, {"disk: any", "disk: big"},
		{"- data: scans", "- code: scans"}, {"because: manifest_command", "because: luck"}, {"simulator_roots: *root", "simulator_roots: root.pem"},
	} {
		text := bytes.Replace(valid, []byte(c[0]), []byte(c[1]), 1)
		if _, err := policies.Parse("policy", text); err == nil || policy(text) == nil {
			t.Errorf("a policy with %q: the schema says %v, and the program %v", c[1], policy(text), err)
		}
	}
}

// At each place in a policy, the reader lists its keys when it meets an unknown one.
// Those must be the keys of an object in the schema, and each object must be met.
func TestThePolicySchemaHasTheReadersKeys(t *testing.T) {
	var schema document.Schema
	must(t, json.Unmarshal(policies.Schema(), &schema))
	met := map[string]bool{}
	collectKeys(t, schema, met)
	listed := regexp.MustCompile(`unknown key "zzzzzzzz"; the keys here are (.*)`)
	for _, name := range []string{"../../policies/testdata/v1.yaml", "../../policies/testdata/v1-more.yaml", "../../policies/testdata/v1-least.yaml"} {
		text, err := os.ReadFile(name)
		must(t, err)
		var root yaml.Node
		must(t, yaml.Unmarshal(text, &root))
		addStrayKeys(&root)
		text, err = yaml.Marshal(&root)
		must(t, err)
		_, err = policies.Parse(name, text)
		for _, m := range listed.FindAllStringSubmatch(err.Error(), -1) {
			keys := strings.Join(slices.Sorted(strings.SplitSeq(m[1], ", ")), " ")
			if _, ok := met[keys]; !ok {
				t.Errorf("no object of the schema has the keys %s", keys)
			}
			met[keys] = true
		}
	}
	for keys, ok := range met {
		if !ok {
			t.Errorf("the reader has no place with the keys %s, or the fixtures have none", keys)
		}
	}
}

func addStrayKeys(n *yaml.Node) {
	for _, child := range n.Content {
		addStrayKeys(child)
	}
	if n.Kind == yaml.MappingNode {
		n.Content = append(n.Content, &yaml.Node{Kind: yaml.ScalarNode, Value: "zzzzzzzz"}, &yaml.Node{Kind: yaml.ScalarNode, Value: "any"})
	}
}

func collectKeys(t *testing.T, s document.Schema, sets map[string]bool) {
	parts := slices.Concat(s.AnyOf, s.AllOf, slices.Collect(maps.Values(s.Properties)))
	for _, part := range append(slices.Collect(maps.Values(s.Definitions)), s.Items) {
		if part != nil {
			parts = append(parts, *part)
		}
	}
	if string(s.Others) == "false" {
		sets[strings.Join(slices.Sorted(maps.Keys(s.Properties)), " ")] = false
	} else if s.Others != nil {
		parts = append(parts, document.Schema{})
		must(t, json.Unmarshal(s.Others, &parts[len(parts)-1]))
	}
	for _, part := range parts {
		collectKeys(t, part, sets)
	}
}

// A flag is a key or is refused with a reason, and the manual says which.
func TestEveryFlagOfAJobIsInTheSchemaOrTheManual(t *testing.T) {
	var schema document.Schema
	must(t, json.Unmarshal(schemas()["job"](), &schema))
	manual, err := os.ReadFile("../../docs/reference/job-file.md")
	must(t, err)
	_, refused, _ := strings.Cut(string(manual), "## What a file cannot hold")
	refused, _, _ = strings.Cut(refused, "\n## ")
	jobFormat().Flags.VisitAll(func(f *pflag.Flag) {
		if _, ok := schema.Properties[f.Name]; !ok && !strings.Contains(refused, "`"+f.Name+"`") {
			t.Errorf("--%s is no key, and docs/reference/job-file.md does not say so", f.Name)
		}
		for _, variable := range regexp.MustCompile(`default: [^$)]*\$(\w+)`).FindAllStringSubmatch(f.Usage, -1) {
			if !strings.Contains(string(manual), "| `"+f.Name+"` | `"+variable[1]+"`") {
				t.Errorf("docs/reference/job-file.md does not say that $%s beats %s", variable[1], f.Name)
			}
		}
	})
}
