#!/bin/busybox sh
# The init of the emulated machine in which "make test-kvm" runs. Each step ends
# with a line that kvm_test.go looks for.
/bin/busybox --install -s /busybox
export PATH=/cloister:/usr/bin:/busybox HOME=/root CLOISTER_HOME=/root/.cache/cloister-test
export CLOISTER_GUEST=/cloister/cloister-guest CLOISTER_TEST_VSOCK=1 CLOISTER_VSOCK=on
mount -t devtmpfs none /dev
mount -t proc none /proc
mount -t sysfs none /sys
mount -t cgroup2 none /sys/fs/cgroup
echo +memory +pids >/sys/fs/cgroup/cgroup.subtree_control
set -o pipefail

step() {
	name=$1
	shift
	start=$(date +%s)
	(set -ex; "$@") 2>&1 | cat # a terminal would get progress lines
	echo "STEP $name ended with $? after $(($(date +%s) - start)) s"
}

load() {
	for module in /modules/"$1"/*; do insmod "$module"; done
}

# job runs the real command, and checks which device QEMU was given for its link.
job() {
	device=$1
	shift
	rm -rf /tmp/out /tmp/arguments
	echo hello >/tmp/in
	cloister run --simulate "$@" --memory 256M --in /tmp/in --out /tmp/out --report /tmp/report -- sh -c 'tr a-z A-Z <in >/out/file; echo; sleep 3' |
		{ read -r _; cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\0' ' ' >/tmp/arguments; cat; }
	grep -x HELLO /tmp/out/file
	grep '"accel": "kvm"' /tmp/report
	grep -o -e "-device $device" /tmp/arguments
}

no_kvm() {
	cloister doctor kvm >/tmp/advice && return 1
	grep 'modprobe kvm_amd' /tmp/advice
	load kvm
	cloister doctor kvm | grep 'not yet tried'
}

# Under emulation KVM is slow enough to be raced, and must still win.
probe() {
	load vsock
	job virtio-serial-pci
	grep '"restored": true' /tmp/report
	(unset CLOISTER_VSOCK && job virtio-serial-pci --cold)
	cloister doctor kvm vsock unprivileged landlock cgroup | grep 'has booted a guest'
	# The device is root's alone until now, and then as udev leaves it.
	chgrp 123 /dev/kvm
	chmod 660 /dev/kvm
}

# The device is there and cannot be used, as in a container that forbids it.
fallback() {
	mv /dev/vhost-vsock /dev/kept
	touch /dev/vhost-vsock
	job virtio-serial-pci --cold
	mv /dev/kept /dev/vhost-vsock
}

step doctor no_kvm
step probe probe
step vsock job vhost-vsock-pci --cold
step restored host.test -test.v -test.run 'TestConformance/qemu-kvm-restored/runs_a_job'
step fallback fallback
step link qemu.test -test.v -test.run 'Vsock'
step conformance host.test -test.v -test.run 'TestConformance/qemu-kvm-vsock|Vsock'
reboot -f
