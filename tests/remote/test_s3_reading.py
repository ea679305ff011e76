"""Models read from S3: the same bytes as from a folder, whatever the bucket holds and the network does."""

import json
import re
import shutil
import threading
from pathlib import Path

import hub_server
import proxy
import pytest
import s3_server
from support import DATA, contents, llama, refused, save, sw, write

WEIGHTS = r"\.safetensors$"
DENIED = proxy.status(403, "AccessDenied", "Access Denied")


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_HTTP_TIMEOUT", "5")


@pytest.fixture
def model(s3):
    """The address of a copy of the folder `model`."""
    llama()
    write("model/tokenizer_config.json", "{}")
    return s3.upload("model", "runs/run")


def splits_alike(url, local="model", **options):
    near = Path(f"near-{Path(local).name}")
    if not near.exists():
        sw("split", local, "--tp", 2, "-o", near, "--no-sync")
    shutil.rmtree("far", ignore_errors=True)
    done = sw("split", url, "--tp", 2, "-o", "far", "--no-sync", **options)
    assert contents("far") == contents(near)
    return done


def listings(s3):
    return [exchange.query for exchange in s3.proxy.log if exchange.is_listing]


def lists(prefix):
    return lambda exchange: exchange.is_listing and exchange.query["prefix"] == prefix


def test_a_split_has_the_bytes_of_the_local_one(s3):
    splits_alike(s3.upload(DATA / "llama", "runs/run"), DATA / "llama")
    assert all("if-match" in exchange.headers for exchange in s3.proxy.log if "range" in exchange.headers)
    assert all(query["prefix"].startswith("runs/run/") for query in listings(s3)) and len(listings(s3)) <= 3


def test_keys_with_any_characters_are_signed_and_listed(s3):
    llama()
    write("model/notes a+b%20#?=&é.txt", "travels")
    splits_alike(s3.upload("model", "a b+c/%41#?=&;~*'(é 模型)"))


def test_the_buckets_root_and_a_lone_object_are_models(slow, s3):
    llama()
    s3.upload("model", "")
    for url in (s3.url(), s3.url().rstrip("/")):
        splits_alike(url)
    splits_alike(s3.url("model.safetensors"), "model/model.safetensors")
    assert all(exchange.path.split("/")[1] == s3.name for exchange in s3.proxy.log)


def test_neighbours_and_folder_markers_are_no_part_of_a_model(slow, s3, model):
    for key in ("runs/run/", "runs/run/empty/", "runs/run/empty_$folder$", "runs/run-2/extra.json", "runs/run.json"):
        s3.put(key)
    Path("model/empty").mkdir()
    for url in (model, s3.url("runs//other/../run/")):
        splits_alike(url)
    refused("inspect", s3.url("runs/ru"), says=[s3.url("runs/ru"), "the whole name"])


@pytest.mark.parametrize("part", ["", ".", ".."])
def test_keys_that_no_path_can_name_are_refused_unless_empty(slow, s3, model, part):
    """SeaweedFS would tidy such keys, so they are written into its listing."""
    start, end = f"runs/run/{part}/", b"</ListBucketResult>"
    odd = f"<CommonPrefixes><Prefix>{start}</Prefix></CommonPrefixes>".encode()

    def holding(size):
        s3.proxy.clear()
        key = f"<Contents><Key>{start}a.json</Key><Size>{size}</Size><ETag>1</ETag></Contents>"
        s3.proxy.rule(
            proxy.status(200, body=b"<ListBucketResult>" + key.encode() + end), where=lists(start), times=None
        )
        fault = proxy.rewrite(lambda _, body: body.replace(end, odd + end))
        return s3.proxy.rule(fault, where=lists("runs/run/"), times=None)

    rule = holding(0)
    splits_alike(model)
    assert rule.hits
    holding(2)
    refused("merge", model, "-o", "out", says=[f"{start}a.json", "a prefix of its own"])


def test_an_encoding_that_is_none_is_passed_over(slow, s3, model):
    config = Path("model/config.json").read_bytes()
    s3.client.put_object(Bucket=s3.name, Key="runs/run/config.json", Body=config, ContentEncoding="utf-8")
    splits_alike(model)


