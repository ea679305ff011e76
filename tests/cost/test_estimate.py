"""One layout's memory and time, against arithmetic done here from the model's sizes."""

import json

import pytest
from estimating import EIGHT_B, EIGHT_B_PARAMETERS, GIB, MIXTURE, PLAIN_GPU, config, flags, plain
from pytest import approx
from support import BUILD, ROOT, SANITIZED, refused, sw, sw_json, write

H, FFN, KV, VOCAB, SEQ = 4096, 14336, 1024, 128256, 4096
PRODUCTS = 2 * H * H + 2 * H * KV + 3 * H * FFN
BLOCK = PRODUCTS + 2 * H
# Two norms' inputs and outputs, q, k, v, attention's output, gate, up and their product.
KEPT = 2 * SEQ * (6 * H + 2 * KV + 3 * FFN)
H100 = ("--gpu", "H100-80GB")


def part(answer, name, stage=0):
    return answer["stages"][stage]["parts_gib"][name] * GIB


@pytest.fixture(autouse=True)
def model():
    return config()


@pytest.mark.parametrize(("zero", "sizes"), [(0, (2, 4, 12)), (1, (2, 4, 3)), (2, (2, 1, 3)), (3, (0.5, 1, 3))])
def test_zero_cuts_the_state_over_dp_and_cp(zero, sizes):
    answer = plain(dp=2, cp=2, zero=zero)
    assert [part(answer, name) / EIGHT_B_PARAMETERS for name in ("weights", "gradients", "optimizer")] == approx(sizes)


def test_fsdp_cuts_within_each_replica():
    assert part(plain(fsdp=4, dp=2), "optimizer") == approx(12 * EIGHT_B_PARAMETERS / 4)


def test_a_tied_table_is_held_once_by_one_stage_and_twice_by_two():
    config(tie_word_embeddings=True)
    assert part(plain(), "weights") == approx(2 * (EIGHT_B_PARAMETERS - VOCAB * H))
    staged = plain(pp=2)
    assert part(staged, "weights") + part(staged, "weights", 1) == approx(2 * EIGHT_B_PARAMETERS)


def test_each_stage_has_its_own_layers_ends_and_micro_batches():
    config(num_hidden_layers=8)
    answer = plain(pp=4, layers="1,2,2,3", global_batch=8)
    ends = [VOCAB * H, 0, 0, VOCAB * H + H]
    for stage, blocks in enumerate([1, 2, 2, 3]):
        assert part(answer, "weights", stage) == approx(2 * (blocks * BLOCK + ends[stage]))
        after_blocks = 2 * 2 * SEQ * H * (stage == 3)
        assert part(answer, "activations", stage) == approx((4 - stage) * blocks * KEPT + after_blocks, rel=1e-3)
        assert part(answer, "logits", stage) == 4 * SEQ * VOCAB * (stage == 3)
    assert answer["fullest_stage"] == 3
    assert answer["needed_gib"] == approx(sum(answer["stages"][3]["parts_gib"].values()))


def test_fewer_micro_batches_than_stages():
    assert part(plain(pp=4, global_batch=2), "activations") == approx(2 * 8 * KEPT, rel=1e-3)


def test_activations_under_tp_cp_and_recomputation():
    def kept(**options):
        return part(plain(pp=2, global_batch=options.pop("micro_batch", 1), **options), "activations") / 16

    assert kept(tp=4, sequence_parallel=True) == approx(KEPT / 4, rel=1e-3)
    assert kept(tp=4) == approx(KEPT / 4 + 2 * SEQ * 4 * H * 3 / 4, rel=1e-3)
    assert kept(tp=2, cp=4, sequence_parallel=True) == approx(KEPT / 8, rel=1e-3)
    assert kept(recompute="full") == approx(2 * SEQ * H, rel=1e-3)
    assert kept(attention="plain") == approx(KEPT + 4 * 32 * SEQ * SEQ, rel=1e-3)
    assert kept(attention="plain", recompute="selective") == approx(KEPT, rel=1e-3)


def test_compute_is_the_flops_over_the_rate():
    products = 2 * SEQ * PRODUCTS * 32
    attention = 2 * 2 * H * SEQ * (SEQ + 1) / 2 * 32
    head = 2 * SEQ * VOCAB * H
    answer = plain(micro_batch=2, global_batch=6)
    assert answer["step_s"] == approx(6 * (3 * products + 3.5 * attention + 3 * head) / 100e12)
    assert answer["utilisation"] == approx(6 * 3 * (products + attention + head) / 100e12 / answer["step_s"])
    assert plain(recompute="full")["step_s"] == approx((4 * products + 4.5 * attention + 3 * head) / 100e12)
    assert plain(precision="fp8")["step_s"] == approx((1.5 * products + 3.5 * attention + 3 * head) / 100e12)


