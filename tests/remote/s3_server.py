"""A real S3 server that checks signatures: SeaweedFS on this machine, with boto3 to fill it and to judge it.

Tests ask for the fixture `s3`, a Bucket. Run as a program, this keeps a server for SHARDWRIGHT_TEST_S3 to name.
"""

import contextlib
import ctypes
import functools
import http.client
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from proxy import Proxy

KEY_ID, SECRET, REGION = "AKIDSHARDWRIGHTTESTS", "tests/Secret+0123456789abcdefghijklmnopq", "us-east-1"
# May read and list, and not write.
READER_KEY_ID, READER_SECRET = "AKIDSHARDWRIGHTREADS", "reads/Secret+0123456789abcdefghijklmnopq"
PARTS = ("master", "volume", "filer", "s3")
PR_SET_PDEATHSIG = 1


def program(name):
    """`weed` or `rclone`, as ./dev installs them, or None."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return shutil.which(name, path=cache / "shardwright/s3/bin") or shutil.which(name)


def environment(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": REGION,
    }


def sign(exchange):
    """Gives a request in the proxy a new signature, by botocore."""
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    headers = {name: value for name, value in exchange.headers.items() if name.startswith("x-amz-")}
    request = AWSRequest(exchange.method, f"http://{exchange.headers['host']}{exchange.target}", headers)
    signer = SigV4Auth(Credentials(KEY_ID, SECRET), "s3", REGION)
    signer._normalize_url_path = lambda path: path
    signer.add_auth(request)
    exchange.headers |= {name.lower(): value for name, value in request.headers.items()}


def _free_ports(address, count):
    """They lie below the ports that the system hands out, so no client takes one before the server does."""
    ports = []
    for port in random.SystemRandom().sample(range(20000, 32000), 1000):
        with contextlib.suppress(OSError), socket.create_server((address, port)):
            ports.append(port)
        if len(ports) == count:
            break
    return ports


def _command(folder, address, ports):
    users = {"tests": (KEY_ID, SECRET, ["Admin", "Read", "List", "Write"])}
    users["reader"] = (READER_KEY_ID, READER_SECRET, ["Read", "List"])
    identities = [
        {"name": name, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions}
        for name, (key, secret, actions) in users.items()
    ]
    (folder / "users.json").write_text(json.dumps({"identities": identities}))
    options = ports | {
        "dir": folder,
        "ip": address,
        "ip.bind": address,
        "master.peers": "none",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 4096,
        "volume.max": 1000,
        "volume.minFreeSpace": "100MiB",
        "filer.localSocket": folder / "filer.sock",
        "s3": "true",
        "s3.config": folder / "users.json",
        "s3.localSocket": folder / "s3.sock",
        "s3.port.iceberg": 0,
    }
    flags = [f"-{name}={value}" for name, value in options.items()]
    return [program("weed"), "-logtostderr", "server", *flags]


def _is_ready(endpoint):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(endpoint).netloc, timeout=5)) as connection:
        try:
            connection.request("GET", "/status")
            return connection.getresponse().status == 200
        except OSError:
            return False


class Server:
    def __init__(self, endpoint):
        self.endpoint = endpoint

    @functools.cached_property
    def client(self):
        """Of boto3. It goes past any proxy."""
        import boto3
        from botocore.config import Config
        from botocore.handlers import add_expect_header

        config = Config(s3={"addressing_style": "path"}, max_pool_connections=16, proxies={})
        session = boto3.Session(KEY_ID, SECRET, region_name=REGION)
        client = session.client("s3", endpoint_url=self.endpoint, config=config)
        # With `Expect`, the request after an empty object's waits for a minute.
        client.meta.events.unregister("before-call.s3", add_expect_header)
        return client

    @contextlib.contextmanager
    def bucket(self, delay=0.0):
        """A new bucket behind a new proxy."""
        name = f"test-{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name)
        try:
            with Proxy(self.endpoint, delay, urlsplit(self.endpoint).hostname, sign) as proxy:
                yield Bucket(self.client, name, proxy)
        finally:
            # SeaweedFS deletes the objects with it.
            self.client.delete_bucket(Bucket=name)


@contextlib.contextmanager
def serving(address="127.0.0.1", within=None):
    """A Server with its data in a temporary folder. It ends with this thread, even if that is killed.

    SeaweedFS 4.18 holds back all writes but the first until it is 15 seconds old.
    """
    with tempfile.TemporaryDirectory(prefix="weed-", dir=within) as name, open(f"{name}/log", "w") as log:
        names = [f"{part}.port{kind}" for part in PARTS for kind in ("", ".grpc")]
        ports = dict(zip(names, _free_ports(address, len(names)), strict=True))
        command, endpoint = _command(Path(name), address, ports), f"http://{address}:{ports['s3.port']}"
        # Each bucket would otherwise start with seven volume files.
        variables = {"HOME": name, "TMPDIR": name, "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        end_with_parent = functools.partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, int(signal.SIGKILL))
        process = subprocess.Popen(command, cwd=name, env=variables, stdout=log, stderr=log, preexec_fn=end_with_parent)
        try:
            deadline = time.monotonic() + 120
            while not _is_ready(endpoint):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("SeaweedFS did not start:\n" + Path(log.name).read_text()[-4000:])
                time.sleep(0.05)
            yield Server(endpoint)
        finally:
            process.kill()
            process.wait()
            # No flag moves these.
            for part in PARTS:
                Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock").unlink(missing_ok=True)


class Bucket:
    """Its methods go straight to the server. The product goes through `proxy`, given `environment`."""

    def __init__(self, client, name, proxy):
        self.client, self.name, self.proxy = client, name, proxy
        self.environment = environment(proxy.endpoint)

    def url(self, key=""):
        return f"s3://{self.name}/{key}"

    def put(self, key, body=b""):
        self.client.put_object(Bucket=self.name, Key=key, Body=body)
        self.proxy.uploads.spoil(f"/{self.name}/{key}", "PUT")

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)
        self.proxy.uploads.spoil(f"/{self.name}/{key}", "DELETE")

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [entry["Key"] for page in pages for entry in page.get("Contents", [])]

    def uploads(self):
        """The keys of the multipart uploads that are neither completed nor aborted."""
        pages = self.client.get_paginator("list_multipart_uploads").paginate(Bucket=self.name)
        return [upload["Key"] for page in pages for upload in page.get("Uploads", [])]

    def upload(self, folder, prefix):
        """Copies a folder's files to below `prefix`, and returns that place's address."""

        def send(file):
            with open(file, "rb") as body:
                self.put(f"{prefix}/{file.relative_to(folder)}" if prefix else str(file.relative_to(folder)), body)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(send, [file for file in Path(folder).rglob("*") if file.is_file()]))
        return self.url(prefix)

    def contents(self, prefix):
        """As support.contents() gives a folder's."""
        start = f"{prefix}/" if prefix else ""
        return {key.removeprefix(start): self.get(key) for key in self.keys(start) if not key.endswith("/")}

    def download(self, prefix, folder):
        for name, data in self.contents(prefix).items():
            (Path(folder) / name).parent.mkdir(parents=True, exist_ok=True)
            (Path(folder) / name).write_bytes(data)
        return Path(folder)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), serving() as server:
        print(f"export SHARDWRIGHT_TEST_S3={server.endpoint}", flush=True)
        signal.pause()