def test_a_folder_that_lies_one_slash_deeper_is_found(slow, s3, model):
    def listing(entries):
        return proxy.status(200, body=f"<ListBucketResult>{entries}</ListBucketResult>".encode())

    form = "<Contents><Key>{Key}</Key><Size>{Size}</Size><ETag>{ETag}</ETag></Contents>"
    stored = s3.client.list_objects_v2(Bucket=s3.name)["Contents"]
    objects = "".join(form.format(**entry) for entry in stored).replace("run/", "run//")
    deeper = "<CommonPrefixes><Prefix>runs/run//</Prefix></CommonPrefixes>"
    s3.proxy.rule(listing(deeper), where=lists("runs/run/"), times=None)
    s3.proxy.rule(listing(objects), where=lists("runs/run//"), times=None)
    splits_alike(model)


def test_listings_are_paged(slow, s3):
    url = s3.upload(DATA / "llama", "run")
    s3.proxy.rule(proxy.short_pages(2), times=None)
    splits_alike(url, DATA / "llama")
    assert any("continuation-token" in query for query in listings(s3))


@pytest.mark.parametrize(
    ("body", "says"),
    [
        ("<html>Console</html>", "not the XML"),
        ("<ListBucketResult><Contents><Key>runs/run/a", "not the XML"),
        ("<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>", "no new page"),
        ("<ListBucketResult><IsTruncated>true</IsTruncated><NextContinuationToken>a</NextContinuationToken>"
         "</ListBucketResult>", "no new page"),
        ("<ListBucketResult><Contents><Key>runs/run/a</Key><Size>-1</Size></Contents></ListBucketResult>", "no size"),
        ("<ListBucketResult><Contents><Key>a</Key><Size>1</Size></Contents></ListBucketResult>", "not asked for"),
    ],
    ids=range(6),
)  # fmt: skip
def test_a_broken_listing_is_an_error(slow, s3, body, says):
    s3.proxy.rule(proxy.status(200, body=body.encode()), times=None)
    refused("inspect", s3.url("runs/run"), says=[f"cannot list {s3.url('runs/run')}", says])


def test_a_policy_may_allow_only_one_prefix(slow, s3, model):
    def is_outside(exchange):
        key = exchange.query["prefix"] if exchange.is_listing else exchange.path.removeprefix(f"/{s3.name}/")
        return not key.startswith("runs/run/")

    s3.proxy.rule(DENIED, where=is_outside, times=None)
    splits_alike(model)
    splits_alike(model + "/model.safetensors", "model/model.safetensors")
    refused("inspect", s3.url("runs"), says=["cannot list", "AccessDenied", "s3:ListBucket"])


def test_an_object_is_read_without_the_right_to_list(slow, s3, model):
    s3.proxy.rule(DENIED, where=lambda exchange: exchange.is_listing, times=None)
    done = sw("merge", model + "/model.safetensors", "-o", "out")
    assert "may not be listed" in done.stdout + done.stderr
    sw("check", "out/model.safetensors", "--against", "model/model.safetensors")


def test_many_folders_are_listed_side_by_side(slow, s3):
    files = {}
    for number, (name, tensor) in enumerate(llama().items()):
        files[name] = f"part-{number}/weights.safetensors"
        save(f"model/{files[name]}", {name: tensor})
    Path("model/model.safetensors").unlink()
    write("model/model.safetensors.index.json", json.dumps({"weight_map": files}))
    url = s3.upload("model", "run")
    # Two requests must be under way together, both as the job begins and as it ends.
    meetings = [threading.Barrier(2, timeout=4) for _ in range(2)]
    for meeting, matches in zip(meetings, (lambda e: e.is_listing, lambda e: e.method == "HEAD"), strict=True):
        wait = proxy.before(lambda _, meeting=meeting: meeting.wait())
        s3.proxy.rule(wait, target="part-", where=matches, skip=10, times=2)
    splits_alike(url)
    assert not any(meeting.broken for meeting in meetings) and all(rule.hits == 2 for rule in s3.proxy.rules)


def test_an_object_of_several_parts_is_pinned(slow, s3):
    from boto3.s3.transfer import TransferConfig

    llama(vocab=24000)
    s3.put("run/config.json", Path("model/config.json").read_bytes())
    in_parts = TransferConfig(multipart_threshold=1, multipart_chunksize=5 << 20)
    s3.client.upload_file("model/model.safetensors", s3.name, "run/model.safetensors", Config=in_parts)
    splits_alike(s3.url("run"))