def test_transfers_are_the_bytes_over_the_link():
    # Two all-reduces a block each way, and the embedding's.
    assert plain(tp=4)["parts_s"]["tp"] == approx(2 * 65 * 2 * 3 / 4 * (2 * SEQ * H) / 100e9)
    assert plain(dp=8, zero=0)["parts_s"]["dp"] == approx(2 * 7 / 8 * 4 * EIGHT_B_PARAMETERS / 100e9)
    # With tp filling each node, a ring over dp has one network card.
    shard = (EIGHT_B_PARAMETERS - 65 * H) / 8 + 65 * H
    assert plain(tp=8, dp=4, zero=1)["parts_s"]["dp"] == approx(3 / 4 * (4 + 2) * shard / 10e9)


@pytest.mark.parametrize(("vpp", "batches"), [(1, 8), (1, 400), (2, 8), (4, 400)])
def test_the_bubble_of_equal_stages(vpp, batches):
    config(vocab_size=8)
    time = plain(pp=4, vpp=vpp, global_batch=batches)["parts_s"]
    assert time["bubble"] / (time["compute"] + time["pp"]) == approx(3 / (vpp * batches), rel=0.01)


def test_experts_are_dealt_and_only_the_chosen_ones_work():
    config(**MIXTURE)
    expert, rest = 3 * H * FFN, 4 * (BLOCK - 3 * H * FFN + 8 * H) + 2 * VOCAB * H + H
    answer = plain(dp=8, ep=4)
    assert part(answer, "weights") == approx(2 * (rest + 4 * 2 * expert))
    assert part(answer, "optimizer") == approx(12 * (rest / 8 + 4 * 2 * expert / 2))
    # Each token goes to two experts and back, in both passes, and a quarter stay at home.
    assert answer["parts_s"]["ep"] == approx(4 * 2 * 2 * 3 / 4 * (2 * 2 * SEQ * H) / 100e9, rel=0.01)
    whole = plain(tp=2, dp=4, ep=8, sequence_parallel=True)
    assert part(whole, "weights") == approx(2 * (rest / 2 + 4 * expert), rel=1e-3)
    config(num_hidden_layers=4, intermediate_size=2 * FFN)
    assert answer["parts_s"]["compute"] == approx(plain()["step_s"], rel=1e-3)


def test_training_starts_from_plain_weights():
    config(quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 128})
    assert part(plain(), "weights") == approx(2 * EIGHT_B_PARAMETERS)


def test_a_family_of_ones_own_is_estimated():
    steps = '["x = x + attention(attention_norm(x))", "x = x + mlp(mlp_norm(x))", "x = x + mlp(mlp_norm(x))"]'
    twice = plain(plugin=write("twice.toml", f'extends = "llama"\nblocks.decoder.steps = {steps}'), family="twice")
    once = plain()
    assert twice["step_s"] - once["step_s"] == approx(32 * 3 * 2 * SEQ * 3 * H * FFN / 100e12)
    assert part(twice, "weights") == part(once, "weights")


def test_a_strangers_layer_is_estimated():
    config(model_type="gpt2", n_embd=H, num_hidden_layers=2, n_head=32, adapter_width=512, n_positions=SEQ)
    plugins = f"{BUILD}/tests/adapter.so", ROOT / "docs/examples/layer/gpt2_adapter.toml"
    write("job.toml", f"plugins.paths = {list(map(str, plugins))}")
    adapted, usual = plain(config="job.toml", family="gpt2_adapter"), plain()
    assert adapted["step_s"] - usual["step_s"] == approx(2 * 3 * 2 * SEQ * 2 * H * 512 / 100e12)
    assert part(adapted, "weights") - part(usual, "weights") == approx(2 * 2 * 2 * H * 512, rel=0.01)
    assert part(adapted, "activations") - part(usual, "activations") >= 2 * 2 * SEQ * (H + 512)


def test_the_embedding_and_the_loss_may_have_cells_to_themselves():
    config(num_hidden_layers=2)
    assert [stage["blocks"] for stage in plain(pp=4)["stages"]] == [0, 1, 1, 0]


def test_near_the_limit_is_tight():
    needed = plain()["needed_gib"]
    assert plain(memory=f"{needed * 1.06}GiB")["verdict"] == "fits"
    assert plain(memory=f"{needed * 1.04}GiB")["verdict"] == "tight"
    assert plain(memory=f"{needed * 1.04}GB", status=1)["verdict"] == "does not fit"


def test_an_estimate_says_how_far_it_was_checked():
    text = sw("estimate", "model", *flags(gpu="A100-80GB", gpus=8, tp=8, seq="1k")).stdout
    assert "% mean error on" in text and "outside what was checked: gpu A100-80GB" in text and "seq below 4,096" in text
    assert plain()["accuracy"] == {"time": None, "memory": None}


def test_a_gpu_file_may_extend_a_shipped_one():
    write("slow.toml", 'extends = "H100-80GB"\nnetwork_gb_per_s = 5')
    slow, usual = (sw_json("estimate", "model", *flags(gpu=gpu, gpus=64, tp=8)) for gpu in ("slow.toml", "h100"))
    assert slow["parts_s"]["dp"] > 2 * usual["parts_s"]["dp"] and slow["needed_gib"] == usual["needed_gib"]


