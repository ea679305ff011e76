"""Ranks that start from other seeds, or draw unequally many random numbers, still hold one model."""

import copy

import pytest
import shardwright
import shardwright.torch as swt
import torch
import torch.distributed as dist
import transformers
from processes import on_ranks
from training import batch, require_close, require_same_gradients, tiny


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


@pytest.mark.parametrize("settings", [{"dp": 2}, {"fsdp": 2}, {"tp": 2}])
def test_training_goes_on_after_a_backward_pass_fails(settings):
    def fail(_gradient):
        raise MemoryError

    def work(whole):
        model = swt.parallelize(copy.deepcopy(whole), **settings)
        hook = model.model.layers[0].register_forward_hook(lambda _module, _args, y: y.register_hook(fail) and None)
        with pytest.raises(MemoryError):
            model(**batch(7)).loss.backward()
        hook.remove()
        for step in range(2):
            number, count = swt.replica(model)
            for one in (model, whole):
                one.zero_grad()
            model(**batch(step + number)).loss.backward()
            (sum(whole(**batch(step + one)).loss for one in range(count)) / count).backward()
            require_same_gradients(model, whole)

    on_ranks(2, work, tiny("llama"))


def test_an_interrupted_model_is_not_used_again():
    def interrupt(*_rest):
        raise KeyboardInterrupt

    def work(whole):
        model = swt.parallelize(whole, fsdp=2)
        hook = model.model.layers[1].mlp.register_forward_hook(interrupt)
        with pytest.raises(KeyboardInterrupt):
            model(**batch())
        hook.remove()
        for use in (lambda: model(**batch()), lambda: swt.save(model, "saved")):
            with pytest.raises(shardwright.Error, match="interrupted halfway"):
                use()

    on_ranks(2, work, tiny("llama"))


def test_replicas_evaluate_unequally_often():
    def work(whole):
        model = swt.parallelize(copy.deepcopy(whole), pp=2, dp=2)
        with torch.no_grad():
            for seed in range(1 + swt.replica(model)[0]):
                require_close("the loss", swt.step(model, **batch(seed)), whole(**batch(seed)).loss)

    on_ranks(4, work, tiny("llama"), seconds=60)


def test_a_bias_that_is_cut_by_heads_survives_a_cast_between_blocks():
    def work(whole):
        policy = torch.distributed.fsdp.MixedPrecisionPolicy(torch.float64, output_dtype=torch.float32)
        model = swt.parallelize(copy.deepcopy(whole), tp=2, dp=2, fsdp_options={"mp_policy": policy})
        for one in (model, whole):
            one(**batch()).loss.backward()
        require_same_gradients(model, whole)

    sizes = {"vocab_size": 101, "d_model": 16, "d_kv": 4, "d_ff": 20, "num_layers": 2, "num_heads": 4}
    whole = transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0, **sizes)).eval()
    on_ranks(4, work, whole)


def test_saving_talks_over_a_group_of_its_own_where_the_backend_has_no_cpu(monkeypatch):
    def work(whole):
        model = swt.parallelize(copy.deepcopy(whole), tp=2)
        monkeypatch.setattr("shardwright.torch._grid.backends_of", lambda: {"cuda": "nccl"})
        swt.save(model, "saved")

    whole = tiny("llama")
    on_ranks(2, work, whole)
    shardwright.merge("saved", "merged")
    assert torch.equal(type(whole).from_pretrained("merged")(**batch()).logits, whole(**batch()).logits)
