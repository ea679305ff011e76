"""The HTTP layer under every distant storage, through hf://: retries, ranges, redirects, certificates and secrets."""

import signal
import socket
import subprocess
import threading
from pathlib import Path

import pytest
from hub_server import MODEL, Reply, cut_off, header, is_read_as, make_certificate, reset, serving, stall, status
from support import BUILD, SHARDWRIGHT, llama, refused, sw

MERGE = ("merge", MODEL, "-o", "merged")
PASSING = {"408": status(408), "429": status(429), "500": status(500), "503": status(503), "reset": reset}


def reaches_the_end(request):
    """Such a request is for tensors, and comes after those for the header."""
    return request.headers.get("range", "").endswith(f"-{Path('model/model.safetensors').stat().st_size - 1}")


def test_every_kind_of_request_outlasts_every_passing_fault(hub):
    for kind in ("info", "tree", "resolve", "small", "cdn"):
        for number, fault in enumerate([*PASSING.values(), cut_off]):
            hub.rule(fault, kind, skip=number, times=1)
    assert is_read_as(MODEL, env={"SHARDWRIGHT_HTTP_TIMEOUT": "1"})


@pytest.mark.parametrize("fault", [cut_off, stall])
def test_a_reply_goes_on_from_where_it_stopped(hub, slow, fault):
    hub.rule(fault, "cdn", where=reaches_the_end, times=2)
    assert is_read_as(MODEL, env={"SHARDWRIGHT_HTTP_TIMEOUT": "0.5"})
    assert sum(map(reaches_the_end, hub.requests("cdn"))) == 3
    assert hub.sent("cdn") == Path("model/model.safetensors").stat().st_size


@pytest.mark.parametrize("kind", ["info", "small", "cdn"])
def test_attempts_are_bounded_and_no_file_passes_for_absent(hub, slow, kind):
    hub.rule(status(503, body=b"come back later"), kind)
    refused(*MERGE, env={"SHARDWRIGHT_HTTP_ATTEMPTS": "3"}, says=["503: come back later", "after 3 attempts"])
    assert len(hub.requests(kind)) == 3
    assert not Path("merged").exists()


def test_few_time_outs_are_sat_through(hub, slow):
    hub.rule(stall, "info")
    refused(*MERGE, env={"SHARDWRIGHT_HTTP_TIMEOUT": "0.2"}, says=["timed out", "gave up"])
    assert len(hub.log) == 4


def test_once_one_request_has_given_up_the_others_stop(hub, slow):
    llama(hidden=256, width=4096)
    hub.add("org/name", "model")

    hub.rule(stall, "cdn", skip=2)
    hub.rule(status(500), "cdn", where=reaches_the_end)
    env = {"SHARDWRIGHT_HTTP_ATTEMPTS": "1", "SHARDWRIGHT_HTTP_TIMEOUT": "1000"}
    refused(*MERGE, "--threads", 2, env=env, says=["500"])


@pytest.mark.parametrize("asked", [{"Retry-After": 1}, {"RateLimit": '"api";r=0;t=1'}])
def test_a_pause_that_is_asked_for_is_kept(hub, slow, asked):
    hub.rule(status(429, asked), "info", times=1)
    sw("inspect", MODEL)
    first, second = hub.requests("info")
    assert second.time - first.time >= 1


@pytest.mark.parametrize("after", [86400, "Fri, 01 Jan 2100 00:00:00 GMT"])
def test_a_pause_that_is_too_long_is_an_error(hub, slow, after):
    hub.rule(status(429, {"Retry-After": after}))
    refused("inspect", MODEL, says=["too many requests", "asks for a pause"])
    assert len(hub.log) == 1


def test_a_server_that_is_not_there(hub):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        env = {"HF_ENDPOINT": f"http://someone:sesame@{address}"}
        message = refused(
            "inspect", MODEL, env=env, says=[f"cannot reach http://{address}", "3 attempts", "HF_ENDPOINT"]
        )
    assert "sesame" not in message and "someone" not in message


@pytest.mark.parametrize(
    ("fault", "where"), [(stall, None), (stall, reaches_the_end), (status(429, {"Retry-After": 900}), reaches_the_end)]
)
def test_ctrl_c_stops_a_wait(hub, slow, monkeypatch, fault, where):
    monkeypatch.setenv("SHARDWRIGHT_HTTP_TIMEOUT", "1000")
    waits = threading.Event()
    hub.rule(fault, "cdn", where=where)
    hub.rule(lambda *_: waits.set(), "cdn", where=where)
    job = subprocess.Popen([SHARDWRIGHT, *MERGE], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    try:
        assert waits.wait(60)
        job.send_signal(signal.SIGINT)
        assert job.wait(60) == -signal.SIGINT
    finally:
        job.kill()
    assert not Path("merged").exists()


def whole_file(_request, reply):
    return Reply(200, {"ETag": reply.headers["ETag"]}, Path("model/model.safetensors").read_bytes())


def too_long(_request, reply):
    reply.body += b"more"


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        (whole_file, "ignores the Range header"),
        (header("ETag", '"other"'), "changed while it was being read"),
        (header("Content-Range", "bytes 0-9/10"), "changed while it was being read"),
        (header("Content-Range", "bytes 0-9/*"), "Content-Range"),
        (header("Content-Encoding", "gzip"), "encoding gzip"),
        (too_long, "more bytes than were asked for"),
        (status(416), "changed while it was being read"),
    ],
)
def test_other_bytes_than_those_asked_for_are_refused(hub, fault, says):
    hub.rule(fault, "cdn", where=reaches_the_end)
    refused(*MERGE, says=["hf://org/name/model.safetensors", says])
    assert not Path("merged").exists()


