"""What a framework is to do at the boundaries of a cut layer's modules, and with its weights."""

from collections import defaultdict
from dataclasses import dataclass, field

from .._library import Error
from .description import Description, refusal
from .heads import Heads
from .regions import Ranges, dims_cut


@dataclass(frozen=True)
class Cut:
    """How one dim lies: its ranges on each rank of tp. As a module runs with them, some may come twice."""

    dim: int
    size: int
    ranges: tuple[Ranges, ...]


@dataclass(frozen=True)
class Step:
    """`all_reduce`, `all_gather` from a cut, or `slice` to one."""

    collective: str
    cut: Cut | None = None
    has_complete_gradient: bool = False
    """Every rank gets the same gradient for the result, so the backward pass sends nothing."""
    waits: bool = False
    """Code that is no module of the layer's adds another partial sum to it, and one all-reduce can serve both."""


@dataclass
class Joint:
    """What happens at one module's boundaries."""

    before: list[Step] = field(default_factory=list)
    after: list[Step] = field(default_factory=list)
    lookup: Cut | None = None
    """It takes ids, and each rank holds these rows of its table."""
    rows_go_to: str = ""
    """The part to which it hands the rows that it has looked up, if they are not its result."""


@dataclass
class Use:
    """How a module computes with a tensor, if not with the rank's shard as it is."""

    gathers: bool = False
    takes: Cut | None = None
    is_addend: bool = False
    """It is added to a partial sum, so one rank alone adds it."""


@dataclass
class Layer:
    """An outermost layer that tp cuts. It takes and gives whole values."""

    path: str
    tensors: list[str]
    joints: dict[str, Joint] = field(default_factory=lambda: defaultdict(Joint))
    uses: dict[str, Use] = field(default_factory=lambda: defaultdict(Use))
    entries: list[str] = field(default_factory=list)
    """The modules at whose inputs the ranks' shares of a gradient are joined."""
    complete: set[str] = field(default_factory=set)
    """The replicated tensors whose gradients need no sum."""
    heads: tuple[Heads, ...] = ()
    """Each rank's. Empty if the layer's own code has all of them."""
    cuts_as_run: dict[str, Cut] = field(default_factory=dict)
    """Of the tensors that modules compute with a part of."""
    runs_whole: bool = False
    """Its weights are gathered for it, so tp saves it memory and no time."""


def cannot_place(path: str, cause: str) -> Error:
    works = f'keep it whole: [[rule]] match = "{path}", mode = "replicate"'
    return refusal(f"cannot cut {path} in a live model", cause, works)


def gathering_layer(told: Description, path: str) -> Layer:
    layer = Layer(path, told.tensors_of(path), runs_whole=True)
    for name in layer.tensors:
        layer.uses[name].gathers = bool(dims_cut(told.tensors[name].spec, "tp"))
    return layer
