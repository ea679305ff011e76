"""Lets the makers' wheel of vLLM, which has no CPU kernels, build and load models here. Import it before vLLM."""

import os

# vLLM reads these as it is imported. Nothing may leave the machine.
os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_CPU_OMP_THREADS_BIND="nobind")

import torch
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform

# On an unknown processor vLLM asks for no kernels, and repacks no weights for them.
CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
torch.accelerator.empty_cache = lambda: None

import vllm.v1.worker.cpu.shm  # noqa: E402, F401
from vllm.model_executor.models import registry  # noqa: E402

# It would import torch again for each architecture.
registry._run_in_subprocess = lambda function: function()
