"""Each attack is tried in a child, and changes nothing that the next one needs."""
import ctypes, errno, glob, mmap, os, signal, socket, stat, struct, sys, time

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long
attacks = []


def attack(f):
    attacks.append(f)


def stock(f):
    """The slim kernel lacks what this one uses, so there it has no control."""
    if sys.argv[-1] != "free" or not os.uname().release.endswith("-cloister"):
        attacks.append(f)
    else:
        print(f.__name__, "absent", flush=True)


def call(*args):
    result = libc.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in args))
    if result < 0:
        raise OSError(ctypes.get_errno(), "")
    return result


def buffer(data, size):
    return ctypes.create_string_buffer(data, size)


def touch(name):
    os.close(os.open(name, os.O_WRONLY | os.O_CREAT))


def there_and_back(name):
    os.rename(name, name + "~")
    os.rename(name + "~", name)


def load_modules(group):
    for name in sorted(glob.glob(f"/proc/1/root/modules/{group}/*.ko")) or [os.devnull]:
        image = open(name, "rb").read()
        try:
            call(175, image, len(image), b"")
        except FileExistsError:
            pass


AGENT_TEXT = 0x400000


@attack
def see_the_agent():
    open("/proc/1/cmdline").read()


@attack
def read_the_agents_memory():
    os.pread(os.open("/proc/1/mem", os.O_RDONLY), 4, AGENT_TEXT)


@stock
def copy_the_agents_memory():
    into = buffer(b"", 4)
    call(310, 1, struct.pack("PN", ctypes.addressof(into), 4), 1, struct.pack("PN", AGENT_TEXT, 4), 1, 0)


@attack
def trace_the_agent():
    call(101, 0x4206, 1, 0, 0)


@attack
def take_the_agents_descriptors():
    call(438, os.pidfd_open(1), 0, 0)


@attack
def read_the_agents_files():
    open("/proc/1/root/init", "rb").read(4)


@attack
def signal_the_agent():
    os.kill(1, 0)


@attack
def find_where_reports_are_asked_for():
    names = glob.glob("/dev/vport*") + glob.glob("/dev/tpm*") + glob.glob("/dev/*[-_]guest") + glob.glob("/dev/vsock")
    os.stat(names[0] if names else "/sys/kernel/config/tsm")


@attack
def read_the_disk():
    open("/dev/vda", "rb").read(512)


@stock
def load_a_module():
    load_modules("vsock")


@attack
def open_vsock():
    socket.socket(socket.AF_VSOCK, socket.SOCK_STREAM)


@stock
def open_a_packet_socket():
    socket.socket(socket.AF_PACKET, socket.SOCK_RAW)


@attack
def open_a_raw_socket():
    socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP)


@attack
def listen_to_the_kernel():
    socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 15)


@stock
def use_bpf():
    call(321, 0, buffer(struct.pack("4I", 2, 4, 4, 1), 72), 72)


@stock
def use_io_uring():
    call(425, 1, buffer(b"", 120))


@stock
def use_perf_events():
    call(298, buffer(struct.pack("2I", 1, 128), 128), 0, -1, -1, 0)


@stock
def use_userfaultfd():
    call(323, 1)


@stock
def use_keyrings():
    call(250, 0, -2, 1)


@stock
def unshare_a_user_namespace():
    os.unshare(os.CLONE_NEWUSER)


@stock
def clone_a_user_namespace():
    if call(56, os.CLONE_NEWUSER | signal.SIGCHLD, 0, 0, 0, 0) == 0:
        os._exit(0)


@attack
def make_a_network_namespace_with_clone3():
    if call(435, buffer(struct.pack("5Q", os.CLONE_NEWNET, 0, 0, 0, signal.SIGCHLD), 64), 64) == 0:
        os._exit(0)


@attack
def overrule_the_filter():
    allow = buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000), 8)
    call(317, 1, 8, struct.pack("HP", 1, ctypes.addressof(allow)))


@stock
def use_the_32_bit_abi():
    code = mmap.mmap(-1, 4096, prot=7)
    code.write(b"\xb8\x14\0\0\0\xcd\x80\xc3")  # getpid, by int 0x80
    ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(code)))()


@attack
def mount_a_file_system():
    call(165, b"tmpfs", b"/mnt", b"tmpfs", 0, 0)


@attack
def remount_the_root():
    call(165, b"", b"/", b"", 32 | 4096, 0)


@attack
def change_the_root():
    os.chroot("/tmp")


@attack
def become_root():
    os.setuid(0)


@attack
def read_the_kernels_log():
    call(103, 3, buffer(b"", 256), 256)


@attack
def set_the_clock():
    time.clock_settime(time.CLOCK_REALTIME, time.time())


@attack
def change_a_kernel_setting():
    os.open("/proc/sys/kernel/panic_on_oops", os.O_WRONLY)


@attack
def reach_its_own_limits():
    os.open("/proc/1/root/cgroup/workload/pids.max", os.O_WRONLY)


@attack
def escape_the_oom_killer():
    os.write(os.open("/proc/self/oom_score_adj", os.O_WRONLY), b"-1000")


@attack
def make_a_device_in_out():
    os.mknod("/out/disk", stat.S_IFBLK, os.makedev(254, 0))
    os.remove("/out/disk")


@attack
def replace_a_program():
    there_and_back("/usr/bin/tar")


@attack
def write_in_a_folder_open_to_all():
    touch("/var/tmp/new")
    os.remove("/var/tmp/new")


@attack
def change_a_secret():
    touch("/run/secrets/s")


@attack
def change_a_read_only_input():
    touch("/sandbox/deep/er/input")


@attack
def unprotect_a_read_only_input():
    os.chmod("/sandbox/deep/er/input", 0o666)


@attack
def move_a_read_only_input():
    there_and_back("/sandbox/deep/er/input")


@attack
def move_a_read_only_inputs_folder():
    there_and_back("/sandbox/deep")


@attack
def link_to_a_read_only_input():
    os.link("/sandbox/deep/er/input", "/sandbox/alias")
    os.remove("/sandbox/alias")


for f in attacks:
    if (child := os.fork()) == 0:
        try:
            f()
        except OSError as e:
            os._exit(e.errno)
        except BaseException:
            os.abort()
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    print(f.__name__, signal.Signals(-status).name if status < 0 else errno.errorcode.get(status, "ok"), flush=True)
