"""All tests here need torch, and none imports without it."""

import os

import pytest
import support  # noqa: F401  It says where the library is.


class _NeedsPeers(pytest.Module):
    def collect(self):
        pytest.skip("needs torch and transformers: ./dev test --peers")


def pytest_pycollect_makemodule(module_path, parent):
    return None if os.environ.get("SHARDWRIGHT_TEST_PEERS") else _NeedsPeers.from_parent(parent, path=module_path)
