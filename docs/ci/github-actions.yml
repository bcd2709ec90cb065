# Save as .github/workflows/cloister.yml, in a repository that has cloister.yaml.
name: Cloister

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

env:
  # Name the release that production runs.
  CLOISTER_VERSION: latest
  # For the simulated run alone. "slim" is closer to hardware, and takes minutes to compile.
  SIMULATED_KERNEL: stock

jobs:
  cloister:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-go@v6
        with:
          go-version: "1.26"
          cache: false

      - name: Name this week's cache
        id: week
        run: echo "week=$(date -u +%G-%V)" >>"$GITHUB_OUTPUT"

      # Any pull request can read this cache. Never add ~/.local/state/cloister, which has the key
      # that signs simulated evidence, and add ~/.cache/cloister/images only if all are public.
      - uses: actions/cache@v4
        with:
          key: cloister-${{ env.CLOISTER_VERSION }}-${{ env.SIMULATED_KERNEL }}-${{ steps.week.outputs.week }}
          path: |
            ~/go/bin/cloister
            ~/.cache/cloister/agent
            ~/.cache/cloister/bundle

      - name: Install Cloister
        run: command -v cloister || go install "github.com/cloister/cloister/cmd/cloister@$CLOISTER_VERSION"

      # Add --absent NAME for each input that only production has.
      - name: Judge the job by the production policy
        run: cloister policy test --config cloister.yaml

      - name: Install QEMU
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq -y --no-install-recommends qemu-system-x86

      # Without KVM the run is emulated, which is slower and otherwise the same.
      - name: Grant /dev/kvm
        run: |
          if [ -e /dev/kvm ]; then
            printf 'KERNEL=="kvm", OWNER="%s"\n' "$(id -un)" | sudo tee /etc/udev/rules.d/99-cloister-kvm.rules
            sudo udevadm control --reload-rules
            sudo udevadm trigger --settle --name-match=kvm
          fi

      # Nothing else that Cloister does needs a user namespace.
      - name: Compile the slim kernel
        if: env.SIMULATED_KERNEL == 'slim'
        run: |
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          cloister setup --kernel slim

      # Give test data and test secrets by --in FILE:NAME and --secret NAME=@FILE.
      - name: Run the job, simulated
        run: cloister run --config cloister.yaml --simulate --kernel "$SIMULATED_KERNEL" --report report.json

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: cloister-report
          path: report.json
          if-no-files-found: ignore
