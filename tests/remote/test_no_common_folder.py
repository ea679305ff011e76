"""Jobs from S3 to S3 under mpirun, on machines that share nothing but a network."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest
from machines import NoNamespacesError, machines
from proxy import before, status
from support import BUILD, SANITIZED, contents, llama, sw

pytestmark = [
    pytest.mark.skipif(
        not (BUILD / "plugins/runtimes/mpi.so").exists() or not shutil.which("mpirun"), reason="needs Open MPI"
    ),
    pytest.mark.skipif(SANITIZED, reason="Open MPI is not built with sanitizers"),
    pytest.mark.skipif(
        not all(map(shutil.which, ("ip", "unshare", "nsenter"))), reason="needs iproute2 and util-linux"
    ),
]


@pytest.fixture
def cluster(slow, weed, s3):
    with contextlib.ExitStack() as stack:
        try:
            made = stack.enter_context(machines(4, Path.cwd(), weed.endpoint))
        except NoNamespacesError as problem:
            pytest.skip(f"cannot make network namespaces: {problem}")
        yield made


@pytest.fixture(scope="module")
def model(slow, tmp_path_factory):
    """113 MB: several parts of an upload for each process."""
    folder = tmp_path_factory.mktemp("model")
    llama(folder, layers=8, hidden=512, heads=8, kv_heads=4, head_dim=64, width=1536, vocab=3072)
    yield folder
    shutil.rmtree(folder)


def succeeds(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def holds_only(s3, *prefixes):
    return {key.split("/")[0] for key in s3.keys("")} == set(prefixes) and not s3.uploads()


def is_part(exchange):
    return exchange.method == "PUT" and "partNumber" in exchange.query


def test_each_machine_fetches_its_share_and_the_bytes_are_those_of_one(cluster, s3):
    llama(layers=8, hidden=256, head_dim=64, kv_heads=4, width=768, vocab=1024)
    size = os.path.getsize("model/model.safetensors")
    local, distant = "model", s3.upload("model", "model")
    for command, *flags in (("split", "--tp", 2, "--pp", 2), ("reshard", "--tp", 4), ("merge",)):
        succeeds(cluster.mpirun(4, command, distant, *flags, "-o", s3.url(command), "--json"))
        sw(command, local, *flags, "-o", command, "--no-sync")
        assert s3.contents(command) == contents(command)
        # The first also fetches the parts of the output that have two writers.
        fetched = [sum(one.bytes_down for one in proxy.log if ".partial" not in one.path) for proxy in cluster.proxies]
        assert all(0.2 * size < one < 0.3 * size for one in fetched) and sum(fetched) < 1.05 * size, fetched
        for proxy in cluster.proxies:
            proxy.clear()
        local, distant = command, s3.url(command)
    assert holds_only(s3, "model", "split", "reshard", "merge")
    assert not cluster.files()


def test_a_killed_job_goes_on_with_another_number_of_machines(cluster, s3, model):
    job = ("merge", s3.upload(model, "model"), "-o", s3.url("out"), "--json")
    cluster.proxies[0].rule(before(lambda _: cluster.kill()), where=is_part, skip=5)
    assert cluster.mpirun(2, *job).returncode != 0
    assert not [key for key in s3.keys("out/") if ".partial/" not in key]
    assert succeeds(cluster.mpirun(3, *job))["resumed_bytes"] > 0
    sw("merge", model, "-o", "alone", "--no-sync")
    assert s3.contents("out") == contents("alone")
    assert holds_only(s3, "model", "out")


@pytest.mark.parametrize("machine", [0, 2])
def test_one_machine_that_fails_ends_the_job_and_nothing_is_left(cluster, s3, model, machine):
    cluster.proxies[machine].rule(status(403, "AccessDenied"), where=is_part, times=None)
    done = cluster.mpirun(3, "merge", s3.upload(model, "model"), "-o", s3.url("out"))
    assert done.returncode == 2 and done.stderr.count("error: ") == 1, done.stderr
    assert "AccessDenied" in done.stderr and ("in process 2" in done.stderr) == (machine == 2)
    assert holds_only(s3, "model")


def test_machines_that_pin_different_sources_are_refused(cluster, s3):
    llama("model")
    llama("later", change=lambda tensors: tensors.update({name: -values for name, values in tensors.items()}))
    source = s3.upload("model", "model")

    def replace(_):
        """Once the first machine has read its header, and before the second has seen anything."""
        while not any(one.bytes_down and one.path.endswith(".safetensors") for one in cluster.proxies[0].log):
            os.sched_yield()
        s3.upload("later", "model")

    cluster.proxies[1].rule(before(replace))
    done = cluster.mpirun(2, "merge", source, "-o", s3.url("out"))
    assert done.returncode == 2 and "the processes do not see the same s3://" in done.stderr, done.stderr
    assert holds_only(s3, "model")


def test_a_folder_that_only_the_first_machine_has_is_refused(cluster, s3):
    llama()
    done = cluster.mpirun(2, "merge", s3.upload("model", "model"), "-o", "out")
    assert done.returncode == 2 and "a file system that all the machines share" in done.stderr, done.stderr
    assert not cluster.files()
