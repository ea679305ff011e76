"""Every format, command and flag gives from a distant storage what it gives from a folder, and fetches about once."""

import functools
import json
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import shardwright
from hub_server import serving
from proxy import stall, status
from support import BUILD, DATA, all_raw, contents, flip, llama, load, offset_of, refused, save, sw, write

FORMATS = DATA / "formats"
CHECKPOINTS = [
    "samples/state_dict.pt", "samples/dcp_classic", "deepspeed/zero3", "megatron/llama/legacy", "megatron/llama/dist",
    "torch/verl", "torch/meta3", "sat/llama", "vllm/gpt_oss-tp2/theirs", "peft_runs/dcp",
    "samples/training_state.pt", "samples/dcp_nested", "samples/dcp_safetensors", "deepspeed/zero1", "deepspeed/zero2",
    "megatron/mixtral/dist", "megatron/gpt2/legacy", "torch/verl_grid", "torch/bin", "torch/titan_plain", "verl/dense",
    "verl/lora", "torchtitan/gpt_oss/checkpoint", "sglang/mixtral-pp2/theirs", "peft_runs/plain", "peft_runs/dora",
    "compressed_tensors/int4_asym", "modelopt/stacked_nvfp4", "auto_round/asym3",
]  # fmt: skip
QUICK_CHECKPOINTS, SLOW_CHECKPOINTS = 1, 10
LARGE = {"layers": 1, "hidden": 1024, "heads": 8, "kv_heads": 8, "head_dim": 128, "width": 2432, "vocab": 512}


class Far:
    """Puts folders in a storage, and counts what is fetched."""

    def __init__(self, upload, log, size):
        self.upload, self.log, self.size = upload, log, size

    def put(self, path):
        path = Path(path)
        if path.is_dir():
            return self.upload(path, path.name)
        Path("lone").mkdir()
        shutil.copy(path, "lone")
        return f"{self.upload('lone', 'lone')}/{path.name}"

    def fetched(self):
        """The requests and the bytes since the last call."""
        counts = len(self.log), sum(map(self.size, self.log))
        self.log.clear()
        return counts


@pytest.fixture
def bucket(s3):
    return Far(s3.upload, s3.proxy.log, lambda exchange: exchange.bytes_down)


@pytest.fixture
def repository(monkeypatch):
    with serving() as hub:
        for name, value in hub.environment.items():
            monkeypatch.setenv(name, value)
        yield Far(lambda folder, name: hub.add(f"org/{name}", folder), hub.log, lambda request: request.sent)


@pytest.fixture(params=["bucket", "repository"])
def far(request):
    return request.getfixturevalue(request.param)


def size_of(*folders):
    return sum(file.stat().st_size for folder in folders for file in Path(folder).rglob("*") if file.is_file())


def output_of(*arguments):
    shutil.rmtree("out", ignore_errors=True)
    sw(*arguments, "-o", "out", "--no-sync")
    return contents("out")


def answer_of(command, model, *flags):
    answer = json.loads(sw(command, model, *flags, "--json").stdout.replace(str(model), "MODEL"))
    return {key: value for key, value in answer.items() if "seconds" not in key}


def with_random_values(tensors):
    generator = np.random.default_rng(0)
    for name, values in tensors.items():
        tensors[name] = generator.random(values.shape, np.float32) - 0.5


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """51 MB, so that each matrix has many bands; and an adapter for it, of 4 MB."""
    folder = tmp_path_factory.mktemp("large")
    weights = llama(folder / "model", **LARGE, change=with_random_values)
    factors = {}
    for name, weight in weights.items():
        if name.endswith("proj.weight"):
            module = "base_model.model." + name.removesuffix(".weight")
            factors[module + ".lora_A.weight"] = np.empty((48, weight.shape[1]))
            factors[module + ".lora_B.weight"] = np.empty((weight.shape[0], 48))
    with_random_values(factors)
    save(folder / "adapter/adapter_model.safetensors", factors)
    config = {"peft_type": "LORA", "r": 48, "lora_alpha": 1, "target_modules": ".*_proj"}
    write(folder / "adapter/adapter_config.json", json.dumps(config))
    return folder


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_each_format(name, far, request):
    if CHECKPOINTS.index(name) >= QUICK_CHECKPOINTS:
        request.getfixturevalue("slow" if CHECKPOINTS.index(name) < SLOW_CHECKPOINTS else "thorough")
    near = FORMATS / name
    place = far.put(near)
    flags = ["--base", FORMATS / "peft_runs/llama"] if name.startswith("peft_runs") else []
    assert output_of("merge", place, *flags) == output_of("merge", near, *flags)
    assert answer_of("check", place, *flags) == answer_of("check", near, *flags)


