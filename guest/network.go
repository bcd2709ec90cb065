//go:build linux && amd64

package guest

import (
	"bytes"
	"encoding/pem"
	"errors"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/internal/confine"
	"github.com/cloister/cloister/guest/internal/egress"
	"github.com/cloister/cloister/guest/internal/gate"
)

// What the workload is given to trust: the agent's root alone, and with the image's.
const (
	agentRootFile = "/etc/cloister/root.pem"
	allRootsFile  = "/etc/cloister/roots.pem"
)

// runEgressStage returns only if this process is not the network's proxy.
func runEgressStage() { egress.RunStage() }

// openNetwork gives the workload its way out, if the manifest has one, and logs its
// attempts in any case. The activity log is complete once stop has returned.
func (s *session) openNetwork(spec *confine.Spec) (stop func(), err error) {
	network, err := egress.New(s.manifest, s.released.headers, scratchDir, s.dialHost, s.clock.now, &s.activity)
	if err != nil {
		return nil, err
	}
	root, err := os.OpenRoot(rootDir)
	if err != nil {
		return nil, err
	}
	defer func() { _ = root.Close() }()
	// Where an odd image stands in the way, a workload without rules goes without.
	if err := replaceFile(root, "/etc/resolv.conf", []byte(egress.ResolvConf)); err != nil && len(s.manifest.Destinations()) > 0 {
		return nil, err
	}
	if der := network.Authority(); der != nil {
		if err := installAuthority(root, der); err != nil {
			return nil, err
		}
		s.setDefault(spec, "NODE_EXTRA_CA_CERTS", agentRootFile)
		for name := range strings.FieldsSeq(`SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE GIT_SSL_CAINFO PIP_CERT
			AWS_CA_BUNDLE GRPC_DEFAULT_SSL_ROOTS_FILE_PATH`) {
			s.setDefault(spec, name, allRootsFile)
		}
	}
	for _, c := range s.manifest.Network.Credentials {
		// A secret called OPENAI_API_KEY is also where its library looks for it.
		if strings.Trim(c.Secret, "ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_") == "" {
			s.setDefault(spec, c.Secret, manifest.Placeholder(c.Secret))
		}
	}
	env := gate.Env(s.manifest.Network.Packages)
	for _, name := range slices.Sorted(maps.Keys(env)) {
		s.setDefault(spec, name, env[name])
	}
	spec.Network = network.Attach
	return network.Close, nil
}

// setDefault overrides the image's environment, and not the manifest's.
func (s *session) setDefault(spec *confine.Spec, name, value string) {
	if !slices.ContainsFunc(s.manifest.Env, func(v manifest.Variable) bool { return v.Name == name }) {
		spec.Env = slices.DeleteFunc(spec.Env, func(pair []byte) bool { return bytes.HasPrefix(pair, []byte(name+"=")) })
		spec.Env = append(spec.Env, []byte(name+"="+value))
	}
}

// installAuthority also adds to the image's own list, for programs that are started
// without the environment.
func installAuthority(root *os.Root, der []byte) error {
	own := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	all := own
	for _, name := range []string{"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"} {
		if theirs := readRoots(root, name); theirs != nil {
			all = slices.Concat(own, theirs)
			_ = replaceFile(root, name, all)
			break
		}
	}
	return errors.Join(replaceFile(root, agentRootFile, own), replaceFile(root, allRootsFile, all))
}

// readRoots returns nil unless the image has a regular file of a sane size there.
func readRoots(root *os.Root, name string) []byte {
	f, err := root.OpenFile(name[1:], os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil
	}
	defer func() { _ = f.Close() }()
	if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > 4<<20 {
		return nil
	}
	data, _ := io.ReadAll(f) // dm-verity lets no read fail
	return data
}

func replaceFile(root *os.Root, name string, data []byte) error {
	if err := root.MkdirAll(name[1:strings.LastIndex(name, "/")], 0o755); err != nil {
		return err
	}
	_ = root.Remove(name[1:])
	return writeNew(root, name[1:], 0o644, bytes.NewReader(data))
}
