"""ZeRO checkpoints. The expected weights are zero_to_fp32's, and the moments those that DeepSpeed gathers."""

import shutil

import numpy as np
import pytest
from judging import copy_of, kept_and_fresh, merged, native_state, written_by
from support import load, load_raw, refused, same, sw


@kept_and_fresh
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_masters_and_moments(age, stage):
    folder = written_by("deepspeed", age)
    tensors, notes = merged(folder / f"zero{stage}")
    expected = load_raw(folder / f"zero{stage}.safetensors")
    if stage == 1:
        # zero_to_fp32 loses stage 1's frozen layer, which only the module has. Training left it as stage 2's.
        frozen = {name: values for name, values in load(folder / "zero2.safetensors").items() if "frozen" in name}
        for name, values in frozen.items():
            bits = np.frombuffer(tensors.pop(name)[2], np.uint16).astype(np.uint32) << 16
            assert np.allclose(bits.view(np.float32), values.ravel(), rtol=2**-8, atol=0)
    assert tensors == expected and "global_step2, the latest step" in notes and "training state" in notes

    sw("reshard", folder / f"zero{stage}", "--fsdp", 4, "--format", "dcp", "-o", "dcp")
    state = native_state("dcp")
    for name, values in load(folder / f"zero{stage}_moments.safetensors").items():
        assert same(state[name], values)
    assert state["optimizer.state.conv.weight.step"] == 2 and "optimizer.param_groups.1.weight_decay" in state


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("rank", [0, 2])
def test_a_missing_rank(stage, rank):
    file = f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
    (copy_of(written_by("deepspeed") / f"zero{stage}") / "global_step2" / file).unlink()
    refused("merge", "copy", "-o", "out", says=[file, "missing", "is not whole"])


def test_without_partitions_the_modules_own_weights_are_read():
    step = copy_of(written_by("deepspeed") / "zero2") / "global_step2"
    for file in step.glob("zero_*"):
        file.unlink()
    tensors, notes = merged("copy")
    assert tensors == load_raw(written_by("deepspeed") / "zero2.safetensors") and "not the fp32 masters" in notes


def test_tensor_parallel_runs_are_refused():
    step = copy_of(written_by("deepspeed") / "zero2") / "global_step2"
    shutil.copy(step / "mp_rank_00_model_states.pt", step / "mp_rank_01_model_states.pt")
    refused("merge", "copy", "-o", "out", says=["mp_rank_01_model_states.pt", "ds_to_universal"])
