"""vLLM as the judge: its model classes, its default loader, and its sharded_state loader and writer, on the CPU."""

import gc
import json
from pathlib import Path

import vllm_unpacked  # noqa: F401

# isort: split
import torch.distributed as dist
from engines import serve_all
from ranks import main
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import ShardedStateLoader, get_model
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.transformers.fuser import get_fusers

SMALL = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 16, "kv_cache_memory_bytes": 1 << 20}


def engine(models, tp, pp):
    def configured(folder, load_format="auto"):
        layout = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "distributed_executor_backend": "mp"}
        options = json.loads((folder.parent / "options.json").read_text())
        return EngineArgs(str(folder), load_format=load_format, **options, **layout, **SMALL).create_engine_config()

    def load(folder, load_format):
        # A server loads one model. vLLM remembers that one's sizes, and would cut a second Phi-3 differently.
        get_fusers.cache.clear()
        config = configured(folder, load_format)
        with set_current_vllm_config(config):
            return get_model(vllm_config=config)

    # vLLM makes the group for experts only if the first model has some.
    first = max(models, key=lambda model: "num_experts_per_tok" in (model / "config.json").read_text())
    with set_current_vllm_config(configured(first)):
        init_distributed_environment(tp * pp, dist.get_rank(), local_rank=dist.get_rank(), backend="gloo")
        ensure_model_parallel_initialized(tp, pp)
    return load


def serve(folder):
    # Every rank would import these, and collect garbage among all that is imported, twice for each model.
    for config in Path(folder).glob("*/model/config.json"):
        ModelRegistry._try_load_model_cls(json.loads(config.read_text())["architectures"][0])
    gc.freeze()
    serve_all(folder, engine, ShardedStateLoader.save_model)


main(serve)
