package launcher

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"hash"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/policies"
)

// A peer is whatever answered in the guest's place. Nothing is known of it, and
// it has been sent nothing but a TLS handshake.
type peer struct {
	heldVM
	link   *patientConn
	secure *tls.Conn
	conn   *wire.Conn
	hello  wire.Hello
}

// A verifiedGuest has passed the policy, for this manifest and on this connection.
type verifiedGuest struct {
	heldVM
	secure *tls.Conn
	link   *patientConn
	conn   *wire.Conn
	keys   wire.Keys
	// evidence and verified are what the guest was accepted on.
	evidence []byte
	verified *attest.Result
	simRoots []*x509.Certificate
	// stdout and stderr hash what has been received of the two streams.
	stdout, stderr hash.Hash
	// started is the first answer of a guest that was returned to.
	started wire.Started
	// undelivered is why one of the two streams could not be written.
	undelivered error
	// overdue says that the guest did not keep the timeout itself, and is waited for no longer.
	overdue bool
}

// attest is the third step. It connects through the host and collects the peer's evidence.
func (h heldVM) attest(ctx context.Context, r *Result) (_ *peer, err error) {
	r.begin(&r.Phases.Attest)
	defer during("attest", &err)
	if err := h.land(ctx, h.vm); err != nil {
		return nil, err
	}
	h.Progress("verifying the VM", 0, 0)
	config, err := wire.TLSConfig(h.owner)
	if err != nil {
		return nil, err
	}
	raw, err := h.vm.Dial()
	if errors.Is(err, host.ErrRunnerGone) || errors.Is(err, host.ErrCrowded) {
		return nil, err
	} else if err != nil {
		return nil, fmt.Errorf("%w: %w", errGuestGone, err)
	}
	peer := &peer{heldVM: h, link: &patientConn{Conn: raw}}
	if h.mode == wire.Resume {
		peer.link.shared = h.vm
	}
	peer.secure = tls.Client(peer.link, config)
	peer.conn = wire.NewConn(peer.secure)
	return peer, peer.conn.Receive(&peer.hello)
}

// verify is the fourth step. A guest that passes is given its manifest.
func (peer *peer) verify(ctx context.Context, r *Result) (*verifiedGuest, error) {
	r.begin(&r.Phases.Verify)
	vg, err := peer.judge(ctx, r)
	if err != nil {
		return nil, fmt.Errorf("verify: %w", err)
	}
	if peer.hello.Version != wire.OwnerVersion {
		return nil, errors.New("the guest's agent is of another release than this program: use the program that came with it")
	}
	if err := vg.introduce(ctx); err != nil {
		return nil, fmt.Errorf("send the manifest: %w", err)
	}
	return vg, nil
}

// judge records its verdict in r.
func (peer *peer) judge(ctx context.Context, r *Result) (*verifiedGuest, error) {
	p := peer.plan
	reportData, err := peer.hello.Keys.BindChannel(peer.secure.ConnectionState())
	if err != nil {
		return nil, err
	}
	evidence, err := attest.Decode(peer.hello.Evidence)
	if err != nil {
		return nil, &RefusedError{NothingSent: true, Err: fmt.Errorf("refused: the guest's evidence is unreadable: %w", err)}
	}
	simRoots, err := p.simulatorRoots(ctx)
	if err != nil {
		return nil, err
	}
	verifier := p.policy.Verifier(simRoots)
	verifier.Source = p.source
	result, err := verifier.Verify(ctx, evidence)
	if err != nil {
		return nil, err
	}
	verdict := p.policy.Appraise(result, policies.Expect{Platform: p.job.Platform, ReportData: reportData[:], Job: p.disclosed()})
	r.Attestation = &verdict
	if err := verdict.Err(); err != nil {
		return nil, asRefusal(err, true)
	}
	if keys := peer.hello.Keys; p.pinned != nil && (keys.Signing != p.pinned.Signing || !bytes.Equal(keys.Encryption, p.pinned.Encryption)) {
		check := attest.Check{Name: "guest_key", Expected: p.pinned.Signing.String(), Actual: keys.Signing.String()}
		return nil, &RefusedError{
			NothingSent: true, Checks: []attest.Check{check},
			Err: errors.New("refused: this is not the guest that was verified before, but another with the same manifest"),
		}
	}
	return &verifiedGuest{
		heldVM: peer.heldVM, link: peer.link, secure: peer.secure, conn: peer.conn, keys: peer.hello.Keys,
		evidence: peer.hello.Evidence, verified: result, simRoots: simRoots, stdout: sha256.New(), stderr: sha256.New(),
	}, nil
}

// introduce gives the agent its manifest.
func (vg *verifiedGuest) introduce(ctx context.Context) (err error) {
	job := wire.Job{Manifest: vg.encoded, Mode: vg.mode, Disclosure: vg.disclosure, WantOutput: vg.job.wantsOutput()}
	if o := vg.job.From; o != nil {
		job.OwnerShare = o.stub.Share
	}
	if t := vg.job.Terminal; t != nil {
		job.Size = wire.Resize(t.Size)
	}
	if job.Receipt, err = vg.receiptRequest(ctx); err != nil {
		return err
	}
	job.Time = time.Now().UTC()
	return vg.conn.Send(&job)
}
