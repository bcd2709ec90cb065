#!/bin/sh
# Runs the end-to-end suite on this machine's SEV-SNP or TDX: hardware.sh [snp|tdx]
# CLOISTER_KERNEL=stock tests Debian's kernel in place of the slim one.
set -eu
cd "$(dirname "$0")/.."
export CLOISTER_HOME="${XDG_CACHE_HOME:-$HOME/.cache}/cloister-test"
kernel=${CLOISTER_KERNEL:-slim}
unset CLOISTER_KERNEL

diagnosis=$(bin/cloister doctor --json | tr -d ' \n')
platform=
for candidate in ${1:-snp tdx}; do
	case $diagnosis in *"\"name\":\"$candidate\",\"available\":true"*) platform=$candidate ;; esac
done
if [ -z "$platform" ]; then
	bin/cloister doctor >&2 || true
	echo "this machine cannot launch ${1:-snp or tdx}, so nothing was tested" >&2
	exit 1
fi
bin/cloister setup --platform "$platform" --kernel "$kernel"

# The policy pins the predicted measurements, so a run passes only if the hardware
# agrees with them. It sets no minimum firmware: this is no policy for real data.
policy=$(mktemp)
trap 'rm -f "$policy"' EXIT
waivers=
[ "$kernel" = slim ] || waivers=stock_kernel
register() { bin/cloister measure --platform "$platform" --kernel "$kernel" --cpus "${2:-1}" | sed -n "s/^$1  *//p"; }
if [ "$platform" = tdx ]; then
	measurements="{mrtd: $(register mrtd), rtmr0: any, rtmr1: $(register rtmr1), rtmr2: $(register rtmr2)}"
	waivers=${waivers:+$waivers, unchecked_acpi}
else
	measurements="$(register measurement 1), $(register measurement 2), $(register measurement 4)"
fi
cat >"$policy" <<END
version: 1
manifest: any
platforms:
  $platform:
    measurements: [$measurements]
    products: any
    allow: [$waivers]
END
bin/cloister policy check "$policy"

CLOISTER_TEST_FLAGS="--platform $platform --kernel $kernel --policy ${POLICY:-$policy}" go test -count=1 -timeout 60m ./test
