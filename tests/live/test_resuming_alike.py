"""What is saved or loaded computes and trains as the model that it came from, or is refused."""

import copy
import functools

import peft
import pytest
import shardwright
import shardwright.torch as swt
import torch
import transformers
from processes import on_ranks
from test_saving import first_half, in_turn, same_logits, train
from torch.optim import lr_scheduler
from training import gathered, tiny


def refused(says):
    return pytest.raises(shardwright.Error, match=f"(?s){says}")


def config(**more):
    return peft.LoraConfig(
        **{"r": 4, "target_modules": ["embed_tokens", "down_proj"], "init_lora_weights": False} | more
    )


def lora(**more):
    return peft.get_peft_model(tiny("llama", num_hidden_layers=1), config(**more)).eval()


def test_an_adapters_state_and_config(tmp_path):
    run, pefts = tmp_path / "run", tmp_path / "pefts"
    whole = lora(lora_alpha=32)
    whole.save_pretrained(pefts)
    several = copy.deepcopy(whole)
    several.add_adapter("other", config(target_modules=["v_proj"]))
    several.set_adapter("other")

    def neither(model, says):
        with refused(f"cannot save.*{says}"):
            swt.save(model, tmp_path / "never")
        with refused(f"cannot load into.*{says}"):
            swt.load(model, run)

    def states():
        model = swt.parallelize(copy.deepcopy(whole), tp=2)
        swt.save(model, run)
        model.merge_adapter()
        neither(model, "is merged.*unmerge_adapter")
        model.unmerge_adapter()
        with model.disable_adapter():
            neither(model, "is disabled")
        layer = model.get_base_model().model.layers[0].mlp.down_proj
        layer.scale_layer(0.5)
        neither(model, "scale 4 in model.layers.0.mlp.down_proj, and its config gives 8")
        layer.set_scale("default", 1)
        layer.set_adapter([])
        neither(model, "not active")
        model.set_adapter("default")
        model.peft_config["default"].lora_alpha = 1
        neither(model, "has changed since")
        model.peft_config["default"].lora_alpha = 32
        swt.load(model, run)
        same_logits(model, whole)
        swt.save(model.merge_and_unload(), tmp_path / "plain")

    def configs():
        for key, value in {"lora_alpha": 4, "use_rslora": True, "alpha_pattern": {"down_proj": 2}}.items():
            model = swt.parallelize(lora(**{"lora_alpha": 32, key: value}), fsdp=2)
            for source in (run, pefts):
                with refused(f"`{key}` is"):
                    swt.load(model, source)
        with torch.device("meta"):
            empty = peft.get_peft_model(transformers.AutoModelForCausalLM.from_config(whole.config), config())
        with refused("`lora_alpha` is 32 in it and 8"):
            swt.parallelize(empty, tp=2, weights=run)
        model = swt.parallelize(lora(lora_alpha=32, lora_dropout=0.1, init_lora_weights=True), tp=2)
        swt.load(model, pefts)
        same_logits(model, whole)

    def choices():
        model = swt.parallelize(copy.deepcopy(several), tp=2)
        swt.save(model, tmp_path / "several")
        model.set_adapter("default")
        with refused("other adapters are active"):
            swt.load(model, tmp_path / "several")
        model.set_adapter("other")
        swt.load(model, tmp_path / "several")
        model.delete_adapter("other")
        model.add_adapter("other", config(target_modules=["v_proj"], lora_alpha=1))
        model.set_adapter("other")
        with refused("`lora_alpha` is 8 in it and 1"):
            swt.load(model, tmp_path / "several")

    on_ranks(2, in_turn, states, configs, choices)
    shardwright.merge(tmp_path / "plain", output=tmp_path / "unloaded")
    same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "unloaded"), whole)
    with refused("adapter-name"):
        shardwright.merge(tmp_path / "several", output=tmp_path / "served")
    shardwright.merge(tmp_path / "several", adapter_name="other", output=tmp_path / "served")
    same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "served"), several.eval())


