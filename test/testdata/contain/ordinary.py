import http.server, multiprocessing, sqlite3, subprocess, threading, urllib.request
from multiprocessing import shared_memory


def square(n):
    return n * n


def greet(name):
    attached = shared_memory.SharedMemory(name)
    attached.buf[:5] = b"hello"


memory = shared_memory.SharedMemory(create=True, size=1 << 20)
with multiprocessing.Pool(2) as pool:
    pool.apply(greet, [memory.name])
    print("multiprocessing", pool.map(square, [1, 2, 3]), bytes(memory.buf[:5]).decode())
memory.unlink()

writer, reader = sqlite3.connect("db"), sqlite3.connect("db")
(mode,) = writer.execute("pragma journal_mode=wal").fetchone()
with writer:
    writer.executescript("create table t(k, v); insert into t values ('a', 1), ('b', 2), ('a', 3)")
print("sqlite", mode, reader.execute("select count(*) from t where k = 'a'").fetchall())

import pandas

print("pandas", pandas.read_sql("select * from t", reader).groupby("k").v.sum().to_dict())

open("answer.c", "w").write("""
#include <pthread.h>
#include <stdio.h>
static void *work(void *n) { *(int *)n = 42; return 0; }
int main(void) { pthread_t t; int n; pthread_create(&t, 0, work, &n); pthread_join(t, 0); printf("%d", n); }
""")
subprocess.run(["make", "-s", "CC=gcc", "answer"], check=True)
print("compiler", subprocess.check_output("./answer", text=True))

open("page", "w").write("served")
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
print("server", urllib.request.urlopen(f"http://localhost:{server.server_port}/page").read().decode())
