package manifest

// An Egress rule allows connections to one host and port.
type Egress struct {
	Host string `json:"host"`
	Port uint16 `json:"port"`
	// HostVisible marks a rule whose traffic the host can read, because the
	// agent does not itself verify the upstream's TLS.
	HostVisible bool `json:"host_visible,omitempty"`
}

// Network holds what applies to egress besides its rules.
type Network struct{}

// Delivery returns how the manifest wants a secret delivered: "file", or
// "header:" and the one host to which the agent may send it.
func (m *Manifest) Delivery(string) string { return "file" }

func (m *Manifest) validateNetwork(f *faults) {
	for _, e := range m.Egress {
		f.text("egress", e.Host)
		f.require(e.Host != "" && e.Port != 0, "egress", "needs a host and a port")
	}
}