def test_the_commands_that_write_nothing(far, slow):
    near, place = DATA / "llama", far.put(DATA / "llama")
    cost = ["--gpu", "h100", "--seq", 64, "--global-batch", 4]
    for command, *flags in [
        ["inspect"],
        ["plan", "--tp", 2],
        ["check", "--against", near],
        ["verify", "--tp", 2],
        ["estimate", "--tp", 2, *cost],
        ["search", "--gpus", 2, *cost],
        ["balance", "--pp", 2, *cost],
    ]:
        assert answer_of(command, place, *flags) == answer_of(command, near, *flags), command


def test_forward_takes_the_tokenizer_and_an_adapters_base_from_the_storage(bucket, monkeypatch, slow):
    for name in ("llama", "llama_lora"):
        shutil.copytree(DATA / name, f"all/{name}", ignore=shutil.ignore_patterns("expected"))
    write(
        "tokenizers.py",
        "import json, types\nAddedToken = pre_tokenizers = None\nclass Tokenizer(list):\n"
        "    from_str = classmethod(lambda cls, text: cls([5, 17]))\n"
        "    no_truncation = no_padding = lambda self: None\n"
        "    encode = lambda self, text: types.SimpleNamespace(ids=self + [int(text)])\n"
        "    decode = lambda self, ids: str(ids)\n",
    )
    write("all/llama/tokenizer.json", "{}")
    monkeypatch.setenv("SHARDWRIGHT_PYTHON", sys.executable)
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    place = bucket.put("all")
    for name in ("llama", "llama_lora"):
        theirs, ours = (sw("forward", f"{top}/{name}", "--prompt", 3, "--generate", 4).stdout for top in (place, "all"))
        assert theirs == ours
        assert ours.startswith("[5, 17, 3, ")


@pytest.mark.parametrize("kind", ["dora", "dora-conv1d", "experts", "tokens-grown-alone"])
def test_each_kind_of_adapter(kind, bucket, thorough):
    near = DATA / "adapters" / kind
    place = bucket.put(near)
    theirs, ours = (output_of("merge", f"{top}/base", "--adapter", f"{top}/adapter") for top in (place, near))
    assert theirs == ours


def test_an_adapters_config_may_be_distant(bucket):
    run, base = FORMATS / "peft_runs/plain", FORMATS / "peft_runs/llama"
    flags = ["--base", base, "--adapter-config"]
    theirs, ours = (output_of("merge", run / "model.pt", *flags, folder) for folder in (bucket.put(run), run))
    assert theirs == ours


def test_an_adapter_from_the_hub_and_its_base(hub, slow):
    shutil.copytree(DATA / "llama_lora", "adapter")
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    write("adapter/adapter_config.json", json.dumps(config | {"base_model_name_or_path": "org/base", "revision": "v1"}))
    adapter, base = hub.add("org/adapter", "adapter"), hub.add("org/base", DATA / "llama", "v1")
    refused("plan", adapter, says=["hf://org/base@v1", "--base MODEL"])
    sw("plan", adapter, "--base", base + "@v1")

    folded = output_of("merge", DATA / "llama", "--adapter", "adapter")
    assert output_of("merge", base + "@v1", "--adapter", adapter) == folded
    hub.add("org/base", DATA / "llama")
    assert output_of("merge", base, "--adapter", adapter) == folded
    shutil.copytree(DATA / "llama", "later")
    flip(max(Path("later").glob("*.safetensors")), -1)
    hub.add("org/base", "later")
    refused("merge", base, "--adapter", adapter, "-o", "other", says=["revision v1", "hf://org/base@v1 as the model"])


def test_a_distant_base_that_a_job_does_not_need_is_not_asked_for(hub):
    base = hub.add("org/base", DATA / "llama")
    shutil.copytree(DATA / "llama_lora", "adapter")
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    write("adapter/adapter_config.json", json.dumps(config | {"base_model_name_or_path": base}))
    sw("merge", "adapter", "-o", "copy")
    sw("merge", DATA / "llama", "--adapter", "adapter", "-o", "folded")
    sw("split", "adapter", "--base", DATA / "llama", "--tp", 2, "-o", "cut")
    assert not hub.requests()


