"""A DTensor for any cut. Gradients are of this class, and so are the parameters that torch's own class cannot hold.

Work on single elements is done on the shards, and norms count each element once. Other work is left to DTensor if
torch knows the placements, and is otherwise done on the gathered tensor.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.optim import optimizer
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ..._live.description import refusal
from .._grid import group_of
from .layout import Box, Layout, Ranged, box_in, boxes_of, part_of, without
from .norms import norms_of
from .placing import Company, Placing, placing_of, replicated

aten = torch.ops.aten


class Sharded(DTensor):
    placing: Placing
    is_copy = False
    """It stands for a view, and was gathered. What is written to it would be lost."""

    @staticmethod
    def of(shard: torch.Tensor, placing: Placing) -> "Sharded":
        tensor = Sharded(shard, placing.spec(shard.dtype), requires_grad=False)
        tensor.placing = placing
        return tensor

    def __repr__(self) -> str:
        ranges = [[list(pair) for pair in one] for one in self.placing.region]
        return f"{super().__repr__()[:-1]}, shape={list(self.shape)}, ranges={ranges})"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_local_tensor"], self.placing

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], placing: Placing, _size: Any, _stride: Any) -> "Sharded":
        return Sharded.of(inner["_local_tensor"], placing)

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> torch.Tensor:
        if grad_placements is None:
            return shard_of(self)
        return self.redistribute(placements=self.placements).to_local(grad_placements=grad_placements)

    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> torch.Tensor:
        if grad_placements is None:
            return _Gathered.apply(self)
        everywhere = replicated(self.device_mesh, tuple(self.shape)).placements
        return self.redistribute(placements=everywhere).to_local(grad_placements=grad_placements)

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **options: Any) -> DTensor:
        if any(isinstance(one, Ranged) for one in placements or ()):
            raise refusal("cannot redistribute to Ranged()", "it is no placement of torch's", "Replicate() or Shard()")
        mesh, shape, stride = self.device_mesh, self.shape, self.stride()
        if self.placing.is_regular:
            own = DTensor.from_local(shard_of(self), mesh, self.placements, shape=shape, stride=stride)
        else:
            own = DTensor.from_local(self.full_tensor(), mesh)
        return own.redistribute(device_mesh, placements, **options)

    # torch.distributed.checkpoint asks through these three.

    def __create_write_items__(self, name: str, _object: Any) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        properties = metadata.TensorProperties.create_from_tensor(self._local_tensor)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(name, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in map(_chunk, self.placing.owned)
        ]

    def __create_chunk_list__(self) -> list[Any]:
        return [_chunk(box) for box in self._boxes()]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        box = next(box for box in self._boxes() if tuple(begin for begin, _ in box) == tuple(index.offset))
        return box_in(self._local_tensor, self.placing.region, box)

    def _boxes(self) -> list[Box]:
        """Those that are written are among those that are read, as an index gives only where a box begins."""
        return self.placing.owned + without(boxes_of(self.placing.region), self.placing.owned)

    @classmethod
    def __torch_dispatch__(cls, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _way_of(op)(op, args, kwargs or {})


optimizer._foreach_supported_types.append(Sharded)
_foreach_utils._foreach_supported_types.append(Sharded)
torch.serialization.add_safe_globals([Sharded, Placing, Company, Layout, Ranged])


def _chunk(box: Box) -> Any:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    return ChunkStorageMetadata(torch.Size(begin for begin, _ in box), torch.Size(end - begin for begin, end in box))


_given = WeakIdKeyDictionary()
"""The storages that gradients have."""


class _Shard(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: DTensor) -> torch.Tensor:
        context.placing = placing_of(tensor)
        context.set_materialize_grads(False)
        return tensor._local_tensor.detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor | None) -> DTensor | None:
        if gradient is None:
            return None
        # A sum hands one gradient to both its terms, and autograd cannot see that two wrappers share it.
        if not gradient.is_contiguous() or gradient.untyped_storage() in _given:
            gradient = gradient.clone(memory_format=torch.contiguous_format)
        _given[gradient.untyped_storage()] = True
        return _Wrapped.apply(gradient, context.placing)


class _Wrapped(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, shard: torch.Tensor, placing: Placing) -> Sharded:
        return Sharded.of(shard.detach(), placing)

    @staticmethod
    def backward(_context: Any, gradient: DTensor) -> tuple[torch.Tensor, None]:
        return shard_of(gradient), None


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Sharded) -> torch.Tensor:
        context.placing = tensor.placing
        return tensor.placing.gathered(tensor._local_tensor)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> DTensor:
        shard = part_of(gradient, context.placing.region).clone(memory_format=torch.contiguous_format)
        return _Wrapped.apply(shard, context.placing)


def shard_of(tensor: DTensor) -> torch.Tensor:
    return _Shard.apply(tensor) if tensor.requires_grad and torch.is_grad_enabled() else tensor._local_tensor


def _placing(value: Any) -> Placing | None:
    if isinstance(value, Sharded):
        return value.placing
    is_placed = isinstance(value, DTensor) and not any(one.is_partial() for one in value.placements)
    return placing_of(value) if is_placed else None


def _whole(value: Any) -> Any:
    if isinstance(value, Sharded):
        return value.placing.gathered(value._local_tensor)
    return value.full_tensor() if isinstance(value, DTensor) else value


def _operand(value: Any, placing: Placing | None, is_written: bool) -> Any:
    """What this process needs of it, to make its elements of a result that lies as `placing` says."""
    if not isinstance(value, torch.Tensor):
        return value
    own = _placing(value)
    if own and placing and (own is placing or own.layout == placing.layout):
        return value._local_tensor
    if is_written and (isinstance(value, DTensor) or (placing and value.dim())):
        works = "making one from the other, as zeros_like does"
        raise refusal("cannot write to two tensors in one op", "they are not cut alike", works)
    value = _whole(value)
    return part_of(value.expand(placing.layout.shape), placing.region) if placing and value.dim() else value


@functools.cache
def _written(op: Any) -> list[int | str]:
    """The places, or the keywords, of the arguments that it changes."""
    arguments = enumerate(op._schema.arguments)
    return [one.name if one.kwarg_only else at for at, one in arguments if one.alias_info and one.alias_info.is_write]


def _named(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[int | str, Any]:
    named = dict(enumerate(args)) | kwargs
    if any(getattr(one, "is_copy", False) for one in tree_leaves([named.get(key) for key in _written(op)])):
        cause = "its ranks hold ranges that torch cannot describe, so the view is a gathered copy"
        raise refusal(f"{op} cannot write to a view of this tensor", cause, "writing to its to_local(), or copy_()")
    return named


def _called(op: Any, named: dict[int | str, Any]) -> Any:
    places = [value for key, value in named.items() if isinstance(key, int)]
    return op(*places, **{key: value for key, value in named.items() if isinstance(key, str)})


def _result_placing(operands: list[Any]) -> Placing | None:
    """That of an operand which has the result's shape."""
    tensors = [one for one in operands if isinstance(one, torch.Tensor)]
    shapes = {one.shape for one in tensors if one.dim()} or {torch.Size()}
    shape = next(iter(shapes)) if len(shapes) == 1 else torch.broadcast_shapes(*shapes)
    return next(filter(None, (_placing(one) for one in tensors if one.shape == shape)), None)


