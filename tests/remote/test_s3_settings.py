"""Which address, region and keys a request gets, and its signature. botocore judges, and nothing is sent."""

import os
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from support import BUILD

botocore = pytest.importorskip("botocore")

KEYS = {"AWS_ACCESS_KEY_ID": "AKIDOFENVIRONMENT", "AWS_SECRET_ACCESS_KEY": "secret/of+environment"}
LONG_TOKEN = "IQoJb3Jp/+" * 300 + "=="
ODD_KEY = "a b+c/%41#?=&;~*'(é 模型)//x"


def keys_of(name):
    return f"aws_access_key_id = AKID{name}\naws_secret_access_key = secret-{name}\n"


@pytest.fixture
def settle(monkeypatch):
    """Makes a home with these files, and an environment with only these of AWS's variables."""

    def apply(variables=(), config="", credentials=""):
        Path(".aws").mkdir()
        Path(".aws/config").write_bytes(config.encode())
        Path(".aws/credentials").write_bytes(credentials.encode())
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in {"HOME": os.getcwd(), "AWS_EC2_METADATA_DISABLED": "true", **dict(variables)}.items():
            monkeypatch.setenv(name, value)

    return apply


def run(bucket="models", key="a.bin", *query):
    return subprocess.run([BUILD / "tests/s3_request", bucket, key, *query], capture_output=True, text=True)


def request_for(*arguments):
    done = run(*arguments)
    assert done.returncode == 0, done.stderr
    return dict(line.split(": ", 1) for line in done.stdout.splitlines())


def require_signed_by(request, credentials, region):
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest

    headers = {name: value for name, value in request.items() if name.startswith("x-amz-")}
    assert headers.get("x-amz-security-token") == credentials.token
    theirs = AWSRequest("GET", request["url"], headers)
    theirs.context["timestamp"] = request["x-amz-date"]
    signer = S3SigV4Auth(credentials, "s3", region)
    signature = signer.signature(signer.string_to_sign(theirs, signer.canonical_request(theirs)), theirs)
    signer._inject_signature_to_request(theirs, signature)
    assert request["authorization"] == theirs.headers["Authorization"]


def session():
    from botocore.session import Session

    return Session()


