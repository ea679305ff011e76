"""vLLM loads checkpoints through `--load-format shardwright`, and generates from them and from our ranks."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from judging import JUDGES, KEPT, python_for
from quantise import quantise, resized
from support import DATA, ROOT, all_raw, save_raw, sw, write

SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8,
         "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32, "pad_token_id": 0,
         "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": False}  # fmt: skip
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
TYPES = {
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "deepseek_v3": EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
                              "q_lora_rank": 12, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 6,
                              "v_head_dim": 4, "num_key_value_heads": 4, "topk_method": "noaux_tc"},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
    "qwen3_next": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16, "linear_num_key_heads": 2,
                             "linear_num_value_heads": 4, "linear_key_head_dim": 4, "linear_value_head_dim": 4,
                             "layer_types": ["linear_attention", "full_attention"]},
    "falcon_h1": {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_n_groups": 2, "mamba_d_state": 4, "mamba_d_ssm": 64},
    "qwen2": {"tie_word_embeddings": True},
    "phi3": {},
}  # fmt: skip
# A rank's part of each row is long enough to be read by itself.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "vocab_size": 512}
QUANTISED = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"},
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]},
}
CAUSAL = {"hf_overrides": {"architectures": ["LlamaForCausalLM"]}}
PROMPT = [3, 17, 5, 30, 11]


def make(folder, model_type, **changes):
    """A model that transformers builds and saves, in which no two tensors are alike."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SMALL | changes))
    for name, tensor in model.state_dict().items():
        tensor.normal_(float("norm" in name), 0.3)
    model.save_pretrained(folder)
    return model


def by_vllm(command, cases):
    """What each rank found in each case. The package is known to vLLM as pip would make it known."""
    import tomllib

    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    Path("site/shardwright-0.dist-info").mkdir(parents=True)
    write("site/shardwright-0.dist-info/METADATA", "Metadata-Version: 2.1\nName: shardwright\nVersion: 0\n")
    lines = (f"[{group}]\n{name} = {value}\n" for group in points for name, value in points[group].items())
    write("site/shardwright-0.dist-info/entry_points.txt", "".join(lines))
    file = write("cases.json", json.dumps(cases, default=str))
    variables = {"PYTHONPATH": f"{Path.cwd()}/site:{ROOT}/core/api/python", "VLLM_CACHE_ROOT": f"{Path.cwd()}/cache"}
    words = [python_for("vllm"), JUDGES / "by_vllm_loader.py", command, file]
    done = subprocess.run(words, capture_output=True, text=True, timeout=900, env=os.environ | variables)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return {name: [json.loads(p.read_text()) for p in sorted(Path().glob(f"{name}.*.json"))] for name in cases}


def written(command, model, output, *flags):
    sw(command, model, *flags, "-o", output, "--no-sync")
    return output


def case(ours, theirs, layout=(2, 1), *, settings=None, own=None, **both):
    arguments = {"model": ours, "model_loader_extra_config": settings or {}} | (own or {})
    return {"layout": layout, "ours": arguments | both, "theirs": {"model": theirs} | both}


def model_types():
    for name, changes in TYPES.items():
        make(name, name, **changes)
        ranks = written("split", name, f"{name}-ranks", "--fsdp", 3, "--format", "dcp")
        yield name, case(ranks, name)
        yield f"{name}_stages", case(name, name, (2, 2))
    ranks = written("split", "qwen3_moe", "experts", "--tp", 2, "--pp", 2)
    yield "experts_apart", case(ranks, "qwen3_moe", enable_expert_parallel=True)
    # vLLM has no kernel here for its usual activation.
    gpt2 = written("split", DATA / "gpt2", "gpt2", "--tp", 3)
    yield "gpt2", case(gpt2, DATA / "gpt2", hf_overrides={"activation_function": "relu"})


def encodings():
    shapes, config = resized(DATA / "llama", {96: 128, 16: 32}, intermediate_size=128, num_key_value_heads=4)
    for name, scheme in QUANTISED.items():
        quantise(shapes, config, scheme, lambda tensor: tensor.endswith("proj.weight"))
        shutil.move("packed", name)
        ranks = written("split", name, f"{name}-ranks", "--pp", 2, "--format", "dcp")
        yield name, case(ranks, name, dtype="float16")


def formats():
    trained, trainers = KEPT / "torch/trained", KEPT / "torch"
    yield "verl", case(trainers / "verl", trained, **CAUSAL)
    yield "torch_save", case(trainers / "bin", trained, **CAUSAL)
    yield "base_setting", case(trainers / "dcp", trained, settings={"base": trained}, **CAUSAL)
    yield "model_setting", case(trained, trained, settings={"model": trainers / "verl_grid"}, **CAUSAL)
    yield "config_path", case(trainers / "dcp_safetensors", trained, own={"hf_config_path": trained}, **CAUSAL)
    for name, kind in [("llama", "legacy"), ("mixtral", "dist")]:
        run = KEPT / "megatron" / name / kind
        yield f"megatron_{name}", case(run, written("merge", run, f"megatron-{name}"))
    yield "tied_ranks", case(written("split", "qwen2", "tied", "--tp", 2, "--format", "vllm"), "qwen2")
    folded = written("merge", DATA / "llama", "folded", "--adapter", DATA / "llama_lora")
    yield "adapter", case(DATA / "llama", folded, (2, 2), settings={"adapter": DATA / "llama_lora"})


