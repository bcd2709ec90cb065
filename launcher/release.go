package launcher

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/policies"
)

// A Secret appears as the file /run/secrets/Name.
type Secret struct {
	Name string
	// Value is that of a local secret. It must be empty if Broker is set.
	Value []byte
	// Broker, if set, holds the secret. The owner never sees it.
	Broker keys.Releaser
}

// A broker is one that the manifest names, with as much of the job as it is shown.
type broker struct {
	keys.Releaser
	shown policies.Job
}

func (p *plan) describeSecrets() (err error) {
	p.secrets = make(map[string]manifest.Opening)
	secrets := slices.SortedFunc(slices.Values(p.job.Secrets), func(a, b Secret) int { return strings.Compare(a.Name, b.Name) })
	total := 0
	for i, s := range secrets {
		wanted := manifest.Secret{Name: s.Name}
		switch total += len(s.Value); {
		case i > 0 && secrets[i-1].Name == s.Name:
			return fmt.Errorf("secret %q is given twice", s.Name)
		case total > MaxSecretBytes:
			return fmt.Errorf("secret %q takes the job's secrets past %dM: pass large files as inputs", s.Name, MaxSecretBytes/mib)
		case s.Broker != nil && len(s.Value) > 0:
			return fmt.Errorf("secret %q has both a value and a broker", s.Name)
		case s.Broker != nil:
			wanted.Broker = s.Broker.Key()
			p.addBroker(s.Broker)
		default:
			if p.embedded == nil {
				if p.embedded, err = keys.NewBroker(); err != nil {
					return err
				}
			}
			p.secrets[s.Name] = manifest.NewOpening(s.Value)
			wanted.Broker, wanted.Value = p.embedded.Key(), p.secrets[s.Name].Commitment()
		}
		p.manifest.Secrets = append(p.manifest.Secrets, wanted)
	}
	return nil
}

func (p *plan) addBroker(r keys.Releaser) {
	if !slices.ContainsFunc(p.brokers, func(b *broker) bool { return b.Key() == r.Key() }) {
		p.brokers = append(p.brokers, &broker{Releaser: r})
	}
}

// addInputBrokers adds those of the sealed inputs. Only a run needs them, since a
// sealed file names its own for a manifest.
func (p *plan) addInputBrokers() error {
	for _, in := range p.job.Inputs {
		switch h, err := in.sealedHeader(); {
		case err != nil:
			return err
		case h == nil:
		case in.Broker == nil:
			return fmt.Errorf("input %q is sealed under the key %q: name its broker with --broker", in.Path, h.Key.Name)
		case in.Broker.Key() != h.Key.Broker:
			return fmt.Errorf("input %q is sealed for the broker %s, and the token is for %s", in.Path, h.Key.Broker, in.Broker.Key())
		default:
			p.addBroker(in.Broker)
		}
	}
	return nil
}

// reachBrokers finds a broker that is down, or a bad token, before any download.
func (p *plan) reachBrokers(ctx context.Context) error {
	if err := p.addInputBrokers(); err != nil {
		return err
	}
	for _, b := range p.brokers {
		if _, err := b.Challenge(ctx); err != nil {
			return asRefusal(err, false)
		}
	}
	return nil
}

// askBrokers learns what each must be shown, and so that it has the secrets.
func (p *plan) askBrokers(ctx context.Context) (err error) {
	for _, b := range p.brokers {
		if b.shown, err = keys.Disclose(ctx, b, *p.disclosed()); err != nil {
			return asRefusal(err, false)
		}
	}
	return nil
}

// release is the fifth step. It carries messages between the agent and the
// brokers. Local secrets take that path too, and pass the job's own policy. They
// go first, since a release by another broker may count against a cap.
func (vg *verifiedGuest) release(ctx context.Context, r *Result) (err error) {
	r.begin(&r.Phases.Release)
	defer during("release", &err)
	if vg.embedded != nil {
		verifier := vg.policy.Verifier(vg.simRoots)
		verifier.Source = vg.source
		for name, value := range vg.secrets {
			if err := vg.embedded.Put(ctx, name, value, vg.policy, verifier); err != nil {
				return err
			}
		}
		if _, err := vg.carry(ctx, &broker{vg.embedded, *vg.disclosed()}); err != nil {
			return asRefusal(err, false)
		}
	}
	for _, b := range vg.brokers {
		release, err := vg.carry(ctx, b)
		if err != nil {
			return vg.leavePool(ctx, asRefusal(err, false))
		}
		r.Releases = append(r.Releases, release)
	}
	return nil
}

func (vg *verifiedGuest) carry(ctx context.Context, b *broker) (Release, error) {
	challenge, err := b.Challenge(ctx)
	if err != nil {
		return Release{}, err
	}
	if err := vg.conn.Send(&challenge); err != nil {
		return Release{}, err
	}
	var answer wire.Evidence
	if err := vg.conn.Receive(&answer); err != nil {
		return Release{}, err
	}
	release, err := b.Release(ctx, keys.Request{Nonce: challenge.Nonce, Guest: vg.keys, Evidence: answer.Evidence, Job: b.shown, Collateral: vg.vendorFiles()})
	if err != nil {
		return Release{}, err
	}
	record, err := release.Record.OpenFor(vg.digest, challenge, vg.keys)
	if err != nil {
		return Release{}, err
	}
	return Release{release.Record, record}, vg.conn.Send(release)
}

// vendorFiles spare a broker its own requests for certificates, and serve it in an outage.
func (vg *verifiedGuest) vendorFiles() (files [][]byte) {
	if vg.job.Platform.PolicyNamesRoot() {
		return nil
	}
	for _, file := range vg.verified.Collateral {
		// Event logs and a TPM's structures come anew with each piece of evidence.
		if filepath.Ext(file.Name) != ".bin" {
			files = append(files, file.Data)
		}
	}
	return files
}
