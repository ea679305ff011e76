"""A DTensor for any cut, which acts as the whole tensor does. Parameters, gradients and all made from them are such.

Work on single elements is done on the shards, and norms count each element once. Other work is left to DTensor if
the cut is even and torch has a way, and is otherwise done on the gathered tensor. Plain tensors count as replicated.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.optim import optimizer
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ..._live.description import refusal
from .._grid import group_of
from .layout import Box, Layout, Ranged, box_in, boxes_of, part_of, without
from .norms import as_number, norms_of
from .placing import Company, Placing, placing_of, replicated

aten = torch.ops.aten


class Sharded(DTensor):
    _local_tensor: torch.Tensor
    _spec: Any
    placing: Placing
    source: tuple["Sharded", Callable[[torch.Tensor], torch.Tensor]] | None = None
    """If it stands for a view and was gathered: the tensor that is viewed, and the way here from all of that."""

    @staticmethod
    def of(shard: torch.Tensor, placing: Placing) -> "Sharded":
        tensor = Sharded(shard, placing.spec(shard.dtype), requires_grad=False)
        tensor.placing = placing
        return tensor

    @property
    def data(self) -> torch.Tensor:
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        """torch's own would leave the shard as it was."""
        if values.shape != self.shape:
            what = f"cannot give a cut tensor of shape {list(self.shape)} data of shape {list(values.shape)}"
            raise refusal(what, "its ranges are fixed", "the whole tensor's values, or writing to its to_local()")
        new = _cut_as(self.placing, values.detach())
        torch.Tensor.data.__set__(self, new)
        self._local_tensor, self._spec, self.source = new._local_tensor, new._spec, None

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
        if op is not aten.detach.default and torch.is_grad_enabled():
            _await_gradients(args)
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


def _cut_as(placing: Placing, values: torch.Tensor) -> Sharded:
    own = _placing(values)
    if own and own.layout == placing.layout:
        return Sharded.of(values._local_tensor.contiguous(), placing)
    return Sharded.of(_operand(values, placing, False).clone(memory_format=torch.contiguous_format), placing)


