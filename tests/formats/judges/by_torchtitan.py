"""torchtitan as the judge: its CheckpointManager saves and loads its models, and its adapters rename them."""

import importlib
import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch
from ranks import main, save
from torch.distributed.checkpoint.stateful import Stateful
from torchtitan.components.checkpointer.dcp import CheckpointManager
from torchtitan.config.parallelism import ParallelismConfig

# The linear attention's kernels need a GPU even to be imported, and are not run here.
sys.modules["attn_gym.linear.short_conv.cute"] = MagicMock()

DIM, VOCAB, LENGTH = 16, 24, 32
ALONE = {"attn_backend": "flex", "enable_sp": False}
DEBUG = {"attn_backend": "flex", "seq_len": LENGTH, "parallelism": ParallelismConfig()}
GROUPED = {"n_heads": 4, "n_kv_heads": 2, "head_dim": 8}
SIZES = {"hidden_size": DIM, "vocab_size": VOCAB, "num_hidden_layers": 2, "num_attention_heads": 4,
         "num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 12, "max_position_embeddings": LENGTH,
         "tie_word_embeddings": False}  # fmt: skip
MIXTURE = {"moe_intermediate_size": 6, "num_experts_per_tok": 2}


def flavors(package):
    return importlib.import_module(f"torchtitan.models.{package}.flavors")


def shrunk(debug, layers, **changes):
    """A debugging model's config, with other blocks."""
    norm = replace(debug.norm, **{"dim" if hasattr(debug.norm, "dim") else "normalized_shape": DIM})
    table = replace(debug.tok_embeddings, num_embeddings=VOCAB, embedding_dim=DIM)
    head = replace(debug.lm_head, in_features=DIM, out_features=VOCAB)
    return replace(
        debug, dim=DIM, vocab_size=VOCAB, layers=layers, norm=norm, tok_embeddings=table, lm_head=head, **changes
    )


def rope_of(debug, size):
    return replace(debug.layers[0].attention.rope, dim=size)


def llama():
    debug = flavors("llama3")._debugmodel(**DEBUG)
    layers = flavors("llama3")._build_llama3_layers(
        n_layers=2, dim=DIM, n_heads=4, n_kv_heads=2, hidden_dim=12, rope=rope_of(debug, 4), **ALONE
    )
    return "llama3", shrunk(debug, layers), SIZES | {"model_type": "llama", "head_dim": 4}


def qwen3():
    debug = flavors("qwen3")._debugmodel(**DEBUG)
    layers = flavors("qwen3")._build_qwen3_layers(
        n_layers=2, dim=DIM, hidden_dim=12, rope=rope_of(debug, 8), **GROUPED, **ALONE
    )
    return "qwen3", shrunk(debug, layers), SIZES | {"model_type": "qwen3", "tie_word_embeddings": True}


def qwen3_moe():
    debug = flavors("qwen3")._debugmodel_moe(**DEBUG)
    layers = flavors("qwen3")._build_qwen3_moe_layers(
        n_layers=2, dim=DIM, moe_hidden_dim=6, num_experts=4, top_k=2, rope=rope_of(debug, 8), enable_ep=False,
        **GROUPED, **ALONE
    )  # fmt: skip
    config = {"model_type": "qwen3_moe", "num_experts": 4, "norm_topk_prob": True}
    return "qwen3", shrunk(debug, layers), SIZES | MIXTURE | config


def gpt_oss():
    module = flavors("gpt_oss")
    debug = module._debugmodel(**DEBUG)
    with patch.object(module, "_make_gptoss_attn_config", partial(module._make_gptoss_attn_config, **GROUPED)):
        layers = module._build_gptoss_layers(
            n_layers=2, dim=DIM, hidden_dim=12, num_experts=4, top_k=2, load_balance_coeff=None, rope=rope_of(debug, 8),
            enable_ep=False, **ALONE
        )  # fmt: skip
    return (
        "gpt_oss",
        shrunk(debug, layers),
        SIZES | {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2},
    )