def _placed(result: Any, placing: Placing | None) -> Any:
    return Sharded.of(result.contiguous(), placing) if placing else result


def _on_shards(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    named, written = _named(op, args, kwargs), _written(op)
    placing = _placing(named[written[0]]) if written else _result_placing(list(named.values()))
    result = _called(op, {key: _operand(value, placing, key in written) for key, value in named.items()})
    return named[written[0]] if written else tree_map_only(torch.Tensor, lambda one: _placed(one, placing), result)


def _on_lists(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The tensors at one place in the lists belong together."""
    named, written = _named(op, args, kwargs), _written(op)
    lists = {key: one for key, one in named.items() if isinstance(one, list | tuple) and one}
    if written:
        placings = [_placing(one) for one in named[written[0]]]
    else:
        placings = [_result_placing(list(column)) for column in zip(*lists.values(), strict=True)]
    shards = {key: _whole(value) for key, value in named.items()}
    for key, values in lists.items():
        shards[key] = [_operand(one, placing, key in written) for one, placing in zip(values, placings, strict=True)]
    results = _called(op, shards)
    return None if written else [_placed(one, placing) for one, placing in zip(results, placings, strict=True)]


def _alias(_op: Any, args: Any, _kwargs: dict[str, Any]) -> Sharded:
    alias = Sharded.of(args[0]._local_tensor.detach(), args[0].placing)
    alias.is_copy = args[0].is_copy
    return alias


def _reshaped(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return (_alias if tuple(args[1]) == args[0].shape else _in_general)(op, args, kwargs)


def _new(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Autograd makes room for a gradient with new_empty_strided."""
    tensor, size, *rest = args
    if tuple(size) != tensor.shape:
        return Sharded.of(op(tensor._local_tensor, size, *rest, **kwargs), replicated(tensor.device_mesh, tuple(size)))
    if op is aten.new_empty_strided.default:
        op, rest = aten.new_empty.default, []
    return Sharded.of(op(tensor._local_tensor, tensor._local_tensor.shape, *rest, **kwargs), tensor.placing)


def _norm(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = dict(zip((one.name for one in op._schema.arguments), args, strict=False)) | kwargs
    if op is aten._foreach_norm.Scalar:
        return norms_of(args[0], given.get("ord", 2), given.get("dtype"))
    if given.get("dim") or given.get("keepdim"):
        return _in_general(op, args, kwargs)
    return norms_of(args[:1], given.get("ord", 2), given.get("dtype"))[0]


def _unscale(op: Any, args: Any, _kwargs: dict[str, Any]) -> None:
    """All the processes of a model skip a step, or none does."""
    gradients, found, factor = args
    op([one._local_tensor if isinstance(one, DTensor) else one for one in gradients], found, factor)
    placing = next(one.placing for one in gradients if isinstance(one, Sharded))
    shared = found.to(placing.mesh.device_type)
    dist.all_reduce(shared, dist.ReduceOp.MAX, group_of(placing.company.ranks if placing.company else placing.peers))
    found.copy_(shared)


def _in_general(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    named, written = _named(op, args, kwargs), _written(op)
    own = [one for one in tree_leaves(named) if isinstance(one, Sharded)]
    if torch.Tag.inplace_view in op.tags:
        raise refusal(f"{op} cannot change the shape of a cut tensor", "its ranges are fixed", "full_tensor() first")
    if written:
        return _on_wholes(op, named, written)

    def as_torch_has_it(tensor: Sharded) -> DTensor:
        if tensor.placing.is_regular:
            return DTensor(tensor._local_tensor, tensor._spec, requires_grad=False)
        spec = replicated(tensor.device_mesh, tuple(tensor.shape)).spec(tensor.dtype)
        return DTensor(_whole(tensor), spec, requires_grad=False)

    def as_copy(view: DTensor) -> Sharded:
        copy = Sharded(view._local_tensor, view._spec, requires_grad=False)
        copy.placing, copy.is_copy = placing_of(view), True
        return copy

    result = _called(op, tree_map_only(Sharded, as_torch_has_it, named))
    is_lost = op.is_view and (own[0].is_copy or not own[0].placing.is_regular)
    return tree_map_only(DTensor, as_copy if is_lost else _complete, result)


def _complete(tensor: DTensor) -> DTensor:
    """DTensor cannot work in place on a sum that is still to be made."""
    placements = tuple(Replicate() if one.is_partial() else one for one in tensor.placements)
    return tensor if placements == tensor.placements else tensor.redistribute(placements=placements)


def _on_wholes(op: Any, named: dict[int | str, Any], written: list[int | str]) -> Any:
    wholes = tree_map_only(DTensor, _whole, named)
    _called(op, wholes)
    for key in written:
        for target, value in zip(tree_leaves(named[key]), tree_leaves(wholes[key]), strict=True):
            if isinstance(target, DTensor):
                target._local_tensor.copy_(part_of(value, placing_of(target).region))
    results = tuple(named[key] for key in written[: len(op._schema.returns)])
    return results[0] if len(results) == 1 else results or None


_WAYS = {
    **dict.fromkeys((aten.detach, aten.alias), _alias),
    **dict.fromkeys((aten.view.default, aten._unsafe_view.default, aten.expand.default), _reshaped),
    **dict.fromkeys((aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full), _new),
    **dict.fromkeys((aten.clone, aten._to_copy, aten.copy_, aten.zero_, aten.fill_, aten._pin_memory), _on_shards),
    **dict.fromkeys((aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like), _on_shards),
    **dict.fromkeys((aten._fused_adam_, aten._fused_adamw_, aten._fused_sgd_, aten._fused_adagrad_), _on_lists),
    **dict.fromkeys((aten.linalg_vector_norm.default, aten._foreach_norm.Scalar), _norm),
    aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
    aten.is_same_size: lambda _op, args, _kwargs: args[0].shape == args[1].shape,
    aten.is_pinned: lambda _op, args, _kwargs: args[0]._local_tensor.is_pinned(),
}


def _is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags


@functools.cache
def _way_of(op: Any) -> Any:
    if way := _WAYS.get(op) or _WAYS.get(op.overloadpacket):
        return way
    name = op.overloadpacket.__name__
    if name.startswith("_foreach_"):
        single = getattr(aten, name.removeprefix("_foreach_").rstrip("_"), None)
        overloads = [getattr(single, one) for one in single.overloads()] if single else []
        # max is pointwise too, with two operands.
        is_pointwise = name in ("_foreach_zero_", "_foreach_copy_") or any(map(_is_pointwise, overloads))
        return _on_lists if is_pointwise and name != "_foreach_max" else _in_general
    # torch.equal is tagged so, and gives one answer.
    gives_tensors = all(isinstance(one.type, torch.TensorType) for one in op._schema.returns)
    return _on_shards if _is_pointwise(op) and gives_tensors else _in_general
