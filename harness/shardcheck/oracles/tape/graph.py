"""What one rank's tape holds for one step, and its file. See [Note: The tape]."""

import pickle
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardcheck.data.finding import Location
from shardcheck.data.topology import Region
from shardcheck.launch.device import device


class CannotFollow(Exception):
    """The tape has no meaning for something that the program did. The message says what."""


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:200]


class Geometry(NamedTuple):
    """How a tensor lies in memory, from its first element on."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def span(self) -> int:
        """The number of elements from its first to its last."""
        if 0 in self.size:
            return 0
        return 1 + sum((size - 1) * step for size, step in zip(self.size, self.stride, strict=True))

    @property
    def nbytes(self) -> int:
        return self.span * self.dtype.itemsize

    @property
    def memory_order(self) -> list[int]:
        return sorted(range(len(self.size)), key=lambda axis: -self.stride[axis])

    @property
    def is_dense(self) -> bool:
        """Whether it covers each element of its span exactly once."""
        expected = 1
        for axis in reversed(self.memory_order):
            if self.size[axis] != 1 and self.stride[axis] != expected:
                return False
            expected *= self.size[axis]
        return True


class Piece(NamedTuple):
    """A run of the bytes of one output of a node."""

    node: "Node"
    output: int
    start: int
    stop: int


class View(NamedTuple):
    """A tensor that depends on a parameter: pieces of memory, and how it looks at them."""

    pieces: tuple[Piece | Tensor, ...]
    """A tensor among them is a constant that fills a gap."""
    geometry: Geometry
    is_dropped: bool = False
    """Autograd stops here, though the program may not mean it to: as after a raw all_gather."""


Value = View | Tensor
"""A plain tensor is a constant, such as data, a mask or a frozen weight."""


@dataclass(eq=False, kw_only=True)
class Node:
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Geometry] = field(default_factory=list)


@dataclass(eq=False)
class Leaf(Node):
    """A parameter's local shard, or what a custom backward was given. Its input is its value."""


@dataclass(eq=False)
class Copy(Node):
    """Its input, broadcast and cast to the geometry of its output."""


@dataclass(eq=False)
class Overwrite(Node):
    """A write that autograd does not see: the second input's value, with the first's history."""


@dataclass(eq=False)
class Scatter(Node):
    """Its first input, a run of memory, with its second written to some of the elements."""

    into: Geometry


class Input(NamedTuple):
    """Stands for `Node.inputs[index]` in the arguments of an operator."""

    position: int


@dataclass(eq=False)
class Operator(Node):
    name: tuple[str, str]
    """The name of the ATen operator, and of its overload."""
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    random_state: Tensor | None = None
    callers: tuple[Location, ...] = ()
    """For a scalar, all the user's lines on the stack. They tell one loss from another."""


@dataclass(eq=False)
class Exchange(Node):
    """This rank's side of a collective, or of a send and its recv."""

    name: str
    """The name of the c10d operator."""
    key: Hashable
    """The same on all ranks that take part in this call."""
    members: tuple[int, ...]
    options: Mapping[str, Any]
    is_fsdp: bool
    """FSDP is gathering weights. Any other exchange makes ranks work on one model together."""
    function: str | None
    """The user's `autograd.Function` in whose forward it was called."""
    location: Location | None


@dataclass(eq=False)
class Custom(Node):
    """A custom `autograd.Function`. Its inputs are its arguments, and then its results."""

    backward: "Backward | None" = None
    """None if it did not run, or if it communicates."""


@dataclass
class Backward:
    nodes: list[Node]
    given: list[Leaf | None]
    """For each result of the forward, its gradient."""
    returned: list[Value | None]
    """For each argument of the forward, its gradient."""


class Loss(NamedTuple):
    value: View
    seen: float
    """What it was in the run."""
    seed: float