@pytest.mark.parametrize("target", ["list-type", WEIGHTS])
def test_passing_faults_are_retried(slow, s3, model, target):
    faults = [proxy.status(503, "SlowDown"), proxy.reset(), proxy.cut_off(5), proxy.status(400, "RequestTimeout")]
    if target != WEIGHTS:
        faults.append(proxy.status(200, "InternalError"))
    rules = [s3.proxy.rule(fault, target=target) for fault in faults]
    splits_alike(model)
    assert all(rule.hits for rule in rules)


def test_aws_max_attempts_bounds_the_retries(slow, s3):
    s3.proxy.rule(proxy.status(503, "SlowDown"), times=None)
    refused("inspect", s3.url("run"), env={"AWS_MAX_ATTEMPTS": "2"}, says=["503", "2 attempts"])
    assert len(s3.proxy.log) == 2


def test_a_server_that_ignores_ranges_is_noticed(slow, s3):
    llama(vocab=24000)
    s3.proxy.rule(proxy.ignore_range(), times=None)
    refused("split", s3.upload("model", "run"), "--tp", 2, "-o", "out", says=["Range"])


@pytest.mark.parametrize("event", ["replaced", "removed", "replaced where If-Match is ignored"])
def test_a_source_that_changes_before_it_is_read_is_an_error(slow, s3, model, event):
    key, other = "runs/run/model.safetensors", Path("model/model.safetensors").read_bytes()[:-1] + b"x"
    s3.proxy.rule(proxy.before(lambda _: s3.delete(key) if event == "removed" else s3.put(key, other)), target=WEIGHTS)
    if "ignored" in event:
        s3.proxy.rule(proxy.without_header("if-match"), times=None)
    refused("split", model, "--tp", 2, "-o", "out", says=[s3.url(key), "changed while"])
    assert not Path("out").exists()


@pytest.mark.parametrize("name", ["config.json", *(f"model-0000{n}-of-00003.safetensors" for n in (1, 3))])
def test_a_source_that_changes_after_it_was_read_is_an_error(slow, s3, name):
    model = s3.upload(DATA / "llama", "runs/run")
    s3.proxy.rule(proxy.before(lambda _: s3.put(f"runs/run/{name}", b"{ }")), method="HEAD")
    refused("split", model, "--tp", 2, "-o", "out", says=[f"{model}/{name}", "changed while"])
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("variables", "says"),
    [
        ({"AWS_ACCESS_KEY_ID": "AKIDOFNOBODY"}, ["InvalidAccessKeyId", "does not know", "AWS_ACCESS_KEY_ID"]),
        ({"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, ["SignatureDoesNotMatch", "AWS_SECRET_ACCESS_KEY"]),
        ({"AWS_ACCESS_KEY_ID": ""}, ["not signed", "AWS_PROFILE"]),
    ],
    ids=["key", "secret", "none"],
)
def test_wrong_keys_are_named_and_not_retried(s3, variables, says):
    message = refused("inspect", s3.url("run"), env=variables, says=says)
    assert not any(key in message for key in ("AKID", "wrong-secret", s3_server.SECRET))
    assert len(s3.proxy.log) <= 4


def test_a_missing_or_misspelt_bucket_is_named(s3):
    refused("inspect", f"s3://{s3.name}-2/run", says=[f"no bucket `{s3.name}-2`"])
    for url in ("s3://", "s3://me:hunter2@bucket/run"):
        assert "hunter2" not in refused("inspect", url, says=["s3://BUCKET/PREFIX"])


IN_IRELAND = {"x-amz-bucket-region": "eu-west-1"}


@pytest.mark.parametrize(
    ("fault", "target", "says"),
    [
        (proxy.status(301, "PermanentRedirect", headers=IN_IRELAND), "", ["AWS_REGION=eu-west-1", "not us-east-1"]),
        (proxy.status(400, "AuthorizationHeaderMalformed", Region="eu-west-1"), "", ["AWS_REGION=eu-west-1"]),
        (proxy.status(403, "RequestTimeTooSkewed", headers={"date": "at noon"}), "", ["clock", "at noon"]),
        (proxy.status(400, "ExpiredToken"), "", ["expired", "AWS_SESSION_TOKEN"]),
        (proxy.status(403, "InvalidObjectState"), WEIGHTS, ["model.safetensors", "archived", "restore-object"]),
        (DENIED, WEIGHTS, ["model.safetensors", "s3:GetObject"]),
    ],
    ids=["moved", "region", "clock", "expired", "archived", "denied"],
)
def test_a_refusal_says_what_to_do(slow, s3, model, fault, target, says):
    s3.proxy.rule(fault, target=target, times=None)
    refused("split", model, "--tp", 2, "-o", "out", says=says)


def test_with_no_region_set_the_buckets_own_is_taken(slow, s3, model):
    moved = proxy.status(301, "PermanentRedirect", headers=IN_IRELAND)
    rule = s3.proxy.rule(moved, where=lambda e: "/eu-west-1/" not in e.headers["authorization"], times=None)
    splits_alike(model, env={"AWS_DEFAULT_REGION": "", "AWS_MAX_ATTEMPTS": "1"})
    assert rule.hits == 1


@pytest.mark.parametrize("target", ["list-type", WEIGHTS])
def test_a_redirect_is_not_followed(slow, s3, model, target):
    with proxy.Proxy(s3.proxy.endpoint) as elsewhere:
        s3.proxy.rule(proxy.status(307, headers={"location": elsewhere.endpoint + "/a"}), target=target, times=None)
        refused("inspect", model, says=["redirects to " + elsewhere.endpoint, "AWS_ENDPOINT_URL"])
        assert elsewhere.connections == 0


def test_a_public_bucket_needs_no_keys(slow, s3, model):
    resources = [f"arn:aws:s3:::{s3.name}", f"arn:aws:s3:::{s3.name}/*"]
    allow = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": resources}
    s3.client.put_bucket_policy(Bucket=s3.name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [allow]}))
    splits_alike(model, env={"AWS_ACCESS_KEY_ID": ""})
    assert not any("authorization" in exchange.headers for exchange in s3.proxy.log)


