"""After a transfer, the target computes what the unsharded model does."""

import copy
import functools
import itertools
import multiprocessing
import os
import signal
import traceback

import peft
import pytest
import shardwright
import shardwright.torch as swt
import torch
import torch.distributed as dist
from mixtures import mixture, one_by_one
from processes import on_ranks
from safetensors.torch import load_file
from shardwright.torch._transfer import peers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from training import batch, gathered, require_close, tiny

LORA = functools.partial(peft.LoraConfig, r=3, lora_alpha=7, init_lora_weights=False, task_type="CAUSAL_LM")


def blank(whole):
    model = copy.deepcopy(whole)
    for tensor in model.state_dict().values():
        tensor.fill_(7)
    return model


def under_fsdp2(whole, mesh):
    model = copy.deepcopy(whole)
    for module in (*model.base_model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def require_same_outputs(model, whole, generates=False):
    ids = batch(99)["input_ids"]
    with torch.no_grad():
        require_close("the logits", model(input_ids=ids).logits, whole(input_ids=ids).logits)
    if generates:
        found, expected = (one.generate(ids[:1], max_new_tokens=4, do_sample=False) for one in (model, whole))
        assert torch.equal(found, expected)


def train(optimizer, model, batches):
    (sum(model(**one).loss for one in batches) / len(batches)).backward()
    optimizer.step()
    optimizer.zero_grad()


def trainers_to_servers(whole):
    rank, mesh = dist.get_rank(), DeviceMesh("cpu", [0, 1])
    model = under_fsdp2(whole, mesh) if rank < 2 else swt.parallelize(blank(whole), tp=2, ranks=[2, 3])
    ours, theirs = (torch.optim.SGD(one.parameters(), 0.1) for one in (model, whole))
    sync = swt.Transfer(*((model, None) if rank < 2 else (None, model)), checksum=True, bucket_bytes=20_000)
    for step in range(3):
        train(theirs, whole, [batch(2 * step), batch(2 * step + 1)])
        if rank < 2:
            train(ours, model, [batch(2 * step + rank)])
        assert sync().is_new_plan == (step == 0)
        if rank >= 2:
            require_same_outputs(model, whole, generates=step == 2)
    # One side alone changes its layout.
    if rank >= 2:
        model = sync.target = swt.parallelize(blank(whole), fsdp=2, ranks=[2, 3])
    assert sync().is_new_plan
    if rank >= 2:
        require_same_outputs(model, whole)


def test_from_fsdp2_to_tp_on_other_ranks():
    on_ranks(4, trainers_to_servers, tiny("qwen3", head_dim=8, num_key_value_heads=3, tie_word_embeddings=True))


def between_layouts(cases):
    for whole, source, target in cases:
        cut = swt.parallelize(blank(whole), **target)
        swt.transfer(swt.parallelize(copy.deepcopy(whole), **source), cut)
        require_same_outputs(cut, whole)
        plain = blank(whole)
        swt.transfer(cut, plain)
        torch.testing.assert_close(plain.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_between_layouts_on_the_same_ranks():
    cases = [
        (tiny("phi3"), {"fsdp": 2, "tp": 2}, {"tp": 4}),
        (tiny("llama", tie_word_embeddings=True), {"pp": 2, "tp": 2}, {"fsdp": 4}),
        (mixture("qwen3_moe"), {"ep": 2, "fsdp": 2}, {"tp": 2}),
    ]
    on_ranks(4, between_layouts, cases)


def between_arrangements(stacked, apart, files):
    swt.transfer(nn.parallel.DistributedDataParallel(stacked), apart)
    for source in (files, swt.parallelize(apart, fsdp=2)):
        cut = swt.parallelize(blank(stacked), tp=2)
        swt.transfer(source, cut)
        require_same_outputs(cut, stacked)
    saved = {name: torch.zeros_like(tensor) for name, tensor in files.items()}
    swt.transfer(cut, saved if dist.get_rank() else None)
    if dist.get_rank():
        torch.testing.assert_close(saved, files, rtol=0, atol=0)


def test_between_experts_one_by_one_and_stacked():
    stacked = mixture("mixtral", 4)
    stacked.save_pretrained("saved")
    files = load_file("saved/model.safetensors")
    assert "model.layers.0.block_sparse_moe.experts.3.w3.weight" in files
    on_ranks(2, between_arrangements, stacked, one_by_one(4), files)


def with_a_cut_buffer():
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(3, 5))
    del whole[0].bias
    whole[0].register_buffer("bias", torch.arange(5.0))
    cut, plain = (
        swt.parallelize(blank(whole), tp=2, rule=[{"match": "0", "kind": "linear", "mode": "col"}]),
        blank(whole),
    )
    swt.transfer(whole, cut)
    assert dict(cut.named_buffers())["0.bias"].tolist() == [[0, 1, 2], [3, 4]][dist.get_rank()]
    swt.transfer(cut, plain)
    torch.testing.assert_close(plain.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_buffer_that_is_cut():
    on_ranks(2, with_a_cut_buffer)


def to_an_engine(cases):
    rank, mesh = dist.get_rank(), DeviceMesh("cpu", [0, 1])
    for folder, (whole, engine) in cases.items():
        expected = load_file(f"{folder}/model-rank-{rank}-part-0.safetensors")
        # As named_parameters() has them: without the constants, and with a tied table under its first path.
        expected = {name: tensor for name, tensor in expected.items() if not name.endswith("_scale")}
        if folder == "tied":
            expected["model.embed_tokens.weight"] = expected.pop("lm_head.weight")
        with torch.inference_mode():
            held = {name: torch.full_like(tensor, 7) for name, tensor in expected.items()}
        source = under_fsdp2(whole, mesh)
        swt.transfer(source, held, tp=2, format=engine, bucket_bytes=4000)
        torch.testing.assert_close(held, expected, rtol=0, atol=0)
    plain = blank(whole)
    swt.transfer(held, plain, source_job={"tp": 2, "format": engine})
    require_same_outputs(plain, whole)
    name = "model.layers.0.self_attn.qkv_proj.weight"
    with pytest.raises(
        shardwright.Error, match=r"qkv_proj.weight is \[8, 48\] on rank 1\n.*gives that rank \[40, 48\]"
    ):
        swt.transfer(source, held | ({name: held[name][:8]} if rank else {}), tp=2, format=engine)
    with pytest.raises(shardwright.Error, match=f"lacks {name} on rank 1"):
        swt.transfer(source, {k: v for k, v in held.items() if k != name or not rank}, tp=2, format=engine)
    with pytest.raises(shardwright.Error, match=r"over 2 ranks\n.*given on rank 1"):
        swt.transfer(source, held if rank else None, tp=2, format=engine)


def test_to_an_engines_tensors():
    cases = {
        "tied": (tiny("qwen2", num_key_value_heads=1, tie_word_embeddings=True), "vllm"),
        "turned": (mixture("gpt_oss", 3), "vllm"),
        "computed": (tiny("mamba2", num_heads=4, head_dim=24, n_groups=2, state_size=4, num_hidden_layers=1), "vllm"),
        "renamed": (mixture("mixtral", 3), "sglang"),
    }
    for folder, (whole, engine) in cases.items():
        whole.save_pretrained(f"{folder}-whole")
        shardwright.split(f"{folder}-whole", folder, tp=2, format=engine, sync=False)
    on_ranks(2, to_an_engine, cases)


def with_adapters(cases, base):
    rank = dist.get_rank()
    for plain, config, layout in cases:
        torch.manual_seed(1)
        whole = peft.get_peft_model(copy.deepcopy(plain), config).eval()
        for name, parameter in whole.named_parameters():
            parameter.data *= 2 if "modules_to_save" in name else 1
        source, target = swt.parallelize(copy.deepcopy(whole), **layout), swt.parallelize(blank(plain), tp=2)
        swt.transfer(source, target, bucket_bytes=20_000)
        require_same_outputs(target, whole)

    torch.manual_seed(1)
    dora = peft.get_peft_model(copy.deepcopy(base), LORA(target_modules=["v_proj"], use_dora=True)).eval()
    same, target = blank(dora), blank(base)
    swt.transfer(dora, same)
    require_same_outputs(same, dora)
    with pytest.raises(shardwright.Error, match=r"(?s)on rank 0: .*adapter of model.layers.0.self_attn.v_proj.*merge_"):
        swt.transfer(None if rank else dora, target)
    tokens = peft.get_peft_model(copy.deepcopy(base), LORA(target_modules=["v_proj"], trainable_token_indices=[4]))
    with pytest.raises(shardwright.Error, match=r"adapter of model\.embed_tokens"):
        swt.transfer(tokens, target)
    tied = tiny("llama", tie_word_embeddings=True)
    table = peft.get_peft_model(copy.deepcopy(tied), LORA(target_modules=["embed_tokens"])).eval()
    with pytest.raises(shardwright.Error, match="the target ties them"):
        swt.transfer(table, tied)
    swt.transfer(table, target)
    require_same_outputs(target, table)
    dora.merge_adapter()
    with pytest.raises(shardwright.Error, match="v_proj do not mean the same"):
        swt.transfer(dora, same)
    swt.transfer(None if rank else dora, target)
    require_same_outputs(target, same)


def test_adapters_are_folded_or_refused():
    llama = tiny("llama")
    cases = [
        (llama, LORA(target_modules=["q_proj", "down_proj", "embed_tokens"], modules_to_save=["lm_head"]), {"pp": 2}),
        (tiny("gpt2"), LORA(target_modules=["c_attn"], fan_in_fan_out=True), {"tp": 2}),
        (mixture("mixtral", 3), LORA(target_modules=[], target_parameters=["gate_up_proj", "down_proj"]), {"ep": 2}),
        (mixture("gpt_oss", 3), LORA(target_modules=[], target_parameters=["gate_up_proj"]), {"fsdp": 2}),
    ]
    on_ranks(2, with_adapters, cases, llama)


def recorded_sends():
    sent, send = [], dist.isend

    def isend(tensor, **where):
        if where["tag"] == peers.DATA:
            sent.append(tensor)
        return send(tensor, **where)

    dist.isend = isend
    return sent


def on_the_wire():
    rank, sent = dist.get_rank(), recorded_sends()
    torch.manual_seed(0)
    values = torch.randn(64, 50)

    def send(source, target, **options):
        sent.clear()
        done = swt.transfer(source if rank < 2 else None, target if rank == 2 else None, **options)
        assert done.sent_bytes == sum(one.nbytes for one in sent)
        return done

    # Two replicas share the work, and the narrower type travels.
    for given, wanted in ((torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)):
        target = {name: torch.zeros(64, 50, dtype=wanted) for name in "ab"}
        done = send({"a": values.to(given), "b": -values.to(given)}, target)
        assert (done.sent_bytes, done.received_bytes) == ((6400, 0) if rank < 2 else (0, 12800))
        assert rank < 2 or torch.equal(target["b"], -values.to(given).to(wanted))
    # What is contiguous leaves from where it lies, even if one row is more than a message.
    target = {"a": torch.zeros(50, 64).T}
    send({"a": values}, target, bucket_bytes=8 * 120)
    assert all(one.nbytes <= 120 and one.untyped_storage().data_ptr() == values.data_ptr() for one in sent)
    assert len(sent) == (128 if rank == 0 else 0) and (rank < 2 or torch.equal(target["a"], values))
    # Buffers, of any type and of no dims. The plan is kept, and the values are not.
    norms = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    for turn in range(2):
        norms[0](values[:, :3])
        assert send(*norms).is_new_plan == (turn == 0)
        assert rank < 2 or all(map(torch.equal, *(one.state_dict().values() for one in norms)))

    def damaging(tensor, send=dist.isend, **where):
        return send(tensor.flip(0) if where["tag"] == peers.DATA else tensor, **where)

    dist.isend = damaging
    with pytest.raises(shardwright.Error, match=r"on rank 2: what came from rank 0 is damaged.*\n.*differs for a"):
        send({"a": values}, target, checksum=rank == 1)


def test_what_travels():
    on_ranks(3, on_the_wire)


def refusals():
    rank, mesh, ones = dist.get_rank(), DeviceMesh("cpu", [0, 1]), torch.ones(4)
    cut = distribute_tensor(torch.zeros(4), mesh, [Shard(0)])
    cases = {
        "transfer of b\n.*no place.*\n.*`drop`": ({"a": ones, "b": -ones}, {"a": cut}),
        "transfer of b\n.*no such tensor": ({"a": ones}, {"a": cut, "b": -ones}),
        "on rank 1: cannot transfer a\n.*meta": ({"a": ones.to("meta") if rank else ones}, {"a": cut}),
        "transfer a: .*Partial": ({"a": DTensor.from_local(ones, mesh, [Partial()])}, {"a": cut}),
        "disagree about a": ({"a": ones[rank:]}, {"a": cut}),
        "one is I64 and the other F32": ({"a": ones.long()}, {"a": cut}),
        "no rank of the source holds": (None if rank else {"a": cut + 1}, {"a": cut}),
        "target is not given on rank 1": ({"a": ones}, None if rank else {"a": cut}),
        "a differs between ranks 0, 1": ({"a": torch.full((2, 2), rank + 0.5)}, {"a": torch.zeros(2, 2)}),
        "has no source": (None, {"a": cut}),
        "it is a list": ([ones], {"a": cut}),
        # This one fails only once values move.
        "on rank 1: RuntimeError": (None if rank else {"a": ones}, {"a": ones[:1].expand(4)} if rank else None),
    }
    for words, sides in cases.items():
        with pytest.raises(shardwright.Error, match=words):
            swt.transfer(*sides)
    with pytest.raises(shardwright.Error, match="disagree about the transfer's job"):
        swt.transfer({"a": ones}, {"a": cut}, tp=rank + 1)
    for option in ("timeout", "bucket_bytes"):
        with pytest.raises(shardwright.Error, match=f"{option} is 0"):
            swt.transfer({"a": ones}, {"a": cut}, **{option: 0})
    assert not gathered(cut).any()
    done = swt.transfer({"a": ones, "b": -ones}, {"a": cut, "c": 2 * ones}, drop="b", keep=["c"])
    assert (done.dropped, done.kept) == (["b"], ["c"]) and gathered(cut).all()


def test_every_rank_hears_of_a_refusal_and_can_go_on():
    on_ranks(2, refusals)


def losing_a_peer(fate, has_cpu_backend):
    """Rank 2 both sends and receives."""
    rank, a, b = dist.get_rank(), {"a": torch.ones(10_000)}, {"b": torch.ones(10_000)}
    if not has_cpu_backend:
        peers.backends_of = lambda _group: {"other": "other"}
    move = functools.partial(swt.transfer, *[(a, None), (None, a | b), (b, a)][rank], bucket_bytes=4000)
    if fate != "never calls at all":
        move()

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    if rank == 2 and fate.startswith("never"):
        return signal.pause()
    if rank == 2 and fate == "dies before":
        die()
    if rank == 2:
        counter, receive = itertools.count(), dist.irecv
        dist.irecv = lambda *given, **where: die() if next(counter) == 40 else receive(*given, **where)
    # A death is seen at once, so the long limit would outlast the test.
    with pytest.raises(shardwright.Error) as caught:
        move(timeout=1 if fate.startswith("never") else 3600)
    return str(caught.value)


def survivors(*arguments):
    """What ranks 0 and 1 of three say. on_ranks would end them as soon as rank 2 has ended."""
    fork = multiprocessing.get_context("fork")
    said = fork.Queue()

    def main(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{os.getcwd()}/meeting", world_size=3, rank=rank)
        try:
            said.put(losing_a_peer(*arguments))
        except BaseException:
            said.put(traceback.format_exc())
        signal.pause()

    ranks = [fork.Process(target=main, args=(rank,)) for rank in range(3)]
    try:
        for rank in ranks:
            rank.start()
        return [said.get(timeout=120) for _ in range(2)]
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()


@pytest.mark.parametrize(
    ("fate", "has_cpu_backend", "words"),
    [
        ("dies before", True, "the transfer has lost rank 2,"),
        ("dies during", True, "the transfer has lost rank 2,"),
        ("never calls again", True, "the transfer has lost rank 2,"),
        ("dies during", False, "the transfer has lost rank 2,"),
        ("never calls at all", False, "the transfer's processes did not all meet"),
    ],
)
def test_a_peer_that_is_lost(fate, has_cpu_backend, words):
    for said in survivors(fate, has_cpu_backend):
        assert said.startswith(words), said
