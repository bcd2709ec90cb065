package platforms

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/rule"
)

func (s *Section) rulesField() field {
	var rules []rule.Rule
	key := rule.Key
	key.Read = func(v document.Value) {
		rules = rule.Read(v, func() rule.Variables { return s.variables(attest.Claims{}) })
	}
	return field{Key: key, check: rule.Check, judge: func(r namedRecorder, c attest.Claims) {
		if len(rules) > 0 {
			rule.Judge(rules, s.variables(c), func(check attest.Check, reason string) {
				check.Hint = `"cloister inspect" shows the claims that the rule reads`
				r.Add(check, reason)
			})
		}
	}}
}

// variables shows claims to rules, under the names that they have in JSON. It leaves
// out the parts that only other formats fill.
func (s *Section) variables(c attest.Claims) rule.Variables {
	all, v := rule.Variables{}, reflect.ValueOf(c)
	for i := range v.NumField() {
		key := jsonKey(v.Type().Field(i))
		fills := func(e entry) bool { return slices.Contains(e.parts, key) }
		if fills(s.entry) || !slices.ContainsFunc(table, fills) {
			addVariables(all, "claims."+key, v.Field(i), nil)
		}
	}
	return all
}

func jsonKey(field reflect.StructField) string {
	key, _, _ := strings.Cut(field.Tag.Get("json"), ",")
	return key
}

// addVariables adds v, or each of its fields. unknown is set within a part that
// the evidence lacks, which must not read as zero.
func addVariables(all rule.Variables, name string, v reflect.Value, unknown error) {
	switch {
	case v.Kind() == reflect.Pointer && v.IsNil():
		addVariables(all, name, reflect.Zero(v.Type().Elem()), fmt.Errorf("%s is %w", name, rule.ErrUnknown))
	case v.Kind() == reflect.Pointer:
		addVariables(all, name, v.Elem(), unknown)
	case v.Kind() == reflect.Struct:
		for i := range v.NumField() {
			if key := jsonKey(v.Type().Field(i)); key != "" && key != "-" {
				addVariables(all, name+"."+key, v.Field(i), unknown)
			}
		}
	case v.Kind() == reflect.String, v.Type() == reflect.TypeFor[attest.Hex](), v.Type() == reflect.TypeFor[attest.Bits]():
		all[name] = rule.Maybe(fmt.Sprint(v), unknown)
	case v.Kind() == reflect.Bool:
		all[name] = rule.Maybe(v.Bool(), unknown)
	case v.CanInt():
		all[name] = rule.Maybe(v.Int(), unknown)
	case v.CanUint():
		all[name] = rule.Maybe(int64(min(v.Uint(), 1<<63-1)), unknown)
	case v.Type() == reflect.TypeFor[[]int]():
		var numbers []int64
		for i := range v.Len() {
			numbers = append(numbers, v.Index(i).Int())
		}
		all[name] = rule.Maybe(numbers, unknown)
	case v.Kind() == reflect.Slice:
		var items []string
		for i := range v.Len() {
			items = append(items, fmt.Sprint(v.Index(i)))
		}
		all[name] = rule.Maybe(items, unknown)
	}
}