class _CutGradient:
    """What comes back to a parameter from an op on it, as from a term of the loss, may lie in any way."""

    __torch_unserializable__ = True

    def __init__(self, placing: Placing) -> None:
        self.placing = placing

    def __call__(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None or getattr(gradient, "placing", None) is self.placing:
            return gradient
        if gradient.requires_grad:
            whole = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
            return _Wrapped.apply(part_of(whole, self.placing.region).contiguous(), self.placing)
        return _cut_as(self.placing, gradient)


def has_users_hooks(tensor: torch.Tensor) -> bool:
    return any(not isinstance(hook, _CutGradient) for hook in (tensor._backward_hooks or {}).values())


def _await_gradients(args: Any) -> None:
    """Only when an op takes a parameter, so the model's own passes pay nothing."""
    for one in tree_leaves(args):
        if isinstance(one, Sharded) and one.requires_grad and one.is_leaf:
            if not any(isinstance(hook, _CutGradient) for hook in (one._backward_hooks or {}).values()):
                one.register_hook(_CutGradient(one.placing))
            # A module's to() swaps the tensor beneath, which loses the hooks until they are set again.
            one._backward_hooks = one._backward_hooks


@functools.cache
def _written(op: Any) -> list[int | str]:
    """The places, or the keywords, of the arguments that it changes."""
    arguments = enumerate(op._schema.arguments)
    return [one.name if one.kwarg_only else at for at, one in arguments if one.alias_info and one.alias_info.is_write]


def _named(args: Any, kwargs: dict[str, Any]) -> dict[int | str, Any]:
    return dict(enumerate(args)) | kwargs


def _writes_to_copy(named: dict[int | str, Any], written: list[int | str]) -> bool:
    targets = (one if isinstance(one, list | tuple) else [one] for one in map(named.get, written))
    return any(getattr(one, "source", None) for some in targets for one in some)


def _called(op: Any, named: dict[int | str, Any]) -> Any:
    places = [value for key, value in named.items() if isinstance(key, int)]
    return op(*places, **{key: value for key, value in named.items() if isinstance(key, str)})


def _result_placing(operands: list[Any]) -> Placing | None:
    """That of an operand which has the result's shape."""
    tensors = [one for one in operands if isinstance(one, torch.Tensor)]
    shapes = {one.shape for one in tensors if one.dim()}
    # A loss stays plain when a term is added to it, and so do the gradients that go back into the model.
    if not shapes and not all(isinstance(one, DTensor) for one in tensors):
        return None
    shapes = shapes or {torch.Size()}
    shape = next(iter(shapes)) if len(shapes) == 1 else torch.broadcast_shapes(*shapes)
    return next(filter(None, (_placing(one) for one in tensors if one.shape == shape)), None)


def _placed(result: Any, placing: Placing | None) -> Any:
    return Sharded.of(result.contiguous(), placing) if placing else result


def _on_shards(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    named, written = _named(args, kwargs), _written(op)
    if _writes_to_copy(named, written):
        return _on_wholes(op, named, written)
    placing = _placing(named[written[0]]) if written else _result_placing(list(named.values()))
    result = _called(op, {key: _operand(value, placing, key in written) for key, value in named.items()})
    return named[written[0]] if written else tree_map_only(torch.Tensor, lambda one: _placed(one, placing), result)


def _on_lists(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The tensors at one place in the lists belong together."""
    named, written = _named(args, kwargs), _written(op)
    if _writes_to_copy(named, written):
        return _on_wholes(op, named, written)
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
    alias = Sharded(args[0]._local_tensor.detach(), args[0]._spec, requires_grad=False)
    alias.placing = args[0].placing
    if args[0].source:
        alias.source = args[0].source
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
    named, written = _named(args, kwargs), _written(op)
    if torch.Tag.inplace_view in op.tags:
        raise refusal(f"{op} cannot change the shape of a cut tensor", "its ranges are fixed", "full_tensor() first")
    if written:
        return _on_wholes(op, named, written)
    tensors = [one for one in tree_leaves(named) if isinstance(one, torch.Tensor)]
    own = [one for one in tensors if isinstance(one, Sharded)]
    plain = [one for one in tensors if one.dim() and not isinstance(one, DTensor)]
    is_trained = torch.is_grad_enabled() and any(one.requires_grad for one in own)
    if is_trained and own[0].placing.has_replicas and any(one.grad_fn for one in plain):
        cause = "its gradient would not be averaged over the replicas"
        raise refusal(f"{op} cannot take a parameter and an activation", cause, "calling the parameter's module")
    is_even = all(one.placing.is_even and not one.source for one in own)
    may_serve = is_even and not plain and torch.Tag.nondeterministic_seeded not in op.tags
    if may_serve and (result := _by_dtensor(op, named, own[0])) is not NotImplemented:
        return result
    result = _called(op, tree_map_only(DTensor, _whole, named))
    if op.is_view:
        return _as_views(op, named, result)
    return result if plain else tree_map_only(torch.Tensor, functools.partial(_everywhere, own[0]), result)


def _everywhere(like: Sharded, whole: torch.Tensor) -> torch.Tensor:
    if not whole.dim():
        return as_number(whole)
    return Sharded.of(whole.contiguous(), replicated(like.device_mesh, tuple(whole.shape)))


def _as_views(op: Any, named: dict[int | str, Any], result: Any) -> Any:
    """They are copies, which know where to put what is written to them."""
    base, earlier = named[0].source or (_alias(op, [named[0]], {}), lambda whole: whole)
    rest = {key: value for key, value in named.items() if key != 0}

    def way(index: int, whole: torch.Tensor) -> torch.Tensor:
        return tree_leaves(_called(op, {0: earlier(whole)} | rest))[index]

    views, structure = tree_flatten(result)
    copies = [Sharded(one, _spec_of(one, base), requires_grad=False) for one in views]
    for index, copy in enumerate(copies):
        copy.placing, copy.source = (
            replicated(base.device_mesh, tuple(copy.shape)),
            (base, functools.partial(way, index)),
        )
    return structure.unflatten(copies)


def _spec_of(whole: torch.Tensor, like: Sharded) -> Any:
    """With its own strides, by which torch tells whether a reshape is a view."""
    spec = replicated(like.device_mesh, tuple(whole.shape)).spec(whole.dtype)
    return spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(stride=whole.stride()))


def _by_dtensor(op: Any, named: dict[int | str, Any], first: Sharded) -> Any:
    """NotImplemented if torch has no way. The shards are alike, so all ranks find the same."""
    given = tree_map_only(Sharded, lambda one: DTensor(one._local_tensor, one._spec, requires_grad=False), named)
    try:
        result = tree_map_only(DTensor, _complete, _called(op, given))
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError, ValueError):
        return NotImplemented

    def serves(one: DTensor) -> bool:
        if op.is_view and one._local_tensor.untyped_storage() is not first._local_tensor.untyped_storage():
            return False
        return one.placements == first.placements or all(type(at) in (Shard, Replicate) for at in one.placements)

    def ours(one: DTensor) -> torch.Tensor:
        if not one.dim() and not op.is_view:
            return as_number(one._local_tensor)
        tensor = Sharded(one._local_tensor, one._spec, requires_grad=False)
        tensor.placing = placing_of(one)
        return tensor

    is_served = all(serves(one) for one in tree_leaves(result) if isinstance(one, DTensor))
    return tree_map_only(DTensor, ours, result) if is_served else NotImplemented


def _complete(tensor: DTensor) -> DTensor:
    """DTensor leaves a sum unmade, and its item() is then one shard's."""
    placements = tuple(Replicate() if one.is_partial() else one for one in tensor.placements)
    return tensor if placements == tensor.placements else tensor.redistribute(placements=placements)


def _on_wholes(op: Any, named: dict[int | str, Any], written: list[int | str]) -> Any:
    targets = [one for key in written for one in tree_leaves(named.get(key)) if isinstance(one, DTensor)]
    sources = {id(one): getattr(one, "source", None) or (one, lambda whole: whole) for one in targets}
    bases = {id(base): base for base, _ in sources.values()}
    wholes = {key: _whole(base) for key, base in bases.items()}
    values = {key: way(wholes[id(base)]) for key, (base, way) in sources.items()}
    _called(op, tree_map_only(DTensor, lambda one: values[id(one)] if id(one) in values else _whole(one), named))
    for key, base in bases.items():
        base._local_tensor.copy_(part_of(wholes[key], placing_of(base).region))
    for copy in (one for one in targets if id(one) not in bases):
        copy._local_tensor.copy_(values[id(copy)])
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
