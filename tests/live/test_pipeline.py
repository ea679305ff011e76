"""A step under pp gives the loss and the gradients that the whole model has for the whole batch."""

import copy
import functools
import json
from collections import Counter

import peft
import pytest
import shardwright
import shardwright.torch as swt
import torch
import torch.distributed as dist
import torch.distributed.pipelining  # Once, and not in each rank.
import transformers
from mixtures import mixture
from processes import on_ranks
from shardwright.torch._parallel import parallel_of
from stages import cut_copy, ragged, step_alike, steps_alike
from torch import nn
from torch.nn import functional
from training import batch, require_close, require_same_gradients, tiny


def llama(blocks=4, **changes):
    return tiny("llama", num_hidden_layers=blocks, **changes)


def plan_for(folder, blocks, memory=1000, **options):
    """A result of `balance`. Little memory makes it recompute."""
    body = {"type": "BODY", "name": "block", "nb_layer": blocks, "time": 10, "memory_parameter": 1}
    body |= {"memory_activation": 10, "memory_select_rec": 7, "memory_recompute": 1}
    ends = [{"type": kind, "name": kind, "nb_layer": 1, "time": 1, "memory_parameter": 1} for kind in ("HEAD", "TAIL")]
    layers, plan = folder / "layers.json", folder / f"plan-{len(list(folder.iterdir()))}.json"
    layers.write_text(json.dumps({"name": "tiny", "layers_description": [ends[0], body, ends[1]]}))
    shardwright.command("balance", layers, memory=memory, output=plan, **{"pp": 2, "micro_batches": 4} | options)
    return plan


def test_ten_steps_of_changing_batches_with_a_tied_table():
    def work(whole):
        model, _ = steps_alike(whole, lambda n: ragged(n, 1 + (n + 4) % 5, 7 + n % 3), 10, pp=2)
        names = [name for name, _ in model.named_parameters()]
        assert list(model.state_dict()).count("lm_head.weight") == 1
        return names, model.lm_head.weight.detach().full_tensor()

    (first, table), (last, same) = on_ranks(2, work, llama(2, tie_word_embeddings=True))
    assert torch.equal(table, same)
    assert set(first) & set(last) == {"model.embed_tokens.weight"}
    assert {name.split(".")[2] for name in last if "layers" in name} == {"1"}


def test_uneven_empty_and_interleaved_stages():
    def work(whole, scaled):
        for layers in ([0, 2, 0], [1, 0, 1]):
            steps_alike(whole, pp=3, layers=layers)
        steps_alike(scaled, pp=3, layers=[0, 1, 1])
        steps_alike(whole, lambda n: ragged(n, 4 - 3 * n), 2, pp=3, vpp=2, layers=[0, 0, 1, 1, 0, 0])

    on_ranks(3, work, llama(2, tie_word_embeddings=True), tiny("gpt2"))


def test_the_schedules_of_balance(tmp_path):
    plans = {
        "GPipe": plan_for(tmp_path, 4, schedule="gpipe"),
        "InterleavedZeroBubble": plan_for(tmp_path, 4, schedule="zb_h1"),
        "Interleaved1F1B": plan_for(tmp_path, 4, schedule="interleaved", vpp=2),
        "ZBVZeroBubble": plan_for(tmp_path, 4, schedule="zb_v", vpp=2, memory=25),
        "DualPipeV": plan_for(tmp_path, 4, schedule="dualpipe_v", vpp=2),
    }
    lacking = plan_for(tmp_path, 4, schedule="interleaved_less_memory", vpp=2)

    def work(whole):
        for name, plan in plans.items():
            model, trained = steps_alike(whole, lambda n: ragged(n, 4), stage_plan=plan)
            assert [type(one).__name__ for one in parallel_of(model).pipeline.built.values()] == ["Schedule" + name]
            with torch.no_grad():
                require_close("the loss", swt.step(model, **batch(sequences=1)), trained(**batch(sequences=1)).loss)
            assert all(one.grad is None for one in model.parameters())
        # In a V, the first stage also ends the model.
        assert (model.model.norm.weight is not None) == (dist.get_rank() == 0)
        with pytest.raises(shardwright.Error, match=r"`interleaved_less_memory`\n.*does not have it"):
            swt.parallelize(whole, stage_plan=lacking)
        whole(**ragged())

    on_ranks(2, work, llama(4, tie_word_embeddings=True))


def runs_of(model, take_step):
    """How often each block's attention and MLP begin."""
    runs = Counter()
    hooks = [
        getattr(block, part).register_forward_pre_hook(lambda *_, key=(number, part): runs.update([key]))
        for number, block in enumerate(model.model.layers)
        for part in ("self_attn", "mlp")
    ]
    take_step()
    for hook in hooks:
        hook.remove()
    return runs


