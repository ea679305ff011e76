"""A run that is saved, and resumed on another layout, goes on as the whole model does that was never stopped."""

import copy
import functools
import json
import os
import shutil
import signal

import peft
import pytest
import shardwright
import shardwright.torch as swt
import torch
import torch.distributed as dist
import transformers
from mixtures import mixture
from processes import RankFailed, on_ranks
from safetensors.torch import load_file
from shardwright.torch._checkpoints import writing
from torch import nn
from training import batch, gathered, require_close, tiny


def adam(model):
    """Two groups, and a schedule whose state has tables that JSON lacks."""
    trained = [one for one in model.parameters() if one.requires_grad]
    groups = [
        {"params": [one for one in trained if one.dim() > 1]},
        {"params": [one for one in trained if one.dim() < 2]},
    ]
    optimizer = torch.optim.AdamW(
        [groups[0], groups[1] | {"weight_decay": 0.0}], 3e-3, (0.8, 0.9), eps=1e-5, foreach=True
    )
    return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)


def train(model, optimizer, scheduler, step, is_cut):
    """Every replica has the same batch, so that the layout does not matter."""
    if is_cut:
        loss = swt.step(model, **batch(step))
    else:
        (loss := model(**batch(step)).loss).backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    return loss.item()


def going_on(model, optimizer, scheduler, is_cut):
    """The second step's loss; the third's, which the moments decide; and the rate that the schedule has come to."""
    second = train(model, optimizer, scheduler, 1, is_cut)
    with torch.no_grad():
        third = swt.step(model, **batch(2)) if is_cut else model(**batch(2)).loss
    return [second, third.item(), optimizer.param_groups[0]["lr"]]


def unbroken(whole, make=adam):
    """The model after one step, and how it goes on."""
    model = copy.deepcopy(whole)
    training = make(model)
    train(model, *training, 0, is_cut=False)
    return copy.deepcopy(model), going_on(model, *training, is_cut=False)


def first_half(whole, path, layout, make=adam):
    model = swt.parallelize(copy.deepcopy(whole), **layout)
    optimizer, scheduler = make(model)
    train(model, optimizer, scheduler, 0, is_cut=True)
    swt.save(model, optimizer, path, scheduler=scheduler)


def second_half(whole, path, layout, expected, make=adam):
    model = swt.parallelize(copy.deepcopy(whole), **layout)
    optimizer, scheduler = make(model)
    assert swt.load(model, optimizer, path, scheduler=scheduler) == 1
    found = going_on(model, optimizer, scheduler, is_cut=True)
    assert found == pytest.approx(expected, rel=2e-5), f"from {path} on {layout}"


def in_turn(*calls):
    for call in calls:
        call()


def same_logits(model, expected):
    with torch.no_grad():
        require_close("the logits", model.eval()(**batch(7)).logits, expected(**batch(7)).logits)


