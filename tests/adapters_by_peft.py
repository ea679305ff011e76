"""Adapters that PEFT trains on small models, each with what PEFT makes of it. Run this file to write those that are
kept in tests/data."""

import copy
import json
import shutil
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

IDS = np.arange(12).reshape(2, 6) * 5 % 17 + 3
SIZES = {"vocab_size": 24, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2,
         "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}  # fmt: skip
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 8, "tie_word_embeddings": False}
TIED = DECODER | {"tie_word_embeddings": True}
ENCODER = SIZES | {"max_position_embeddings": 16, "pad_token_id": 0}
MIXTRAL = DECODER | {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 12}
# Its gate_up_proj is square.
QWEN_MOE = DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
GPT_OSS = MIXTRAL | {"intermediate_size": 16, "sliding_window": 4}
GPT2 = {"vocab_size": 24, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16, "bos_token_id": 1,
        "eos_token_id": 2}  # fmt: skip
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8,
          "patch_size": 4}  # fmt: skip
LLAVA = {"text_config": DECODER | {"model_type": "llama"}, "image_token_id": 23,
         "vision_config": VISION | {"model_type": "clip_vision_model"}}  # fmt: skip
GEMMA3 = {"text_config": TIED, "vision_config": VISION, "mm_tokens_per_image": 4, "image_token_index": 23}
QWEN2_VL = {
    "text_config": SIZES | {"num_key_value_heads": 2, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4,
                                                                          "mrope_section": [2, 1, 1]}},
    "vision_config": {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 2},
}  # fmt: skip
NEMOTRON_H = DECODER | {"layers_block_type": ["attention", "moe"], "n_routed_experts": 3, "num_experts_per_tok": 2,
                        "moe_intermediate_size": 12, "moe_shared_expert_intermediate_size": 8}  # fmt: skip
DEEPSEEK_V4 = SIZES | {"head_dim": 16, "partial_rotary_factor": 0.5, "q_lora_rank": 8, "o_groups": 2, "o_lora_rank": 4,
                       "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12,
                       "layer_types": ["sliding_attention"] * 2, "mlp_layer_types": ["moe"] * 2}  # fmt: skip
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
TABLES = ["embed_tokens", "lm_head"]


@dataclass
class Case:
    base: str
    sizes: dict
    lora: dict = field(default_factory=dict)
    # The class that is trained, if it is another, and what it is loaded with.
    task: str | None = None
    loading: dict = field(default_factory=dict)
    # The rows that the vocabulary is resized to.
    rows: int | None = None
    saving: dict = field(default_factory=dict)
    # Whether the base is saved as it lies in memory.
    stacked: bool = False
    # Whether `forward` gives the class's logits.
    runs: bool = True

    @property
    def has_family(self):
        return not self.base.startswith("ModernBert")


def llama(sizes=DECODER, *, rows=None, saving=None, **lora):
    return Case("LlamaForCausalLM", sizes, lora, rows=rows, saving=saving or {})


def task(base, sizes, name, kind, *, labels=3, **lora):
    return Case(
        base, sizes, {"task_type": kind, "target_modules": None} | lora, name, {"num_labels": labels}, runs=False
    )


