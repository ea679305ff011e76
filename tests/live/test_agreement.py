"""Ranks that start from other seeds, or draw unequally many random numbers, still hold one model."""

import pytest
import shardwright
import shardwright.torch as swt
import torch
import torch.distributed as dist
import transformers
from processes import on_ranks
from training import batch, require_close, tiny


def test_the_first_ranks_weights_serve():
    def work(config):
        models = []
        for seed in (0, dist.get_rank()):
            torch.manual_seed(seed)
            models.append(transformers.AutoModelForCausalLM.from_config(config))
        require_close("the logits", swt.parallelize(models[1], tp=2)(**batch()).logits, models[0](**batch()).logits)

    on_ranks(4, work, tiny("llama").config)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_dropout_leaves_replicas_equal(sequence_parallel):
    def work(whole):
        torch.manual_seed(dist.get_rank())
        model = swt.parallelize(whole, tp=2, sequence_parallel=sequence_parallel).train()
        losses = []
        for recomputes in (False, False, True):
            if recomputes:
                model.gradient_checkpointing_enable()
            losses.append(model(**batch()).loss)
            losses[-1].backward()
        tokens = model.eval().generate(batch()["input_ids"], max_new_tokens=6, do_sample=True, top_k=0)
        norms = [one.grad.to_local().tolist() for name, one in model.named_parameters() if ".ln_" in name]
        return [loss.item() for loss in losses], norms, tokens.tolist()

    first, second = on_ranks(2, work, tiny("gpt2", num_attention_heads=3, attn_pdrop=0.3, resid_pdrop=0.3))
    assert first == second
    assert len(set(first[0])) == 3


def test_batches_that_differ_within_tp_are_refused():
    def work(whole):
        model = swt.parallelize(whole, tp=2)
        with pytest.raises(shardwright.Error, match=r"(?s)different inputs.*replica\(model\)"):
            model(**batch(dist.get_rank()))
        model(**batch(swt.replica(model)[0]))
        return swt.replica(model)

    assert on_ranks(4, work, tiny("llama")) == [(0, 2), (0, 2), (1, 2), (1, 2)]