def test_a_models_config_changes_only_on_purpose(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "weights")
    rope = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
    changes = [
        ({"rms_norm_eps": 0.1, "hidden_act": "gelu"}, {"hidden_act": "gelu", "rms_norm_eps": 0.1}),
        ({"rope_parameters": rope}, {"rope_parameters.factor": 2.0, "rope_parameters.rope_type": "linear"}),
    ]

    def work():
        free = {"attention_dropout": 0.1, "max_position_embeddings": 9999, "use_cache": False}
        swt.save(swt.parallelize(tiny("llama", **free), tp=2), tmp_path / "run")
        for change, meant in changes:
            whole = tiny("llama", **change)
            model = swt.parallelize(copy.deepcopy(whole), tp=2)
            for source in ("run", "weights"):
                with refused(f"is not configured as the model.*set={meant}"):
                    swt.load(model, tmp_path / source)
                swt.load(model, tmp_path / source, set=meant)
            with torch.device("meta"):
                empty = transformers.AutoModelForCausalLM.from_config(whole.config)
            with refused(f"set={meant}"):
                swt.parallelize(empty, tp=2, weights=tmp_path / "run")
            same_logits(swt.parallelize(empty, tp=2, weights=tmp_path / "run", set=meant), whole)

    on_ranks(2, work)


def test_state_takes_its_parameters_dtype(tmp_path):
    def started(dtype):
        model = swt.parallelize(tiny("llama", num_hidden_layers=1).to(dtype), tp=2)
        optimizer = torch.optim.AdamW(model.parameters())
        return model, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.5)

    def work():
        for before, after in ((torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)):
            model, optimizer, _ = run = started(before)
            train(*run, 0, is_cut=True)
            state = optimizer.state[model.lm_head.weight]
            state["master"] = state["exp_avg"].double()
            swt.save(model, optimizer, tmp_path / "run", force=True)
            model, optimizer, _ = run = started(after)
            swt.load(model, optimizer, tmp_path / "run")
            for key, expected in (("exp_avg", state["exp_avg"].to(after)), ("master", state["master"])):
                found = optimizer.state[model.lm_head.weight][key]
                torch.testing.assert_close(gathered(found), gathered(expected), rtol=0, atol=0)
            train(*run, 1, is_cut=True)

    on_ranks(2, work)


class Peaking(lr_scheduler.LRScheduler):
    """It has a list for the groups that torch's do not, and one that is as long as some by chance."""

    def __init__(self, optimizer):
        self.peaks, self.shares = [group["lr"] for group in optimizer.param_groups], [0.5, 1.0, 0.25, 0.1]
        super().__init__(optimizer)

    def get_lr(self):
        return [peak * self.shares[self.last_epoch] for peak in self.peaks]


def in_two_phases(optimizer):
    phases = [lr_scheduler.LinearLR(optimizer, 0.5), lr_scheduler.LambdaLR(optimizer, lambda step: 0.5 ** (step + 1))]
    return lr_scheduler.SequentialLR(optimizer, phases, [2])


def by_layer(name):
    return 1 + int(name.split(".")[2]) if "layers" in name else 0 if "embed" in name else 3


def grouped(key, schedule, model):
    """From the process's own parameters."""
    groups = {}
    for name, parameter in model.named_parameters():
        groups.setdefault(key(name), {"params": [], "lr": 1e-2 / (1 + len(str(key(name))) % 3 + by_layer(name))})
        groups[key(name)]["params"].append(parameter)
    optimizer = torch.optim.AdamW(groups.values(), eps=1e-5)
    return optimizer, schedule(optimizer)


def test_param_groups_follow_their_parameters(tmp_path):
    whole = tiny("llama")
    makes = [functools.partial(grouped, by_layer, in_two_phases), functools.partial(grouped, str, Peaking)]

    def work():
        for number, make in enumerate(makes):
            reference = copy.deepcopy(whole)
            training = make(reference)
            expected = [train(reference, *training, step % 2, is_cut=False) for step in range(3)]
            for before, after in (("pp", "tp"), ("tp", "pp")):
                first_half(whole, path := tmp_path / f"{before}{number}", {before: 2}, make)
                model = swt.parallelize(copy.deepcopy(whole), **{after: 2})
                optimizer, scheduler = make(model)
                swt.load(model, optimizer, path, scheduler=scheduler)
                found = [train(model, optimizer, scheduler, step % 2, is_cut=True) for step in (1, 2)]
                assert found == pytest.approx(expected[1:], rel=2e-5)
                rates = {name: group["lr"] for name, group in groups_by_name(reference, training[0])}
                assert all(group["lr"] == rates[name] for name, group in groups_by_name(model, optimizer))
        with refused("in other param groups, unlike in initial_lr, lr"):
            swt.load(model, torch.optim.AdamW(model.parameters()), path)

    on_ranks(2, work)


def groups_by_name(model, optimizer):
    names = {id(one): name for name, one in model.named_parameters()}
    return [(names[id(one)], group) for group in optimizer.param_groups for one in group["params"]]