def test_the_blocks_that_balance_chose_run_twice_and_no_others(tmp_path):
    plan = plan_for(tmp_path, 6, memory=31)
    counts = json.loads(plan.read_text())["layers"]["block"]
    kinds = [
        kind
        for stage in (0, 1)
        for kind in ("full", "select", "none")
        for _ in range(counts.get(kind, [[0, 0]])[0][stage])
    ]
    assert set(kinds) == {"full", "select", "none"}

    def work(whole):
        model, _ = steps_alike(whole, lambda n: ragged(n, 4), stage_plan=plan)
        return runs_of(model, lambda: swt.step(model, **ragged(1, 4)))

    runs = sum(on_ranks(2, work, llama(6)), Counter())
    expected = {"full": (8, 8), "select": (8, 4), "none": (4, 4)}
    assert [(runs[number, "self_attn"], runs[number, "mlp"]) for number in range(6)] == [expected[one] for one in kinds]


def test_recomputation_and_steps_without_pp():
    def work(whole):
        for settings in ({"tp": 2, "sequence_parallel": True}, {"fsdp": 2}):
            steps_alike(whole, microbatches=2, recompute="selective", **settings)
            model, trained = steps_alike(whole, microbatches=2, recompute="full", **settings)
            for _ in range(2):
                assert set(runs_of(model, lambda model=model: model(**batch()).loss.backward()).values()) == {2}
                trained(**batch()).loss.backward()
                require_same_gradients(model, trained)
                model.train().gradient_checkpointing_enable()
            prompt = {"input_ids": batch()["input_ids"], "max_new_tokens": 2, "do_sample": False}
            assert torch.equal(model.eval().generate(**prompt), trained.generate(**prompt))
        steps_alike(whole, microbatches=2, dp=2)

    on_ranks(2, work, llama(2))


def test_accumulation_freezing_adapters_and_autocast():
    def work(whole, adapted):
        model = cut_copy(whole, pp=2)
        for seed in range(2):
            step_alike(model, whole, [ragged(seed) | ({"num_items_in_batch": 40} if seed else {})])
        require_same_gradients(model, whole)
        for frozen in (["embed_tokens", "layers.0", "layers.1"], ["layers.2", "layers.3", "model.norm"]):
            for one in (model, whole):
                one.zero_grad()
                for name, parameter in one.named_parameters():
                    parameter.requires_grad_(not any(part in name for part in frozen))
            step_alike(model, whole, [ragged()])
            require_same_gradients(model, whole)
        with torch.autocast("cpu", torch.bfloat16):
            step_alike(model, whole, [ragged()], microbatches=1)
        parts = [ragged(0, 3, 6), ragged(1, 1, 9)]
        counts = [(one["labels"][:, 1:] != -100).sum() for one in parts]
        expected = sum(whole(**one).loss * count for one, count in zip(parts, counts, strict=True)) / sum(counts)
        require_close("the loss", swt.step(model, microbatches=parts), expected)
        adapted.train().gradient_checkpointing_enable()
        steps_alike(adapted, pp=2)

    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj", "lm_head"], init_lora_weights=False)
    on_ranks(2, work, llama(tie_word_embeddings=True), peft.get_peft_model(llama(), lora))


def t5():
    sizes = {"vocab_size": 101, "d_model": 24, "d_kv": 4, "d_ff": 20, "num_layers": 2, "num_heads": 4}
    torch.manual_seed(0)
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config).eval()


def with_tower():
    """Its tower's features are also added after each of the first two blocks."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = {"vocab_size": 110, "hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 3, "head_dim": 8}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "rope_parameters": rope}
    tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 20, "num_heads": 2, "out_hidden_size": 16}
    tower |= {"patch_size": 2, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
    torch.manual_seed(0)
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=tower, image_token_id=105, video_token_id=106)
    return transformers.Qwen3VLForConditionalGeneration(config).eval()


def pictures(seed, heights):
    given = ragged(seed, len(heights))
    for row, height in enumerate(heights):
        given["input_ids"][row, 1 : 1 + height // 2] = 105
    return given | {
        "pixel_values": torch.randn(2 * sum(heights), 24, generator=torch.Generator().manual_seed(seed)),
        "image_grid_thw": torch.tensor([[1, height, 2] for height in heights]),
        "mm_token_type_ids": (given["input_ids"] == 105).int(),
    }


def test_what_passes_between_blocks_is_carried():
    kinds = ["sliding_attention", "full_attention"] * 2
    shared = {"num_kv_shared_layers": 2, "layer_types": kinds, "head_dim": 8, "global_head_dim": 8}
    shared |= {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 101, "num_hidden_layers": 4}

    def work(sharing, two_stacks, seeing, routed):
        steps_alike(sharing, pp=2)
        steps_alike(two_stacks, pp=2, vpp=2)
        model, _ = steps_alike(seeing, functools.partial(pictures, heights=[4, 4, 4]), pp=2, layers=[1, 2])
        assert any("visual" in name for name, _ in model.named_parameters()) == (dist.get_rank() == 0)
        with pytest.warns(UserWarning, match="one micro-batch, since nothing says which parts of .* belong"):
            steps_alike(seeing, lambda n: pictures(n, [2, 4, 6][:: 1 - 2 * n]), 2, pp=2, layers=[1, 2])
        model, _ = steps_alike(routed, pp=2)
        with pytest.warns(UserWarning, match="the routers' loss is taken over each micro-batch"):
            swt.step(model, **ragged(), microbatches=2)

    routed = mixture("mixtral", num_hidden_layers=2, output_router_logits=True, router_aux_loss_coef=1.0)
    on_ranks(2, work, tiny("gemma4_text", **shared), t5(), with_tower(), routed)


class Plain(nn.Module):
    """Its own code writes to a block's result, and skips over the blocks."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.scale = nn.Embedding(101, 8), nn.Parameter(torch.randn(8))
        self.blocks = nn.ModuleList(nn.Sequential(nn.Tanh(), nn.Linear(8, 8)) for _ in range(4))
        self.blocks[3][1].weight = self.blocks[0][1].weight
        self.head, self.between = nn.Linear(8, 101), lambda x: x

    def forward(self, ids):
        first = x = self.between(self.table(ids) * self.scale)
        for block in self.blocks:
            x = block(x)
            x += self.scale
        return self.head(x + first)


