#!/bin/sh
# Unpacks the QEMU of Debian's trixie-backports, which knows SEV-SNP and TDX, into
# the folder given, with every library that it needs. It takes no root and
# changes nothing else. It prints the path of a program to put in CLOISTER_QEMU.
set -eu
mkdir -p "${1:?usage: qemu.sh FOLDER}"
dir=$(cd "$1" && pwd)
program=$dir/qemu-system-x86_64
exec 9>"$dir/lock"
flock 9

if [ ! -x "$program" ]; then
	mirror=${CLOISTER_DEBIAN_MIRROR:-http://deb.debian.org/debian}
	key=$(cd "$(dirname "$0")/.." && pwd)/launcher/bundle/internal/debian/keys/debian-archive-trixie-automatic.gpg
	apt=$dir/apt
	rm -rf "$apt" "$dir/root"
	mkdir -p "$apt/lists/partial" "$apt/archives/partial" "$apt/none"
	# With nothing installed, apt fetches the C library too.
	: >"$apt/status"
	cp "$key" "$apt/key.gpg"
	for suite in trixie trixie-backports; do
		echo "deb [arch=amd64 signed-by=$apt/key.gpg] ${mirror%%,*} $suite main"
	done >"$apt/sources.list"
	cat >"$apt/config" <<-END
		Dir::State "$apt"; Dir::State::status "$apt/status"; Dir::Cache "$apt";
		Dir::Etc::sourcelist "$apt/sources.list"; Dir::Etc::sourceparts "$apt/none"; Dir::Etc::preferencesparts "$apt/none";
		APT::Install-Recommends "false"; Acquire::Languages "none";
	END
	export APT_CONFIG="$apt/config"
	# A mirror's copy of the backports' index is often past its date.
	apt-get -qq -o Acquire::Check-Valid-Until=false update >&2
	apt-get -qq -y --download-only -t trixie-backports install qemu-system-x86 >&2
	for package in "$apt"/archives/*.deb; do
		dpkg -x "$package" "$dir/root"
	done
	rm -rf "$apt"

	cat >"$program.new" <<-'END'
		#!/bin/sh
		root=${0%/*}/root
		lib=$root/usr/lib/x86_64-linux-gnu
		export QEMU_MODULE_DIR="$lib/qemu"
		exec "$lib/ld-linux-x86-64.so.2" --library-path "$lib" "$root/usr/bin/qemu-system-x86_64" \
			-L "$root/usr/share/qemu" -L "$root/usr/share/seabios" "$@"
	END
	chmod +x "$program.new"
	mv "$program.new" "$program"
fi
echo "$program"
