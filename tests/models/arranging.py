"""A model in transformers' memory against the files that transformers saves of it, both ways round."""

import shutil

import making
import torch
import torch.distributed.checkpoint as dcp
from examining import Fault, run
from support import all_raw

# MarianMTModel computes these, and does not save them.
UNSAVED = {"model.encoder.embed_positions.weight", "model.decoder.embed_positions.weight"}


def require_same(found, expected, what):
    if wrong := sorted(name for name in found.keys() | expected.keys() if found.get(name) != expected.get(name)):
        raise Fault(f"{what}: {len(wrong)} tensors differ, such as {wrong[:3]} and {wrong[-3:]}")


def examine(case, recipe, scratch):
    """Raises Fault unless a trainer's state dict merges to what save_pretrained wrote, and that to the state dict."""
    saved, trained = case / "model", scratch / "trained"
    model = making.build(saved, recipe)
    state = model.state_dict()
    unsaved = UNSAVED if type(model).__name__ == "MarianMTModel" else set()
    trained.mkdir(exist_ok=True)
    for file in saved.glob("*.json"):
        shutil.copy(file, trained)
    torch.save({name: tensor for name, tensor in state.items() if name not in unsaved}, trained / "pytorch_model.bin")

    run("merge", trained, "-o", scratch / "merged", "--force", "--no-sync")
    require_same(all_raw(scratch / "merged"), all_raw(saved), "the merged state dict against save_pretrained")
    run("check", saved, "--against", trained)
    run("check", trained, "--against", saved)

    run(
        "merge",
        saved,
        "--format",
        "dcp",
        "--output-names",
        "transformers",
        "-o",
        scratch / "dcp",
        "--force",
        "--no-sync",
    )
    reader = dcp.FileSystemReader(scratch / "dcp")
    shapes = {name: tuple(entry.size) for name, entry in reader.read_metadata().state_dict_metadata.items()}
    require_same(
        shapes, {name: tuple(state[name].shape) for name in state.keys() - unsaved}, "dcp against state_dict()"
    )
    loaded = {name: torch.empty_like(state[name]) for name in shapes}
    dcp.load(loaded, storage_reader=reader, no_dist=True)
    require_same({name: torch.equal(loaded[name], state[name]) for name in loaded}, dict.fromkeys(loaded, True), "dcp")
