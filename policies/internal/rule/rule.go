// Package rule compiles and evaluates a policy's CEL expressions. Nothing here
// runs, and no CEL environment is built, for a policy that has none.
package rule

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/types"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
)

const (
	// maxCost stops a rule, whose input may be an adversary's, after about this
	// many steps.
	maxCost  = 100_000
	maxRules = 100
	// maxLength bounds an expression, in characters.
	maxLength = 4096
)

// A Variable is something that a rule may read.
type Variable struct {
	declaration func(name string) cel.EnvOption
	// value is what CEL's own interfaces take: a Go value, or a func() any.
	value any
}

// Variables maps names such as "claims.vmpl" to what they hold.
type Variables map[string]Variable

// Value lists the types that a Variable may have.
type Value interface {
	bool | int64 | string | []int64 | []string | map[string]string | map[string]int64
}

// Of returns a variable that holds v.
func Of[T Value](v T) Variable { return Maybe(v, nil) }

// Maybe is Of for a value that may be unknown, in which case err says why. A
// rule whose answer depends on an unknown value fails.
func Maybe[T Value](v T, err error) Variable {
	variable := Variable{value: v, declaration: func(name string) cel.EnvOption {
		switch any(v).(type) {
		case bool:
			return cel.Variable(name, cel.BoolType)
		case int64:
			return cel.Variable(name, cel.IntType)
		case string:
			return cel.Variable(name, cel.StringType)
		case []int64:
			return cel.Variable(name, cel.ListType(cel.IntType))
		case []string:
			return cel.Variable(name, cel.ListType(cel.StringType))
		case map[string]string:
			return cel.Variable(name, cel.MapType(cel.StringType, cel.StringType))
		}
		return cel.Variable(name, cel.MapType(cel.StringType, cel.IntType))
	}}
	if err != nil {
		// CEL labels an error value in place, so each reading gets its own.
		variable.value = func() any { return types.WrapErr(err) }
	}
	return variable
}

// A Rule is one expression that must be true.
type Rule struct {
	// says is the author's description of the rule, for people.
	says    string
	program cel.Program
	reads   []string
}

// Reads reports whether r names a variable.
func (r Rule) Reads(name string) bool { return slices.Contains(r.reads, name) }

var ruleKeys = mapping.Keys{
	{Name: "says", Schema: document.TextSchema, About: "What the rule requires, for people", Advice: "say in plain words what the rule requires"},
	{Name: "cel", Schema: document.TextSchema, About: "A CEL expression that must be true", Advice: "give an expression that must be true"},
}

// Key is the key whose value Read reads.
var Key = mapping.Key{
	Name: "rules", Schema: document.Named("rules", document.List(ruleKeys.Schema()).About("CEL rules, which can only narrow what the other keys allow")),
}

// Read compiles a list of rules against the names and types of variables.
func Read(list document.Value, variables func() Variables) []Rule {
	items := list.List()
	if len(items) == 0 {
		return nil
	}
	if len(items) > maxRules {
		list.Faultf("has %d rules, and the limit is %d", len(items), maxRules)
		return nil
	}
	// No extensions: cost is counted after each call, and one call of replace
	// can square the size of its input.
	options := []cel.EnvOption{cel.ParserExpressionSizeLimit(maxLength), cel.ASTValidators(cel.ValidateRegexLiterals())}
	for name, v := range variables() {
		options = append(options, v.declaration(name))
	}
	env, err := cel.NewEnv(options...)
	if err != nil {
		list.Faultf("cannot prepare CEL: %v", err)
		return nil
	}
	var rules []Rule
	for _, item := range items {
		f := ruleKeys.Read(item)
		says, _ := f.Get("says").Text()
		source := f.Get("cel")
		if text, ok := source.Text(); ok {
			program, reads := compile(env, source, text)
			rules = append(rules, Rule{says, program, reads})
		}
	}
	return rules
}

func compile(env *cel.Env, source document.Value, text string) (program cel.Program, reads []string) {
	ast, issues := env.Compile(text)
	if issues.Err() != nil {
		first := issues.Errors()[0]
		problem := strings.TrimSuffix(first.Message, " (in container '')")
		if strings.HasPrefix(problem, "undeclared reference") {
			problem += "; docs/reference/policies.md lists what a rule in this place can read"
		}
		source.Faultf("at character %d: %s", first.Location.Column()+1, problem)
		return nil, nil
	}
	if !ast.OutputType().IsExactType(cel.BoolType) {
		source.Faultf("gives %s, and a rule must give true or false; compare it with something", ast.OutputType())
		return nil, nil
	}
	program, err := env.Program(ast, cel.CostLimit(maxCost))
	if err != nil {
		source.Faultf("%v", err)
	}
	for _, reference := range ast.NativeRep().ReferenceMap() {
		reads = append(reads, strings.TrimPrefix(reference.Name, "."))
	}
	return program, reads
}

// ErrUnknown is wrapped by the errors given to Maybe.
var ErrUnknown = errors.New("not known")

// ErrWithheld is the ErrUnknown of a value that a disclosure could still open.
var ErrWithheld = fmt.Errorf("%w", ErrUnknown)

// Check names the check of a rule.
const Check = "rule"

// Judge passes each rule's check to add, with the reason to give if it failed.
func Judge(rules []Rule, all Variables, add func(attest.Check, string)) {
	values := make(map[string]any, len(all))
	for name, v := range all {
		values[name] = v.value
	}
	for _, r := range rules {
		ok, withheld, outcome := r.evaluate(values)
		add(attest.Check{Name: Check, OK: ok, Undecided: withheld, Expected: r.says, Actual: outcome}, "a rule is not met: "+r.says)
	}
}

func (r Rule) evaluate(values map[string]any) (ok, withheld bool, outcome string) {
	result, _, err := r.program.Eval(values)
	switch {
	case err == nil:
		return result == types.True, false, fmt.Sprint(result == types.True)
	case errors.Is(err, ErrUnknown), strings.Contains(err.Error(), "cost limit"):
		return false, errors.Is(err, ErrWithheld), "no answer: " + err.Error()
	}
	// CEL's own message may quote a disclosed value, and verdicts are logged.
	return false, false, "no answer: it met a missing key or item, or a value it cannot convert"
}