@dataclass(frozen=True)
class Edits:
    """What the program did to a gradient between the last backward and the optimizer."""

    factor: float = 1.0
    """The product of the numbers that it was multiplied by, without `clip`."""
    clip: float = 1.0
    """The product of those that were worked out from a norm."""
    scaled_at: Location | None = None
    is_reduced: bool = False
    reduced_at: Location | None = None
    is_rewritten: bool = False
    """It was changed in some other way, as by a mask, a clamp or noise."""
    dtype: torch.dtype = torch.float64
    """The coarsest that it has been cast to."""
    is_foreign: bool = False
    """It was replaced by values of unknown origin, such as a bucket that a hook has filled."""


@dataclass
class Held:
    """One parameter as one rank holds it."""

    shape: tuple[int, ...]
    region: Region
    digest: int
    is_uniform: bool
    """All its elements were equal at first, as those of a new bias are."""
    spread_over: tuple[int, ...] | None
    """The ranks of its mesh, or of FSDP's or DDP's group. Those with its region are replicas."""
    is_fsdp_shard: bool
    leaf: Leaf | None = None
    leftover: Tensor | None = None
    """The gradient that it had before the step's first backward."""
    reduced: Tensor | None = None
    """Its gradient after the latest backward, until the optimizer steps."""
    received: Tensor | None = None
    """The gradient that the optimizer got. If `is_rewritten`, as it was before that."""
    is_rewritten: bool = False
    edits: Edits = field(default_factory=Edits)
    is_stepped: bool = False
    parts: tuple[Region, tuple[int, ...]] | None = None
    """If the gradient is a DTensor with other placements than the weight: this rank's region of
    it, and the ranks whose parts add up to it."""
    obstacle: str | None = None
    """Why its gradient cannot be compared, as a clause."""
    weight: Tensor | None = None
    updated: Tensor | None = None
    """Its weight just before the optimizer and just after, where there is no reference."""


@dataclass
class OptimizerCall:
    name: str
    pickled: bytes | None
    """Its class, attributes and hyperparameters. None if they cannot be pickled."""
    groups: list[list[str]]
    """The FQNs of each parameter group."""
    has_state: bool
    is_plain: bool = True
    """It got the gradients that were noted, called no collective and drew no random numbers."""


@dataclass
class StepTape:
    nodes: list[Node]
    """In the order in which they ran. Listing them first also keeps pickling from recursing."""
    losses: list[Loss]
    parameters: dict[str, Held]
    optimizers: list[OptimizerCall]
    tensor_mesh: frozenset[int]
    """The ranks over which DTensors are sharded by something other than FSDP."""
    reduced_in: torch.dtype
    caveat: str | None
    """Something that the tape may have misread, so that a difference would prove nothing."""

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            _Pickler(file, protocol=5).dump(self)

    @staticmethod
    def load(path: Path) -> "StepTape":
        with path.open("rb") as file:
            tape: StepTape = pickle.load(file)
        return tape


class _Pickler(pickle.Pickler):
    """Stores tensors far faster than `torch.save`, and moves any GPU's to the replay's device."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Tensor):
            geometry = Geometry.of(obj)
            flat = obj.detach().as_strided((geometry.span,), (1,)).cpu().view(torch.uint8)
            return _tensor, (flat.numpy(), geometry, obj.device)
        if type(obj) is type(device()):
            return _device, (obj.type,)
        if isinstance(obj, torch.memory_format):
            # Pickle would look for it in any module that has imported torch, such as the script.
            return _member_of_torch, (str(obj).removeprefix("torch."),)
        return NotImplemented


def _member_of_torch(name: str) -> Any:
    return getattr(torch, name)


def _tensor(data: Any, geometry: Geometry, on: torch.device) -> Tensor:
    if not geometry.span:
        return torch.empty(geometry.size, dtype=geometry.dtype, device=on)
    flat = torch.from_numpy(data).view(geometry.dtype).to(on)
    return flat.as_strided(geometry.size, geometry.stride)


def _device(kind: str) -> torch.device:
    return device() if kind == device().type else torch.device(kind)