def test_renewed_keys_are_read_from_the_profile(slow, s3, model):
    def save(key, secret):
        write("credentials", f"[default]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n")

    def expire(_):
        save(s3_server.READER_KEY_ID, s3_server.READER_SECRET)
        return proxy.status(400, "ExpiredToken")

    def is_old(exchange):
        return s3_server.KEY_ID in exchange.headers["authorization"]

    save(s3_server.KEY_ID, s3_server.SECRET)
    rule = s3.proxy.rule(proxy.before(expire), target=WEIGHTS, where=is_old, times=None)
    splits_alike(
        model, env={"AWS_ACCESS_KEY_ID": "", "AWS_SHARED_CREDENTIALS_FILE": "credentials", "AWS_MAX_ATTEMPTS": "1"}
    )
    assert rule.hits


@pytest.mark.parametrize("number", [403, 503])
def test_no_secret_is_shown_even_if_the_server_echoes_it(s3, number):
    def echo(exchange):
        return proxy.status(number, "Odd", exchange.headers["x-amz-security-token"] + exchange.headers["authorization"])

    s3.proxy.rule(proxy.before(echo), times=None)
    variables = {"AWS_SESSION_TOKEN": "Token/of+the=session", "AWS_MAX_ATTEMPTS": "1"}
    message = refused("inspect", s3.url("run"), env=variables, says=["Odd"])
    assert not re.search(f"Token/of|{s3_server.KEY_ID}|Signature=[0-9a-f]", message)


def test_no_secret_is_written_or_sent(slow, s3, model):
    done = sw("split", model, "--tp", 2, "-o", "out", "--json")
    sw("plan", model, "--tp", 2, "--report", "out/report.html")
    written = b"".join(contents("out").values()).decode(errors="replace") + done.stdout + done.stderr
    assert s3_server.KEY_ID not in written and s3_server.SECRET not in written + str(s3.proxy.log)


def test_certificates_are_checked_against_the_bundle_that_is_named(slow):
    """Any server with TLS will do, so the Hub's stand-in serves."""
    certificate = hub_server.make_certificate(".")
    write("config", f"[default]\nca_bundle = {certificate[0]}\n")
    with hub_server.serving(certificate=certificate) as server:
        variables = {**s3_server.environment(server.origin), "no_proxy": "127.0.0.1"}
        refused("inspect", "s3://models/run", env=variables, says=["certificate", "AWS_CA_BUNDLE"])
        for trust in ({"AWS_CA_BUNDLE": str(certificate[0])}, {"AWS_CONFIG_FILE": "config"}):
            refused("inspect", "s3://models/run", env=variables | trust, says=[f"{server.origin} answered 40"])