@pytest.mark.parametrize(
    ("variables", "config", "credentials"),
    [
        (KEYS, "", "[default]\n" + keys_of("FILE")),
        ({**KEYS, "AWS_SESSION_TOKEN": LONG_TOKEN, "AWS_DEFAULT_REGION": "eu-west-2"}, "[default]\nregion=x\n", ""),
        ({**KEYS, "AWS_PROFILE": "dev"}, "[profile dev]\nregion = ap-south-1\nrole_arn = arn:x\n", ""),
        ({}, "[default]\n" + keys_of("CONFIG"), f"[default]\n{keys_of('FILE')}aws_session_token={LONG_TOKEN}"),
        ({}, "[default]\n" + keys_of("CONFIG"), "[other]\n" + keys_of("FILE")),
        ({"AWS_PROFILE": "dev"}, "[dev]\nregion=us-west-1\n", f"[default]\n{keys_of('A')}[dev]\n{keys_of('B')}"),
        ({"AWS_PROFILE": "my dev"}, '[profile "my dev"]\nregion: us-west-1\n' + keys_of("CONFIG"), ""),
        ({}, "[default]\nregion = us-west-1\n", "[default]\nregion = us-west-2\n" + keys_of("FILE")),
        (
            {},
            "",
            "# a\r\n[default] ; b\r\n  AWS_Access_Key_ID=AKID\r\n; c\r\n\r\n  aws_secret_access_key : a#b ;c=\r\n",
        ),
        ({}, "[default]\ns3 =\n  region = x\nec2 =\n\tregion = y\nregion = eu-north-1\n", "[default]\n" + keys_of("A")),
        ({}, "[DEFAULT]\nregion = sa-east-1\n[default]\ncredential_process = false\n", "[default]\n" + keys_of("A")),
        (
            {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/config", "AWS_CONFIG_FILE": "absent"},
            "[default]\n" + keys_of("A"),
            "",
        ),
    ],
    ids=range(12),
)
def test_keys_and_region_are_those_that_botocore_finds(settle, variables, config, credentials):
    settle(variables, config, credentials)
    theirs = session()
    require_signed_by(request_for(), theirs.get_credentials(), theirs.get_config_variable("region") or "us-east-1")


def test_a_byte_order_mark_and_aws_region_are_taken_too(settle):
    from botocore.credentials import Credentials

    settle({"AWS_REGION": "eu-west-3", "AWS_DEFAULT_REGION": "us-west-1"}, "", "\ufeff[default]\n" + keys_of("A"))
    require_signed_by(request_for(), Credentials("AKIDA", "secret-A"), "eu-west-3")


def test_odd_keys_and_queries_are_signed_as_botocore_signs_them(settle):
    settle(KEYS)
    request = request_for("models", ODD_KEY, "uploads", "", "prefix", ODD_KEY, "a-b", "1", "a", "2", "Z", "3")
    require_signed_by(request, session().get_credentials(), "us-east-1")


def test_without_keys_nothing_is_signed(settle):
    settle()
    assert request_for() == {"url": "https://models.s3.us-east-1.amazonaws.com/a.bin"}


SERVICES = "[default]\nservices = own\nendpoint_url = http://profile.test\n[services own]\nsqs =\n  endpoint_url = x\n"


@pytest.mark.parametrize(
    ("bucket", "variables", "config"),
    [
        ("models", {}, ""),
        ("my.models", {}, ""),
        ("Old_Models", {}, ""),
        ("models", {"AWS_DEFAULT_REGION": "cn-north-1"}, ""),
        ("models", {"AWS_DEFAULT_REGION": "us-gov-west-1", "AWS_USE_FIPS_ENDPOINT": "true"}, ""),
        ("models", {}, "[default]\nuse_dualstack_endpoint = true\ns3 =\n  addressing_style = path\n"),
        ("models", {"AWS_ENDPOINT_URL": "https://all.test:443/base/"}, SERVICES),
        ("models", {"AWS_ENDPOINT_URL": "http://all.test", "AWS_ENDPOINT_URL_S3": "http://s3.test:9000"}, ""),
        ("models", {}, SERVICES),
        ("models", {}, SERVICES + "s3 =\n  endpoint_url = http://service.test\n"),
        ("models", {"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "true"}, SERVICES),
        ("models", {"AWS_ENDPOINT_URL": "https://all.test"}, "[default]\ns3 =\n  addressing_style = virtual\n"),
        ("models", {"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}, "[default]\ns3 =\n  addressing_style = virtual\n"),
    ],
    ids=range(13),
)
def test_the_address_is_that_of_botocore(peers, settle, bucket, variables, config):
    """Debian's botocore is older than the settings for endpoints."""
    settle({**KEYS, "AWS_DEFAULT_REGION": "eu-west-1", **variables}, config)
    client, seen = session().create_client("s3"), []

    def look(request, **_):
        seen.append(urlsplit(request.url))
        raise InterruptedError

    client.meta.events.register("before-sign", look)
    with pytest.raises(InterruptedError):
        client.get_object(Bucket=bucket, Key=ODD_KEY)
    assert request_for(bucket, ODD_KEY)["url"] == seen[0].geturl().replace(":443", "")


EXPORT = "aws configure export-credentials"
IN_FILE = "[default]\n" + keys_of("A")


@pytest.mark.parametrize(
    ("variables", "config", "credentials", "says"),
    [
        ({"AWS_PROFILE": "dve"}, "[profile dev]\n", IN_FILE, ["no AWS profile `dve`", "AWS_PROFILE", "dev"]),
        ({"AWS_PROFILE": "a"}, "[profile a]\nsso_session = x\n", IN_FILE, ["SSO", f"{EXPORT} --profile 'a'"]),
        ({}, "[default]\nrole_arn = arn:x\nsource_profile = default\n", IN_FILE, ["`role_arn`", EXPORT]),
        ({}, "[default]\ncredential_process = true\n" + keys_of("A"), "", ["`credential_process`", EXPORT]),
        ({"AWS_WEB_IDENTITY_TOKEN_FILE": "token"}, "", IN_FILE, ["AWS_WEB_IDENTITY_TOKEN_FILE", EXPORT]),
        ({"AWS_ACCESS_KEY_ID": "AKIDA"}, "", IN_FILE, ["no secret", "AWS_SECRET_ACCESS_KEY"]),
        ({**KEYS, "AWS_SESSION_TOKEN": "secret\r\nx: y"}, "", "", ["line break"]),
        ({}, "", IN_FILE + "secret-alone\n", [".aws/credentials:4", "neither a section nor a setting"]),
        ({}, "", IN_FILE + IN_FILE, [".aws/credentials:4", "same name"]),
        ({}, "", keys_of("A"), [".aws/credentials:1", "before any section"]),
        ({}, "[default]\nservices = own\n", "", ["[services own]"]),
        ({}, "[default]\ns3 =\n  addressing_style = host\n", "", ["`host`", "auto, path or virtual"]),
        ({"AWS_REGION": "evil.test/"}, "", "", ["as a region", "AWS_REGION"]),
        ({"AWS_ENDPOINT_URL": "localhost:9000"}, "", "", ["AWS_ENDPOINT_URL", "https://host:9000"]),
        ({"AWS_ENDPOINT_URL": "https://me:secret-A@host.test"}, "", "", ["AWS_ENDPOINT_URL", "no user"]),
        ({"AWS_MAX_ATTEMPTS": "0"}, "", "", ["AWS_MAX_ATTEMPTS", "1 or more"]),
        ({}, "[default]\nregion = us-east-1\n  aws_secret_access_key = secret-A\n", "", ["`region`", "indented"]),
    ],
    ids=range(17),
)
def test_settings_that_cannot_serve_are_refused_by_name(settle, variables, config, credentials, says):
    settle(variables, config, credentials)
    done = run()
    assert done.returncode == 2 and all(phrase in done.stderr for phrase in says), done.stderr
    assert "secret-" not in done.stderr and "AKID" not in done.stderr
