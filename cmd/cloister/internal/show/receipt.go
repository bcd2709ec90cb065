package show

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/launcher/audit"
)

func receiptTitle(platform attest.Platform, c attest.Claims) string {
	if platform.Simulated() {
		return "SIMULATED receipt: " + strings.TrimPrefix(Title(platform, c), "SIMULATED ")
	}
	return "Receipt: " + Title(platform, c)
}

// ReceiptVerdict writes a checklist that ends in the verdict. Only what an
// accepted receipt says is shown.
func ReceiptVerdict(w io.Writer, v *audit.Verdict) error {
	head := "Receipt\n\n"
	if v.Receipt != nil {
		head = receiptTitle(v.Platform, v.Claims) + "\n\n"
	}
	if v.Accepted {
		head += summary(v.Receipt) + "\n"
	}
	return checklist(w, head, v.Verdict)
}

// Receipt writes what a receipt says, unverified.
func Receipt(w io.Writer, e *attest.Evidence, s *audit.Summary) error {
	_, err := fmt.Fprintf(w, "%s\nnot verified: \"cloister verify\" says whether to believe it\n\n%s\n", receiptTitle(e.Platform(), e.Claims()), summary(s))
	if err != nil {
		return err
	}
	return Claims(w, e.Claims())
}

type rows struct{ strings.Builder }

func (r *rows) add(name, text string) {
	if text != "" {
		fmt.Fprintf(&r.Builder, "  %-10s  %s\n", name, printable.Line(text))
	}
}

const withheld = "(withheld)"

func summary(s *audit.Summary) string {
	var r rows
	if at := s.Time.UTC().Format(time.RFC3339); s.TimeVouched {
		r.add("time", at+", by a pinned broker's clock")
	} else {
		r.add("time", at+", unvouched: the owner's claim")
	}
	r.add("manifest", s.ManifestDigest.String())
	r.job(s.Manifest)
	for _, in := range s.Inputs {
		name := withheld
		if in.Name != "" {
			name = strconv.Quote(in.Name) + " " + cmp.Or(in.Digest, withheld)
		}
		r.add("input", name)
	}
	for _, secret := range s.Secrets {
		r.add("secret", secretText(s.Manifest, secret))
	}
	r.ending(s)
	for _, step := range s.Later {
		var detail bytes.Buffer
		_ = json.Compact(&detail, step.Detail) // empty if withheld
		r.add("later", fmt.Sprintf("%s, on the agent's word alone: %.300s", step.Kind, cmp.Or(detail.String(), withheld)))
	}
	if s.Sealed != (manifest.Bytes32{}) {
		r.add("sealed", "sha256:"+s.Sealed.String())
	}
	r.add("output", s.Output)
	return r.String()
}

func (r *rows) job(m *manifest.Manifest) {
	if r.add("image", m.Image.RootHash.String()); m.Image.Name != "" {
		r.add("", fmt.Sprintf("which the owner calls %q", m.Image.Name))
	}
	switch {
	case len(m.Command) > 0:
		r.add("command", fmt.Sprintf("%q", m.Command))
	case m.HasCommand():
		r.add("command", withheld)
	default:
		r.add("command", "the image's")
	}
	if m.SkipEntrypoint {
		r.add("", "in place of the image's entrypoint")
	}
	r.add("workdir", m.WorkDir)
	for _, dir := range m.Writable {
		r.add("writable", strconv.Quote(dir))
	}
	if c := m.Restore.Checkpoint; m.Restores() {
		r.add("restored", fmt.Sprintf("checkpoint %.16s, version %d of a sandbox with the manifest %s", c.SHA256, c.Version, c.Manifest))
	}
	if m.Restore.Older {
		r.add("", "which need not have been its latest")
	}
	for _, v := range m.Env {
		r.add("variable", strconv.Quote(v.Name))
	}
	for _, key := range slices.Sorted(maps.Keys(m.Labels)) {
		r.add("label", fmt.Sprintf("%q, the owner's note", key+"="+m.Labels[key]))
	}
	for _, e := range m.Egress {
		r.add("allowed", fmt.Sprintf("%s:%d%s", e.Host, e.Port, hostVisible(e.HostVisible)))
	}
	for _, root := range m.Network.Roots {
		r.add("TLS root", fmt.Sprintf("sha256:%x, of the owner's choosing", sha256.Sum256(root)))
	}
	for _, c := range m.Network.Credentials {
		r.add("credential", fmt.Sprintf("%q, as %s to %s", c.Secret, c.Header, c.Host))
	}
	r.add("pip index", m.Network.Packages.Pip.URL)
	r.add("npm index", m.Network.Packages.NPM.URL)
	for _, recipient := range m.Recipients {
		r.add("recipient", fmt.Sprintf("%.70s", recipient))
	}
}

func hostVisible(yes bool) string {
	if yes {
		return ", visible to the host"
	}
	return ""
}

func secretText(m *manifest.Manifest, s audit.Secret) string {
	if slices.ContainsFunc(m.Secrets, func(w manifest.Secret) bool {
		return w.Name == s.Name && w.Broker == s.Broker && w.Value != manifest.Commitment{}
	}) {
		return fmt.Sprintf("%q, supplied by the owner", s.Name)
	}
	trust := "unvouched: not pinned"
	if s.Inherited {
		s.Kind = "inherited " + s.Kind
	}
	if s.Vouched {
		trust = fmt.Sprintf("pinned, entry %d of its log", s.LogIndex)
	}
	return fmt.Sprintf("%s version %d, from tenant %.64q of broker %.12s (%s)", strings.TrimSpace(fmt.Sprintf("%q %.20s", s.Name, s.Kind)), s.Version, s.Tenant, s.Broker, trust)
}

func (r *rows) ending(s *audit.Summary) {
	e := s.Exit
	r.add("outcome", audit.Ending(e))
	if e.CPUMicros > 0 {
		r.add("usage", fmt.Sprintf("%v of CPU, %dM of memory at the peak", time.Duration(e.CPUMicros/1000)*time.Millisecond, (e.PeakMemory+1<<20-1)>>20))
	}
	for _, c := range e.Activity.Connections {
		r.add("connected", fmt.Sprintf("%s (%d), %d bytes sent, %d received%s", c.To, c.Count, c.Sent, c.Received, hostVisible(c.HostVisible)))
	}
	for _, i := range e.Activity.Installs {
		r.add("installed", strings.Join([]string{i.Ecosystem, i.Name, i.Version, i.Digest}, " "))
	}
	for _, d := range e.Activity.Denials {
		r.add("denied", fmt.Sprintf("%q (%d): %s", d.Tried, d.Count, d.Rule))
	}
	if s.Denied > 0 && !s.Disclosed {
		r.add("denied", fmt.Sprint(s.Denied, " ", withheld))
	}
	if e.Activity.Dropped > 0 {
		r.add("not logged", fmt.Sprint(e.Activity.Dropped, " more, for which the log had no room"))
	}
}
