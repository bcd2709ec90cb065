package host

import "github.com/cloister/cloister/launcher/host/internal/doctor"

// A Diagnosis says what a machine can launch.
type Diagnosis struct {
	// Version is that of this structure, as JSON.
	Version int `json:"version"`
	// Virtual is set if the machine is itself a VM.
	Virtual bool `json:"virtual"`
	// Cloud names that VM's provider, if it has a known one.
	Cloud        string       `json:"cloud,omitempty"`
	Capabilities []Capability `json:"capabilities"`
}

// A Capability is a platform, one of "kvm", "vsock", "firecracker" and "jailer", or a
// layer that confines the VMM: "unprivileged", "landlock" or "cgroup".
type Capability struct {
	Name string `json:"name"`
	// Available is set if nothing is Missing.
	Available bool `json:"available"`
	// Note says what to expect.
	Note    string `json:"note,omitempty"`
	Missing []Lack `json:"missing"`
}

// A Lack is one thing that a Capability needs and the machine does not have.
type Lack struct {
	// Piece is one of os, bare-metal, cpu, bios, kernel, firmware, permissions,
	// program, quote-service, kvm, setting and bundle.
	Piece   string `json:"piece"`
	Problem string `json:"problem"`
	Cure    string `json:"cure"`
}

// Diagnose examines this machine. It starts no VM and uses no network.
func (l *Local) Diagnose() Diagnosis {
	system := l.system()
	d := Diagnosis{Version: 1}
	d.Virtual, d.Cloud = system.Virtual()
	for _, name := range doctor.Capabilities {
		lacks, note := system.Examine(name)
		c := Capability{Name: name, Available: len(lacks) == 0, Note: note, Missing: []Lack{}}
		for _, lack := range lacks {
			c.Missing = append(c.Missing, Lack(lack))
		}
		d.Capabilities = append(d.Capabilities, c)
	}
	return d
}

var thisMachine = doctor.ThisMachine

func (l *Local) system() doctor.System {
	system := thisMachine()
	// Whoever names an accelerator overrules what was seen.
	if l.Accel == "" {
		system.Seen = newAccelMemo(l.CacheDir).recall()
	}
	return system
}