UNSAVED = {"save_embedding_layers": False}
CASES = {
    "dora": llama(use_dora=True, use_rslora=True, target_modules=["embed_tokens", "q_proj", "o_proj", "down_proj"],
                  rank_pattern={"o_proj": 3}, alpha_pattern={r"1\.mlp\.down_proj": 1}),
    "dora-conv1d": Case("GPT2LMHeadModel", GPT2, {"use_dora": True, "fan_in_fan_out": True,
                                                  "target_modules": ["c_attn", "c_proj"]}),
    "bias": llama(DECODER | {"attention_bias": True}, lora_bias=True, target_modules=["q_proj", "o_proj"]),
    "grown-copies": llama(TIED, rows=29, modules_to_save=TABLES),
    "grown-copied-table": llama(TIED, rows=29, modules_to_save=["embed_tokens"]),
    "grown-copies-tied": llama(TIED, rows=29, modules_to_save=TABLES, ensure_weight_tying=True),
    "grown-frozen": llama(TIED, rows=32),
    "grown-updated": llama(rows=29, target_modules=TABLES),
    "grown-bias": Case("PhiForCausalLM", SIZES, {"modules_to_save": TABLES}, rows=27),
    "shrunk": llama(rows=21, target_modules=["lm_head"], saving=UNSAVED),
    "tokens": llama(trainable_token_indices={"embed_tokens": [8, 3], "lm_head": [5]}),
    "tokens-grown": llama(TIED, rows=26, trainable_token_indices=[25, 8, 24]),
    "tokens-grown-alone": llama(TIED, rows=26, trainable_token_indices=[25, 8, 24], saving=UNSAVED),
    "grown-masked": Case("BertForMaskedLM", ENCODER, {"target_modules": ["query"]}, rows=27,
                         saving={"save_embedding_layers": True}, runs=False),
    "grown-masked-roberta": Case("RobertaForMaskedLM", ENCODER, {"target_modules": ["query"]}, rows=27, runs=False),
    "grown-masked-distilbert": Case("DistilBertForMaskedLM", {"vocab_size": 24, "dim": 16, "hidden_dim": 16,
                                    "n_layers": 2, "n_heads": 2}, {"target_modules": ["q_lin"]}, rows=27, runs=False),
    "score": task("Qwen2ForCausalLM", DECODER, "Qwen2ForSequenceClassification", "SEQ_CLS", labels=1),
    "score-tokens": task("LlamaForCausalLM", TIED, "LlamaForTokenClassification", "TOKEN_CLS"),
    "score-gemma3": task("Gemma3ForCausalLM", TIED, "Gemma3TextForSequenceClassification", "SEQ_CLS"),
    "answers-gpt2": task("GPT2LMHeadModel", GPT2, "GPT2ForQuestionAnswering", "QUESTION_ANS", labels=2),
    "bert": task("BertForPreTraining", ENCODER, "BertForSequenceClassification", "SEQ_CLS"),
    "bert-body": task("BertModel", ENCODER, "BertForTokenClassification", "TOKEN_CLS"),
    "bert-pooler": task("BertForMaskedLM", ENCODER, "BertForSequenceClassification", "SEQ_CLS",
                        modules_to_save=["pooler"]),
    "roberta": task("RobertaModel", ENCODER, "RobertaForSequenceClassification", "SEQ_CLS"),
    "distilbert": task("DistilBertForMaskedLM", {"vocab_size": 24, "dim": 16, "hidden_dim": 16, "n_layers": 2,
                       "n_heads": 2}, "DistilBertForSequenceClassification", "SEQ_CLS", target_modules=["q_lin"]),
    "modernbert": task("ModernBertForMaskedLM", ENCODER | {"cls_token_id": 1, "sep_token_id": 2},
                       "ModernBertForQuestionAnswering", "QUESTION_ANS", labels=2, target_modules=["Wqkv"],
                       modules_to_save=["classifier"]),
    "experts": Case("MixtralForCausalLM", MIXTRAL, {"target_parameters": [*STACKS, "gate.weight"],
                    "rank_pattern": {"experts.down_proj": 3}, "alpha_pattern": {"gate.weight": 1}}),
    "experts-stacked": Case("MixtralForCausalLM", MIXTRAL, {"target_parameters": STACKS}, stacked=True),
    "experts-by-module": Case("Qwen3MoeForCausalLM", QWEN_MOE, {"target_modules": "all-linear", "use_rslora": True}),
    "experts-square": Case("Qwen3MoeForCausalLM", QWEN_MOE, {"target_parameters": STACKS[:1]}),
    "experts-whole": Case("MixtralForCausalLM", MIXTRAL, {"modules_to_save": ["experts", "gate"]}),
    "gpt-oss": Case("GptOssForCausalLM", GPT_OSS, {"target_parameters": [*STACKS, "experts.down_proj_bias"]}),
    "gpt-oss-square": Case("GptOssForCausalLM", GPT_OSS, {"target_parameters": ["1.mlp.experts.down_proj"]}),
    "llama4": Case("Llama4ForCausalLM", MIXTRAL | {"intermediate_size": 16, "intermediate_size_mlp": 8},
                   {"target_parameters": ["experts.down_proj"]}),
    "nemotron-h": Case("NemotronHForCausalLM", NEMOTRON_H,
                       {"target_parameters": ["experts.up_proj", "experts.down_proj"]}),
    "deepseek-v4": Case("DeepseekV4ForCausalLM", DEEPSEEK_V4,
                        {"target_modules": ["q_b_proj", "kv_proj", "o_b_proj"], "target_parameters": STACKS}),
    "llava": Case("LlavaForConditionalGeneration", LLAVA, {"modules_to_save": [*TABLES, "multi_modal_projector"]},
                  rows=28),
    "gemma3": Case("Gemma3ForConditionalGeneration", GEMMA3, {"modules_to_save": ["lm_head"], "use_dora": True}),
    # A bias in its tower has as many numbers as the table has rows.
    "gemma3-grown": Case("Gemma3ForConditionalGeneration", GEMMA3 | {"text_config": TIED | {"vocab_size": 48}},
                         rows=50, saving={"save_embedding_layers": True}),
    "qwen2-vl": Case("Qwen2VLForConditionalGeneration", QWEN2_VL, {"target_modules": ["q_proj", "qkv", "proj"]}),
}  # fmt: skip
KEPT = ["dora", "dora-conv1d", "tokens-grown-alone", "bert-body", "experts", "gpt-oss"]


def shake(parameters, size):
    import torch

    with torch.no_grad():
        for parameter in parameters:
            parameter.add_(torch.randn(parameter.shape) * size)


def outputs_of(model):
    import torch

    with torch.no_grad():
        result = model.eval()(input_ids=torch.tensor(IDS[:1]))
    return (result.logits if "logits" in result else result.start_logits).numpy()


def train(case, folder):
    """Writes base/ and adapter/; the model that PEFT merges as merged/; and the unmerged one's logits.npy."""
    import peft
    import torch
    import transformers

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    folder, kind = Path(folder), getattr(transformers, case.base)
    base = kind(kind.config_class(**copy.deepcopy(case.sizes)))
    shake(base.parameters(), 0.1)
    base.save_pretrained(folder / "base", save_original_format=not case.stacked)
    model = getattr(transformers, case.task or case.base).from_pretrained(folder / "base", **case.loading)
    if case.rows:
        model.resize_token_embeddings(case.rows, mean_resizing=False)
    options = {"r": 2, "lora_alpha": 3, "target_modules": ["q_proj"]} | copy.deepcopy(case.lora)
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    shake([one for one in model.parameters() if one.requires_grad], 0.2)
    model.save_pretrained(folder / "adapter", **case.saving)
    (folder / "adapter/README.md").unlink()
    np.save(folder / "logits.npy", outputs_of(model))
    model.merge_and_unload().save_pretrained(folder / "merged", save_original_format=not case.stacked)
    config = folder / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "../base"}))
    return folder


if __name__ == "__main__":
    for name in KEPT:
        kept = Path(__file__).parent / "data/adapters" / name
        shutil.rmtree(kept, ignore_errors=True)
        for unused in train(CASES[name], kept).glob("*/generation_config.json"):
            unused.unlink()