def llava():
    vision = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny("llama").config.to_dict()
    vision |= {"image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=100)
    return transformers.LlavaForConditionalGeneration(config).eval()


KINDS = {
    "tied": (lambda: tiny("llama", tie_word_embeddings=True), {"tp": 2, "fsdp": 2}, {"tp": 3}),
    "fused": (lambda: tiny("gpt2"), {"tp": 2}, {"fsdp": 3}),
    "mixture": (lambda: mixture("mixtral"), {"ep": 2, "tp": 2}, {"ep": 3}),
    "multimodal": (llava, {"tp": 2, "fsdp": 2}, {"dp": 3}),
    "staged": (lambda: tiny("qwen3", tie_word_embeddings=True, num_hidden_layers=3), {"pp": 2, "tp": 2}, {"pp": 3}),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """By kind: the model as it starts, its checkpoint, the model at that step, and the losses that follow."""
    folder = tmp_path_factory.mktemp("runs")
    wholes = {kind: make() for kind, (make, _, _) in KINDS.items()}
    wholes["tied"].save_pretrained(folder / "origin")
    (folder / "origin/tokenizer.json").write_text("{}")
    wholes["tied"].config.name_or_path = str(folder / "origin")
    wholes["tied"].generation_config.max_new_tokens = 5
    on_ranks(4, in_turn, *(functools.partial(first_half, wholes[k], folder / k, KINDS[k][1]) for k in KINDS))
    return {kind: (whole, folder / kind, *unbroken(whole)) for kind, whole in wholes.items()}


def test_it_resumes_on_another_layout(runs, tmp_path):
    calls = [functools.partial(second_half, w, path, KINDS[k][2], losses) for k, (w, path, _, losses) in runs.items()]
    whole, path, _, losses = runs["mixture"]
    for form in ("native", "dcp"):
        shardwright.reshard(path, fsdp=2, format=form, output=tmp_path / form)
        calls.append(functools.partial(second_half, whole, tmp_path / form, {"tp": 3}, losses))
    on_ranks(3, in_turn, *calls)


@pytest.mark.parametrize("kind", KINDS)
def test_a_merge_gives_what_save_pretrained_does(runs, kind, tmp_path):
    _, path, trained, _ = runs[kind]
    assert shardwright.check(path)["ok"] and shardwright.inspect(path)
    shardwright.merge(path, output=tmp_path / "served")
    trained.save_pretrained(tmp_path / "saved")
    served, saved = (load_file(tmp_path / name / "model.safetensors") for name in ("served", "saved"))
    assert {name: one.shape for name, one in served.items()} == {name: one.shape for name, one in saved.items()}
    for name in ("config.json", "generation_config.json"):
        assert json.loads((tmp_path / "served" / name).read_text()) == json.loads(
            (tmp_path / "saved" / name).read_text()
        )
    assert set(os.listdir(tmp_path / "served")) - set(os.listdir(tmp_path / "saved")) == (
        {"tokenizer.json"} if kind == "tied" else set()
    )
    same_logits(type(trained).from_pretrained(tmp_path / "served"), trained)


def test_replicas_write_once(runs):
    assert sorted(one.name for one in runs["fused"][1].glob("rank-*")) == [f"rank-0000{r}.safetensors" for r in (0, 1)]


def adafactor(model):
    optimizer = torch.optim.Adafactor(model.parameters(), 1e-2)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)


def test_state_of_other_shapes(tmp_path):
    whole = mixture("mixtral")
    trained, losses = unbroken(whole, adafactor)
    first = functools.partial(first_half, whole, tmp_path / "run", {"tp": 2}, adafactor)
    on_ranks(2, in_turn, first, lambda: second_half(whole, tmp_path / "run", {"fsdp": 2}, losses, adafactor))
    shardwright.merge(tmp_path / "run", output=tmp_path / "served")
    same_logits(type(whole).from_pretrained(tmp_path / "served"), trained)


def test_an_adapter_resumes_folds_and_parts(tmp_path):
    base = tiny("llama")
    base.save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], modules_to_save=["lm_head"])
    whole = peft.get_peft_model(copy.deepcopy(base), config).eval()
    trained, losses = unbroken(whole)
    trained.save_pretrained(tmp_path / "pefts")

    def work():
        first_half(whole, tmp_path / "run", {"tp": 2})
        second_half(whole, tmp_path / "run", {"fsdp": 2}, losses)
        for source in ("run", "pefts"):
            model = swt.parallelize(copy.deepcopy(whole), tp=2)
            swt.load(model, tmp_path / source)
            same_logits(model, trained)
        swt.save(model, tmp_path / "run", force=True)

    on_ranks(2, work)
    shardwright.merge(tmp_path / "run", output=tmp_path / "folded")
    same_logits(type(base).from_pretrained(tmp_path / "folded"), trained)
    shardwright.merge(tmp_path / "run", adapter_only=True, output=tmp_path / "adapter")
    same_logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), trained)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_a_plain_module_with_buffers_dropout_and_two_optimizers(tmp_path):
    def started(**layout):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Dropout(), nn.Linear(7, 3).bfloat16(), Counting())
        model[3].register_forward_pre_hook(lambda _, given: given[0].bfloat16())
        swt.parallelize(model, **layout)
        torch.manual_seed(dist.get_rank())
        sgd = torch.optim.SGD(model[:2].parameters(), 0.1, momentum=0.9)
        return model, [sgd, torch.optim.Adam(model[3].parameters(), torch.tensor(0.1))]

    def losses(model, optimizers):
        for _ in range(2):
            loss = model(torch.randn(5, 4)).square().mean()
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            yield loss.item()

    def work():
        model, optimizers = started(fsdp=2)
        list(losses(model, optimizers))
        swt.save(model, optimizers, tmp_path / "run", step=40)
        state = {name: gathered(one).clone() for name, one in model.state_dict().items() if name[0] != "4"}
        expected = list(losses(model, optimizers))
        model, optimizers = started(dp=2)
        assert swt.load(model, optimizers, tmp_path / "run") == 40
        assert list(losses(model, optimizers)) == pytest.approx(expected)
        return state

    first, second = on_ranks(2, work)
    assert not torch.equal(first["1.running_mean"], second["1.running_mean"])
    shardwright.merge(tmp_path / "run", output=tmp_path / "merged")
    torch.testing.assert_close(load_file(tmp_path / "merged/model.safetensors"), first, rtol=0, atol=0)


