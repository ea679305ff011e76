"""The comparison of a step by micro-batches with one call of the whole model, which is the right answer."""

import copy

import shardwright.torch as swt
import torch
import torch.distributed as dist
from training import batch, require_close, require_same_gradients


def ragged(seed=0, sequences=3, length=9):
    """Its rows have unequally many labels, and the second has none."""
    ids = batch(seed, sequences, length)["input_ids"]
    mask = (torch.arange(length) < length - torch.arange(sequences)[:, None] % 4).long()
    labels = ids.masked_fill(mask == 0, -100)
    labels[1:2] = labels[2:3, :3] = -100
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def of_all(own):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, own)
    return found


def step_alike(model, whole, batches, **options):
    """`batches` has one for each replica. Both models add to their gradients."""
    losses = [whole(**one).loss for one in batches]
    (sum(losses) / len(batches)).backward()
    own = swt.replica(model)[0]
    require_close("the loss", swt.step(model, **batches[own], **options), losses[own])


def cut_copy(whole, **settings):
    """Between them, the stages hold every parameter."""
    model = swt.parallelize(copy.deepcopy(whole), **settings)
    held = of_all([name for name, _ in model.named_parameters()])
    assert {name for names in held for name in names} == dict(whole.named_parameters()).keys()
    return model


def steps_alike(whole, make=ragged, steps=1, microbatches=None, **settings):
    whole = copy.deepcopy(whole)
    model = cut_copy(whole, **settings)
    replicas = swt.replica(model)[1]
    optimizers = [torch.optim.Adam([{"params": one.parameters()}], 1e-3, eps=1e-5) for one in (whole, model)]
    for step in range(steps):
        step_alike(model, whole, [make(step * replicas + at) for at in range(replicas)], microbatches=microbatches)
        if step == 0:
            require_same_gradients(model, whole)
        for optimizer in optimizers:
            if step + 1 < steps:
                optimizer.step()
            optimizer.zero_grad()
    return model, whole
