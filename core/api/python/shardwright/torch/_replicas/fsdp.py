"""FSDP2 over parameters that are already this process's shards. All that is private in FSDP2 is used here alone.

FSDP2 is shown what ep and tp leave of each parameter as a plain tensor, so it serves every cut. Between passes the
modules have our own parameters, and while a unit is open they have the plain ones that FSDP2 has gathered.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.fsdp._common_utils import collect_grad_tensors, replace_grad_tensors
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_init import _get_mesh_info
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from ..._live.description import refusal
from .._outline import Slot
from .._tensors.placing import placing_of
from .._tensors.sharded import Sharded


@dataclass
class Policies:
    """As fully_shard takes them."""

    mp_policy: MixedPrecisionPolicy
    offload_policy: OffloadPolicy
    reshard_after_forward: bool


@dataclass(eq=False)
class Held:
    """A parameter whose gradient is a mean over replicas."""

    name: str
    slots: list[Slot]
    shape: tuple[int, ...]
    """What ep and tp leave."""
    is_used: bool = False
    """This replica has given it a gradient since the last mean was complete."""
    is_new: bool = False
    """It had no gradient before that mean."""


class _Param(FSDPParam):
    held: Held
    seen: torch.Tensor | None = None

    def to_sharded_dtensor(self, tensor: torch.Tensor) -> Sharded:
        self.held.is_new = True
        return Sharded.of(tensor, placing_of(self.sharded_param))

    @property
    def unsharded_grad_data(self) -> torch.Tensor:
        self.held.is_used = True
        return super().unsharded_grad_data

    def reset_sharded_param(self) -> None:
        # FSDP2 reads the parameter by name, which gives a plain tensor while the model runs.
        own = vars(self._module_info.module)
        table, own["_parameters"] = own["_parameters"], dict(own["_parameters"].items())
        try:
            super().reset_sharded_param()
        finally:
            own["_parameters"] = table
        self.seen = self.sharded_param._local_tensor

    def follow(self) -> bool:
        """Takes up a parameter that was loaded or cast behind FSDP2's back. Says whether its dtype has changed."""
        parameter = self.held.slots[0].tensor
        if parameter is not self.sharded_param or parameter._local_tensor is not self.seen:
            self.reset_sharded_param()
        if parameter.dtype == getattr(self, "orig_dtype", parameter.dtype):
            return False
        self.all_gather_outputs: list[torch.Tensor] = []
        if hasattr(self, "_unsharded_param"):
            del self._unsharded_param
        return True


@contextlib.contextmanager
def _lasting() -> Iterator[None]:
    """FSDP2 keeps the buffers that it makes, and could not train with any that were made in inference mode."""
    has_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
        yield


class _Apart(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, x: torch.Tensor) -> torch.Tensor:
        return x.detach()

    @staticmethod
    def backward(_context: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def apart(value: Any) -> Any:
    """The same, with a step of its own in the backward pass. Hooks on it then run before those that it has."""
    return replace_grad_tensors(value, map(_Apart.apply, collect_grad_tensors(value)))


def pairs_of(before: Any, after: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The tensors that have gradients, each with the one that FSDP2 has put in its place."""
    return zip(collect_grad_tensors(before), collect_grad_tensors(after), strict=False)


class Unit:
    """A module, and the parameters that are gathered while it runs. Whoever makes one opens and closes it."""

    def __init__(
        self, module: nn.Module, kinds: Sequence[tuple[DeviceMesh, list[Held]]], mesh: DeviceMesh, policies: Policies
    ) -> None:
        """Each kind has one dtype, and a mesh whose last axis shards it."""
        self.module = module
        fully_shard(module, mesh=mesh, ignored_params=set(module.parameters()), **vars(policies))
        self.state = module._get_fsdp_state()
        self.state._pre_forward_hook_handle.remove()
        self.state._post_forward_hook_handle.remove()
        self.groups = self.state._fsdp_param_groups
        self.groups += [self._group(own, held, policies) for own, held in kinds]

    def _group(self, mesh: DeviceMesh, held: list[Held], policies: Policies) -> FSDPParamGroup:
        parameters = [one.slots[0].tensor for one in held]
        for one, parameter in zip(held, parameters, strict=True):
            like = nn.Parameter(torch.empty(one.shape, dtype=parameter.dtype, device="meta"), parameter.requires_grad)
            vars(like).update({key: value for key, value in vars(parameter).items() if key != "_is_param"})
            for slot in one.slots:
                slot.set(like)
        info, likes = _get_mesh_info(mesh), [one.slots[0].tensor for one in held]
        after = info if policies.reshard_after_forward else None
        group = FSDPParamGroup(
            likes, (self.module,), info, after, self.state._device, None, policies.mp_policy, policies.offload_policy
        )
        group.reduce_scatter_unused_params = True
        for param, one, parameter in zip(group.fsdp_params, held, parameters, strict=True):
            param.__class__, param.held, param.sharded_param = _Param, one, parameter
            param._setattr_on_modules(parameter)
            param.reset_sharded_param()
        return group

    @property
    def is_going_back(self) -> bool:
        return bool(self.state._training_state == TrainingState.PRE_BACKWARD)

    @property
    def awaits_end(self) -> bool:
        """A backward pass has begun, and FSDP2 has not seen it end."""
        return bool(self.state._state_ctx.post_backward_final_callback_queued)

    def follow(self) -> None:
        for group in self.groups:
            with _lasting():
                if group.is_sharded and [param for param in group.fsdp_params if param.follow()]:
                    group.lazy_init()

    def reshard(self) -> None:
        for group in self.groups:
            group.reshard()

    def lead(self, finish: Callable[[], None], units: Sequence["Unit"]) -> None:
        """Makes this the root. `finish` is called once FSDP2 has reduced the gradients of a backward pass."""
        if self.state._is_root:
            return
        self.state._lazy_init()
        # A block whose inputs need no gradient is reduced at the end, and must come before the root there too.
        self.state._state_ctx.all_states.reverse()
        end = self.state._end_backward_iteration

        def ended() -> None:
            end()
            finish()

        for unit in units:
            unit.state._end_backward_iteration = ended

    def open(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        with _lasting():
            args, kwargs = self.state._pre_forward(self.module, args, kwargs)
        return args, kwargs

    def close(self, output: Any) -> Any:
        # A view that is then written to would lose FSDP2's hook.
        if any(one._base is not None for one in collect_grad_tensors(output)):
            output = apart(output)
        return self.state._post_forward(self.module, (), output)

    def stand_in(self, value: Any, has_gradients: bool) -> Any:
        """Makes the collectives of a block that this replica skips. `value` has the hidden state, and is handed on."""
        tensors = list(collect_grad_tensors(value)) if torch.is_grad_enabled() else []
        held = [param.held for group in self.groups for param in group.fsdp_params]
        is_trained = any(one.slots[0].tensor.requires_grad for one in held)
        if has_gradients and not tensors and (is_trained or not torch.is_grad_enabled()):
            cause = "other replicas may run it, and its place in the backward pass cannot be kept here"
            works = 'use_reentrant=False with enable_input_require_grads(), or fsdp_options={"blocks": []}'
            raise refusal(f"the block of {held[0].name} was skipped", cause, works)
        args, _ = self.open(tuple(tensors[:1]), {})
        outputs = [one.to(tensors[0].dtype) for one in self.close(apart(list(args)))]
        return replace_grad_tensors(value, iter(outputs + tensors[1:])) if tensors else value
