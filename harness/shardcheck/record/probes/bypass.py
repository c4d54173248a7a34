"""Ways in which a program slips past the hooks on FSDP's units."""

import ast
import linecache
import textwrap
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType, TracebackType

from torch import Tensor, nn
from torch.optim import Optimizer

from shardcheck.data.facts import Bypassed, OutputModified
from shardcheck.data.finding import Location
from shardcheck.launch.tracebacks import describe_exception
from shardcheck.parallel.fsdp import LiveUnit, is_fsdp_module
from shardcheck.parallel.parameters import Slot, unwrapped
from shardcheck.patching.user_code import current_user_line, stack
from shardcheck.record.autograd import leaves_of_failed_backward
from shardcheck.record.probes.probe import Probe
from shardcheck.record.trees import tensors_in


class BypassProbe(Probe):
    """Sees parameters that are used while their unit is still sharded."""

    def set_up(self) -> None:
        self._names: dict[Slot, str] = {}
        # For a module inside a unit: the unit, and the FQNs of the module's own parameters.
        self._needs: dict[nn.Module, tuple[LiveUnit, list[str]]] = {}

    def start(self) -> None:
        self.set_up()
        for name, unit in self.inventory.owners.items():
            for slot in self.inventory.parameters[name].slots:
                self._names[slot] = name
                if slot[0] not in unit.modules:
                    self._needs.setdefault(slot[0], (unit, []))[1].append(name)

    def enter(self, module: nn.Module, inputs: object) -> None:
        if module in self._needs:
            unit, names = self._needs[module]
            # Emitted before the forward runs, since reading a freed shard can kill the process.
            if not unit.is_unsharded:
                line, is_inside = current_user_line(), _runs_a_unit(stack())
                self.emit_once(Bypassed(tuple(names), line, False, True, is_inside))

    def crashed(self, error: BaseException) -> None:
        """A weight that is read without calling its module shows only in the failed expression."""
        if _is_of_an_optimizer(error):
            return
        owners, parameters = self.inventory.owners, self.inventory.parameters
        by_id = {id(parameter.handle): name for name, parameter in parameters.items()}
        for frame, expression in reversed(list(_failing_expressions(error.__traceback__))):
            names: list[str] = []
            for slot, value in _operands(expression, frame):
                name = self._names.get(slot) if slot else by_id.get(id(value))
                if name and name in owners and not owners[name].is_unsharded and name not in names:
                    names.append(name)
            if names:
                location = describe_exception(error)[1]
                is_inside = _runs_a_unit(each for each, _ in traceback.walk_tb(error.__traceback__))
                self.emit_once(Bypassed(tuple(names), location, True, False, is_inside))
                return
        # A shard that forward accepted, as in a penalty on a weight, fails only in backward.
        if "DTensor" in str(error):
            leaves = (by_id.get(id(leaf)) for leaf in leaves_of_failed_backward(error))
            if read := tuple(name for name in leaves if name and name in owners):
                self.emit_once(Bypassed(read, describe_exception(error)[1], crashed_there=False))


def _runs_a_unit(frames: Iterable[FrameType]) -> bool:
    calls = (frame for frame in frames if frame.f_code.co_name == "_call_impl")
    return any(is_fsdp_module(frame.f_locals["self"]) for frame in calls)


def _is_of_an_optimizer(error: BaseException) -> bool:
    """An optimizer is meant to work on shards. A model that its closure calls is not."""
    selves = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    callers = [each for each in selves if isinstance(each, Optimizer | nn.Module)]
    return bool(callers) and isinstance(callers[-1], Optimizer)


def _failing_expressions(trace: TracebackType | None) -> Iterator[tuple[FrameType, ast.AST]]:
    """Each frame outside FSDP and shardcheck, with the expression that it was evaluating."""
    frames = (frame for frame, _ in traceback.walk_tb(trace))
    for frame, summary in zip(frames, traceback.extract_tb(trace), strict=True):
        if frame.f_globals.get("__name__", "").startswith(("torch.distributed", "shardcheck")):
            continue
        first, last = summary.lineno or 1, summary.end_lineno or 0
        lines = [line.encode() for line in linecache.getlines(summary.filename)[first - 1 : last]]
        if lines:
            lines[-1] = lines[-1][: summary.end_colno]
            lines[0] = lines[0][summary.colno :]
        source = textwrap.dedent(b"".join(lines).decode(errors="replace"))
        for candidate in (f"({source})", source):
            try:
                yield frame, ast.parse(candidate)
                break
            except SyntaxError:
                continue


def _operands(expression: ast.AST, frame: FrameType) -> Iterator[tuple[Slot | None, object]]:
    """Yields `(None, value)` for each variable, and `(slot, None)` for each module attribute."""
    for node in ast.walk(expression):
        if isinstance(node, ast.Name):
            yield None, _resolve(node, frame)
        elif isinstance(node, ast.Attribute):
            owner = _resolve(node.value, frame)
            if isinstance(owner, nn.Module):
                yield (unwrapped(owner), node.attr), None


def _resolve(node: ast.AST, frame: FrameType) -> object:
    """The value of a chain of names, attributes and indices. Calls are not evaluated."""
    try:
        match node:
            case ast.Constant(value=value):
                return value
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number))):
                return -number
            case ast.Name(id=name):
                return frame.f_locals.get(name, frame.f_globals.get(name))
            case ast.Attribute(value=owner, attr=name):
                return getattr(_resolve(owner, frame), name)
            case ast.Subscript(value=container, slice=index):
                return _resolve(container, frame)[_resolve(index, frame)]  # type: ignore[index]
    except Exception:
        return None
    return None


class OutputProbe(Probe):
    """Sees an in-place change to a unit's output that is a view.

    Such a change drops the pre-backward hook that FSDP registered on the output.
    """

    def set_up(self) -> None:
        # Each output that is a view: its unit, the view, its version counter, and the user's line.
        self._views: list[tuple[nn.Module, Tensor, int, Location | None]] = []

    def leave(self, module: nn.Module, output: object) -> None:
        if is_fsdp_module(module) and module in self.inventory.paths:
            self._views += [
                (module, tensor, tensor._version, current_user_line())
                for tensor in tensors_in(output)
                if tensor.requires_grad and tensor._base is not None
            ]

    def before_backward(self) -> None:
        for module, view, version, location in self._views:
            if view._version != version:
                self.emit_once(OutputModified(self.inventory.paths[module], location))
        self._views.clear()

    def after_backward(self) -> None:
        self._views.clear()