def test_what_does_not_fit_changes_nothing(runs, tmp_path):
    whole, path, _, _ = runs["tied"]
    damaged = shutil.copytree(path, tmp_path / "damaged")
    with open(damaged / "rank-00003.safetensors", "r+b") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        file.seek(header["model.layers.1.mlp.up_proj.weight"]["data_offsets"][0], os.SEEK_CUR)
        file.write(b"\xff\xff\xff\xff")
    whole.save_pretrained(tmp_path / "weights")

    def refuses(says, start=whole, make=lambda model: adam(model)[0], source=path, **more):
        model = swt.parallelize(copy.deepcopy(start), tp=2)
        optimizer = make(model)
        with pytest.raises(shardwright.Error, match=says):
            swt.load(model, optimizer, source, **more)
        assert not optimizer.state
        assert all(torch.equal(gathered(one), start.get_parameter(name)) for name, one in model.named_parameters())

    def work():
        tied = functools.partial(tiny, "llama", tie_word_embeddings=True)
        refuses("it lacks lm_head.weight", tiny("llama"))
        refuses("the model has no model.layers.1.input_layernorm.weight", tied(num_hidden_layers=1))
        refuses(r"layers.0.mlp.down_proj.weight is \[48, 70\] in it and \[48, 72\]", tied(intermediate_size=72))
        refuses("input_layernorm.weight.* in other param groups", make=lambda m: torch.optim.AdamW(m.parameters()))
        refuses("it is SGD, and that was AdamW", make=lambda model: torch.optim.SGD(model.parameters()))
        refuses(
            "does not train model.embed_tokens.weight", make=lambda m: torch.optim.AdamW(m.model.layers.parameters())
        )
        refuses("cannot resume the optimizer", source=tmp_path / "weights")
        refuses("scheduler is not like", scheduler=adafactor(whole)[1])
        refuses("(?s)is damaged.*layers.1.mlp.up_proj.weight", source=damaged)

    on_ranks(2, work)


def test_a_failure_anywhere_is_one_everywhere_and_harms_nothing(tmp_path):
    path, whole = tmp_path / "run", tiny("llama")

    def contents():
        return {one.name: one.read_bytes() for one in path.iterdir()}

    def with_fetch(fetch, model):
        with pytest.MonkeyPatch.context() as patch:
            if dist.get_rank() == 1:
                patch.setattr(writing._Lender, "fetch", fetch)
            swt.save(model, path, force=True, step=2)

    def work():
        model = swt.parallelize(copy.deepcopy(whole), tp=2)
        swt.save(model, path, step=1)
        before = contents()
        with pytest.raises(shardwright.Error, match="already exists"):
            swt.save(model, path)
        with pytest.raises(shardwright.Error, match=r"cannot copy \S+ from its device"):
            with_fetch(lambda *_: False, model)
        with pytest.raises(shardwright.Error, match="different values of `path`"):
            swt.save(model, tmp_path / str(dist.get_rank()))
        optimizer = torch.optim.SGD(model.parameters())
        optimizer.state[model.lm_head.weight]["own"] = torch.full([3], dist.get_rank())
        with pytest.raises(shardwright.Error, match=r"the optimizer's own of lm_head\.weight"):
            swt.save(model, optimizer, path, force=True)
        optimizer.state[model.lm_head.weight]["own"] = print if dist.get_rank() else None
        with pytest.raises(shardwright.Error, match="nothing is pickled"):
            swt.save(model, optimizer, path, force=True)
        dist.barrier()
        assert contents() == before and os.listdir(tmp_path) == ["run"]
        return before

    def killed():
        with_fetch(lambda *_: os.kill(os.getpid(), signal.SIGKILL), swt.parallelize(copy.deepcopy(whole), tp=2))

    def again():
        model = swt.parallelize(copy.deepcopy(whole), fsdp=2)
        assert swt.load(model, path) == 1
        swt.save(model, path, force=True, step=3)
        assert swt.load(model, path) == 3

    before = on_ranks(2, work)[0]
    with pytest.raises(RankFailed):
        on_ranks(2, killed)
    assert contents() == before
    on_ranks(2, again)
    assert os.listdir(tmp_path) == ["run"]


def test_a_real_model_resumes(request, tmp_path):
    try:
        name = request.getfixturevalue("smollm")
    except pytest.skip.Exception:
        name = request.getfixturevalue("gpt2")

    def make(model):
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, eps=1e-5, fused=True)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def started(**layout):
        """Only the whole model is loaded by transformers."""
        options = {"dtype": torch.float32, "use_kernels": False} | ({"device_map": "meta"} if layout else {})
        model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
        return model, *make(swt.parallelize(model, **layout) if layout else model)

    def never_stopped():
        run = started()
        return [train(*run, 0, is_cut=False), *going_on(*run, is_cut=False)]

    def before():
        model, optimizer, scheduler = started(tp=2, fsdp=2)
        loss = train(model, optimizer, scheduler, 0, is_cut=False)
        swt.save(model, optimizer, tmp_path / "run", scheduler=scheduler)
        return [loss]

    def after():
        model, optimizer, scheduler = started(tp=3)
        assert swt.load(model, optimizer, tmp_path / "run", scheduler=scheduler) == 1
        return going_on(model, optimizer, scheduler, is_cut=False)

    assert on_ranks(4, before)[0] + on_ranks(3, after)[0] == pytest.approx(on_ranks(1, never_stopped)[0], rel=1e-4)
    assert (tmp_path / "run/tokenizer.json").exists()
    shutil.rmtree(tmp_path / "run")
