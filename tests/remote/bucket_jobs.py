"""Jobs that write to a bucket, and what they must leave there."""

import json
import os
import shutil
import signal
import subprocess
import time

import proxy
from support import SHARDWRIGHT, contents, llama, sw

MARKER = ".shardwright-unfinished"
SPLIT = ("split", "model", "--tp", 2)
OTHER = ("split", "other", "--tp", 2)
ONE_ATTEMPT = {"SHARDWRIGHT_HTTP_ATTEMPTS": "1"}
SHORT_WAITS = {"SHARDWRIGHT_HTTP_TIMEOUT": "5"}


def two_models():
    llama()
    llama("other", change=lambda tensors: tensors.update({name: -values for name, values in tensors.items()}))


def large_model():
    """55 MB, so each of two ranks has four parts."""
    llama(layers=4, hidden=512, head_dim=128, width=1024, vocab=4096)


def locally(*job):
    shutil.rmtree("local", ignore_errors=True)
    sw(*job, "-o", "local", "--no-sync")
    return contents("local")


def differences(found, expected):
    """Names only, since pytest would take minutes to show the bytes."""
    return sorted(name for name in found.keys() | expected.keys() if found.get(name) != expected.get(name))


def require_only(s3, expected, prefix="out"):
    """The bucket has these files, and nothing else of any kind."""
    assert differences(s3.contents(""), {f"{prefix}/{name}".lstrip("/"): data for name, data in expected.items()}) == []
    assert s3.uploads() == []


def visible(s3):
    return {name: data for name, data in s3.contents("out").items() if ".partial/" not in name}


def empty(s3):
    for key in s3.keys(""):
        s3.delete(key)


def is_part(exchange):
    return exchange.method == "PUT" and "partNumber" in exchange.query


def is_creation(exchange):
    return exchange.method == "POST" and "uploads" in exchange.query


def is_completion(exchange):
    return exchange.method == "POST" and "uploadId" in exchange.query


def start(s3, *job, env=None):
    command = [SHARDWRIGHT, *map(str, job), "-o", s3.url("out")]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, env={**os.environ, **(env or {})})


def settle(s3):
    """Waits until the server has done with what a job had sent."""
    while s3.proxy.in_flight:
        time.sleep(0.001)
    s3.proxy.clear()


def interrupt(s3, *job, how=signal.SIGKILL, arrives=False, env=None, **match):
    """Signals the job as the matching request reaches the proxy, and returns its status and its messages."""
    processes = []

    def send(_):
        processes[0].send_signal(how)
        return proxy.reset() if how == signal.SIGKILL and not arrives else None

    s3.proxy.rule(proxy.before(send), **match)
    processes.append(start(s3, *job, env=env))
    messages = processes[0].communicate(timeout=120)[1]
    settle(s3)
    return processes[0].returncode, messages


def run(s3, *job, **options):
    return json.loads(sw(*job, "-o", s3.url("out"), "--json", **options).stdout)
