# Add to .gitlab-ci.yml, in a repository that has cloister.yaml.
#
# To grant /dev/kvm, put devices = ["/dev/kvm"] under [runners.docker] in the runner's
# config.toml. Without it the run is emulated, which is slower and otherwise the same.
cloister:
  image: golang:1.26-trixie
  timeout: 30m
  variables:
    # Name the release that production runs.
    CLOISTER_VERSION: latest
    # GitLab caches only what is in the project's folder. The key that signs simulated
    # evidence stays outside it, in ~/.local/state, so long as CLOISTER_HOME is not set.
    XDG_CACHE_HOME: $CI_PROJECT_DIR/.cache
    GOBIN: $CI_PROJECT_DIR/.cache/bin
    GOCACHE: /tmp/go-build
  cache:
    key: cloister-$CLOISTER_VERSION
    when: always
    paths:
      - .cache/bin
      - .cache/cloister/agent
      - .cache/cloister/bundle
      # Add .cache/cloister/images if every image is public.
  before_script:
    - export PATH="$GOBIN:$PATH"
    - command -v cloister || go install "github.com/cloister/cloister/cmd/cloister@$CLOISTER_VERSION"
    - apt-get update -qq
    - apt-get install -qq -y --no-install-recommends qemu-system-x86
  script:
    # Add --absent NAME for each input that only production has.
    - cloister policy test --config cloister.yaml
    # Give test data and test secrets by --in FILE:NAME and --secret NAME=@FILE.
    - cloister run --config cloister.yaml --simulate --kernel stock --report report.json
  artifacts:
    access: developer
    when: always
    paths:
      - report.json
