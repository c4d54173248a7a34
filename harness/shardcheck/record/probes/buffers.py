"""Follows the buffers that training changes, and sees whether the loss depends on them."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from shardcheck.data.finding import Location
from shardcheck.data.fingerprints import Fingerprint
from shardcheck.data.state import BuffersUsed, ChangedBuffer
from shardcheck.parallel.parameters import Slot, local_part
from shardcheck.patching.user_code import current_user_line
from shardcheck.record.arrays import as_array, digest
from shardcheck.record.autograd import in_backward
from shardcheck.record.fingerprints import fingerprint
from shardcheck.record.probes.probe import Probe
from shardcheck.record.tensors import has_values, local_copy
from shardcheck.record.trees import tensors_in

_MOST_DIGESTED = 1 << 16
_MOST_TRACED_STEPS = 12
# Names of torch functions. In training, these two only write their running statistics.
_NORMALISING = frozenset({"batch_norm", "instance_norm"})
_OVERWRITING = frozenset({"copy_", "fill_", "zero_", "__setitem__", "normal_", "uniform_"})
_READING_ONLY_THE_FIRST = frozenset({"to", "type_as", "view_as", "expand_as", "reshape_as"})


class _Watched:
    def __init__(self, name: str, buffer: Tensor, is_saved: bool) -> None:
        self.name, self.has_changed = name, False
        self._first = self._latest = _digest(buffer)
        self._start = _fingerprint(buffer)
        self._dtype, self._identity, self._is_kept = buffer.dtype, id(buffer), is_saved

    def after(self, step: int, buffer: Tensor) -> ChangedBuffer | None:
        now = _digest(buffer)
        # FSDP1 casts the buffers at the first forward.
        self.has_changed |= now != self._latest and buffer.dtype == self._dtype
        self._latest, self._dtype = now, buffer.dtype
        if not self.has_changed:
            return None
        self._is_kept &= id(buffer) == self._identity
        return ChangedBuffer(
            step, self.name, self._first, now, self._start, _fingerprint(buffer), self._is_kept
        )


class ChangingBufferProbe(Probe):
    """Watches the buffers of the models, and of any other module that is called, such as a loss."""

    def set_up(self) -> None:
        self._modules: dict[nn.Module, None] = {}
        self._watched: dict[Slot, _Watched] = {}
        self._has_started = False

    def start(self) -> None:
        self._modules.update(dict.fromkeys(self.inventory.paths))
        self._has_started = True

    def before_forward(self) -> None:
        # Not in `start`, after which the reference takes over the FSDP run's buffers.
        if self._has_started:
            self._has_started = False
            self._watch_new_buffers()

    def enter(self, module: nn.Module, inputs: object) -> None:
        is_new = module._buffers and self._modules and module not in self._modules
        if is_new and self.step <= _MOST_TRACED_STEPS:
            self._modules[module] = None
            self._watch_new_buffers()

    def after_step(self) -> None:
        for slot, watched in self._watched.items():
            buffer = _buffer_in(slot)
            if buffer is not None and (fact := watched.after(self.step, buffer)):
                self.emit(fact)
        self._watch_new_buffers()

    def _watch_new_buffers(self) -> None:
        names = {each.name for each in self._watched.values()}
        for slot in ((module, name) for module in self._modules for name in module._buffers):
            if slot not in self._watched and (buffer := _buffer_in(slot)) is not None:
                name = self.inventory.name_of(slot)
                if name in names:
                    name += f"#{list(self._modules).index(slot[0])}"
                names.add(name)
                is_saved = slot[1] not in slot[0]._non_persistent_buffers_set
                self._watched[slot] = _Watched(name, buffer, is_saved)


class BufferUseProbe(ChangingBufferProbe):
    """Also runs `_UseMode` over the module calls of a step, once some buffer has changed."""

    def set_up(self) -> None:
        super().set_up()
        self._mode: _UseMode | None = None
        self._entered = ExitStack()
        self._is_entered = False
        self._changed: list[Slot] = []

    def enter(self, module: nn.Module, inputs: object) -> None:
        super().enter(module, inputs)
        if self._mode and not (self._is_entered or in_backward()):
            self._is_entered = True
            self._mode.watch({self._watched[slot].name: _buffer_in(slot) for slot in self._changed})
            self._entered.enter_context(self._mode)

    def after_forward(self) -> None:
        self._entered.close()
        self._is_entered = False

    def after_step(self) -> None:
        super().after_step()
        if self._mode and self._mode.used:
            digests = {name: frozenset(each) for name, each in self._mode.used.items()}
            self.emit(BuffersUsed(self.step, digests, self._mode.locations))
        self._changed = [
            slot
            for slot, watched in self._watched.items()
            if watched.has_changed and not isinstance(slot[0], _NormBase)
        ]
        is_due = self._changed and self.step < _MOST_TRACED_STEPS
        self._mode = _UseMode(self.own_code) if is_due else None


class _Read(NamedTuple):
    name: str
    digest: int
    location: Location | None


class _UseMode(TorchFunctionMode):
    """Follows what is read from the buffers, until it enters the graph of the gradient."""

    def __init__(self, own_code: Callable[[], AbstractContextManager[None]]) -> None:
        super().__init__()
        self._own_code = own_code
        self.used: dict[str, set[int]] = defaultdict(set)
        self.locations: dict[str, Location | None] = {}
        # By storage: the buffer that it belongs to, or else the reads that went into it.
        self._buffers = WeakIdKeyDictionary()
        self._reads = WeakIdKeyDictionary()

    def watch(self, buffers: dict[str, Tensor | None]) -> None:
        for name, buffer in buffers.items():
            if buffer is not None:
                self._buffers[_storage(buffer)] = name

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():
            return result
        name = getattr(func, "__name__", "")
        if name in _NORMALISING or name == "__get__":
            return result
        with self._own_code(), torch._C.DisableTorchFunction():
            operands = list(tensors_in((args, kwargs)))
            if "c10d" in str(getattr(func, "__module__", "")):
                for operand in filter(has_values, operands):
                    self._reads.pop(_storage(operand), None)  # The ranks now share it.
            elif not (name.endswith("_like") or name.startswith("new_")):
                self._follow(name, operands, args[0] if name == "__setitem__" else result)
        return result

    def _follow(self, name: str, operands: list[Tensor], result: object) -> None:
        results = list(filter(has_values, tensors_in(result)))
        if not (results and operands):
            return
        if name in _READING_ONLY_THE_FIRST:
            operands = operands[:1]
        # A view or an in-place result stands for what its storage does, and reads nothing yet.
        storages = [_storage(each) for each in results]
        sources = (each for each in filter(has_values, operands) if _storage(each) not in storages)
        reads = frozenset[_Read]().union(*map(self._reads_of, sources))
        if name in _OVERWRITING and not reads:
            self._buffers.pop(storages[0], None)  # It is scratch space, or a cache.
        if any(each.requires_grad for each in results):
            for read in reads:
                self.used[read.name].add(read.digest)
                self.locations.setdefault(read.name, read.location)
        elif reads:
            for storage in storages:
                self._reads[storage] = reads | self._reads.get(storage, frozenset())

    def _reads_of(self, tensor: Tensor) -> frozenset[_Read]:
        storage = _storage(tensor)
        if name := self._buffers.get(storage):
            whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            return frozenset([_Read(name, _digest(whole), current_user_line())])
        reads: frozenset[_Read] = self._reads.get(storage, frozenset())
        return reads


def _storage(tensor: Tensor) -> torch.UntypedStorage:
    return local_part(tensor).untyped_storage()


def _buffer_in(slot: Slot) -> Tensor | None:
    buffer = slot[0]._buffers.get(slot[1])
    return buffer if buffer is not None and has_values(buffer) else None


def _fingerprint(tensor: Tensor) -> Fingerprint:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return fingerprint(local_copy(tensor))


def _digest(tensor: Tensor) -> int:
    """Of a large tensor, such as a mask, it reads only evenly spaced elements."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        flat = local_part(tensor).reshape(-1)
        return digest(as_array(local_copy(flat[:: (len(flat) // _MOST_DIGESTED) | 1])))
