package terms

import (
	"maps"
	"reflect"
	"slices"

	"github.com/cloister/cloister/attest/manifest"
)

// considered names every field of a manifest that Judge has an answer for. Any
// other field must be zero, so one that is added later is refused until a
// condition for it is written and it is listed here.
var considered = map[reflect.Type][]string{
	reflect.TypeFor[manifest.Manifest](): {
		"Image", "Arguments", "Command", "SkipEntrypoint", "Env", "WorkDir", "Inputs", "Limits", "Writable", "Egress", "Network",
		"Secrets", "Recipients", "Labels", "Interactive", "Terminal", "Restore", "Owner",
		// Encode accepts one Version, and Nonce influences nothing.
		"Version", "Nonce",
	},
	// RootHash fixes every block that can be read, whatever Blocks says. Name and
	// Digest are unproven, so no condition may rest on them.
	reflect.TypeFor[manifest.Image]():      {"RootHash", "Blocks", "Name", "Digest"},
	reflect.TypeFor[manifest.Variable]():   {"Name", "Value"},
	reflect.TypeFor[manifest.Egress]():     {"Host", "Port", "HostVisible", "Methods", "Path"},
	reflect.TypeFor[manifest.Network]():    {"Roots", "Credentials", "MaxUpload", "MaxDownload", "Packages"},
	reflect.TypeFor[manifest.Credential](): {"Secret", "Host", "Header", "Scheme"},
}

func init() {
	maps.Copy(considered, inputFields)
	maps.Copy(considered, limitFields)
	maps.Copy(considered, restoreFields)
}

func judgeRemainder(m *manifest.Manifest) Finding {
	var problems []string
	for _, field := range unconsidered(reflect.ValueOf(*m), considered) {
		problems = append(problems, field+" is set, and no policy can allow it")
	}
	return Finding{Name: "other", OK: true, Expected: "unset"}.unless("the manifest's field", problems)
}

// unconsidered lists the fields within v that are set and not in known.
func unconsidered(v reflect.Value, known map[reflect.Type][]string) []string {
	var fields []string
	switch v.Kind() {
	case reflect.Slice:
		for i := range v.Len() {
			fields = append(fields, unconsidered(v.Index(i), known)...)
		}
	case reflect.Struct:
		for i := range v.NumField() {
			if name := v.Type().Field(i).Name; slices.Contains(known[v.Type()], name) {
				fields = append(fields, unconsidered(v.Field(i), known)...)
			} else if !v.Field(i).IsZero() {
				fields = append(fields, v.Type().Name()+"."+name)
			}
		}
	}
	return fields
}
