"""vLLM as the judge: its model classes, its default loader, and its sharded_state loader and writer, on the CPU."""

import os

from engines import serve_all

os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_CPU_OMP_THREADS_BIND="nobind")

import torch
import torch.distributed as dist
from ranks import main
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform

# The makers' wheel has no CPU kernels. On an unknown processor vLLM asks for none, and repacks no weights for them.
CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
torch.accelerator.empty_cache = lambda: None

import vllm.v1.worker.cpu.shm  # noqa: E402, F401
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.model_executor.model_loader import ShardedStateLoader, get_model  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402
from vllm.model_executor.models.transformers.fuser import get_fusers  # noqa: E402

# It would import torch again for each architecture.
registry._run_in_subprocess = lambda function: function()

SMALL = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 16, "kv_cache_memory_bytes": 1 << 20}


def engine(first, tp, pp):
    def configured(folder, load_format):
        layout = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "distributed_executor_backend": "mp"}
        arguments = EngineArgs(str(folder), load_format=load_format, dtype="float32", **layout, **SMALL)
        return arguments.create_engine_config()

    def load(folder, load_format):
        # A server loads one model. vLLM remembers that one's sizes, and would cut a second Phi-3 differently.
        get_fusers.cache.clear()
        config = configured(folder, load_format)
        with set_current_vllm_config(config):
            return get_model(vllm_config=config)

    with set_current_vllm_config(configured(first, "auto")):
        init_distributed_environment(tp * pp, dist.get_rank(), local_rank=dist.get_rank(), backend="gloo")
        ensure_model_parallel_initialized(tp, pp)
    return load


def serve(folder):
    serve_all(folder, engine, ShardedStateLoader.save_model)


main(serve)
