"""The manual's pages and their fenced blocks, and a folder with all that their commands name."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
from support import BUILD, DATA, ROOT, save, sw, write

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Only their sizes matter, which Meta has published.
LLAMAS = {"Llama-3.1-8B": (32, 4096, 14336, 32), "Llama-3.1-70B": (80, 8192, 28672, 64)}


def blocks_of(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.S | re.M)


def in_cache(name):
    repository = Path("hub", "models--" + name.replace("/", "--"))
    (repository / "refs").mkdir(parents=True)
    write(repository / "refs/main", "0")
    (repository / "snapshots/0").mkdir(parents=True)
    return repository / "snapshots/0"


def furnish(gpt2):
    """Returns the environment to run in. `gpt2` is the folder that stands for the published model."""
    samples = DATA / "formats"
    places = {"build": BUILD, "configs": ROOT / "configs", "models/llama": DATA / "llama",
              "models/moe": DATA / "gpt_oss", "models/lora": DATA / "llama_lora",
              "runs/grpo": samples / "verl/lora", "models/start": samples / "verl/bases/llama",
              "runs/megatron": samples / "megatron/llama/dist",
              "runs/verl": samples / "torch/verl/global_step_3/actor"}  # fmt: skip
    for name, place in places.items():
        Path(name).parent.mkdir(exist_ok=True)
        os.symlink(place, name)
    sw("merge", "runs/megatron", "-o", "models/base")
    sw("merge", "models/start", "--quantise", "fp8-channel", "-o", "models/release-fp8", "--no-sync")
    snapshot = in_cache("openai-community/gpt2")
    write(snapshot / "config.json", Path(gpt2, "config.json").read_text())
    (snapshot / "model.safetensors").symlink_to(Path(gpt2, "model.safetensors").resolve())
    for name, (layers, hidden, width, heads) in LLAMAS.items():
        config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16",
                  "num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": width,
                  "num_attention_heads": heads, "num_key_value_heads": 8, "vocab_size": 128256,
                  "max_position_embeddings": 131072}  # fmt: skip
        shutil.copy(write(in_cache(f"meta-llama/{name}") / "config.json", json.dumps(config)), "config.json")
    save("ids.safetensors", {"input_ids": np.array([[5, 17, 3]])})
    rows = (f"H200,{gpus},2048,32,8,2048,8192,16,32000,1,m,{4 / gpus + 0.05}\n" for gpus in (1, 2, 4, 8))
    write(
        "runs.csv", "gpu,gpus,seq,global_batch,layers,hidden,ffn,heads,vocab,micro_batch,model,step_s\n" + "".join(rows)
    )
    mpi = {"ALLOW_RUN_AS_ROOT": 1, "ALLOW_RUN_AS_ROOT_CONFIRM": 1, "MCA_rmaps_base_oversubscribe": 1, "MCA_pml": "ob1",
           "MCA_mpi_yield_when_idle": 1, "MCA_btl": "self,vader", "MCA_oob_tcp_if_include": "lo",
           "MCA_btl_vader_single_copy_mechanism": "none", "MCA_hwloc_base_binding_policy": "none"}  # fmt: skip
    variables = {"PATH": f"{BUILD}:{os.environ['PATH']}", "HF_HUB_CACHE": str(Path("hub").resolve())}
    return os.environ | variables | {f"OMPI_{key}": str(value) for key, value in mpi.items()}
