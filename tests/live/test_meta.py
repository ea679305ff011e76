"""A model on the meta device reads its shards, and then computes what transformers' own loading gives."""

import copy
import json
import os

import accelerate
import peft
import pytest
import shardwright
import shardwright.torch as swt
import torch
import torch.distributed.checkpoint
import transformers
from mixtures import mixture
from processes import on_ranks
from safetensors.torch import load_file, save_file
from test_saving import llava, same_logits
from torch import nn
from training import batch, gathered, require_close, tiny


def empty(whole, dtype=torch.float32):
    config = copy.deepcopy(whole.config)
    with torch.device("meta"):
        return type(whole)._from_config(config, dtype=dtype).eval()


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


def test_each_way_to_be_empty_and_each_kind_of_model(tmp_path):
    rope = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 8, "rope_theta": 50.0}
    wholes = {
        "llama": (tiny("llama", tie_word_embeddings=True, rope_parameters=rope, max_position_embeddings=16), {"tp": 2}),
        "gemma": (tiny("gemma3_text", head_dim=8), {"fsdp": 2}),
        "partly real": (tiny("diffllama"), {"dp": 2}),
        "mixtral": (mixture("mixtral"), {"ep": 2}),
        "llava": (llava(), {"tp": 2}),
        "staged": (tiny("qwen3", tie_word_embeddings=True), {"pp": 2}),
    }
    for name, (whole, _) in wholes.items():
        whole.save_pretrained(tmp_path / name)
    (tmp_path / "job.toml").write_text('model = "llama"\n[mesh]\ntp = 2\n')

    def work():
        for name, (whole, layout) in wholes.items():
            model = swt.parallelize(empty(whole), weights=tmp_path / name, **layout)
            assert not any(one.is_meta for one in (*model.parameters(), *model.buffers()))
            if "pp" in layout:
                require_close("the loss", swt.step(model, **batch()), whole(**batch()).loss)
            else:
                same_logits(model, whole)
        whole = wholes["llama"][0]
        with accelerate.init_empty_weights():
            model = type(whole)(copy.deepcopy(whole.config))
        same_logits(swt.parallelize(model, tmp_path / "job.toml"), whole)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        model = type(whole).from_pretrained(tmp_path / "llama", device_map="meta", use_kernels=False)
        same_logits(swt.parallelize(model, tp=2), whole)
        narrow = swt.parallelize(empty(whole, torch.bfloat16), tmp_path / "job.toml")
        for name, one in narrow.named_parameters():
            assert torch.equal(gathered(one), whole.get_parameter(name).bfloat16())
        body = swt.parallelize(empty(whole.model), weights=tmp_path / "llama", fsdp=2)
        ids = batch()["input_ids"]
        require_close("the body's states", body(ids).last_hidden_state, whole.model(ids).last_hidden_state)
        same_logits(swt.parallelize(empty(whole), weights=tmp_path / "body", tp=2), whole)

    wholes["llama"][0].model.save_pretrained(tmp_path / "body")
    on_ranks(2, work)