def latent_blocks(build, debug, query_rank, **more):
    layers = build(
        n_layers=2, n_dense_layers=1, dim=DIM, n_heads=4, q_lora_rank=query_rank, kv_lora_rank=10, qk_nope_head_dim=6,
        qk_rope_head_dim=4, v_head_dim=5, mscale=1.0, dense_hidden_dim=12, moe_hidden_dim=6, num_experts=4,
        num_shared_experts=2, router_top_k=2, router_score_func=flavors("deepseek_v3").Sigmoid.Config(),
        router_route_norm=True, rope=rope_of(debug, 4), enable_ep=False, **ALONE, **more
    )  # fmt: skip
    config = {"model_type": "deepseek_v3", "q_lora_rank": query_rank or None, "kv_lora_rank": 10, "qk_nope_head_dim": 6,
              "qk_rope_head_dim": 4, "v_head_dim": 5, "head_dim": 4, "num_key_value_heads": 4, "n_routed_experts": 4,
              "n_shared_experts": 2, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}  # fmt: skip
    return layers, SIZES | MIXTURE | config


def deepseek_v3(query_rank=7, predictors=1):
    module = flavors("deepseek_v3")
    debug = module._debugmodel(**DEBUG)
    layers, config = latent_blocks(module._build_dsv3_layers, debug, query_rank)
    further = module._build_mtp_layers(layers[-1], dim=DIM, num_mtp_layers=predictors, enable_sp=False)
    return "deepseek_v3", shrunk(debug, layers, mtp_layers=further), config | {"num_nextn_predict_layers": predictors}


def kimi_k25():
    module = flavors("kimi_k2_7")
    debug = module._debugmodel(**DEBUG)
    first = module._first_layer_sharding(enable_sp=False, multimodal=True)
    layers, text = latent_blocks(module._build_kimi_layers, debug, 7, first_layer_sharding_config=first)
    tower = module._vision_encoder_config(
        dim=16, ffn_dim=12, num_layers=1, num_heads=2, patch_size=2, init_pos_emb_height=4, init_pos_emb_width=4,
        text_hidden_size=DIM
    )  # fmt: skip
    vision = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2,
              "patch_size": 2, "pos_emb_height": 4, "pos_emb_width": 4}  # fmt: skip
    config = {"model_type": "kimi_k25", "text_config": text, "vision_config": vision, "projection_hidden_size": 16,
              "tie_word_embeddings": False}  # fmt: skip
    return "kimi_k2_7", shrunk(debug, layers, vision_encoder=tower), config


def qwen3_5(is_sparse):
    """The mixture has the vision tower, and the dense one is the language model alone."""
    module = flavors("qwen3_5")
    debug = module._debugmodel_moe(**DEBUG)
    rope = replace(debug.layers[-1].attention.rope, dim=6, mrope_section=[1, 1, 1])
    both = {"n_layers": 2, "dim": DIM, "rotary_dim": 6, "rope": rope, "n_key_heads": 2, "n_value_heads": 4,
            "key_head_dim": 64, "value_head_dim": 64, "full_attention_interval": 2, "has_vision_encoder": is_sparse,
            **GROUPED, **ALONE}  # fmt: skip
    text = SIZES | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2,
                    "linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64,
                    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.75,
                                        "mrope_section": [1, 1, 1]}}  # fmt: skip
    if not is_sparse:
        layers = module._build_qwen35_layers(hidden_dim=12, **both)
        return "qwen3_5", shrunk(debug, layers, vision_encoder=None), text | {"model_type": "qwen3_5_text"}
    layers = module._build_qwen35_moe_layers(
        moe_hidden_dim=6, num_experts=4, top_k=2, shared_expert_hidden_dim=10, enable_ep=False, **both
    )
    vision = {"num_heads": 2, "patch_size": 2, "temporal_patch_size": 2, "spatial_merge_size": 2,
              "out_hidden_size": DIM, "num_position_embeddings": 16}  # fmt: skip
    tower = module._qwen35_vision_encoder_config(dim=8, ffn_dim=12, num_layers=1, **vision)
    text |= MIXTURE | {"model_type": "qwen3_5_moe_text", "num_experts": 4, "shared_expert_intermediate_size": 10}
    vision |= {"hidden_size": 8, "intermediate_size": 12, "depth": 1}
    config = {"model_type": "qwen3_5_moe", "text_config": text, "vision_config": vision, "tie_word_embeddings": False}
    return "qwen3_5", shrunk(debug, layers, vision_encoder=tower), config


