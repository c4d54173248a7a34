"""Ways in which a program slips past the hooks on FSDP's units."""

import ast
import linecache
import textwrap
import traceback
from collections.abc import Iterator
from types import FrameType, TracebackType

from torch import Tensor, nn

from shardcheck.data.facts import Bypassed, OutputModified
from shardcheck.data.finding import Location
from shardcheck.data.layout import Layout
from shardcheck.launch.tracebacks import describe_exception
from shardcheck.parallel.fsdp import LiveUnit, is_fsdp_module
from shardcheck.parallel.parameters import Slot, unwrapped
from shardcheck.patching.user_code import current_user_line
from shardcheck.record.autograd import is_view, leaves_of_failed_backward, version_of
from shardcheck.record.probes.probe import Emit, Probe
from shardcheck.record.trees import tensors_in


class BypassProbe(Probe):
    """Sees parameters in use while their unit is not gathered."""

    def __init__(self, emit: Emit) -> None:
        super().__init__(emit)
        self._names: dict[Slot, str] = {}
        self._needs: dict[nn.Module, tuple[LiveUnit, list[str]]] = {}

    def start(self, layout: Layout) -> None:
        self._names, self._needs = {}, {}
        for name, unit in self.inventory.owners.items():
            for slot in self.inventory.parameters[name].slots:
                self._names[slot] = name
                if slot[0] not in unit.modules:
                    self._needs.setdefault(slot[0], (unit, []))[1].append(name)

    def enter(self, module: nn.Module, inputs: object) -> None:
        # Told before the call, since reading a freed shard can kill the process.
        if (needed := self._needs.get(module)) and not needed[0].gathered:
            self.tell(Bypassed(tuple(needed[1]), current_user_line(), crashed_there=False))

    def crashed(self, error: BaseException) -> None:
        """A weight that is read directly shows only in the expression that failed."""
        handles = {
            id(parameter.handle): name for name, parameter in self.inventory.parameters.items()
        }
        for frame, expression in reversed(list(_failing_expressions(error.__traceback__))):
            found = (
                self._names.get(slot) if slot else handles.get(id(value))
                for slot, value in _operands(expression, frame)
            )
            owners = self.inventory.owners
            names = [name for name in found if name in owners and not owners[name].gathered]
            if names:
                location = describe_exception(error)[1]
                self.tell(Bypassed(tuple(dict.fromkeys(filter(None, names))), location, True))
                return
        # A shard that forward accepted, as in a penalty on a weight, fails only in backward.
        if "DTensor" in str(error):
            leaves = (handles.get(id(leaf)) for leaf in leaves_of_failed_backward(error))
            if read := tuple(name for name in leaves if name and name in self.inventory.owners):
                self.tell(Bypassed(read, describe_exception(error)[1], False))


def _failing_expressions(trace: TracebackType | None) -> Iterator[tuple[FrameType, ast.AST]]:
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
    for node in ast.walk(expression):
        if isinstance(node, ast.Name):
            yield None, _resolve(node, frame)
        elif isinstance(node, ast.Attribute):
            owner = _resolve(node.value, frame)
            if isinstance(owner, nn.Module):
                yield (unwrapped(owner), node.attr), None


def _resolve(node: ast.AST, frame: FrameType) -> object:
    """The value of a chain of names, attributes and indices. It calls nothing of the user's."""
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
    """Sees a unit's output, a view, changed in place: that drops the hook which FSDP put on it."""

    def __init__(self, emit: Emit) -> None:
        super().__init__(emit)
        self._units: set[nn.Module] = set()
        self._views: list[tuple[nn.Module, Tensor, int, Location | None]] = []

    def start(self, layout: Layout) -> None:
        self._units = {module for module in self.inventory.paths if is_fsdp_module(module)}

    def leave(self, module: nn.Module, output: object) -> None:
        if module in self._units:
            self._views += [
                (module, tensor, version_of(tensor), current_user_line())
                for tensor in tensors_in(output)
                if tensor.requires_grad and is_view(tensor)
            ]

    def before_backward(self) -> None:
        for module, view, version, location in self._views:
            if version_of(view) != version:
                self.tell(OutputModified(self.inventory.paths[module], location))
        self._views.clear()

    def after_backward(self) -> None:
        self._views.clear()
