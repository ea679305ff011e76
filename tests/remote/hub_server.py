"""A stand-in for the Hugging Face Hub on loopback, which serves local folders.

    with serving() as hub:
        sw("plan", hub.add("org/name", "model"), env=hub.environment)

As on the real one, weights lie on a second server, behind signed addresses that reject a token.
"""

import contextlib
import hashlib
import json
import re
import secrets
import ssl
import subprocess
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

from support import all_raw, sw

MODEL = "hf://org/name"
LARGE = (".safetensors", ".bin", ".pt", ".pth", ".distcp")
API = re.compile(r"/api/(models|datasets)/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(?:/(.+))?)?")
FILE = re.compile(r"(/api/resolve-cache)?(?:/(models|datasets))?/([^/]+/[^/]+)(?(1)|/resolve)/([^/]+)/(.+)")


class File:
    def __init__(self, name, data):
        self.data, self.is_large = data, name.endswith(LARGE)
        self.oid = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        self.etag = hashlib.sha256(data).hexdigest() if self.is_large else self.oid


@dataclass
class Repository:
    commits: dict = field(default_factory=dict)
    refs: dict = field(default_factory=dict)
    private: bool = False
    gated: bool = False


@dataclass
class Reply:
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    # After this much of the body the connection closes, or with `stalls` goes silent. With -1, before the headers.
    stop_at: int | None = None
    stalls: bool = False


@dataclass
class Request:
    """`kind` is info, tree, resolve, small (a small file's bytes) or cdn (a large one's)."""

    kind: str
    method: str
    target: str
    headers: dict
    port: int
    time: float
    sent: int = 0


def refusal(status, code, message):
    headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
    return Reply(status, headers, json.dumps({"error": message}).encode())


def as_json(value, headers=None):
    return Reply(200, {"Content-Type": "application/json"} | (headers or {}), json.dumps(value).encode())


def ranged(request, data, etag):
    headers = {"ETag": f'"{etag}"', "Accept-Ranges": "bytes"}
    asked = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))
    if not asked:
        return Reply(200, headers, data)
    first, last = int(asked[1]), min(int(asked[2] or len(data)), len(data) - 1)
    if first > last:
        return Reply(416, headers)
    return Reply(206, headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1])


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def do_GET(self):
        hub = self.server.hub
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request("", self.command, self.path, headers, self.client_address[1], time.monotonic())
        reply = hub.answer(request, self.server is hub.servers[1])
        body = reply.body[: max(reply.stop_at, 0)] if reply.stop_at is not None else reply.body
        body = b"" if self.command == "HEAD" else body
        request.sent = len(body)
        if reply.stop_at != -1:
            self.send_response(reply.status)
            for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)
        if reply.stalls:
            hub.closed.wait()
        self.close_connection |= reply.stop_at is not None

    do_HEAD = do_GET


class Server(ThreadingHTTPServer):
    request_queue_size = 128


