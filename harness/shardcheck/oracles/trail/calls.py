"""Notes the calls that treat some parameters otherwise than the rest. See [Note: The trail]."""

import inspect
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.optim import Optimizer

from shardcheck.data.finding import Location
from shardcheck.data.trail import Call, CrashedInUnit
from shardcheck.parallel.parameters import tensor_in
from shardcheck.patching import Function, caller, patch
from shardcheck.patching.user_code import current_user_line, module_of
from shardcheck.record.probes.probe import Probe

_METHODS: dict[type, Sequence[str]] = {
    FSDPModule: [name for name in vars(FSDPModule) if name.startswith("set_")],
    FullyShardedDataParallel: ("no_sync", "register_comm_hook"),
    nn.Module: ("requires_grad_", "register_forward_hook", "register_full_backward_hook"),
    Tensor: ("requires_grad_", "register_hook", "register_post_accumulate_grad_hook"),
}


class _Made(NamedTuple):
    text: str
    subject: object
    covers_inner_units: bool
    location: Location | None
    is_wrap: bool = False


class CallProbe(Probe):
    """A call may come before the parameters have names, so it keeps the module or the tensor."""

    def set_up(self) -> None:
        self._made: dict[tuple[str, int, Location | None], _Made] = {}
        for owner, names in _METHODS.items():
            for name in names:
                patch(owner, name, self._noting(name, getattr(owner, name), owner is FSDPModule))

    def _noting(self, name: str, method: Function, is_of_a_unit: bool) -> Function:
        recurses = not is_of_a_unit or "recurse" in inspect.signature(method).parameters

        def note(original: Function, subject: object, /, *args: Any, **kwargs: Any) -> Any:
            frame = inspect.currentframe()
            is_parameter = not isinstance(subject, Tensor) or isinstance(subject, nn.Parameter)
            if is_parameter and frame and not _is_internal(module_of(caller(frame))):
                shown = [repr(each) for each in args if isinstance(each, int | float)]
                shown += [f"{k}={v!r}" for k, v in kwargs.items() if isinstance(v, int | float)]
                text = f"{name}({', '.join(shown)})"
                covers = recurses and kwargs.get("recurse", True)
                self._add(_Made(text, subject, covers, current_user_line()))
            return original(subject, *args, **kwargs)

        return note

    def _add(self, made: _Made) -> None:
        self._made[made.text, id(made.subject), made.location] = made

    def after_fsdp(self, modules: Sequence[nn.Module]) -> None:
        for module in modules:
            self._add(_Made("FSDP", module, False, current_user_line(), is_wrap=True))

    def after_backward(self) -> None:
        names: dict[tuple[str, Location | None, bool], set[str]] = {}
        for made in self._made.values():
            key = made.text, made.location, made.is_wrap
            names.setdefault(key, set()).update(self._covered_by(made))
        for (text, location, is_wrap), covered in names.items():
            if covered:
                self.emit(Call(text, frozenset(covered), location, is_wrap))

    def before_update(self, optimizer: Optimizer) -> None:
        self.after_backward()

    def crashed(self, error: BaseException) -> None:
        self.after_backward()
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if not module_of(frames[-1]).startswith("torch.distributed"):
            return
        for frame in reversed(frames):
            held = [id(each) for each in frame.f_locals.values()]
            owners = self.inventory.owners.items()
            if names := tuple(name for name, unit in owners if id(unit.core) in held):
                self.emit(CrashedInUnit(names))
                return

    def _covered_by(self, made: _Made) -> Iterator[str]:
        subject = made.subject
        inside = set(subject.modules()) if isinstance(subject, nn.Module) else set()
        for name, parameter in self.inventory.parameters.items():
            unit, slot = self.inventory.owners.get(name), parameter.slots[0]
            if isinstance(subject, Tensor):
                is_covered = subject is parameter.handle or subject is tensor_in(slot)
            elif made.covers_inner_units:
                is_covered = slot[0] in inside
            else:
                wrapped = (
                    [getattr(m, "_fsdp_wrapped_module", m) for m in unit.modules] if unit else []
                )
                is_covered = subject in wrapped
            if is_covered:
                yield name


def _is_internal(module: str) -> bool:
    return module.startswith(("torch.", "shardcheck."))
