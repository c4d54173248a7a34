"""Sees the program's own operators touch a parameter's memory. See [Note: The trail]."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from shardcheck.data.finding import Location
from shardcheck.data.trail import Role, Use, WholeMeetsShard
from shardcheck.launch.rank import Rank
from shardcheck.oracles.tape.memory import Memory
from shardcheck.oracles.trail.sketches import is_freed
from shardcheck.patching import override
from shardcheck.patching.user_code import current_user_line, module_of, stack
from shardcheck.record.autograd import in_backward
from shardcheck.record.inventory import Inventory
from shardcheck.record.operators import (
    Args,
    Kwargs,
    inner_tensors,
    is_strided,
    tensors_of,
    written_by,
)

# Code that only passes an operator on, for whoever has called it.
_PLUMBING = (
    *("shardcheck.", "torch._", "torch.utils", "torch.overrides", "torch.distributed.utils"),
    *("torch.distributed.tensor", "torch.distributed.distributed_c10d", "torch.distributed.c10d"),
)


class _Part(NamedTuple):
    role: Role
    name: str


class UseWatch(TorchDispatchMode):
    """Runs every operator unchanged. `ValueProbe` tells it where in the step the program is."""

    supports_higher_order_operators = True

    def __init__(self, rank: Rank) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_on = self.is_in_optimizer = False
        self.calling: list[nn.Module] = []
        self.optimizers: WeakKeyDictionary[Optimizer, None] = WeakKeyDictionary()
        self._rank, self._inventory = rank, Inventory({})
        self._stored, self._gathered = Memory[_Part](), Memory[_Part]()
        # A rank may hold no element of a parameter, and then knows it only as an object.
        self._handles: dict[int, _Part] = {}
        # Results that have one element for each of a shard's, such as its squares.
        self._derived = Memory[_Part]()
        self._made_at = Memory[Location]()
        self._written_early = Memory[tuple[str, Location | None]]()
        self._emitted: set[Use] = set()
        self._watch_rebinding()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled, and the wrapper would import dynamo.

    def forget_early_writes(self) -> None:
        self._written_early = Memory()

    def start(self, inventory: Inventory) -> None:
        """Reports who has written to the new parameters since FSDP was applied."""
        known, self._inventory = self._inventory.parameters, inventory
        writers = defaultdict(list)
        for name, parameter in inventory.parameters.items():
            for run in () if name in known else self._written_early.under(parameter.weight()):
                writers[run.record].append(name)
            if isinstance(held := getattr(*parameter.slots[0], None), Tensor):
                self.note_gathered(name, held)
        for (operator, location), names in writers.items():
            self._rank.emit(Use("initialises", "weight", tuple(names), operator, location))
        self.begin_stretch()

    def begin_stretch(self) -> None:
        """Gradients and states are other tensors from one part of a step to the next."""
        self._emitted.clear()
        self._stored, self._derived, self._handles = Memory(), Memory(), {}
        for name, parameter in self._inventory.parameters.items():
            self._handles[id(parameter.handle)] = _Part("weight", name)
            held: list[tuple[Role, Tensor | None]] = [("weight", parameter.weight())]
            held.append(("gradient", parameter.gradient()))
            for optimizer in self.optimizers:
                state = optimizer.state.get(parameter.handle)
                values = tensors_of(list(state.values())) if isinstance(state, Mapping) else []
                held += [("optimizer state", parameter.part_of(each)) for each in values]
            for role, tensor in held:
                for plain in _with_memory([] if tensor is None else [tensor]):
                    self._stored.write(plain, _Part(role, name))

    def note_gathered(self, name: str, tensor: Tensor) -> None:
        for plain in _with_memory([tensor]):
            self._gathered.write(plain, _Part("gathered weight", name))

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._rank.is_in_own_code or not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        given = tensors_of((*args, *kwargs.values()))
        with self._rank.own_code():
            # Before the operator runs, since reading freed memory can kill the process.
            self._before(op, given, args, kwargs)
        try:
            result = op(*args, **kwargs)
        except Exception:
            with self._rank.own_code():
                self._failed(op, given)
            raise
        with self._rank.own_code():
            self._after(op, given, tensors_of(result))
        return result

    @property
    def _is_between_passes(self) -> bool:
        return not (self.calling or self.is_in_optimizer or in_backward())

    def _before(self, op: Any, given: Sequence[Tensor], args: Args, kwargs: Kwargs) -> None:
        written = written_by(op, args, kwargs)
        if self._is_between_passes:
            for plain in _with_memory(written):
                self._written_early.write(plain, (_name_of(op), current_user_line()))
        if not (self.is_on and self._parts(given)):
            return
        # FSDP writes on the program's behalf when it clips, loads or summons parameters.
        is_fsdps = _is_called_by_fsdp()
        if self._is_between_passes or not is_fsdps:
            parts = self._parts(written)
            self._emit(
                "writes", [p for p in parts if p.role != "gradient" or not in_backward()], op
            )
        if is_fsdps or self.is_in_optimizer or op is torch.ops.aten.detach.default:
            return
        if freed := self._parts([each for each in _with_memory(given) if is_freed(each)]):
            self._emit("reads", freed, op, is_freed=True)
        elif not in_backward():
            trains = torch.is_grad_enabled() and any(each.requires_grad for each in given)
            if trains or self.calling:
                self._emit("reads", list(filter(self._is_outside, self._parts(given))), op)

    def _after(self, op: Any, given: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        if op.is_view or op.namespace != "aten" or in_backward():
            return
        if self._is_between_passes and not op._schema.is_mutable:
            for plain in _with_memory(results):
                self._made_at.write(plain, current_user_line())
        if not (self.is_on and results and self._inventory.units):
            return
        # DTensor's own reductions are over the whole tensor.
        plain_inputs = [each for each in given if not isinstance(each, DTensor)]
        for tensor in _with_memory(plain_inputs):
            runs = self._stored.under(tensor) or self._derived.under(tensor)
            if not runs or runs[0].record.name not in self._inventory.owners:
                continue
            if all(each.numel() < tensor.numel() for each in results):
                if not _is_called_by_fsdp():
                    self._emit("reduces", [runs[0].record], op)
            else:
                for plain in _with_memory(results):
                    self._derived.write(plain, runs[0].record)
            return

    def _failed(self, op: Any, given: Sequence[Tensor]) -> None:
        parts = self._parts(given) if self.is_on else []
        self._emit("fails", parts, op, is_freed=any(map(is_freed, _with_memory(given))))
        sharded = [p.name for p in parts if p.role == "weight" and p.name in self._inventory.owners]
        for name in sharded if self._is_between_passes else ():
            for tensor in given:
                is_plain = not (isinstance(tensor, DTensor) or tensor.requires_grad)
                is_whole = tuple(tensor.shape) == self._inventory.parameters[name].shape
                if is_plain and is_whole and not self._parts([tensor]):
                    made = [run.record for run in self._made_at.under(tensor)]
                    made_at = made[0] if made else None
                    self._rank.emit(WholeMeetsShard(name, current_user_line(), made_at))
                    return

    def _watch_rebinding(self) -> None:
        """`tensor.data = other` is no operator."""
        original: Any = torch._C.TensorBase.data

        def rebind(tensor: Tensor, value: Tensor) -> None:
            if self.is_on and not (self._rank.is_in_own_code or _is_called_by_fsdp()):
                with self._rank.own_code():
                    self._emit("rebinds", self._parts([tensor]), ".data =")
            original.__set__(tensor, value)

        override(Tensor, "data", property(original.__get__, rebind))

    def _parts(self, tensors: Sequence[Tensor]) -> list[_Part]:
        found = []
        for tensor in tensors:
            runs = []
            for plain in _with_memory([tensor]):
                runs += self._stored.under(plain) or self._gathered.under(plain)
            found += [run.record for run in runs]
            if not runs and id(tensor) in self._handles:
                found.append(self._handles[id(tensor)])
        return found

    def _is_outside(self, part: _Part) -> bool:
        unit = self._inventory.owners.get(part.name)
        return unit is not None and not any(module in self.calling for module in unit.modules)

    def _emit(self, action: Any, parts: Sequence[_Part], op: Any, is_freed: bool = False) -> None:
        for role in dict.fromkeys(part.role for part in parts):
            names = tuple(dict.fromkeys(part.name for part in parts if part.role == role))
            use = Use(action, role, names, _name_of(op), current_user_line(), is_freed)
            if use not in self._emitted:
                self._emitted.add(use)
                self._rank.emit(use)


def _with_memory(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        for plain in inner_tensors(tensor):
            is_ordinary = type(plain).__torch_dispatch__ is Tensor.__torch_dispatch__
            if is_ordinary and is_strided(plain) and not plain.is_meta:
                yield plain


def _name_of(op: Any) -> str:
    return op if isinstance(op, str) else str(op.overloadpacket.__name__)


def _is_called_by_fsdp() -> bool:
    callers = (module_of(frame) for frame in stack())
    caller = next((each for each in callers if not each.startswith(_PLUMBING)), "")
    return caller.startswith("torch.distributed.fsdp")
