"""The arguments that are written for a trainer describe the model, or the job is refused."""

import json
from pathlib import Path

import numpy as np
import pytest
from archives import torch_load
from judging import judge, written_by
from megatron_models import LATENT
from support import DATA, all_raw, llama, load, refused, sw, sw_json
from trained import converted

MEGATRON = ("--format", "megatron")
SAT = ("--format", "sat")
TITAN = ("--format", "dcp", "--output-names", "torchtitan")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
WINDOWED = {"model_type": "mistral", "sliding_window": 4, "max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("target", "config", "says"),
    [(MEGATRON, {"model_type": "gemma"}, "embedding_multiplier"),
     (MEGATRON, {"model_type": "granite", "logits_scaling": 8.0}, "logits_scaling"),
     (MEGATRON, {"model_type": "my_model"}, "my_model"),
     (MEGATRON, {"hidden_act": "gelu"}, "hidden_act"),
     (MEGATRON, {"is_causal": False}, "is_causal"),
     (MEGATRON, {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_scaling"),
     (MEGATRON, {"rope_scaling": YARN | {"attention_factor": 2.0}}, "attention_factor"),
     (SAT, {"hidden_act": "gelu"}, "hidden_act"),
     (SAT, {"rope_scaling": YARN}, "rope_scaling"),
     (SAT, WINDOWED, "sliding_window"),
     (SAT, {"head_dim": 16}, "hidden_size_per_attention_head"),
     (TITAN, {"hidden_act": "gelu"}, "hidden_act"),
     (TITAN, WINDOWED, "sliding_window")],
)  # fmt: skip
def test_a_model_that_the_trainer_would_take_for_another_is_refused_by_name(target, config, says):
    tensors = llama(**config)
    message = refused("split", "model", *target, "-o", "out", says=["another model", says])
    assert not Path("out").exists()
    waivers = message.split("another format; or ")[1].split(", if")[0].split()
    changed = sw_json("split", "model", *target, *waivers, "-o", "out", "--no-sync")["account"]["changed"]
    assert {entry["name"] for entry in changed} >= set(waivers[1::2])
    sw("merge", "out", *waivers, "-o", "back", "--no-sync")
    assert load("back/model.safetensors").keys() == tensors.keys()


def test_megatron_has_no_bias_on_attentions_output_alone():
    def without_mlp_biases(tensors):
        for name in [name for name in tensors if "mlp" in name and name.endswith("bias")]:
            del tensors[name]

    llama(bias=True, mlp_bias=False, change=without_mlp_biases)
    refused("split", "model", *MEGATRON, "-o", "out", says=["attention_bias", "--add-qkv-bias"])


def test_megatron_stops_at_constants_of_rope_scaling_that_it_lacks():
    sw("split", DATA / "llama", *MEGATRON, "-o", "out", "--no-sync")
    assert torch_load("out/release/common.pt")["args"].rope_type == "llama3"
    config = json.loads((DATA / "llama/config.json").read_text())
    assert converted("out/release")[0]["rope_scaling"] == config["rope_scaling"]


def test_a_run_to_be_resumed_keeps_the_model_that_its_arguments_describe():
    job = ("reshard", written_by("megatron") / "qwen2/dist", *MEGATRON, "--set", "rope_theta=7.0", "-o", "out")
    refused(*job, says=["rope_theta", "--weights-only"])
    sw(*job, "--weights-only")
    assert torch_load("out/release/common.pt")["args"].rotary_base == 7


def test_sat_gets_scaled_frequencies_and_stays_in_f32_for_them():
    llama(vocab=65, rope_theta=100.0, rope_scaling={"rope_type": "linear", "factor": 4.0})
    account = sw_json("split", "model", "--tp", 2, *SAT, "-o", "out", "--no-sync")["account"]
    assert "lm_head.weight" in {entry["name"] for entry in account["changed"]}
    stored = torch_load("out/1/mp_rank_00_model_states.pt")["module"]["mixins.rotary.rotary_emb.inv_freq"]
    assert np.allclose(stored, 100.0 ** -(np.arange(4) / 4) / 4)
    arguments = json.loads(Path("out/model_config.json").read_text())
    assert arguments["bf16"] is False and arguments["fp16"] is False
    Path("out/config.json").unlink()
    assert converted("out")[0]["rope_scaling"]["factor"] == 4
    assert all_raw("merged") == all_raw("model")


SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 4, "num_attention_heads": 4,
         "num_key_value_heads": 2, "head_dim": 4, "max_position_embeddings": 64, "rms_norm_eps": 1e-3,
         "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}  # fmt: skip
SPARSE = {"moe_intermediate_size": 4, "n_routed_experts": 8, "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2,
          "first_k_dense_replace": 1, "n_shared_experts": 2, "routed_scaling_factor": 1.5}  # fmt: skip
MODELS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 50.0}}),
    "yarn": ("qwen3", {"rope_parameters": YARN | {"rope_theta": 50.0}}),
    "mistral": ("mistral", {"sliding_window": 3}),
    "ministral": ("ministral", {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"] * 2}),
    "windowed": ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "phi3": ("phi3", {}),
    "gpt2": ("gpt2", {"num_key_value_heads": 4}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 4,
                                "mlp_only_layers": [1]}),
    "glm4_moe": ("glm4_moe", SPARSE | {"attention_bias": True, "use_qk_norm": True}),
    "deepseek": ("deepseek_v3", SPARSE | {"num_key_value_heads": 4, "rms_norm_eps": 1e-6, "q_lora_rank": 6,
                 "kv_lora_rank": 8, "qk_nope_head_dim": 2, "qk_rope_head_dim": 4, "v_head_dim": 8,
                 "rope_parameters": YARN | {"rope_theta": 50.0, "mscale": 1.0, "mscale_all_dim": 1.0}}),
    "moonlight": ("deepseek_v3", LATENT),
    "deepseek_v2": ("deepseek_v2", LATENT),
}  # fmt: skip


def test_megatron_and_a_derived_config_compute_what_transformers_does(peers):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    ids = torch.tensor([[3, 17, 5, 30, 11, 2, 36, 8]])
    expected = {}
    torch.manual_seed(0)
    for name, (model_type, config) in MODELS.items():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | config)).eval()
        for key, values in model.state_dict().items():
            values.uniform_(0, 0.2) if "correction" in key else values.normal_(0, 0.4)
        expected[name] = model(ids).logits.detach().numpy()
        model.save_pretrained(f"{name}_source")
        sw("split", f"{name}_source", "--tp", 2, *MEGATRON, "-o", name, "--no-sync")
        converted(f"{name}/release")
        derived = AutoModelForCausalLM.from_pretrained("merged")(ids).logits.detach().numpy()
        assert np.abs(derived - expected[name]).max() < 1e-4, name
    judge("megatron", "run", "{}", *(f"{name}/release" for name in MODELS))
    distances = {name: np.abs(load(f"{name}/logits.out")["logits"] - expected[name]).max() for name in MODELS}
    assert max(distances.values()) < 1e-4, distances