def deepseek_v4():
    debug = flavors("deepseek_v4")._debugmodel(n_mtp_layers=1, seq_len=LENGTH, parallelism=ParallelismConfig())
    config = {"model_type": "deepseek_v4", "hidden_size": 256, "vocab_size": 2048, "num_hidden_layers": 4,
              "num_attention_heads": 16, "head_dim": 256, "qk_rope_head_dim": 32, "q_lora_rank": 128,
              "o_lora_rank": 128, "o_groups": 2, "compress_ratios": [0, 0, 4, 128], "sliding_window": 16,
              "index_n_heads": 8,
              "index_head_dim": 64, "index_topk": 16, "moe_intermediate_size": 256, "n_routed_experts": 4,
              "num_experts_per_tok": 3, "num_hash_layers": 2, "hc_mult": 4, "num_nextn_predict_layers": 1}  # fmt: skip
    return "deepseek_v4", debug, config


def muse_glimmer():
    debug = flavors("muse_glimmer")._muse_glimmer_debugmodel_mm(**DEBUG)
    text = {"model_type": "muse_glimmer_text", "hidden_size": 256, "vocab_size": 2048, "num_hidden_layers": 8,
            "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "sliding_window": 128,
            "intermediate_size": debug.layers[0].feed_forward.w2.in_features}  # fmt: skip
    vision = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4,
              "pos_emb_height": 2, "pos_emb_width": 2}  # fmt: skip
    config = {"model_type": "muse_glimmer", "text_config": text, "vision_config": vision, "out_hidden_size": 256,
              "projector_hidden_size": 128}  # fmt: skip
    return "muse_glimmer", debug, config


MODELS = {
    "llama": llama,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "gpt_oss": gpt_oss,
    "deepseek_v3": deepseek_v3,
    "deepseek_v3_lite": partial(deepseek_v3, query_rank=0, predictors=0),
    "deepseek_v4": deepseek_v4,
    "kimi_k25": kimi_k25,
    "qwen3_5_text": partial(qwen3_5, is_sparse=False),
    "qwen3_5_moe": partial(qwen3_5, is_sparse=True),
    "muse_glimmer": muse_glimmer,
}


class Nothing(Stateful):
    """Stands for the optimizer and the scheduler."""

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def manager(model, folder, **options):
    config = CheckpointManager.Config(keep_latest_k=0, **options)
    return CheckpointManager(config, model_parts=[model], optimizers=Nothing(), lr_schedulers=Nothing(), ema=None,
                             extra_states={}, sd_adapter=None, base_folder=str(folder))  # fmt: skip


def filled(config, seed):
    model = config.build()
    torch.manual_seed(seed)
    for tensor in model.state_dict().values():
        tensor.normal_(0, 0.2) if tensor.is_floating_point() else tensor.random_(0, 4)
    return model


def write(folder, *names):
    """For each model, `checkpoint` is torchtitan's save, and `adapted` what its adapter makes of that."""
    for name in names or MODELS:
        package, config, described = MODELS[name]()
        model, adapted = filled(config, 1), Path(folder) / name / "adapted"
        manager(model, adapted.parent, interval=1).save(1)
        module = importlib.import_module(f"torchtitan.models.{package}.state_dict_adapter")
        (adapter,) = (one for one in vars(module).values() if getattr(one, "__module__", "") == module.__name__)
        tensors = adapter(config, None).to_hf(model.state_dict())
        save(tensors, adapted / "model.safetensors")
        (adapted / "config.json").write_text(json.dumps(described | {"dtype": "float32"}) + "\n")


def load(folder):
    """Loads the checkpoint in each subfolder into the model of that name. Notes the tensors that are not as saved."""
    wrong = {}
    for ours in sorted(Path(folder).iterdir()):
        config = MODELS[ours.name]()[1]
        expected, model = filled(config, 1).state_dict(), filled(config, 2)
        manager(model, ours / "unused", initial_load_path=str(ours.resolve())).load()
        wrong[ours.name] = [key for key, value in model.state_dict().items() if not torch.equal(value, expected[key])]
    (Path(folder) / "wrong.json").write_text(json.dumps(wrong))


if __name__ == "__main__":
    main(write, load)