def test_other_formats(tmp_path):
    dense, sparse = tiny("llama", intermediate_size=64), mixture("mixtral", 4)
    shardwright.split(saved(dense, tmp_path / "dense"), tp=2, format="megatron", output=tmp_path / "megatron")
    shardwright.split(saved(sparse, tmp_path / "sparse"), ep=2, output=tmp_path / "native")
    torch.distributed.checkpoint.save({"model": sparse.state_dict()}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    torch.save(sparse.state_dict(), tmp_path / "model.pt")
    (tmp_path / "megatron/config.json").unlink(missing_ok=True)

    def work():
        for whole, source in ((dense, "megatron"), (sparse, "native"), (sparse, "dcp"), (sparse, "model.pt")):
            same_logits(swt.parallelize(empty(whole), weights=tmp_path / source, tp=2), whole)
        model = swt.parallelize(mixture("mixtral", 4, initializer_range=0.1), fsdp=2)
        assert swt.load(model, tmp_path / "sparse") == 0
        same_logits(model, sparse)

    on_ranks(2, work)


def test_the_jobs_changes_are_applied_or_refused(tmp_path):
    base = tiny("llama")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(base), config).eval()
    folder, adapter = saved(base, tmp_path / "base"), saved(adapted, tmp_path / "adapter")

    rounded, name = copy.deepcopy(base), "model.layers.0.mlp.up_proj.weight"
    tensors = load_file(saved(base, tmp_path / "fp8") / "model.safetensors")
    tensors[name], tensors[name + "_scale_inv"] = (tensors[name] * 8).to(torch.float8_e4m3fn), torch.tensor([[0.125]])
    rounded.get_parameter(name).data = tensors[name].float() / 8
    save_file(tensors, tmp_path / "fp8/model.safetensors")
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    (tmp_path / "fp8/config.json").write_text(json.dumps(base.config.to_dict() | {"quantization_config": scheme}))

    def refuses(says, model, **settings):
        before = list(model.parameters())
        with pytest.raises(shardwright.Error, match=says):
            swt.parallelize(model, tp=2, **settings)
        assert all(a is b for a, b in zip(before, model.parameters(), strict=True))

    def from_fp8():
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.from_pretrained(tmp_path / "fp8")
            )

    def work():
        same_logits(swt.parallelize(empty(base), weights=folder, adapter=adapter, tp=2), adapted)
        model = swt.parallelize(from_fp8(), dequantise=True, tp=2)
        same_logits(model, rounded)
        swt.save(model, tmp_path / "run")
        mutator = [{"name": "cast", "dtype": "bf16"}]
        model = swt.parallelize(empty(base), weights=folder, mutator=mutator, tp=2)
        assert torch.equal(gathered(model.get_parameter(name)), base.get_parameter(name).bfloat16().float())
        new = peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["lm_head"])
        model = swt.parallelize(peft.get_peft_model(empty(base), new), weights=folder, tp=2)
        same_logits(model, base)
        assert all(gathered(one).any() for own, one in model.named_parameters() if "lora_A" in own)

        refuses("(?s)up_proj.weight_scale_inv.*dequantise=True", from_fp8())
        refuses("nothing says where its weights are", empty(base))
        refuses("(?s)it lacks.*adapter= this one", empty(base), weights=adapter)
        refuses("cannot apply `adapter`", base, adapter=adapter)
        refuses("cannot apply `mutator`", base, mutator=mutator)
        refuses("cannot apply `drop`", base, drop="lm_head")
        refuses("cannot apply `weights`", base, weights=folder)
        refuses("cannot apply `dtype`", base, dtype="bf16")
        refuses("cannot apply `quantise`", empty(base), weights=folder, quantise="fp8-block")
        refuses("cannot apply `set` to rope_theta", empty(base), weights=folder, set={"rope_theta": 5.0})
        swt.parallelize(copy.deepcopy(base), tp=2, set={"rope_theta": 10000}, dtype="f32", drop="mtp.**")
        model = empty(base)
        model.model.register_buffer("scale", torch.ones(2, device="meta"), persistent=False)
        refuses("model.scale would stay on the meta device", model, weights=folder)

    on_ranks(2, work)
    shardwright.merge(tmp_path / "run", output=tmp_path / "served")
    same_logits(type(base).from_pretrained(tmp_path / "served"), rounded)


def test_a_rank_reads_only_its_shards(tmp_path):
    def layers():
        return nn.Sequential(nn.Linear(1024, 1024), nn.BatchNorm1d(1024), nn.Linear(1024, 1024)).eval()

    def bytes_read():
        with open("/proc/self/io") as file:
            return int(file.readline().split()[1])

    whole, x = layers(), torch.randn(2, 1024)
    whole[1].running_mean.normal_()
    save_file(whole.state_dict(), tmp_path / "model.safetensors")

    def work():
        # The first time also reads code.
        for _ in range(2):
            with torch.device("meta"):
                model = layers()
            before = bytes_read()
            swt.parallelize(model, weights=tmp_path / "model.safetensors", fsdp=2)
            read = bytes_read() - before
        require_close("the output", model(x), whole(x))
        return read

    assert max(on_ranks(2, work)) < 0.7 * os.path.getsize(tmp_path / "model.safetensors")