@pytest.mark.skipif(SANITIZED, reason="Python cannot load a sanitized library")
def test_a_job_file_and_python_say_the_same():
    import shardwright

    write("job.toml", 'model = "model"\nseq = "8k"\nmesh.tp = 8\ncluster.gpu = "H200"\ntraining.zero = 2')
    answer = sw_json("estimate", "--config", "job.toml")
    assert answer == sw_json("estimate", "model", *flags(gpu="H200", tp=8, seq=8192, zero=2))
    assert shardwright.estimate("model", gpu="H200", tp=8, seq=8192, zero=2).items() >= answer.items()
    found = shardwright.search("model", gpu="H200", gpus=8, tp=8, global_batch=1, export="torchtitan")
    assert "tensor_parallel_degree = 8" in found["layouts"][0]["launch"]


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (("--gpu", "H100-80G"), ["unknown GPU", "--gpu", "did you mean `H100-80GB`"]),
        ((), ["no GPU is given", "B200"]),
        ((*H100, "--gpus", 8, "--global-batch", 20), ["does not divide over dp 8", "--global-batch", "16 or 24"]),
        ((*H100, "--gpus", 12, "--tp", 8), ["12 GPUs cannot be laid out", "8 or 16 GPUs"]),
        ((*H100, "--gpus", 8, "--ep", 3), ["ep 3 does not fit", "ep 1, 2, 4, 8"]),
        ((*H100, "--gpus", 8, "--ep", 2), ["no experts"]),
        ((*H100, "--pp", 64), ["cannot deal 32 blocks", "up to 34"]),
        ((*H100, "--tp", 64), ["32 query heads"]),
        ((*H100, "--zero", 4), ["unknown ZeRO stage `4`", "0, 1, 2, 3"]),
        ((*H100, "--stack", "torchtitan+compiled"), ["no option `compiled`", "did you mean `compile`"]),
        ((*H100, "--seq", 10**12), ["too large", "up to 16777216"]),
        ((*H100, "--memory", 80), ["80GB or 80GiB"]),
        ((*H100, "--serve", "--zero", 3), ["--serve takes no --zero"]),
        (("--gpu", "A100-80GB", "--precision", "fp8"), ["A100-80GB has no fp8"]),
    ],
)
def test_refusals(words, says):
    refused("estimate", "model", *words, says=says)


def test_a_slip_in_a_gpu_file_is_pointed_at():
    write("own.toml", PLAIN_GPU.replace("sustained = 1", "sustained = 80"))
    refused("estimate", "model", "--gpu", "own.toml", says=["own.toml:6", "from 0.01 to 1"])
    write("own.toml", PLAIN_GPU.replace("network_gb_per_s = 10", ""))
    refused("estimate", "model", "--gpu", "own.toml", "--gpus", 16, says=["network_gb_per_s"])


def test_balancing_a_model_feeds_estimate_and_plan():
    layout = flags(gpu="H100-80GB", pp=2, seq="16k", global_batch=4, tp=2)
    config(num_hidden_layers=48)
    assert sw_json("estimate", "model", *layout, status=1)["verdict"] == "does not fit"
    balanced = sw_json("balance", "model", *layout, "-o", "plan.json")
    answer = sw_json("estimate", "model", *layout, "--stage-plan", "plan.json")
    assert answer["verdict"] == "fits" and answer["stages"][0]["recomputed"] > 0
    assert answer["step_s"] == approx(balanced["step_time"], rel=0.02)
    assert answer["step_s"] < sw_json("estimate", "model", *layout, "--recompute", "full")["step_s"]
    cells = sw_json("plan", "model", "--stage-plan", "plan.json")["cells"]
    assert [len(cell) for cell in cells] == [stage["blocks"] for stage in answer["stages"]]
    refused("balance", "model", "--pp", 2, says=["is a model", "--gpu"])


def test_a_language_model_inside_a_multimodal_config():
    write("nested.json", json.dumps({"model_type": "llava", "text_config": EIGHT_B}))
    write("plain.json", json.dumps(EIGHT_B))
    layout = ("--gpu", "H200", "--gpus", 8, "--tp", 8)
    assert sw_json("estimate", "nested.json", *layout)["stages"] == sw_json("estimate", "plain.json", *layout)["stages"]


def test_the_backward_pass_is_priced_as_it_is_derived():
    def tp_bytes(**options):
        return plain(tp=2, **options)["parts_s"]["tp"] * 100e9

    # Once a step, whatever the count of micro-batches, the norms' gradients are summed in fp32.
    one, two = (tp_bytes(sequence_parallel=True, global_batch=batches) for batches in (1, 2))
    assert 2 * one - two == approx(4 * 65 * H)
    config(num_key_value_heads=1)
    one, two = (tp_bytes(global_batch=batches) for batches in (1, 2))
    assert 2 * one - two == approx(4 * 32 * 2 * 128 * H)
    # Only the embedding sends going forward, and only the output layer going back. So the last stage has 65 too.
    config()
    assert tp_bytes(pp=2, global_batch=1) == approx(65 * 2 * SEQ * H)
