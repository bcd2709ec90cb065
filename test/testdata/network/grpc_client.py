"""Holds a conversation on one gRPC stream, with a host that has no credential and one that has."""
import queue
import grpc

for host in "open.test", "api.test":
    messages = queue.Queue()
    channel = grpc.secure_channel(host + ":443", grpc.ssl_channel_credentials())
    answers = channel.stream_stream("/test.Echo/Chat")(iter(messages.get, None), timeout=300)
    for size in 1, 1_000_000:
        messages.put(b"x" * size)
        answer = next(answers)
        print(host, answer.count(b"x"), answer.lstrip(b"x"))
    messages.put(None)
    print(host, answers.code().name)
