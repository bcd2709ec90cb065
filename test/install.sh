#!/bin/sh
# Installs those of the named Debian or Ubuntu packages that are missing.
set -eu

if ! command -v dpkg-query >/dev/null; then
	echo "this is not Debian or Ubuntu, so make sure yourself that these are installed: $*" >&2
	exit 0
fi
missing=
for package; do
	dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

echo "installing$missing" >&2
as_root=
[ "$(id -u)" = 0 ] || as_root=sudo
# Another source may be unreachable while the one that has these is not.
$as_root apt-get update -qq || true
# shellcheck disable=SC2086 # a list of words
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y -o DPkg::Lock::Timeout=120 --no-install-recommends $missing >/dev/null
