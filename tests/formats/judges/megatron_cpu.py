"""Makes Megatron-LM run on a CPU. Import it first.

Transformer Engine's modules are replaced by plain torch with the same parameters, so that Megatron's own layer specs,
sharding and checkpoint code run as they do beside the real ones."""

import contextlib
import os
import sys
import typing
from unittest.mock import MagicMock

import torch
import typing_extensions
from ranks import run_uncompiled
from torch.distributed import DeviceMesh

# The release asks for Python 3.12, and this is all that it uses of it.
typing.override = typing_extensions.override
sys.path.insert(0, os.environ["SHARDWRIGHT_TEST_MEGATRON"])
run_uncompiled()

from megatron.core import tensor_parallel  # noqa: E402
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallelV1  # noqa: E402
from megatron.core.extensions import transformer_engine_spec_provider as provider  # noqa: E402
from megatron.core.models.gpt import gpt_layer_specs  # noqa: E402
from megatron.core.ssm.gated_delta_net import common as delta_net  # noqa: E402
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear  # noqa: E402
from megatron.core.transformer import multi_latent_attention, multi_token_prediction  # noqa: E402
from megatron.core.transformer.dot_product_attention import DotProductAttention  # noqa: E402
from megatron.core.transformer.mla_qk_norm_config import QKNormConfigResolver  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402


def normalised(x, weight, config, eps):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight + config.layernorm_zero_centered_gamma, eps)


class Norm(torch.nn.Module):
    def __init__(self, config, hidden_size, eps=1e-5, **_):
        super().__init__()
        self.config, self.eps = config, eps
        self.weight = torch.nn.Parameter(torch.zeros(hidden_size, dtype=config.params_dtype))

    def forward(self, x):
        return normalised(x, self.weight, self.config, self.eps)


class NormLinear(ColumnParallelLinear):
    def __init__(self, inputs, outputs, *, config, eps=None, **options):
        super().__init__(inputs, outputs, config=config, **options)
        self.eps = eps or config.layernorm_epsilon
        self.layer_norm_weight = torch.nn.Parameter(torch.zeros(inputs, dtype=config.params_dtype))

    def forward(self, x):
        return super().forward(normalised(x, self.layer_norm_weight, self.config, self.eps))


class WholeLinear(torch.nn.Linear):
    def __init__(self, inputs, outputs, *, config, bias, **_):
        super().__init__(inputs, outputs, bias, dtype=config.params_dtype)

    def forward(self, x):
        return super().forward(x), None


class GroupedLinear(torch.nn.Module):
    """A rank's experts, uncut. It has no sharded state, so it serves the formats that store names as they are."""

    def __init__(self, count, inputs, outputs, *, config, bias, **_):
        super().__init__()
        for expert in range(count):
            self.register_parameter(f"weight{expert}", torch.nn.Parameter(torch.zeros(outputs, inputs)))
            getattr(self, f"weight{expert}").allreduce = False

    def forward(self, x, counts):
        return torch.cat([part @ getattr(self, f"weight{n}").T for n, part in enumerate(x.split(list(counts)))]), None


class Attention(DotProductAttention):
    """Only Transformer Engine's takes the sizes that latent attention passes. This one finds them in the tensors."""

    def __init__(self, *given, k_channels=None, v_channels=None, **options):
        super().__init__(*given, **options)


vars(provider).update(
    TELinear=WholeLinear, TEColumnParallelLinear=ColumnParallelLinear, TERowParallelLinear=RowParallelLinear,
    TELayerNormColumnParallelLinear=NormLinear, TEDotProductAttention=Attention,
    TEColumnParallelGroupedLinear=GroupedLinear, TERowParallelGroupedLinear=GroupedLinear,
    TENorm=Norm, _TENormWithResidual=Norm, is_te_min_version=lambda _: True,
)  # fmt: skip
provider.TESpecProvider.REQUIRES = None
vars(gpt_layer_specs).update(HAVE_TE=True, TENorm=Norm)
vars(multi_latent_attention).update(
    TELinear=WholeLinear, TELayerNormColumnParallelLinear=NormLinear, QuantizedTensor=()
)
multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
moe_utils.te_general_gemm = None
# Without a query latent, this release puts one more norm before Q's projection. No model has it.
with_norm = QKNormConfigResolver._mla_fused_linear_or_default
QKNormConfigResolver._mla_fused_linear_or_default = lambda resolver, module, name: (
    module if name == "linear_q_proj" else with_norm(resolver, module, name)
)
# In deterministic mode the DeltaNet runs on Megatron's own torch code, and calls nothing of that library.
delta_net.HAVE_FLA = True

tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
FullyShardedDataParallelV1.sync_rng_states_across_tp_group = lambda _: None
torch.cuda.current_device = lambda: 0
torch.cuda.synchronize = torch.cuda.empty_cache = lambda *_: None
torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = lambda *_, **__: MagicMock()
torch.cuda.stream = lambda _: contextlib.nullcontext()
torch.cuda.get_rng_state = torch.get_rng_state
torch.cuda.get_device_properties = lambda *_: MagicMock(major=10)
torch.cuda.is_current_stream_capturing = lambda: False
mesh_from_group = DeviceMesh.from_group
DeviceMesh.from_group = lambda groups, device_type, **options: mesh_from_group(groups, "cpu", **options)
# Megatron turns these counts into numpy's as it brings them from the GPU.
exchange = torch.distributed.all_to_all_single
torch.distributed.all_to_all_single = lambda *given, **options: exchange(
    *given, **{key: value.tolist() if torch.is_tensor(value) else value for key, value in options.items()}
)
torch.Tensor.cuda = lambda tensor, *_, **__: tensor


def is_cuda(device):
    return isinstance(device, int) or str(device).startswith("cuda")


class OnCpu(torch.overrides.TorchFunctionMode):
    """Whatever asks for a CUDA device gets the CPU."""

    def __torch_function__(self, function, types, given=(), options=None):
        options = dict(options or {})
        if function is torch.device and is_cuda(given[0] if given else None):
            return torch.device("cpu")
        if function is torch.Tensor.to and len(given) > 1 and is_cuda(given[1]):
            given = (given[0], "cpu", *given[2:])
        if is_cuda(options.get("device")):
            options["device"] = "cpu"
        return function(*given, **options)


OnCpu().__enter__()
