# The same flags give the same agent, and so the same measurement, in any folder.
GO_BUILD = CGO_ENABLED=0 go build -trimpath -buildvcs=false
AGENT = github.com/cloister/cloister/launcher/internal/agent
LINT_VERSION = 2.12.2

# Debian and Ubuntu packages.
RUN_PACKAGES = ca-certificates qemu-system-x86
TEST_PACKAGES = $(RUN_PACKAGES) age bubblewrap cpio cryptsetup-bin e2fsprogs erofs-utils gcc golang-github-containers-common libc-bin libc6-dev openssh-client \
	openssl patch postgresql python3 python3-cryptography python3-jwt python3-seccomp skopeo swtpm tpm2-tools xz-utils

# Debian keeps veritysetup and ldconfig off an ordinary user's PATH.
export PATH := $(PATH):/usr/sbin:/sbin

# With one set of flags, the programs, the linter and the tests compile each package once.
export CGO_ENABLED = 0
export GOFLAGS += -trimpath

.PHONY: build dist pins demo test test-integration test-hardware test-kvm test-slow test-failures test-race test-removals soak fuzz bench lint clean

# The program is told its agent's digest, and so refuses any other.
build:
	GOOS=linux GOARCH=amd64 GOAMD64=v1 $(GO_BUILD) -ldflags='-s -w' -o bin/ ./cmd/cloister-guest
	digest=$$({ sha256sum || shasum -a 256; } <bin/cloister-guest | cut -c-64) && \
		$(GO_BUILD) -ldflags="-s -w -X $(AGENT).digest=$$digest" -o bin/ ./cmd/cloister

# A release, as docs/how-to/installing.md describes. An empty TARGETS means all.
TARGETS =
KERNELS = stock
KEY =
FROM =
PACKAGES =
MAINTAINER = Unnamed publisher <nobody@example.invalid>
dist: export DIST_MAINTAINER = $(MAINTAINER)
dist:
	@! [ '$(FROM)' -ef bin/dist ] || { echo "FROM would be overwritten: move it first" >&2; exit 1; }
	rm -rf bin/dist
	CGO_ENABLED=0 go run -trimpath ./launcher/bundle/packaging -out bin/dist -targets '$(TARGETS)' -kernels '$(KERNELS)' \
		-key '$(KEY)' -from '$(FROM)' -packages '$(PACKAGES)' -maintainer "$$DIST_MAINTAINER"

# Pins Debian's current packages. Run it before a release: it changes the measurement.
pins:
	go run ./launcher/bundle/repin launcher/bundle/pins.json

demo: build
	@test/install.sh $(RUN_PACKAGES)
	@umask 077 && head -c 32 /dev/urandom >bin/salt.txt
	bin/cloister run --simulate --in docs/demo/patients.csv --in docs/demo/redact.py \
		--secret salt=@bin/salt.txt --out result --overwrite -- python3 redact.py
	cat result/redacted.csv

# The VMs get the cores to themselves. Go cannot tell when their programs changed.
test:
	@test/install.sh $(TEST_PACKAGES)
	go test $$(go list ./... | grep -v '/cloister/test$$')
	go test -count=1 -timeout 30m ./test

# Suites that need a program from outside this system's Debian.
test-integration:
	@test/install.sh $(TEST_PACKAGES) git mandoc systemd
	go test -count=1 -timeout 30m -tags integration -run '^TestIntegration' -p 1 ./test ./launcher/host/qemu ./keys

# The VM scripts on this machine's SEV-SNP or TDX.
test-hardware: build
	@test/install.sh $(TEST_PACKAGES)
	test/hardware.sh $(PLATFORM)

# KVM and vsock, inside an emulated machine that has both.
test-kvm:
	@test/install.sh $(RUN_PACKAGES) busybox cpio xz-utils
	go test -v -count=1 -timeout 60m -tags kvm -run '^TestKVM$$' ./test

# What takes too long for every change. Run it before you call a piece of work done.
test-slow: test-failures test-removals test-race

# Kills and stalls each party at each step, and checks the model of the exchange.
test-failures:
	@test/install.sh $(TEST_PACKAGES) spin
	go test -count=1 -timeout 30m -tags slow -run '^Test(AKillAtEveryPhase|AStall|TheModelOfTheExchange)$$' ./test

# The suite under the race detector.
test-race: export CGO_ENABLED = 1
test-race:
	@test/install.sh $(TEST_PACKAGES)
	go test -race -timeout 60m $$(go list ./... | grep -v '/cloister/test$$')
	go test -race -count=1 -timeout 60m ./test

# Takes each security check out in turn, and requires its test to fail.
test-removals:
	@test/install.sh $(TEST_PACKAGES)
	go test -v -count=1 -timeout 90m -run '^TestRemovals$$' ./test -remove

# Runs for 15 minutes, 20 at a time; damage to each cached file; and wrong clocks.
soak:
	@test/install.sh $(RUN_PACKAGES)
	go test -v -count=1 -timeout 120m -tags soak -run '^TestSoak' ./test

# Each fuzz target in turn, as in: make fuzz FUZZTIME=10m FUZZ=Verify
FUZZTIME = 10s
fuzz:
	test/fuzz.sh '$(FUZZTIME)' '$(FUZZ)'

# A child inherits the peak memory of its parent, so benchmarks of that run by themselves.
BENCH = go test -v -run '^$$' -timeout 90m -bench
bench:
	@test/install.sh $(TEST_PACKAGES) runsc
	$(BENCH) 'ColdRun|RestoredRun|PooledRun|Standby' -benchtime 15x ./test
	$(BENCH) 'Exec$$|IdleMemory|Confinement|Seal$$' -benchtime 5x ./test
	$(BENCH) 'ManySandboxes|Download|Scratch' -benchtime 1x ./test
	$(BENCH) SealMemory -benchtime 1x ./test
	$(BENCH) Gigabyte -benchtime 1x ./test
	$(BENCH) Channel/1G -benchtime 1x ./test
	$(BENCH) ManyFiles -benchtime 1x ./test
	$(BENCH) Releases -benchtime 10000x ./keys
	$(BENCH) ManySecrets -benchtime 1x ./keys

LINT = $(or $(shell command -v golangci-lint),bin/golangci-lint)
lint: $(LINT)
	$(LINT) run ./...

bin/golangci-lint:
	GOBIN='$(CURDIR)/bin' go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(LINT_VERSION)

clean:
	rm -rf bin result
