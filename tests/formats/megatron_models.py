"""Small models of the types that Megatron trains, as transformers saves them and as their makers add to them."""

IDS = [[3, 17, 5, 30, 11, 2, 36, 8]]
SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 4,
         "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 64, "rms_norm_eps": 1e-3,
         "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}  # fmt: skip
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 50.0}
SPARSE = {"moe_intermediate_size": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1,
          "first_k_dense_replace": 1, "n_shared_experts": 2, "routed_scaling_factor": 1.5}  # fmt: skip
LATENT = SPARSE | {"num_key_value_heads": 4, "head_dim": 4, "q_lora_rank": None, "kv_lora_rank": 8,
                   "qk_nope_head_dim": 2, "qk_rope_head_dim": 4, "v_head_dim": 8, "rms_norm_eps": 1e-6}  # fmt: skip
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4,
         "linear_key_head_dim": 4, "linear_value_head_dim": 6, "linear_conv_kernel_dim": 3,
         "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5}}  # fmt: skip
QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 4, "shared_expert_intermediate_size": 6}
TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2, "out_hidden_size": 16,
         "num_position_embeddings": 4}  # fmt: skip
# By name: the model type, its config, and whether it has a prediction layer.
MODELS = {
    "deepseek_v3": ("deepseek_v3", LATENT | {"q_lora_rank": 6, "num_nextn_predict_layers": 1}, True),
    "moonlight": ("deepseek_v3", LATENT | {"num_nextn_predict_layers": 1}, False),
    "deepseek_v2": ("deepseek_v2", LATENT | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}, False),
    "glm4_moe": ("glm4_moe", SPARSE | {"attention_bias": True, "use_qk_norm": True,
                                       "num_nextn_predict_layers": 1}, True),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 3, "swiglu_limit": 1.5,
                            "rope_parameters": YARN | {"truncate": False}}, False),
    "qwen2_moe": ("qwen2_moe", QWEN, False),
    "qwen3_next": ("qwen3_next", DELTA | QWEN, True),
    "qwen3_5_text": ("qwen3_5_text", DELTA | {"tie_word_embeddings": True}, False),
    "qwen3_5_moe": ("qwen3_5_moe", DELTA | QWEN | {"mtp_num_hidden_layers": 1}, True),
}  # fmt: skip


def random_model(model_type, settings):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    if model_type == "qwen3_5_moe":
        config = AutoConfig.for_model(model_type, text_config=SIZES | settings, vision_config=TOWER)
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | settings))
    for key, values in model.state_dict().items():
        values.uniform_(0, 0.2) if "correction" in key else values.normal_(0, 0.4)
        # Megatron holds one norm less 1, in f32. Coarse values survive that, and the kept files pack well.
        values.copy_((values * 64).round() / 64)
    return model.eval()


def add_prediction_layer(name, model, folder):
    """transformers drops these layers, so a model of one block stands in. Returns what the layer gives the head."""
    import torch
    from safetensors.torch import load_file, save_file

    model_type, settings, _ = MODELS[name]
    is_qwen = model_type.startswith("qwen")
    one = {"num_hidden_layers": 1} | ({"layer_types": ["full_attention"]} if is_qwen else {"first_k_dense_replace": 0})
    block = random_model(model_type.replace("5_moe", "5_moe_text"), settings | one)
    block.save_pretrained(f"{folder}_block")
    own = load_file(f"{folder}_block/model.safetensors")
    tensors = load_file(f"{folder}/model.safetensors")
    prefix = "mtp.layers.0." if is_qwen else "model.layers.2."
    tensors |= {prefix + key.split("layers.0.")[1]: values for key, values in own.items() if "layers.0." in key}
    parts = [torch.randn(16) * 0.4, torch.randn(16) * 0.4, torch.randn(16, 32) * 0.4, block.model.norm.weight.data]
    names = (["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"] if is_qwen
             else [prefix + part for part in ("enorm", "hnorm", "eh_proj", "shared_head.norm")])  # fmt: skip
    tensors |= {f"{key}.weight": values for key, values in zip(names, parts, strict=True)}
    if not is_qwen:
        tensors[prefix + "embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[prefix + "shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})

    ids = torch.tensor(IDS)
    inputs = [model.get_input_embeddings()(ids.roll(-1)), model.model(ids).last_hidden_state]
    eps = block.config.rms_norm_eps
    normed = [torch.nn.functional.rms_norm(x, (16,), w + is_qwen, eps) for x, w in zip(inputs, parts[:2], strict=True)]
    return block.model(inputs_embeds=torch.cat(normed, -1) @ parts[2].T).last_hidden_state


def write_source(name, folder):
    """Saves the model, and returns transformers' outputs."""
    import torch

    torch.manual_seed(0)
    model_type, settings, has_prediction_layer = MODELS[name]
    with torch.no_grad():
        model = random_model(model_type, settings)
        model.save_pretrained(folder)
        outputs = {"logits": model(torch.tensor(IDS)).logits.numpy()}
        if has_prediction_layer:
            outputs["predicted"] = add_prediction_layer(name, model, folder).numpy()
    return outputs