class Hub:
    def __init__(self, prefix="", certificate=None):
        self.prefix, self.repositories, self.renamed = prefix, {}, {}
        self.token = "hf_" + secrets.token_hex(16)
        # A valid token that may read nothing private or gated.
        self.other_token = "hf_" + secrets.token_hex(16)
        self.page_size, self.delay, self.is_recursive = 1000, 0, True
        self.signatures, self.rules, self.log = {}, [], []
        self.in_flight = self.most_in_flight = 0
        self.lock, self.closed = threading.RLock(), threading.Event()
        self.servers = [Server(("127.0.0.1", 0), Handler) for _ in range(2)]
        for server in self.servers:
            server.hub = self
            if certificate:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(*certificate)
                server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
            threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        self.origin, self.cdn = (f"http{'s' * bool(certificate)}://127.0.0.1:{s.server_port}" for s in self.servers)
        self.endpoint = self.origin + prefix

    def close(self):
        self.closed.set()
        for server in self.servers:
            server.shutdown()
            server.server_close()

    @property
    def environment(self):
        """Keeps out the machine's own token and proxies, too."""
        unset = "HF_TOKEN HUGGING_FACE_HUB_TOKEN HF_HUB_OFFLINE TRANSFORMERS_OFFLINE HF_HUB_DISABLE_IMPLICIT_TOKEN"
        own = {"HF_ENDPOINT": self.endpoint, "HF_TOKEN_PATH": "no-token", "no_proxy": "127.0.0.1"}
        return dict.fromkeys(unset.split(), "") | own

    def add(self, name, folder, revision="main", **access):
        """Commits what the folder holds now, and returns the repository's address. `name` may start with datasets/."""
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): File(path.name, path.read_bytes()) for path in paths}
        commit = hashlib.sha1(repr([(path, file.oid) for path, file in files.items()]).encode()).hexdigest()
        repository = self.repositories.setdefault(name, Repository(**access))
        repository.commits[commit], repository.refs[revision] = files, commit
        return f"hf://{name}"

    def rule(self, fault, kind=None, target="", skip=0, times=None, where=None):
        """`fault(request, reply)` changes the replies to such requests, or returns others."""
        self.rules.append(
            {"fault": fault, "kind": kind, "target": target, "skip": skip, "times": times, "where": where}
        )

    def expire(self):
        self.signatures.clear()

    def requests(self, kind=None, target=""):
        return [one for one in self.log if kind in (None, one.kind) and re.search(target, one.target)]

    def sent(self, kind=None, target=""):
        return sum(request.sent for request in self.requests(kind, target))

    def answer(self, request, is_cdn):
        with self.lock:
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
        time.sleep(self.delay)
        with self.lock:
            self.in_flight -= 1
            reply = self.from_cdn(request) if is_cdn else self.from_hub(request)
            self.log.append(request)
            for rule in self.rules:
                if rule["where"] and not rule["where"](request):
                    continue
                if rule["kind"] in (None, request.kind) and re.search(rule["target"], request.target):
                    rule["skip"] -= 1
                    if rule["skip"] < 0 and (rule["times"] is None or -rule["skip"] <= rule["times"]):
                        reply = rule["fault"](request, reply) or reply
            return reply

    def from_cdn(self, request):
        request.kind = "cdn"
        if "authorization" in request.headers:
            return Reply(400, body=b"Only one kind of authorisation is allowed")
        file = self.signatures.get(parse_qs(urlsplit(request.target).query).get("Signature", [""])[0])
        if not file:
            return Reply(403, body=b"Request has expired")
        return ranged(request, file.data, file.etag[::-1])

    def from_hub(self, request):
        url = urlsplit(request.target)
        path = url.path.removeprefix(self.prefix) if url.path.startswith(self.prefix) else ""
        if found := API.fullmatch(path):
            kind, name, what, revision, below = found.groups()
            request.kind = "tree" if what == "tree" else "info"
        elif found := FILE.fullmatch(path):
            is_cached, kind, name, revision, below = found.groups()
            request.kind = "small" if is_cached else "resolve"
        else:
            return refusal(404, "", "Sorry, there is no such page")
        if name in self.renamed:
            return Reply(307, {"Location": request.target.replace(name, self.renamed[name], 1)})
        repository = self.repositories.get(f"datasets/{name}" if kind == "datasets" else name)
        if denial := self.denial(request, repository):
            return denial
        revision, below = unquote(revision or "main"), unquote(below or "")
        commit = repository.refs.get(revision, revision)
        files = repository.commits.get(commit)
        if files is None:
            return refusal(404, "RevisionNotFound", f"Invalid rev id: {revision}")
        if request.kind == "info":
            return as_json({"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in files]})
        if request.kind == "tree":
            return self.tree(url, files, below)
        if below not in files:
            return refusal(404, "EntryNotFound", "Entry not found")
        if request.kind == "small":
            reply = ranged(request, files[below].data, files[below].etag)
            reply.headers["X-Repo-Commit"] = commit
            return reply
        return self.resolve(f"{kind or 'models'}/{name}", commit, below, files[below])

    def denial(self, request, repository):
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if token not in ("", self.token, self.other_token):
            return refusal(401, "", "Invalid credentials in Authorization header")
        if not repository or (repository.private and token != self.token):
            if token:
                return refusal(404, "RepoNotFound", "Repository not found")
            return refusal(401, "", "Invalid username or password.")
        if repository.gated and token != self.token and request.kind in ("resolve", "small"):
            return refusal(403 if token else 401, "GatedRepo", "Access to this model is restricted.")
        return None

    def tree(self, url, files, folder):
        query = {name: values[0].lower() for name, values in parse_qs(url.query).items()}
        entries = {}
        for path, file in files.items():
            for above in list(Path(path).parents)[:-1]:
                entries[str(above)] = {"type": "directory", "oid": "0" * 40, "size": 0, "path": str(above)}
            entries[path] = {"type": "file", "oid": file.oid, "size": len(file.data), "path": path}
            if file.is_large:
                entries[path]["lfs"] = {"oid": file.etag, "size": len(file.data), "pointerSize": 134}
        recursive = query.get("recursive", "false")
        below = re.escape(folder and folder + "/") + (".+" if recursive == "true" and self.is_recursive else "[^/]+")
        listed = [entries[path] for path in sorted(entries) if re.fullmatch(below, path)]
        start = int(query.get("cursor", 0))
        end = start + self.page_size
        link = f'<{self.origin}{url.path}?recursive={recursive}&cursor={end}>; rel="next"'
        return as_json(listed[start:end], {"Link": link} if end < len(listed) else {})

    def resolve(self, repository, commit, path, file):
        headers = {"X-Repo-Commit": commit, "X-Linked-Etag": f'"{file.etag}"'}
        if not file.is_large:
            location = f"{self.prefix}/api/resolve-cache/{repository}/{commit}/{quote(path)}"
            return Reply(307, headers | {"Location": location})
        signature = secrets.token_hex(20)
        self.signatures[signature] = file
        location = f"{self.cdn}/blobs/{quote(path)}?Expires=1&Signature={signature}"
        return Reply(302, headers | {"X-Linked-Size": len(file.data), "Location": location})


def serving(prefix="", certificate=None):
    return contextlib.closing(Hub(prefix, certificate))


def make_certificate(folder, address="127.0.0.1"):
    """A certificate that is its own authority, and its key."""
    files = Path(folder).resolve() / "certificate.pem", Path(folder).resolve() / "key.pem"
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", files[1]]
    names = ["-subj", "/CN=stand-in", "-addext", f"subjectAltName=IP:{address}"]
    subprocess.run(["openssl", "req", "-x509", *key, *names, "-out", files[0]], check=True, capture_output=True)
    return files


def is_read_as(address, folder="model", **options):
    sw("merge", address, "-o", "merged", "--force", "--no-sync", **options)
    return all_raw("merged") == all_raw(folder)


# Faults, for Hub.rule().


def status(code, headers=None, body=b""):
    return lambda _request, _reply: Reply(code, headers or {}, body)


def header(name, value):
    return lambda _request, reply: reply.headers.update({name: value})


def reset(_request, reply):
    reply.stop_at = -1


def cut_off(_request, reply):
    reply.stop_at = len(reply.body) // 2


def stall(_request, reply):
    reply.stop_at, reply.stalls = len(reply.body) // 2, True
