"""Ordinary use of the network, by code that knows nothing of Cloister."""
import concurrent.futures, http.client, os, socket, ssl, sys, urllib.error, urllib.request

print("proxy variables", [name for name in os.environ if "proxy" in name.lower()])
opener = urllib.request.build_opener(urllib.request.HTTPSHandler(context=ssl.create_default_context()))
read = lambda *request: opener.open(*request).read().decode()
print(read("https://open.test/"))
print(read("https://OPEN.test/", b"x" * 300_000))
print(read("https://a.wild.test:8443/"))
print(read("http://plain.test/"))
print(read("https://docs.test/public/page?q=a;b"))
print(read("https://api.test/use"), os.environ["API_TOKEN"], open("/run/secrets/API_TOKEN").read())
print("download", len(read("https://open.test/bytes?n=3000000")))
with concurrent.futures.ThreadPoolExecutor(8) as pool:
    print("together", sum(pool.map(lambda _: len(read("http://plain.test/bytes?n=1000")), range(40))))
try:
    read("https://docs.test/private")
except urllib.error.HTTPError as e:
    print(e.code, e.read().decode().strip())

# On a raw rule the workload's own TLS reaches the upstream.
c = http.client.HTTPSConnection("cdn.test", context=ssl.create_default_context(cafile="root.pem"))
c.request("GET", "/")
print(c.getresponse().read().decode())

# A server that speaks first, and answers after the client's half-close.
for host in "db.test", "192.0.2.7", "2001:db8::7":
    with socket.create_connection((host, 5432)) as s:
        greeting = s.recv(99)
        s.sendall(b"12345")
        s.shutdown(socket.SHUT_WR)
        print(host, greeting, s.makefile("rb").read())
print("addrconfig", len(socket.getaddrinfo("db.test", 1, socket.AF_INET, socket.SOCK_STREAM, flags=socket.AI_ADDRCONFIG)))

# A server of the workload's own, on a port that a rule also has.
with socket.create_server(("127.0.0.1", 6379)), socket.create_connection(("localhost", 6379)):
    print("own server")

# What is sent just before the end still arrives.
socket.create_connection(("db.test", 6379)).sendall(b"last words")
sys.stdout.flush()
os._exit(0)
