package policies

import (
	"cmp"
	"crypto/x509"
	"embed"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/conditions"
	"github.com/cloister/cloister/policies/internal/mapping"
	"github.com/cloister/cloister/policies/internal/platforms"
)

//go:embed production.yaml regulated.yaml ci.yaml
var templates embed.FS

// A Draft holds what is known towards a new policy.
type Draft struct {
	// Template is production, regulated or ci. Empty means ci for a simulated
	// platform or with Root, and production for any other.
	Template string
	Platform attest.Platform
	// Measurement is the guest bundle's predicted one. It is unused with Seen.
	Measurement measure.Measurement
	// SlimKernel and StockKernel say which kernel is measured, if that is known.
	SlimKernel, StockKernel bool
	// Root, if set, is the local root that certifies the platform's attestation keys.
	Root *x509.Certificate
	// Seen, if set, is trusted: its measurement, processor and firmware become
	// the policy's. Nothing that the baseline refuses is carried over.
	Seen *attest.Claims
	// Job is the one job to allow. Nil allows any, except under regulated.
	Job *Job
	// Data names the inputs of Job whose content may vary. The rest are pinned.
	Data []string
	// Tenants names, by a broker's key, its tenant whose secrets Job uses.
	Tenants map[manifest.Bytes32]string
	// Private names the variables of Job whose values must not be written. Each may have
	// any value, or is marked FILL-IN if it can choose the code.
	Private []string
	// Restore lets Job be a sandbox, and start from any checkpoint.
	Restore bool
	// Waivers go into "allow" under "release".
	Waivers []string
	Expires time.Time
}

// Render returns a commented policy. Whatever d does not tell is marked FILL-IN,
// and Parse refuses the policy until a person has replaced each mark.
func (d Draft) Render() ([]byte, error) {
	name, err := d.templateName()
	if err != nil {
		return nil, err
	}
	template, err := templates.ReadFile(name + ".yaml")
	if err != nil {
		return nil, fmt.Errorf("there is no template %q: choose production, regulated or ci", name)
	}
	// The first line says how to fill the template in.
	_, text, _ := strings.Cut(strings.ReplaceAll(string(template), "\r\n", "\n"), "\n")
	values := map[string]string{}
	switch {
	case d.Job != nil && d.Job.Manifest != nil:
		if values, err = d.jobValues(name); err != nil {
			return nil, err
		}
	case len(d.Data) > 0:
		return nil, errors.New("data inputs are named, but there is no job")
	case d.Restore && name == "regulated":
		return nil, errNotRegulated
	case name == "regulated":
		for _, key := range []string{"image", "command", "inputs", "limits", "recipients"} {
			values[key] = document.Placeholder
		}
	default:
		text, _, _ = strings.Cut(text, "# The job. ")
		text += "# Any job may run. Conditions here would pin its image, command and inputs.\nmanifest: any\n"
	}
	if err := draftRelease(values, d.Waivers); err != nil {
		return nil, err
	}
	section := platforms.Draft{Measurement: d.Measurement, Seen: d.Seen, SlimKernel: d.SlimKernel, StockKernel: d.StockKernel, Root: d.Root}
	values["platforms"] = "\n" + mapping.Entry(string(d.Platform), section.Render(d.Platform))
	values["expires"] = document.Placeholder
	if !d.Expires.IsZero() {
		values["expires"] = d.Expires.UTC().Format(time.DateOnly)
	}
	return []byte(strings.TrimRight(fill(text, values), "\n") + "\n"), nil
}

func (d Draft) templateName() (string, error) {
	simulated := d.Platform.Simulated()
	switch {
	case !slices.Contains(platforms.All(), d.Platform):
		return "", fmt.Errorf("there is no platform %q: choose %s", d.Platform, platforms.Join(platforms.All(), ", "))
	case d.Template == "" && (simulated || d.Root != nil):
		return "ci", nil
	case d.Template == "production" && simulated:
		return "", fmt.Errorf("the production template never allows simulated evidence, which %s is; use the ci template", d.Platform)
	case d.Template == "ci" && d.Platform.Confidential():
		return "", fmt.Errorf("the ci template is for simulated evidence, which %s is not; use the production template", d.Platform)
	}
	return cmp.Or(d.Template, "production"), nil
}

var errNotRegulated = errors.New("the regulated template is for a job that has no egress and is not interactive")

func (d Draft) jobValues(template string) (map[string]string, error) {
	m := d.Job.Manifest
	if template == "regulated" && (len(m.Destinations()) > 0 || m.Interactive || d.Restore) {
		return nil, errNotRegulated
	}
	values, example, err := conditions.Draft(m, d.Job.Disclosure, conditions.DraftOptions{Data: d.Data, Private: d.Private, Tenants: d.Tenants})
	if err != nil {
		return nil, err
	}
	if d.Restore {
		values["interactive"], values["restore"] = "true", "true"
	}
	if template == "regulated" && len(m.Recipients) == 0 {
		values["recipients"] = document.Placeholder
		example += "\nrecipients: " + document.Placeholder
	}
	values["tests"] = "\n- accept: the job\n  " + strings.ReplaceAll(mapping.Entry("job", example), "\n", "\n  ") + `
- refuse: a variable that loads other code
  like: the job
  job: {env: {LD_PRELOAD: /sandbox/other.so}}
  because: manifest_env
- refuse: a way out
  like: the job
  job: {egress: ["other.example:443"]}
  because: manifest_egress`
	return values, nil
}

// blank matches a key that is to be filled in, with the comment above it.
var blank = regexp.MustCompile(`(?m)((?:^ *#.*\n)*)^( *)(\w+): ` + document.Placeholder + `\n`)

// fill puts values into a template, and drops the keys for which it has none.
func fill(template string, values map[string]string) string {
	// Few jobs have these, so a template has no blanks for them.
	const limits = "  limits: " + document.Placeholder + "\n"
	for _, key := range []string{"packages", "network", "writable"} {
		if values[key] != "" && !strings.Contains(template, "\n  "+key+":") {
			template = strings.Replace(template, limits, limits+"  "+key+": "+document.Placeholder+"\n", 1)
		}
	}
	const terminal = "  terminal: " + document.Placeholder + "\n"
	template = strings.Replace(template, terminal, terminal+"  # The sandbox may start from any checkpoint, whose files may stand in for any input.\n  restore: "+document.Placeholder+"\n", 1)
	return blank.ReplaceAllStringFunc(template, func(match string) string {
		parts := blank.FindStringSubmatch(match)
		comment, indent, key := parts[1], parts[2], parts[3]
		if values[key] == "" {
			return ""
		}
		return comment + indent + strings.ReplaceAll(mapping.Entry(key, values[key]), "\n", "\n"+indent) + "\n"
	})
}