def shares():
    make("wide", "llama", **WIDE)
    yield "whole", case("wide", "wide")
    yield "whole_stages", case("wide", "wide", (2, 2))
    yield "same_cut", case(written("split", "wide", "wide-tp2", "--tp", 2), "wide")
    yield "finer_cut", case(written("split", "wide", "wide-tp4", "--tp", 4, "--pp", 2), "wide")
    yield "coarser_cut", case(written("split", "wide", "wide-pp2", "--pp", 2), "wide")
    yield "by_rows", case(written("split", "wide", "wide-dcp", "--fsdp", 4, "--format", "dcp"), "wide")
    make("wide-tied", "llama", **WIDE, tie_word_embeddings=True)
    tensors = all_raw(shutil.copytree("wide-tied", "twice"))
    save_raw("twice/model.safetensors", tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    yield "head_twice", case("twice", "wide-tied")


def mistakes():
    shutil.copytree("wide", "lacking")
    save_raw("lacking/model.safetensors", {k: v for k, v in all_raw("wide").items() if k != "model.norm.weight"})
    yield "lacking", case("lacking", "wide")
    yield "no_config", case(KEPT / "torch/dcp", "wide")
    yield "only_adapter", case(DATA / "llama_lora", "wide")
    yield "unknown_setting", case("wide", "wide", settings={"adaptor": "x"})


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    python_for("vllm")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("serving"))
        kinds = {kind.__name__: dict(kind()) for kind in (model_types, encodings, formats, shares, mistakes)}
        ranks = by_vllm("load", {name: one for cases in kinds.values() for name, one in cases.items()})
    return {kind: {name: ranks[name] for name in cases} for kind, cases in kinds.items()}


@pytest.mark.parametrize("kind", ["model_types", "encodings", "formats", "shares"])
def test_each_rank_holds_what_the_default_loader_gives_it(found, kind):
    for name, ranks in found[kind].items():
        assert len(ranks) in (2, 4)
        for rank in ranks:
            assert "error" not in rank, f"{name}: {rank['error']}"
            assert rank["tensors"] > 4 and rank["differ"] == [], name


def test_each_rank_reads_its_share(found):
    """A checksum is over a stored piece, so a rank reads all of each piece that it needs any of."""
    limits = {"by_rows": 1.4, "coarser_cut": 2}
    for name, ranks in found["shares"].items():
        # Headers, the config and the plugins' files come on top: a tenth of this model's share.
        assert all(rank["read"] < limits.get(name, 1) * rank["held"] + (400 << 10) for rank in ranks), (name, ranks)


def test_mistakes_stop_the_engine(found):
    says = {"lacking": "model.norm.weight", "no_config": '{"base": "MODEL"}', "only_adapter": '{"adapter":',
            "unknown_setting": "did you mean `adapter`"}  # fmt: skip
    for name, ranks in found["mistakes"].items():
        assert all(says[name] in rank["error"].rpartition("Error: ")[2] for rank in ranks), ranks


def greedy(model):
    import torch

    ids = model.eval().generate(torch.tensor([PROMPT]), max_new_tokens=8, do_sample=False, eos_token_id=None)
    return ids[0, len(PROMPT) :].tolist()


def generating(model, load_format, tp=2, **settings):
    arguments = {"model": model, "load_format": load_format, "model_loader_extra_config": settings}
    return {"tp": tp, "prompt": PROMPT, "tokens": 8, "arguments": arguments}


def test_vllm_generates_transformers_tokens():
    python_for("vllm")
    expected = greedy(make("model", "llama", head_dim=32))
    assert len(set(expected)) > 3
    cases = {
        "ranks": generating(written("split", "model", "ranks", "--tp", 2, "--format", "vllm"), "sharded_state"),
        "run": generating(
            written("split", "model", "run", "--tp", 2, "--pp", 2, "--format", "megatron"), "shardwright"
        ),
    }
    # A running engine takes a later step of the run.
    shutil.copytree("model", "earlier")
    save_raw("earlier/model.safetensors", {k: (t, s, bytes(len(v))) for k, (t, s, v) in all_raw("model").items()})
    cases["reloaded"] = generating("earlier", "shardwright", 1) | {"reload": "run"}
    assert by_vllm("generate", cases) == {name: [expected] * case["tp"] for name, case in cases.items()}


def test_from_a_run_to_an_fp8_model_that_vllm_serves():
    python_for("vllm")
    import torch
    from safetensors.torch import load_file

    sizes = {"hidden_size": 128, "intermediate_size": 64, "head_dim": 32, "num_key_value_heads": 4}
    model = make("trained", "llama", **sizes)
    written("split", "trained", "run", "--fsdp", 3, "--format", "dcp")
    quantise(*resized(Path("trained"), {}), QUANTISED["fp8"], lambda name: name.endswith("proj.weight"))
    written("merge", "run", "served", "--like", "packed")
    written("split", "served", "ranks", "--tp", 4, "--format", "vllm")

    served = load_file("served/model.safetensors")
    for name, trained in model.state_dict().items():
        if name.endswith("proj.weight"):
            assert served[name].dtype == torch.float8_e4m3fn
            decoded = served[name].float() * torch.kron(served[f"{name}_scale_inv"].float(), torch.ones(16, 16))
            assert torch.allclose(decoded, trained, rtol=2**-4, atol=1e-4)
            trained.copy_(decoded)
    cases = {"ranks": generating("ranks", "sharded_state", 4), "run": generating("run", "shardwright", like="packed")}
    assert by_vllm("generate", cases) == {"ranks": [greedy(model)] * 4, "run": [greedy(model)] * 2}
