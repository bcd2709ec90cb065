package launcher

// Network says where a workload may connect.
type Network struct{}

// describeNetwork comes before describeSecrets.
func (p *plan) describeNetwork() error { return nil }
