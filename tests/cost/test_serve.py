"""What a server holds, against the textbook sizes of each kind of cache."""

from estimating import EIGHT_B_PARAMETERS, GIB, MIXTURE, config, flags
from pytest import approx
from support import refused, shared, sw_json


def served(status=0, gpu="H100-80GB", **options):
    return sw_json("estimate", "model", "--serve", *flags(gpu=gpu, **options), status=status)


def per_token(**options):
    return [rank["cache_bytes_per_token"] for rank in served(**options)["by_rank"]]


def test_the_tokens_that_fit():
    config()
    answer = served(seq="8k")
    assert answer["by_rank"][0]["weight_bytes"] == 2 * EIGHT_B_PARAMETERS
    assert answer["tokens"] == int((72 * GIB - 2 * EIGHT_B_PARAMETERS) / (32 * 2 * 1024 * 2))
    assert answer["sequences"] == answer["tokens"] // 8192
    assert served(seq="8k", precision="fp8")["tokens"] // 2 == answer["tokens"]
    assert served(seq="1024k", status=1)["sequences"] == 0
    assert served(memory="16GB", status=1)["tokens"] == 0


def test_repeated_kv_heads_count_on_every_rank_that_has_them():
    config(num_hidden_layers=1)
    assert per_token(tp=16) == [2 * 128 * 2] * 16
    config(num_hidden_layers=1, num_attention_heads=14, num_key_value_heads=2, head_dim=64)
    assert per_token(tp=3) == [256, 512, 256]
    assert served(tp=3)["fullest_rank"] == 1


def test_each_stage_caches_its_own_layers():
    config(num_hidden_layers=4)
    assert per_token(pp=2, layers="1,3") == [4096, 3 * 4096]


def test_a_window_bounds_the_cache():
    config(model_type="gemma2", num_hidden_layers=2, head_dim=128, sliding_window=1024)
    assert per_token(seq=8192) == [4096 * (1 + 1 / 8)]
    assert per_token(seq=512) == [4096 * 2]


def test_latent_attention_caches_the_latent_on_every_rank():
    config(model_type="deepseek_v3", num_hidden_layers=2, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64,
           v_head_dim=128)  # fmt: skip
    assert per_token(tp=2) == [2 * (512 + 64) * 2] * 2


def test_quantised_weights_have_their_packed_size():
    config(quantization_config={"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"})
    plain = 2 * 128256 * 4096 + 65 * 4096
    packed = (EIGHT_B_PARAMETERS - plain) * (0.5 + 2.5 / 128)
    assert served()["by_rank"][0]["weight_bytes"] == approx(2 * plain + packed)


def test_an_adapter_alone_is_refused():
    refused("estimate", shared("zoo/tiny/llama_lora"), "--serve", "--gpu", "H200", says=["a whole model's config.json"])


def test_experts_may_reuse_the_ranks_of_tp():
    config(**MIXTURE)
    assert served(tp=4, ep=4)["by_rank"] == served(tp=4)["by_rank"]
