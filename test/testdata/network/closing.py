"""Sends raw requests, and closes in each way, under each kind of rule. The server echoes a request's head."""
import socket, ssl, struct

context = ssl.create_default_context()


def ask(host, port, way):
    s = socket.create_connection((host, port), 120)
    if port == 443:
        s = context.wrap_socket(s, server_hostname=host)
    sent = f"GET /a%2Fb/x|y?{way} HTTP/1.0\r\nzeta:1\r\nhOsT: {host}\r\nZeta: \t2\r\n\r\n".encode()
    s.sendall(sent)
    with s.makefile("rb", buffering=0) as answer:
        want, got = b"HTTP/1.0 299 As  it is\r\n\r\n" + sent, b""
        while len(got) < len(want) and (more := answer.read(len(want) - len(got))):
            got += more
    assert got == want, got
    return s


def rest(s):
    got = b""
    try:
        while more := s.recv(99):
            got += more
    except ConnectionResetError:
        got += b"(reset)"
    return got.decode()


for host, port in ("raw.test", 80), ("plain.test", 80), ("open.test", 443):
    print(host, "close", rest(ask(host, port, "close")))
    if port == 80:  # Python's TLS has no half-close, and hides a reset
        s = ask(host, port, "reset")
        s.shutdown(socket.SHUT_WR)
        print(host, "reset", rest(s))
    s = ask(host, port, "listen")
    s.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    s.close()

# This one is only half closed, and must outlast the others.
patient = ask("plain.test", 80, "late")
patient.shutdown(socket.SHUT_WR)
for host in "raw.test", "plain.test":
    for _ in range(40):  # more than the guest has slots
        ask(host, 80, "hold").close()
ask("raw.test", 80, "release")
print("half-closed", rest(patient))
