package launcher

import (
	"strings"
	"testing"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
)

func TestSimulatedStateNeverReachesHardware(t *testing.T) {
	for was, refused := range map[attest.Platform]bool{attest.SimSNP: true, attest.TPM: true, attest.TDX: false} {
		from := &Origin{parent: new(manifest.Manifest)}
		from.stub.Checkpoint.Platform = was
		p := &plan{job: Job{Platform: attest.SNP, From: from}, manifest: new(manifest.Manifest)}
		if err := p.describeOrigin(); (err != nil && strings.Contains(err.Error(), "cannot be restored on snp")) != refused {
			t.Errorf("from %s: %v", was, err)
		}
	}
}
