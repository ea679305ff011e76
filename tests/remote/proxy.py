"""A proxy in front of an HTTP server, which adds delay, counts, and injects faults.

It passes the Host header on, so signatures stay valid. A rule applies a fault to the requests that it matches:

    proxy.rule(status(503, "SlowDown"), method="GET", target=r"\\.safetensors", skip=1, times=2)

In front of S3 it also keeps a rule of AWS's that other servers lack: see OpenUploads.

As a process, `proxy.py UPSTREAM [--delay SECONDS]` prints its address, and gives its counts as JSON at /.counts.
"""

import argparse
import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
import re
import socket
import struct
import threading
import time
from collections.abc import Callable
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

BUFFER_BYTES = 1 << 20


@dataclasses.dataclass
class Exchange:
    """One request, and what came of it. Names of headers are in lower case; bytes are those of bodies."""

    method: str
    target: str
    headers: dict
    status: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    faulted: bool = False

    @property
    def path(self):
        return unquote(self.target.partition("?")[0])

    @property
    def query(self):
        return dict(parse_qsl(self.target.partition("?")[2], keep_blank_values=True))

    @property
    def is_listing(self):
        return "list-type" in self.query


@dataclasses.dataclass
class Fault:
    """Made by the functions below."""

    before: Callable | None = None
    edit: Callable | None = None
    answer: tuple | None = None
    rewrite: Callable | None = None
    # "request": before the server sees it; "reply": once it has acted; a number: after so much of the reply's body.
    ends_at: str | int | None = None
    ending: str = "reset"


def status(number, code="", message="", headers=None, body=None, **fields):
    """Answers in the server's place, with an S3 error if there is a `code`. `fields` are further elements of it."""
    if body is None:
        elements = "".join(f"<{k}>{v}</{k}>" for k, v in {"Code": code, "Message": message, **fields}.items())
        body = f'<?xml version="1.0" encoding="UTF-8"?>\n<Error>{elements}</Error>'.encode() if code else b""
    return Fault(answer=(number, headers or {}, body))


def reset():
    """The server never sees the request."""
    return Fault(ends_at="request")


def lose_reply():
    """The server acts, and the client never hears of it."""
    return Fault(ends_at="reply")


def cut_off(after_bytes):
    return Fault(ends_at=after_bytes, ending="close")


def stall(after_bytes=None):
    """Silence until the client gives up: at once, or within the reply's body."""
    return Fault(ends_at="request" if after_bytes is None else after_bytes, ending="stall")


def before(callback):
    """Calls `callback(exchange)`, which may wait, and then goes on to the next rule. It may return a fault."""
    return Fault(before=callback)


def without_header(name):
    return Fault(edit=lambda exchange: exchange.headers.pop(name, None))


def ignore_range():
    return without_header("range")


def short_pages(keys):
    """Listings of objects, parts and uploads give at most so many entries a page. Other requests pass."""

    def edit(exchange):
        query = exchange.query
        for mark, limit in (("list-type", "max-keys"), ("uploadId", "max-parts"), ("uploads", "max-uploads")):
            if exchange.method == "GET" and mark in query:
                query[limit] = min(keys, int(query.get(limit, keys)))
                exchange.target = exchange.target.partition("?")[0] + "?" + urlencode(query, quote_via=quote)

    return Fault(edit=edit)


def rewrite(function):
    """`function(headers, body)` returns the reply's new body, and may change its headers."""
    return Fault(rewrite=function)


@dataclasses.dataclass
class Rule:
    fault: Fault
    matches: Callable
    skip: int
    times: int | None
    hits: int = 0

    def takes(self, exchange):
        if self.hits == self.times or not self.matches(exchange):
            return False
        if self.skip:
            self.skip -= 1
            return False
        self.hits += 1
        return True


class OpenUploads:
    """At AWS, a key that is deleted or written spoils the multipart uploads that are open for it.

    Completing one with If-None-Match then gets a 409, or a 412 if an object is there. Without that condition it may
    succeed with no effect, and here it always does.
    """

    def __init__(self):
        self.lock, self.paths, self.spoiled = threading.Lock(), {}, {}

    def spoil(self, path, how):
        with self.lock:
            self.spoiled |= {upload: how for upload, own in self.paths.items() if own == path}

    def note(self, exchange, body):
        query = exchange.query
        if exchange.status >= 300 or exchange.method not in ("PUT", "POST", "DELETE") or b"<Error" in body:
            return
        if "uploads" in query:
            with self.lock:
                self.paths[re.search(rb"<UploadId>(.*)</UploadId>", body)[1].decode()] = exchange.path
        elif not query or exchange.method == "POST":
            with self.lock:
                self.paths.pop(query.get("uploadId"), None)
            self.spoil(exchange.path, exchange.method)

    def answer(self, exchange):
        how = self.spoiled.get(exchange.query.get("uploadId")) if exchange.method == "POST" else None
        if how and "if-none-match" not in exchange.headers:
            return status(200, body=b"<CompleteMultipartUploadResult></CompleteMultipartUploadResult>")
        return status(409, "ConditionalRequestConflict") if how == "DELETE" else None


