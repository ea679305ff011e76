"""A type's tiny model, cut live by `parallelize`, against the same model whole."""

import copy
import json
import pickle
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parents[1] / "live"))
sys.path.insert(1, str(Path(__file__).parents[2] / "core/api/python"))

import cases
import making
import numpy as np
import shardwright.torch as swt
import torch
import torch.distributed as dist
from processes import RankFailed, on_ranks
from recipe import Recipe, recipes
from shardwright import Error
from shardwright.torch._parallel import parallel_of
from shardwright.torch._tensors.layout import part_of, planned_region
from shardwright.torch._tensors.shards import local_of
from training import require_close

RECIPES = recipes()
REFUSED = "refused"


def tiny_case(model_type, architecture="", **changes):
    """The model and its richest inputs. It is in train mode, and draws no random numbers."""
    recipe = RECIPES.get(model_type, Recipe())
    recipe = replace(recipe, config=recipe.config | changes, architecture=architecture or recipe.architecture)
    config = cases.tiny_config(model_type, recipe)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        model = making.build(folder, recipe).train()
    for holder in (one for module in model.modules() for one in (module, getattr(module, "config", module))):
        for key, value in list(vars(holder).items()):
            if isinstance(value, float) and re.search(r"drop|jitter|noise|^p$", key):
                setattr(holder, key, 0.0)
    kinds = [make(config, np.random.RandomState(1)) for make in recipe.inputs.values() or [making.text_inputs]]
    inputs = max(kinds, key=lambda arrays: sum(one.size for one in arrays.values()))
    return model, {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in inputs.items()}


def from_first(compute):
    """The whole model need run only once."""
    found = [compute() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(found)
    return found[0]


def training_of(model, inputs, steps):
    """The losses of some Adam steps, and the first one's output and gradients."""
    # Adam works on each element alone, and takes far less time on plain tensors than on distributed ones.
    with torch.no_grad():
        shards = {one: local_of(one).detach() for one in model.parameters()}
    optimizer = torch.optim.Adam(shards.values(), 1e-4, eps=1e-5, fused=True)
    losses, first = [], None
    for step in range(steps):
        outputs = model(**inputs, **({"use_cache": False} if model.can_generate() else {}))
        output = next(outputs[key] for key in ("logits", "start_logits", "last_hidden_state") if key in outputs)
        scores = output.flatten(0, -2)
        labels = torch.randint(scores.shape[1], scores.shape[:1], generator=torch.Generator().manual_seed(step))
        loss = torch.nn.functional.cross_entropy(scores, labels)
        losses.append(loss.detach())
        if first and step == steps - 1:
            break
        loss.backward()
        first = first or (output.detach(), {name: one.grad for name, one in model.named_parameters()})
        with torch.no_grad():
            for parameter, shard in shards.items():
                shard.grad = None if parameter.grad is None else local_of(parameter.grad).contiguous()
        optimizer.step()
        model.zero_grad()
    return torch.stack(losses), *first


def require_same_training(model, whole, inputs, steps):
    losses, output, gradients = from_first(lambda: training_of(copy.deepcopy(whole), inputs, steps))
    own_losses, own_output, own = training_of(model, inputs, steps)
    require_close("the output", own_output, output)
    parallel = parallel_of(model)
    # Some are 0 but for rounding, such as that of the keys' bias.
    floor = 1e-2 * max(one.abs().max().item() for one in gradients.values() if one is not None)
    for name, expected in gradients.items():
        if expected is None:
            assert own[name] is None or not local_of(own[name]).any(), f"{name} should have no gradient"
            continue
        assert own[name] is not None, f"{name} has no gradient"
        share = part_of(expected, planned_region(parallel.told.tensors[name], parallel.grid, ("tp",)))
        scale = max(floor, expected.abs().max().item())
        if share.numel():
            require_close(f"the gradient of {name}", local_of(own[name]), share, scale)
    require_close("the losses", own_losses, losses)


def padded(inputs):
    """The first sequence starts with padding."""
    if "input_ids" not in inputs or "attention_mask" in inputs:
        return inputs
    mask = torch.ones_like(inputs["input_ids"])
    mask[0, :2] = 0
    return inputs | {"attention_mask": mask}


def serving_of(model, inputs):
    """What a caller may ask for beside the logits: each head's attention, and tokens from the cache."""
    with torch.no_grad():
        outputs = model.eval()(**inputs, output_attentions=True)
        found = {
            f"{key} {number}": one
            for key in outputs
            if key.endswith("attentions")
            for number, one in enumerate(outputs[key])
            if isinstance(one, torch.Tensor)
        }
        if model.can_generate():
            asked = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
            made = model.generate(**inputs, **asked, decoder_start_token_id=2)
            found |= {"the tokens": made.sequences.float(), "the logits of decoding": torch.stack(made.logits)}
    return found


def require_same_serving(model, whole, inputs):
    expected, found = from_first(lambda: serving_of(copy.deepcopy(whole), inputs)), serving_of(model, inputs)
    assert list(found) == list(expected), f"it gives {list(found)}, not {list(expected)}"
    for name, one in expected.items():
        require_close(name, found[name], one)


def examine(whole, inputs, steps=3, serves=False, **settings):
    """The roles of the layers that run whole, or REFUSED and the message. Any other outcome raises."""
    try:
        model = swt.parallelize(copy.deepcopy(whole), **{"tp": dist.get_world_size()} | settings)
    except Error as refusal:
        return REFUSED, str(refusal)
    layers = [one.layer for one in parallel_of(model).layers]
    assert not all(layer.runs_whole for layer in layers), "nothing is cut"
    if serves:
        require_same_serving(model, whole, inputs)
    require_same_training(model.train(), whole, inputs, steps)
    return tuple(dict.fromkeys(layer.path.rpartition(".")[2].strip("()") for layer in layers if layer.runs_whole))


def examine_all(tp, names, work):
    """By name, what `work(name)` returns on the first of `tp` ranks, or the RankFailed that it ends in.

    One launch serves them all, since most of its time goes to filling torch's caches. A failure costs another.
    """

    def each(todo, folder):
        for name in todo:
            result = work(name)
            # It has passed only if it has on every rank.
            dist.barrier()
            if dist.get_rank() == 0:
                (folder / str(names.index(name))).write_bytes(pickle.dumps(result))
            dist.barrier()

    found = {}
    with tempfile.TemporaryDirectory() as folder:
        while todo := [name for name in names if name not in found]:
            failure = None
            try:
                on_ranks(tp, each, todo, Path(folder), seconds=60 + 20 * len(todo))
            except RankFailed as problem:
                failure = problem
            found |= {names[int(file.name)]: pickle.loads(file.read_bytes()) for file in Path(folder).iterdir()}
            if failure:
                found[next((name for name in todo if name not in found), todo[-1])] = failure
    return {name: found[name] for name in names}


def examine_types(tp, types, **options):
    built = {name: tiny_case(name) for name in types}
    return examine_all(tp, types, lambda name: examine(*built[name], **options))
