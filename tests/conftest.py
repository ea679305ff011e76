"""Fixtures, and the closing line with the counts."""

import importlib
import os

import pytest

pytest.register_assert_rewrite("support", "faulting")
# Importing it says where the library is.
support = importlib.import_module("support")


class _NeedsTorch(pytest.Module):
    def collect(self):
        pytest.skip("needs torch and transformers: ./dev test --peers")


def pytest_pycollect_makemodule(module_path, parent):
    """The tests of live models cannot even be imported without torch."""
    if module_path.parent.name == "live" and not os.environ.get("SHARDWRIGHT_TEST_PEERS"):
        return _NeedsTorch.from_parent(parent, path=module_path)
    return None


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def peers():
    """Tests that need torch, transformers and the network ask for this."""
    if not os.environ.get("SHARDWRIGHT_TEST_PEERS"):
        pytest.skip("needs torch, transformers and the network: ./dev test --peers")


@pytest.fixture(scope="session")
def slow():
    """Tests that need nothing more than the others, but would take the quick run past five minutes."""
    if support.IS_QUICK:
        pytest.skip("slow: ./dev test --peers")


@pytest.fixture(scope="session")
def thorough():
    """Tests that would take CI past its time."""
    if not os.environ.get("SHARDWRIGHT_TEST_THOROUGH"):
        pytest.skip("takes minutes: ./dev test --thorough")


@pytest.fixture(scope="session")
def weed():
    """An S3 server. SHARDWRIGHT_TEST_S3 names one that tests/remote/s3_server.py keeps running."""
    import s3_server

    pytest.importorskip("boto3")
    if endpoint := os.environ.get("SHARDWRIGHT_TEST_S3"):
        yield s3_server.Server(endpoint)
    elif s3_server.program("weed"):
        with s3_server.serving() as server:
            yield server
    else:
        pytest.skip("needs SeaweedFS, which ./dev test installs if there is micromamba")


@pytest.fixture
def s3(weed, monkeypatch):
    """An empty bucket. The environment leads to it, through its proxy."""
    with weed.bucket() as bucket:
        for name, value in {**bucket.environment, "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        yield bucket


@pytest.fixture
def hub(monkeypatch):
    """A stand-in Hub with the folder `model` as org/name. The environment leads to it."""
    from hub_server import serving
    from support import llama

    with serving() as server:
        for name, value in (server.environment | {"SHARDWRIGHT_HTTP_TIMEOUT": "3"}).items():
            monkeypatch.setenv(name, value)
        llama()
        server.add("org/name", "model")
        yield server


def download(name):
    from huggingface_hub import snapshot_download

    snapshot_download(name, allow_patterns=["model.safetensors", "*.json", "*.txt"], ignore_patterns=["*/*"])
    return name


@pytest.fixture(scope="session")
def gpt2(peers):
    return download("openai-community/gpt2")


@pytest.fixture(scope="session")
def smollm(peers):
    try:
        return download("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError as problem:
        pytest.skip(f"SmolLM2 did not download: {problem}")


def pytest_unconfigure(config):
    if hasattr(config, "workerinput"):
        return
    stats = config.pluginmanager.get_plugin("terminalreporter").stats
    passed, failed, errors, skipped = (len(stats.get(key, ())) for key in ("passed", "failed", "error", "skipped"))
    print(f"{passed} passed, {failed + errors} failed" + (f", {skipped} skipped" if skipped else ""))