class Wire:
    """One connection."""

    def __init__(self, connection):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self.pending, self.pipe = connection, b"", ()

    def close(self):
        self.socket.close()
        for end in self.pipe:
            os.close(end)
        self.pipe = ()

    def receive(self):
        if not (data := self.socket.recv(1 << 16)):
            raise ConnectionError
        return data

    def until(self, mark):
        while mark not in self.pending:
            self.pending += self.receive()
        text, _, self.pending = self.pending.partition(mark)
        return text

    def read_head(self):
        first, *lines = self.until(b"\r\n\r\n").decode("latin-1").split("\r\n")
        return first, {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}

    def send_head(self, first, headers, body=b""):
        lines = [first, *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        self.socket.sendall("\r\n".join(lines).encode("latin-1") + body)

    def read(self, size):
        data = bytearray(self.pending)
        while len(data) < size:
            data += self.receive()
        self.pending = bytes(data[size:])
        return bytes(data[:size])

    def read_body(self, headers):
        if headers.pop("transfer-encoding", "") != "chunked":
            return self.read(int(headers.get("content-length", 0)))
        chunks = []
        while size := int(self.until(b"\r\n").partition(b";")[0], 16):
            chunks.append(self.read(size + 2)[:-2])
        while self.until(b"\r\n"):
            pass
        headers["content-length"] = sum(map(len, chunks))
        return b"".join(chunks)

    def pass_on(self, size, to):
        """Yields the size of each stretch as it goes. They pass through a pipe, so that Python never copies them."""
        start, self.pending = self.pending[:size], self.pending[size:]
        yield len(start)
        to.socket.sendall(start)
        size -= len(start)
        if size and not self.pipe:
            self.pipe = os.pipe()
            with contextlib.suppress(PermissionError):
                fcntl.fcntl(self.pipe[1], fcntl.F_SETPIPE_SZ, BUFFER_BYTES)
        while size:
            if not (held := os.splice(self.socket.fileno(), self.pipe[1], min(size, BUFFER_BYTES))):
                raise ConnectionError
            size -= held
            yield held
            while held:
                held -= os.splice(self.pipe[0], to.socket.fileno(), held)

    def end(self, how):
        if how == "reset":
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        while how == "stall":
            self.receive()
        raise ConnectionError


class Proxy:
    """`delay` is in seconds, for each request. `sign(exchange)` signs a request anew, if a rule has edited it."""

    def __init__(self, upstream, delay=0.0, address="127.0.0.1", sign=None):
        self.upstream, self.delay, self.sign = urlsplit(upstream), delay, sign
        self.lock, self.rules, self.clients = threading.Lock(), [], set()
        self.in_flight, self.uploads = 0, OpenUploads()
        self.clear()
        self.listener = socket.create_server((address, 0), backlog=512)
        self.endpoint = f"http://{address}:{self.listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for connection in [self.listener, *self.clients]:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def rule(self, fault, method=None, target="", where=None, skip=0, times=1):
        """`target` is searched for in the path and query as sent. `times=None` is for ever. The rule counts `hits`."""

        def matches(exchange):
            named = method in (None, exchange.method) and re.search(target, exchange.target)
            return named and (where is None or where(exchange))

        self.rules.append(Rule(fault, matches, skip, times))
        return self.rules[-1]

    def clear(self):
        """Forgets the rules and the counts."""
        self.rules, self.log, self.connections, self.most_in_flight = [], [], 0, 0

    @property
    def bytes_up(self):
        return sum(exchange.bytes_up for exchange in self.log)

    @property
    def bytes_down(self):
        return sum(exchange.bytes_down for exchange in self.log)

    def counts(self):
        names = ("connections", "most_in_flight", "bytes_up", "bytes_down")
        return {"requests": len(self.log), **{name: getattr(self, name) for name in names}}

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                connection = self.listener.accept()[0]
                self.connections += 1
                self.clients.add(connection)
                threading.Thread(target=self._serve, args=(Wire(connection),), daemon=True).start()

    def _serve(self, client):
        with contextlib.closing(client), contextlib.suppress(OSError):
            server = Wire(socket.create_connection((self.upstream.hostname, self.upstream.port)))
            with contextlib.closing(server):
                while True:
                    self._take_request(client, server)
        self.clients.discard(client.socket)

    def _take_request(self, client, server):
        first, headers = client.read_head()
        exchange = Exchange(*first.split(" ")[:2], headers)
        if exchange.target == "/.counts":
            self._answer(client, exchange, 200, {}, json.dumps(self.counts()).encode())
            return
        with self.lock:
            self.log.append(exchange)
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            if self.delay:
                time.sleep(self.delay)
            self._relay(client, server, exchange, self._fault_for(exchange))
        finally:
            with self.lock:
                self.in_flight -= 1

    def _fault_for(self, exchange):
        """Applies the rules that call back or edit, up to the first that does more."""
        for rule in list(self.rules):
            with self.lock:
                if not rule.takes(exchange):
                    continue
            fault = rule.fault
            if fault.before and not isinstance(fault := fault.before(exchange), Fault):
                continue
            if not fault.edit:
                exchange.faulted = True
                return fault
            signed = self._signed_parts(exchange)
            fault.edit(exchange)
            if signed != self._signed_parts(exchange):
                self.sign(exchange)
        return Fault()

    @staticmethod
    def _signed_parts(exchange):
        names = re.search(r"SignedHeaders=([^,]*)", exchange.headers.get("authorization", ""))
        return names and [exchange.target, *map(exchange.headers.get, names[1].split(";"))]

    @staticmethod
    def _answer(client, exchange, number, headers, body):
        exchange.status, headers = number, {"content-length": len(body), **headers}
        client.send_head(f"HTTP/1.1 {number} Proxied", headers, b"" if exchange.method == "HEAD" else body)

    def _abort_upload(self, server, completion):
        headers = {"host": completion.headers["host"], "x-amz-content-sha256": hashlib.sha256().hexdigest()}
        self.sign(Exchange("DELETE", completion.target, headers))
        server.send_head(f"DELETE {completion.target} HTTP/1.1", headers)
        server.read_body(server.read_head()[1])

    def _relay(self, client, server, exchange, fault):
        if fault.ends_at == "request":
            client.end(fault.ending)
        if exchange.headers.get("expect", "").lower() == "100-continue":
            client.send_head("HTTP/1.1 100 Continue", {})
        if not fault.answer and (spoiled := self.uploads.answer(exchange)):
            fault = dataclasses.replace(fault, answer=spoiled.answer)
            if spoiled.answer[0] == 200:
                self._abort_upload(server, exchange)
        if fault.answer:
            exchange.bytes_up = len(client.read_body(exchange.headers))
            if fault.ends_at is not None:
                client.end(fault.ending)
            self._answer(client, exchange, *fault.answer)
            return

        if "transfer-encoding" in exchange.headers:
            client.pending = client.read_body(exchange.headers) + client.pending
        server.send_head(f"{exchange.method} {exchange.target} HTTP/1.1", exchange.headers)
        for size in client.pass_on(int(exchange.headers.get("content-length", 0)), server):
            exchange.bytes_up += size
        while exchange.status < 200:
            first, headers = server.read_head()
            exchange.status = int(first.split(" ")[1])
        has_body = exchange.method != "HEAD" and exchange.status not in (204, 304)
        if self.sign:
            reply = b""
            if has_body and exchange.method == "POST":
                server.pending = reply = server.read_body(headers)
            self.uploads.note(exchange, reply)
        if fault.ends_at == "reply":
            client.end(fault.ending)

        if has_body and (fault.rewrite or "transfer-encoding" in headers):
            body = server.read_body(headers)
            server.pending = fault.rewrite(headers, body) if fault.rewrite else body
            headers["content-length"] = len(server.pending)
        size = int(headers.get("content-length", 0)) if has_body else 0
        client.send_head(first, headers)
        # A fault that cuts the body always keeps back its last byte.
        for passed in server.pass_on(size if fault.ends_at is None else max(0, min(size - 1, fault.ends_at)), client):
            exchange.bytes_down += passed
        if fault.ends_at is not None:
            client.end(fault.ending)
        if headers.get("connection") == "close":
            client.end("close")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("upstream")
    parser.add_argument("--delay", type=float, default=0.0)
    parser.add_argument("--address", default="127.0.0.1")
    with Proxy(**vars(parser.parse_args())) as proxy:
        print(proxy.endpoint, flush=True)
        threading.Event().wait()
