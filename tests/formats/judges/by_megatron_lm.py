"""Megatron-LM as the judge: its own arguments, model builder, load_checkpoint and save_checkpoint, over gloo."""

import json
import sys
from pathlib import Path

import megatron_cpu  # noqa: F401
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.module import Float16Module
from megatron.training import argument_utils, arguments, checkpointing, global_vars
from megatron.training.models.gpt import GPTModelBuilder
from ranks import IDS, main, on_ranks, save

FLAGS = """
--use-checkpoint-args --finetune --no-load-optim --no-load-rng --no-save-optim --no-save-rng --micro-batch-size 1
--seq-length 8 --train-iters 1 --lr 1 --mock-data --use-cpu-initialization --no-initialization --hidden-dropout 0
--attention-dropout 0 --no-gradient-accumulation-fusion --no-rope-fusion --no-bias-swiglu-fusion
--no-bias-dropout-fusion --no-masked-softmax-fusion --no-persist-layer-norm --distributed-backend gloo
--auto-detect-ckpt-format --no-one-logger --no-ckpt-fully-parallel-save
"""
LAYOUT = {"tp": "tensor_model_parallel_size", "pp": "pipeline_model_parallel_size", "ep": "expert_model_parallel_size"}


class Uncast(Float16Module):
    """Megatron-FSDP's checkpoints count on this wrapper, and the logits are compared in f32."""

    def __init__(self, module):
        super(Float16Module, self).__init__(module.config)
        self.module = module

    def forward(self, *inputs):
        return self.module(*inputs)


def start(folder, layout, changes):
    """This rank's part of the model that the stored arguments describe, not yet loaded."""
    sys.argv = ["judge", *FLAGS.split(), "--load", folder]
    args = arguments.parse_args()
    args.use_megatron_fsdp = changes.get("use_megatron_fsdp", False)
    stored = vars(checkpointing.load_args_from_checkpoint(args)[1])
    assert args.tokenizer_type == "HuggingFaceTokenizer"
    # It restores only some of them, and a user repeats the others on the command line.
    vars(args).update({key: value for key, value in stored.items() if key in vars(args)})
    vars(args).update({name: layout.get(axis, 1) for axis, name in LAYOUT.items()})
    vars(args).update({"moe_grouped_gemm": False, "gdn_kernel_backend": "torch", "bf16": False} | changes)
    arguments.validate_args(args)
    run = argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args))
    global_vars.set_global_variables(args, run, build_tokenizer=False)
    config = run.model.transformer
    config.deterministic_mode, config.deallocate_pipeline_outputs = True, False
    parallel_state.initialize_model_parallel(
        args.tensor_model_parallel_size, args.pipeline_model_parallel_size,
        expert_model_parallel_size=args.expert_model_parallel_size,
        expert_tensor_parallel_size=args.expert_tensor_parallel_size,
    )  # fmt: skip
    run.model.parallel_output = run.checkpoint.save_tokenizer_assets = False
    model = GPTModelBuilder(run.model).build_model(ProcessGroupCollection.use_mpu_process_groups()).eval()
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    return args, run, model


def save_outputs(model, wrapped, args, path):
    """The logits, and what the first prediction layer gives the head."""
    outputs = {}
    if model.mtp_process:
        model.mtp.layers[0].final_layernorm.register_forward_hook(lambda *seen: outputs.update(predicted=seen[2]))
    with torch.no_grad():
        logits = wrapped(IDS, torch.arange(8)[None], torch.ones(8, 8).triu(1).bool()[None, None])
    if dist.get_rank() == 0:
        save(outputs | {"logits": logits[..., : args.vocab_size]}, path)


def relay_one(job):
    args, run, model = start(job["load"], job["layout"], job.get("arguments", {}))
    wrapped = FullyShardedDataParallel(model.config, run.ddp, Uncast(model)) if args.use_megatron_fsdp else model
    checkpointing.load_checkpoint([wrapped], None, None)
    for kind, folder in job.get("saves", {}).items():
        args.ckpt_format = run.checkpoint.ckpt_format = kind
        args.save = run.checkpoint.save = folder
        checkpointing.save_checkpoint(7, [wrapped], None, None, 0)
    if "outputs" in job:
        save_outputs(model, wrapped, args, job["outputs"])


def relay(jobs):
    """Each job loads a folder at a layout of two ranks. It may then run the model, and save it in other formats."""
    for job in json.loads(Path(jobs).read_text()):
        on_ranks(2, relay_one, job)


if __name__ == "__main__":
    main(relay)
