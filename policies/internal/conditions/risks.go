package conditions

import (
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/document"
)

// warnings gathers sentences for a policy's author.
type warnings []string

func (w *warnings) add(when bool, text string) {
	if when {
		*w = append(*w, text)
	}
}

// Weaknesses lists the ways in which cs lets a job's owner choose the code or carry data away.
func (cs *Conditions) Weaknesses() []string {
	w := warnings(cs.CodeChoices())
	w.add(cs.workdir.anything, "workdir: any lets the job's owner change which files the command finds")
	w.add(cs.skipEntrypoint.anything, "skip_entrypoint: any lets the job's owner bypass the image's entrypoint")
	for i, c := range cs.inputs.data {
		others, unpinned := slices.Concat(cs.inputs.data[:i], cs.inputs.data[i+1:]), len(c.digests) == 0
		w.add(unpinned && c.key != "" && slices.ContainsFunc(others, func(o input) bool { return o.key == c.key && o.broker == c.broker }),
			"inputs: any file under the key "+document.Quote(c.key)+" can stand in for "+document.Quote(c.name)+
				", including another input; pin its digest or give it a key of its own")
		w.add(unpinned && c.folder, "inputs: the folder "+document.Quote(c.name)+" may hold anything, so the job must load no code from it")
	}
	if cs.namesBroker() {
		w = append(w, cs.LocalSecrets()...)
	}
	w.add(cs.recipients.anything, "recipients: any lets the job's owner choose who reads the output")
	w.add(cs.recipients.unset && len(cs.recipients.values) > 0, "recipients: unset lets the job's owner leave the output unsealed")
	w.add(slices.ContainsFunc(cs.egress, func(e manifest.Egress) bool { return e.HostVisible }),
		"egress: host_visible lets the host read that traffic and answer in the destination's place")
	w.add(slices.ContainsFunc(cs.egress, func(e manifest.Egress) bool { return strings.HasPrefix(e.Host, "*.") }),
		"egress: a wildcard lets the workload put data in names, which the host reads")
	for _, e := range cs.packages.unlocked() {
		allow := cs.packages[e].Allow
		w.add(true, "packages: without a lock, "+string(e)+" installs code that the policy does not fix")
		w.add(len(allow) == 0 || slices.ContainsFunc(allow, func(name string) bool { return strings.HasSuffix(name, "*") }),
			"packages: the names that "+string(e)+" asks for can carry data to the index")
	}
	return w
}

// CodeChoices lists the ways in which cs lets a job's owner choose the code that runs.
// It looks only at names and at the command's words. Whoever approves pinned code or an
// image's entrypoint must check that it does not run its data.
func (cs *Conditions) CodeChoices() []string {
	var w warnings
	w.add(cs.image.anything, "image: any lets the job's owner choose the code")
	w.add(cs.command.anything, "command: any lets the job's owner choose the code")
	w.add(cs.env.anything, "env: any lets the job's owner change the code, through PYTHONPATH or LD_PRELOAD for example")
	for _, name := range cs.env.names {
		w.add(cs.env.choices[name].anything && cs.command.loads(name), "env: a free value for "+document.Quote(name)+" lets the job's owner change the code")
	}
	w.add(cs.inputs.anything, "inputs: any lets the job's owner add code, such as sitecustomize.py")
	for _, c := range cs.inputs.data {
		if len(c.digests) == 0 {
			how := cs.asCode(c)
			w.add(how != "", "inputs: "+document.Quote(c.name)+" "+how+" but is listed as data, so it may hold anything")
		}
	}
	w.add(cs.interactive, "interactive: true lets the job's owner send commands and data that the manifest does not show")
	w.add(cs.restore, "restore: true lets the job's owner bring files that the manifest does not show, in place of any input")
	return w
}

// LocalSecrets lists the ways in which cs lets a job's owner choose a secret's value.
func (cs *Conditions) LocalSecrets() (ways []string) {
	if cs.secrets.anything {
		return []string{"secrets: any lets the job's owner supply any secret"}
	}
	for _, name := range cs.secrets.names {
		if cs.secrets.choices[name].allows(localSecret, true) {
			ways = append(ways, "secrets: the job's owner may choose the value of "+document.Quote(name))
		}
	}
	return ways
}

// namesBroker reports whether cs lists a broker's secret or a sealed input.
func (cs *Conditions) namesBroker() bool {
	return slices.ContainsFunc(cs.inputs.data, func(c input) bool { return c.key != "" }) ||
		slices.ContainsFunc(cs.secrets.names, func(name string) bool {
			return slices.ContainsFunc(cs.secrets.choices[name].values, func(source string) bool { return source != localSecret })
		})
}

// Confines reports whether all that a workload learns stays with recipients whom cs names.
func (cs *Conditions) Confines() bool {
	return !cs.recipients.allows("", false) && len(cs.egress) == 0 && len(cs.packages) == 0
}

// PinsCommand reports whether cs lists the commands that may run.
func (cs *Conditions) PinsCommand() bool { return !cs.command.anything }

// Varies reports whether two jobs that cs allows can differ in something that the
// workload sees. Labels, recipients and the owner's key do not reach it. Nor does it
// count that a job may go without a listed destination or writable folder: that gives
// the workload nothing of the owner's choosing.
func (cs *Conditions) Varies() bool {
	return slices.ContainsFunc([]choice{cs.image, cs.skipEntrypoint, cs.workdir}, choice.varies) ||
		cs.command.anything || len(cs.command.lines) > 1 ||
		cs.env.varies() || cs.inputs.varies() || cs.limits.vary() ||
		cs.secrets.varies() || len(cs.LocalSecrets()) > 0 ||
		cs.interactive || cs.writable.anything || len(cs.packages.unlocked()) > 0
}

func (in inputs) varies() bool {
	return in.anything || slices.ContainsFunc(slices.Concat(in.code, in.data), func(c input) bool {
		return len(c.digests) != 1 || c.optional || c.pattern != nil
	})
}

func (l limits) vary() bool {
	return slices.ContainsFunc(dimensions, func(dim dimension) bool {
		s, bounded := l[dim.key]
		return !bounded || s.least != s.most
	})
}

// unlocked lists the installers for which the job's owner may choose the versions.
func (p packages) unlocked() []manifest.Ecosystem {
	return slices.DeleteFunc(slices.Clone(ecosystems), func(e manifest.Ecosystem) bool {
		index, listed := p[e]
		return !listed || index.lock != ""
	})
}
