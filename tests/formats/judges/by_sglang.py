"""SGLang as the judge: its model classes, its default loader, and its sharded_state loader and writer, on the CPU."""

import json
import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import torch.distributed as dist
from engines import serve_all
from ranks import main

# Importing every model that it has takes minutes.
ALL = {path.stem for path in (Path(find_spec("sglang").origin).parent / "srt/models").iterdir()}
USED = {"gemma2", "llama", "llama_reward", "mistral", "qwen2", "qwen3"}
USED |= {"mixtral", "olmoe", "qwen2_moe", "qwen3_moe"}
os.environ.update(SGLANG_USE_CPU_ENGINE="1", SGLANG_DISABLED_MODEL_ARCHS=",".join(ALL - USED))


class Kernels(ModuleType):
    """Stands for sgl_kernel, which needs CUDA, and finds itself. Any name can be imported, and none can be called."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *_, **__: sys.exit(f"the kernel {name} was called")

    @staticmethod
    def find_spec(name, *_):
        is_kernel = name.split(".")[0] == "sgl_kernel" and "scalar_type" not in name
        return ModuleSpec(name, Kernels, is_package=True) if is_kernel else None

    @staticmethod
    def create_module(spec):
        return Kernels(spec.name)

    @staticmethod
    def exec_module(_):
        pass


sys.meta_path.append(Kernels)

import sglang.srt.models.registry  # noqa: E402, F401
from sglang.srt import runtime_context  # noqa: E402
from sglang.srt.configs.device_config import DeviceConfig  # noqa: E402
from sglang.srt.configs.load_config import LoadConfig  # noqa: E402
from sglang.srt.configs.model_config import ModelConfig  # noqa: E402
from sglang.srt.distributed import parallel_state  # noqa: E402
from sglang.srt.layers.dp_attention import initialize_dp_attention  # noqa: E402
from sglang.srt.model_loader.loader import ShardedStateLoader, get_model_loader  # noqa: E402
from sglang.srt.server_args import ServerArgs  # noqa: E402

make_group = parallel_state.GroupCoordinator.__init__
parallel_state.GroupCoordinator.__init__ = lambda *arguments, **options: make_group(
    *arguments, **options | {"use_pynccl": False, "use_custom_allreduce": False}
)


def load(folder, load_format):
    config = ModelConfig(str(folder), dtype=json.loads((folder.parent / "options.json").read_text())["dtype"])
    loader = get_model_loader(LoadConfig(load_format=load_format), config)
    return loader.load_model(model_config=config, device_config=DeviceConfig("cpu"))


def engine(models, tp, pp):
    rank = dist.get_rank()
    arguments = ServerArgs(
        model_path=str(models[0]), device="cpu", tp_size=tp, pp_size=pp, skip_tokenizer_init=True, host="127.0.0.1"
    )
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=rank))
    parallel_state.init_distributed_environment(tp * pp, rank, local_rank=rank, backend="gloo")
    parallel_state.initialize_model_parallel()
    initialize_dp_attention(server_args=arguments)
    return load


def serve(folder):
    serve_all(folder, engine, ShardedStateLoader.save_model)


main(serve)
