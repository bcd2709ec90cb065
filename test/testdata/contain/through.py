import os, struct, sys, time

count, piece = int(sys.argv[1]), bytearray(os.urandom(1 << 20))


def number(n):
    for at in range(0, len(piece), 4096):
        struct.pack_into("Q", piece, at, n << 20 | at)
    return piece


began = time.monotonic_ns()
with open("/tmp/data", "wb", buffering=0) as f:
    for n in range(count):
        assert f.write(number(n)) == len(piece)
    os.fsync(f.fileno())
written = time.monotonic_ns()
with open("/tmp/data", "rb", buffering=0) as f:
    for n in range(count):
        assert f.read(len(piece)) == number(n)
print("intact", written - began, time.monotonic_ns() - written)