def test_a_plain_module_with_a_loss_of_its_own():
    def padded(logits, labels):
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=0)

    def squared(logits, labels):
        return functional.mse_loss(logits[..., 0], labels)

    def summed(logits, labels):
        return functional.l1_loss(logits[..., 0], labels, reduction="sum")

    def of_all_tokens(output, labels):
        return functional.cross_entropy(output.logits.flatten(0, 1), labels.flatten())

    def work(whole, language):
        ids, labels = ragged()["input_ids"], ragged()["labels"]
        cases = [(whole, padded, labels.clamp(min=0)), (whole, squared, ids / 50), (language, of_all_tokens, labels)]
        cases.append((nn.Sequential(whole.table, *whole.blocks[1:], whole.head), summed, ids / 50))
        for one, loss, targets in cases:
            one = copy.deepcopy(one)
            model, expected = cut_copy(one, pp=2), loss(one(ids), targets)
            expected.backward()
            require_close("the loss", swt.step(model, ids, labels=targets, loss=loss, microbatches=3), expected)
            require_same_gradients(model, one)

    on_ranks(2, work, Plain(), llama(2))


def test_what_cannot_run_is_refused_on_every_stage():
    def refused(words):
        return pytest.raises(shardwright.Error, match=words)

    def of_late_ids(output, labels):
        return functional.cross_entropy(output.logits.mT, labels.masked_fill(labels < 30, -100))

    def work(whole, plain):
        model, ids = cut_copy(whole, pp=2), batch()["input_ids"]
        for call in (model, model.model, functools.partial(model.generate, max_new_tokens=1)):
            with refused(r"under pp\n.*\n.*torch\.step\(model"):
                call(ids)
        with refused("there is no loss"):
            swt.step(model, input_ids=ids)
        with refused("cannot make 0 micro-batches"):
            swt.step(model, **batch(), microbatches=0)
        with refused("the ranks of pp were given different inputs"):
            swt.step(model, **batch(dist.get_rank()))
        with refused("cannot weigh the micro-batches"):
            swt.step(model, **ragged(), loss=of_late_ids, microbatches=4)
        model.zero_grad()
        step_alike(model, whole, [ragged()])
        require_same_gradients(model, whole)
        with refused("the cells do not lie in a V"):
            swt.parallelize(whole, pp=2, schedule="zb_v")
        with refused("there is no recomputation `all`"):
            swt.parallelize(whole, pp=2, recompute="all")

        noisy = copy.deepcopy(plain)
        noisy.between = functional.dropout
        with refused(r"draws random numbers \(\w+\) in no module"):
            swt.step(cut_copy(noisy, pp=2), ids, loss=torch.mean)
        reading = cut_copy(plain, pp=2)
        reading.between = lambda x: x + reading.blocks[2][1].bias
        with refused(r"stage 0 needs reads blocks\.2\.1\.bias"):
            swt.step(reading, ids, loss=torch.mean)

    on_ranks(2, work, llama(2), Plain())


def test_with_the_other_axes():
    def work(whole, routed, two_stacks):
        steps_alike(whole, pp=2, tp=2, sequence_parallel=True)
        model = cut_copy(whole, pp=2, vpp=2, fsdp=2, layers=[0, 1, 1, 0], recompute="full")
        # The replicas' batches differ in size, and the second time only one has a new form.
        for length in (7, 8):
            step_alike(model, whole, [ragged(length, 2, 7), ragged(length, 3, length)])
        require_same_gradients(model, whole)
        require_close("the norm", *(nn.utils.clip_grad_norm_(one.parameters(), 0.1) for one in (model, whole)))
        steps_alike(routed, microbatches=2, pp=2, ep=2, schedule="zb_h1")
        steps_alike(two_stacks, microbatches=2, pp=2, tp=2, layers=[1, 3])

    on_ranks(4, work, llama(2, tie_word_embeddings=True), mixture("qwen3_moe", 4, num_hidden_layers=2), t5())