def test_a_whole_small_file_may_come_as_a_200(hub, slow):
    hub.rule(lambda _, reply: Reply(200, body=reply.body), "small")
    assert is_read_as(MODEL)


def test_a_redirect_takes_no_token_elsewhere(hub):
    with serving() as other:
        other.add("org/name", "model")
        hub.rule(lambda request, _: Reply(307, {"Location": other.origin + request.target}))
        assert is_read_as(MODEL, env={"HF_TOKEN": hub.token})
        assert other.requests("cdn") and all("authorization" not in request.headers for request in other.log)


@pytest.mark.parametrize("kind", ["info", "resolve", "cdn"])
def test_redirects_that_lead_nowhere(hub, slow, kind):
    hub.rule(lambda request, _: Reply(302, {"Location": request.target}), kind)
    refused(*MERGE, says=["do not end"])
    hub.rule(status(302, {"Location": Path("model/config.json").resolve().as_uri()}), kind)
    refused(*MERGE, says=["not http or https"])


@pytest.mark.parametrize("code", [418, 503])
def test_an_error_holds_no_secret_and_only_a_little_text(hub, code):
    def echo(request, _reply):
        signature = request.target.partition("Signature=")[2]
        return Reply(code, body=f"\x1b[2J{hub.token}\n{request.target} {signature} ".encode() + b"\xff no" * 90_000)

    hub.rule(echo, "cdn")
    message = refused(
        *MERGE, env={"HF_TOKEN": hub.token, "SHARDWRIGHT_HTTP_ATTEMPTS": "1"}, says=[str(code), "/blobs/"]
    )
    assert not any(secret in message for secret in [hub.token, *hub.signatures, "\x1b", "\ufffd"])
    assert len(message) < 700


def test_certificates_are_checked(hub, slow):
    certificate = make_certificate(".")
    with serving(certificate=certificate) as secure:
        secure.add("org/name", "model")
        env = secure.environment | dict.fromkeys(["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"], "")
        refused(*MERGE, env=env, says=["certificate", "SSL_CERT_FILE"])
        assert not secure.log
        for variable in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
            assert is_read_as(MODEL, env=env | {variable: str(certificate[0])})
        for kind in ("resolve", "info"):
            secure.rule(lambda request, _: Reply(302, {"Location": hub.origin + request.target}), kind)
            refused("inspect", MODEL, env=env | {"SSL_CERT_FILE": str(certificate[0])}, says=["not encrypted"])
        assert not hub.log


def test_a_certificate_for_another_host_is_refused(slow):
    certificate = make_certificate(".", "127.0.0.2")
    with serving(certificate=certificate) as secure:
        refused(*MERGE, env=secure.environment | {"SSL_CERT_FILE": str(certificate[0])}, says=["cannot be trusted"])


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY"])
def test_a_proxy_is_used(hub, slow, variable):
    with serving() as proxy:
        env = {"http_proxy": "", "no_proxy": "", "NO_PROXY": "", variable: proxy.origin}
        refused("inspect", MODEL, env=env, says=["not found"])
        assert [request.target for request in proxy.log] == [f"{hub.origin}/api/models/org/name"] and not hub.log
        sw("inspect", MODEL, env=env | {"no_proxy": "127.0.0.1"})


@pytest.mark.parametrize("variable", ["SHARDWRIGHT_HTTP_ATTEMPTS", "SHARDWRIGHT_HTTP_TIMEOUT", "HF_ENDPOINT"])
def test_a_setting_that_means_nothing(hub, slow, variable):
    refused("inspect", MODEL, env={variable: "0"}, says=[f"cannot use {variable}"])


def test_which_hosts_are_never_contacted():
    """The program only judges its arguments, and opens no socket."""
    forbidden = ["169.254.169.254", "169.254.0.1", "::ffff:169.254.170.2", "[::ffff:a9fe:a9fe]", "64:ff9b::a9fe:a9fe"]
    forbidden += ["fe80::1%eth0", "febf::1", "[fd00:ec2::254]", "100.100.100.200", "metadata.google.internal."]
    allowed = ["127.0.0.1", "::1", "10.0.0.1", "169.253.255.255", "169.255.0.0", "fec0::1", "fd00::1", "huggingface.co"]
    judged = subprocess.check_output([BUILD / "tests/forbidden_hosts", *forbidden, *allowed], text=True)
    assert judged.split() == forbidden