def test_a_place_that_is_named_twice_is_one_commit(hub):
    near = FORMATS / "torch/trained"
    base = hub.add("org/base", near)
    # The branch moves on as soon as it has been looked up.
    hub.rule(lambda *_: hub.add("org/base", "model") and None, "info", times=1)
    theirs = output_of("merge", FORMATS / "torch/dcp", "--like", base, "--base", base + "/")
    assert theirs == output_of("merge", FORMATS / "torch/dcp", "--like", near)
    assert len(hub.requests("info")) == len(hub.requests("tree")) == 1


def test_a_job_files_steps_go_through_a_bucket(s3, slow):
    llama()
    Path("jobs").mkdir()
    write(
        "jobs/job.toml",
        f"""model = "{s3.upload("model", "model")}"
steps = [
  {{ command = "split", mesh.tp = 2, output.path = "{s3.url("cut")}" }},
  "check",
  {{ command = "merge", output.path = "whole" }},
]
""",
    )
    sw("run", "jobs/job.toml")
    assert all_raw("jobs/whole") == all_raw("model")
    assert s3.contents("cut") == output_of("split", "model", "--tp", 2)


def test_no_remedy_takes_a_distant_model_for_a_clone(far):
    llama()
    write("model/model.safetensors", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    message = refused("merge", far.put("model"), "-o", "out", says=["LFS pointer"])
    assert "git lfs pull" not in message
    assert "hf download" not in message


CHANGES = {
    "cast": ["merge", "--dtype", "bf16"],
    "naming": ["split", "--format", "megatron", "--tp", 2],
    "blocks": ["merge", "--quantise", "fp8-block"],
    "groups": ["split", "--tp", 2, "--quantise", "int4"],
    "scale": ["merge", "--quantise", "fp8-tensor"],
    "mutator": ["merge", "--config", "job.toml"],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_fetches_the_source_once(change, large, bucket, slow):
    write(
        "job.toml",
        f'[plugins]\npaths = ["{BUILD}/tests/extras.so"]\n[[mutator]]\nname = "scale"\nmatch = "**"\nfactor = 2\n',
    )
    place, (command, *flags) = bucket.put(large / "model"), CHANGES[change]
    assert output_of(command, place, *flags, "--threads", 4) == output_of(command, large / "model", *flags)
    requests, size = bucket.fetched()
    assert requests < 50
    assert size < 1.05 * size_of(large / "model")


def test_folding_fetches_the_base_and_the_adapter_once(large, bucket, slow):
    place = bucket.put(large)
    theirs, ours = (
        output_of("merge", f"{top}/model", "--adapter", f"{top}/adapter", "--threads", 4) for top in (place, large)
    )
    assert theirs == ours
    requests, size = bucket.fetched()
    assert requests < 90
    assert size < 1.05 * size_of(large)


def test_a_release_is_followed_decoded_and_checked_with_one_fetch(large, s3, bucket, slow):
    sw("merge", large / "model", "--quantise", "fp8-block", "-o", "release", "--no-sync")
    model, release = bucket.put(large / "model"), bucket.put("release")
    sw("merge", model, "--like", release, "-o", s3.url("like"), "--threads", 4)
    assert bucket.fetched()[1] < 1.05 * size_of(large / "model")
    assert s3.contents("like") == output_of("merge", large / "model", "--like", "release")

    assert output_of("merge", release, "--dequantise") == output_of("merge", "release", "--dequantise")
    requests, size = bucket.fetched()
    assert requests < 50
    assert size < 1.05 * size_of("release")

    sw("check", release, "--against", model, "--quantise", "fp8-block")
    requests, size = bucket.fetched()
    assert requests < 90
    assert size < 1.05 * size_of("release", large / "model")


def test_a_rank_fetches_about_itself(large, bucket, slow):
    sw("split", large / "model", "--tp", 4, "-o", "cut", "--no-sync")
    place = bucket.put("cut")
    shards = shardwright.Shards(place)
    bucket.fetched()
    expected = load(file := "cut/" + sorted(name for name in contents("cut") if name.startswith("rank-"))[1])
    assert {name: np.from_dlpack(one).tobytes() for name, one in shards.load(1).items()} == {
        name: one.tobytes() for name, one in expected.items()
    }
    requests, size = bucket.fetched()
    assert requests < 8
    assert size < 1.05 * Path(file).stat().st_size

    halves = shardwright.Shards(place, tp=2)
    bucket.fetched()
    theirs, ours = halves.load(1), shardwright.Shards(large / "model", tp=2).load(1)
    assert all(np.array_equal(np.from_dlpack(theirs[name]), np.from_dlpack(ours[name])) for name in ours)
    requests, size = bucket.fetched()
    assert requests < 30
    assert size < 1.05 * size_of("cut") / 2

    sw("verify", place)
    assert bucket.fetched()[0] < 200


def test_shards_and_merged(s3):
    tensors = llama()
    write("model/tokenizer.json", "{}")
    shards = shardwright.Shards(s3.upload("model", "model"), tp=2)
    for rank in range(2):
        # pathlib leaves one of the two slashes.
        shards.save(rank, shards.load(rank), Path(s3.url("saved")), tag="1")
    merged = shardwright.Merged(Path(s3.url("saved")))
    assert merged.file("tokenizer.json") == b"{}"
    assert merged.files["tokenizer.json"].path is None
    assert all(np.array_equal(np.from_dlpack(merged.read(name)), values) for name, values in tensors.items())


def test_damage_is_found_in_what_several_ranks_hold(bucket):
    llama()
    sw("split", "model", "--tp", 2, "-o", "cut", "--no-sync")
    file = max(Path("cut").glob("rank-*"))
    flip(file, offset_of(file, name := "model.layers.1.mlp.down_proj.weight"))
    place = bucket.put("cut")
    with pytest.raises(shardwright.Error, match=f"{name}: the checksum fails in {place}/{file.name}"):
        shardwright.Shards(place, tp=1).load(0)
    with pytest.raises(shardwright.Error, match="the checksum fails"):
        shardwright.Merged(place).read(name)
    assert name in sw("check", place, status=1).stdout


def test_an_open_model_outlives_a_failure_and_ctrl_c_ends_a_wait(s3, monkeypatch, request):
    monkeypatch.setenv("SHARDWRIGHT_HTTP_ATTEMPTS", "1")
    tensors = llama(width=4096)
    shards = shardwright.Shards(place := s3.upload("model", "model"))
    s3.proxy.rule(status(500, "InternalError"))
    with pytest.raises(shardwright.Error, match="500"):
        shards.load(0)
    assert np.array_equal(np.from_dlpack(shards.load(0)["lm_head.weight"]), tensors["lm_head.weight"])

    rule = s3.proxy.rule(stall())

    def interrupt():
        while not rule.hits:
            time.sleep(0.01)
        signal.raise_signal(signal.SIGINT)

    # A run that was started in the background ignores the signal.
    request.addfinalizer(functools.partial(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT)))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setenv("SHARDWRIGHT_HTTP_TIMEOUT", "120")
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        shardwright.Merged(place)


JOBS = {
    "model": ["merge", "{}/peft_runs/llama"],
    "base": ["merge", FORMATS / "peft_runs/plain", "--base", "{}/peft_runs/llama"],
    "run": ["merge", "{}/peft_runs/dcp", "--base", "{}/peft_runs/llama"],
    "verl": ["merge", "{}/torch/verl"],
    "megatron": ["merge", "{}/megatron/llama/dist"],
}


@pytest.mark.parametrize("job", JOBS)
def test_a_request_that_fails_fails_the_job(job, s3, monkeypatch, request):
    """Each request of the job in turn."""
    request.getfixturevalue("slow" if job == "base" else "thorough")
    monkeypatch.setenv("SHARDWRIGHT_HTTP_ATTEMPTS", "1")
    for name in (word.removeprefix("{}/") for word in map(str, JOBS[job]) if word.startswith("{}")):
        s3.upload(FORMATS / name, name)
    words = [str(word).format(s3.url().rstrip("/")) for word in JOBS[job]]
    output_of(*words)
    shutil.rmtree("out")
    for number in range(len(s3.proxy.log)):
        s3.proxy.clear()
        rule = s3.proxy.rule(status(503, "SlowDown"), skip=number)
        assert "503" in sw(*words, "-o", "out", "--no-sync", status=2).stderr
        assert rule.hits == 1
        assert not Path("out").exists()
