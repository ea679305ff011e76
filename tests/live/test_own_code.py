"""Code that no family knows of, in or around a cut model, gives the right result or an error."""

import copy
import functools

import peft
import pytest
import shardwright
import shardwright.torch as swt
import torch
import transformers
from processes import on_ranks
from torch import nn
from torch.nn import functional
from training import batch, require_close, require_same_gradients, tiny, trains_alike


def test_a_linear_map_with_a_forward_of_its_own():
    class Cosine(nn.Linear):
        def forward(self, x):
            return functional.linear(functional.normalize(x, dim=-1), self.weight).softmax(-1)

    whole = tiny("llama", num_attention_heads=3, num_key_value_heads=1)
    for block in whole.model.layers:
        block.mlp.down_proj.__class__ = block.self_attn.k_proj.__class__ = Cosine
    on_ranks(2, lambda: trains_alike(whole, functools.partial(swt.parallelize, tp=2), steps=2) and None)


def test_hooks_that_came_before_the_cut():
    def hooked(model):
        block = model.model.layers[1]
        block.register_forward_pre_hook(lambda _module, args: (args[0] + args[0].roll(1, 1), *args[1:]))
        block.register_forward_hook(lambda _module, _args, y: y - y.mean(1, keepdim=True))
        block.mlp.up_proj.weight.register_hook(lambda gradient: gradient * 3)
        return model

    def work(base):
        model = swt.parallelize(hooked(copy.deepcopy(base)), tp=2, sequence_parallel=True)
        whole = hooked(copy.deepcopy(base))
        for one in (model, whole):
            one(**batch()).loss.backward()
        require_same_gradients(model, whole)
        with pytest.raises(shardwright.Error, match=r"hook of model\.layers\.1\.mlp\.up_proj"):
            swt.parallelize(hooked(base), dp=2)(**batch())

    on_ranks(2, work, tiny("llama", num_hidden_layers=3))


def test_a_loss_of_the_users_own_is_not_weighed_by_a_guess():
    def by_rows(output, labels):
        return -output.logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]).sum((1, 2)).mean()

    def with_z_loss(output, labels):
        logits = output.logits
        return functional.cross_entropy(logits.transpose(1, 2), labels) + logits.logsumexp(-1).square().mean()

    def work(whole):
        model, inputs = swt.parallelize(copy.deepcopy(whole), pp=2), batch(sequences=4)
        inputs["labels"] = inputs["labels"].clone()
        inputs["labels"][0, 2:] = -100
        for loss, more in ((by_rows, {}), (by_rows, {"mean_over": "rows"}), (with_z_loss, {})):
            for one in (model, whole):
                one.zero_grad()
            expected = loss(whole(inputs["input_ids"]), inputs["labels"])
            expected.backward()
            require_close("the loss", swt.step(model, **inputs, loss=loss, **more), expected)
            require_same_gradients(model, whole)
        for loss in (by_rows, with_z_loss):
            with pytest.raises(shardwright.Error, match="cannot weigh"):
                swt.step(model, **inputs, loss=loss, microbatches=2)

    on_ranks(2, work, tiny("llama"))


class Mixer(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table, self.mix = nn.Embedding(9, 8, **options), nn.Module()
        self.mix.__class__ = Mixer
        self.mix.h, self.mix.qkv, self.mix.o = 4, nn.Linear(8, 24, bias=False), nn.Linear(8, 8, bias=False)


def test_what_would_go_wrong_in_silence_is_an_error():
    def work(base):
        heads = {"match": "mix", "kind": "attention", "hidden": 8, "heads": 4, "fused": True}
        with pytest.raises(shardwright.Error, match="its `h` is 4, and may count heads"):
            swt.parallelize(Mixer(), tp=2, rule=[heads])
        for option in ("sparse", "max_norm", "scale_grad_by_freq"):
            with pytest.raises(shardwright.Error, match=f"it has `{option}`"):
                swt.parallelize(Mixer(**{option: True}), tp=2, rule=[{"match": "table", "kind": "embedding"}])
        with pytest.raises(shardwright.Error, match=r"parallelize\(model\.lm\)"):
            swt.parallelize(nn.ModuleDict({"lm": base, "value": nn.Linear(48, 1)}), tp=2)

        model, x = swt.parallelize(base, tp=2), torch.ones(1, 3, 48, requires_grad=True)
        (slope,) = torch.autograd.grad(model.model.layers[0].mlp(x).square().sum(), x, create_graph=True)
        with pytest.raises(RuntimeError, match="differentiate twice"):
            slope.square().sum().backward()
        with pytest.raises(shardwright.Error, match="resizing before"):
            model.resize_token_embeddings(120)
        with pytest.raises(shardwright.Error, match="no one process holds"):
            model.save_pretrained("saved")
        late = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights="pissa"))
        with pytest.raises(shardwright.Error, match="made from cut weights"):
            late(**batch())

        sizes = {"vocab_size": 101, "hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
        reader = transformers.BertForQuestionAnswering(transformers.BertConfig(num_hidden_layers=1, **sizes))
        spans = dict.fromkeys(("start_positions", "end_positions"), torch.tensor([1, 2, 99, 3]))
        with pytest.raises(shardwright.Error, match="cannot weigh"):
            swt.step(swt.parallelize(reader, tp=2), batch(sequences=4)["input_ids"], **spans, microbatches=2)

    on_ranks(2, work, tiny("llama"))
