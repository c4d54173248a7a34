"""Reads from the source of a running script how long its training loop is.

A running `for` statement does not show its iterator. So the expression in its header is evaluated
again, if that is no more than names, arithmetic and lengths.
"""

import ast
import functools
import linecache
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from shardcheck.data.schedule import JobLength
from shardcheck.patching.user_code import is_users, stack

Line = tuple[str, int]

_PURE = {"int", "len", "max", "min", "range"}
_AS_LONG_AS_THEIR_ARGUMENT = {"enumerate", "reversed", "tqdm", "track"}
_EXITS = ast.Break | ast.Continue | ast.Return | ast.Raise


@dataclass(frozen=True)
class _Enclosing:
    """A statement that is running in a frame of the user's code."""

    node: ast.For | ast.While | ast.If
    frame: FrameType

    def holds_any(self, lines: Collection[Line]) -> bool:
        own = self.frame.f_code.co_filename
        return any(file == own and _is_inside(self.node, line) for file, line in lines)


def running_lines() -> tuple[Line, ...]:
    return tuple((frame.f_code.co_filename, frame.f_lineno) for frame in _user_frames())


def is_in_a_phase() -> bool:
    """Whether the running line is under a condition such as `if step < decay_steps`."""
    tests = (each.node.test for each in _enclosing() if isinstance(each.node, ast.If))
    orders = ast.Lt | ast.LtE | ast.Gt | ast.GtE
    return any(isinstance(node, orders) for test in tests for node in ast.walk(test))


def job_length(step: int, passes_per_step: int, since: Collection[Line]) -> JobLength | None:
    """By the loops around the running line, which each step passes `passes_per_step` times.

    `step` is the one under way. A loop that holds one of the lines `since` starts another job.
    """
    around = (each for each in _enclosing() if not each.holds_any(since))
    loops = [each for each in around if not isinstance(each.node, ast.If)]
    limits = [limit for loop in loops for limit in _step_limits(loop, step)]
    sources = [_source(e.node.iter, e.frame) for e in loops if isinstance(e.node, ast.For)]
    known = [length for length in map(length_of, sources) if length is not None]
    # A second collection is one of phases or data sets, whose rounds need not be alike.
    is_regular = sum(not isinstance(source, range) for source in sources) <= 1
    has_exit = any(isinstance(node, _EXITS) for loop in loops for node in ast.walk(loop.node))
    may_end_sooner = has_exit and not limits
    if loops and is_regular and len(known) == len(loops):
        limits.append(math.prod(known) // passes_per_step)
    return JobLength(min(limits), may_end_sooner) if limits else None


def _step_limits(loop: _Enclosing, step: int) -> Iterator[int]:
    """The `limit` of each `while count < limit` and `if count >= limit: break` on the steps."""
    tests: list[tuple[ast.expr, Any]] = []
    if isinstance(loop.node, ast.While):
        tests.append((loop.node.test, ast.Lt | ast.LtE))
    for node in ast.walk(loop.node):
        if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Break | ast.Return):
            tests.append((node.test, ast.Gt | ast.GtE | ast.Eq))
    for test, operators in tests:
        if isinstance(test, ast.Compare) and isinstance(test.ops[0], operators):
            count, limit = (_value(each, loop.frame) for each in (test.left, test.comparators[0]))
            if isinstance(count, int) and isinstance(limit, int) and count in (step - 1, step):
                yield limit


def _source(node: ast.expr, frame: FrameType) -> Any:
    """What a `for` goes through, without the progress bar or the `enumerate` around it."""
    if isinstance(node, ast.Call) and node.args:
        name = ast.unparse(node.func).rpartition(".")[2]
        if name in _AS_LONG_AS_THEIR_ARGUMENT:
            return _source(node.args[0], frame)
        if name == "trange":
            return _value(ast.Call(ast.Name("range"), node.args, []), frame)
    return _value(node, frame)


def length_of(source: Any) -> int | None:
    try:
        return len(source)
    except Exception:  # A loader's `__len__` may raise anything.
        return None


def _value(node: ast.expr, frame: FrameType) -> Any:
    """None if evaluating it might change something, or fails."""
    for each in ast.walk(node):
        is_impure_call = isinstance(each, ast.Call) and ast.unparse(each.func) not in _PURE
        if is_impure_call or isinstance(each, ast.NamedExpr | ast.comprehension | ast.Starred):
            return None
    try:
        return eval(ast.unparse(node), frame.f_globals, frame.f_locals)
    except Exception:
        return None


def _enclosing() -> Iterator[_Enclosing]:
    for frame in _user_frames():
        code = frame.f_code
        for node in _statements(code.co_filename):
            if node.lineno >= code.co_firstlineno and _is_inside(node, frame.f_lineno):
                yield _Enclosing(node, frame)


def _is_inside(node: ast.For | ast.While | ast.If, line: int) -> bool:
    last = node if isinstance(node, ast.If) else node.body[-1]
    return node.body[0].lineno <= line <= (last.end_lineno or 0)


def _user_frames() -> Iterator[FrameType]:
    return (frame for frame in stack() if is_users(frame.f_code.co_filename))


@functools.cache
def _statements(file: str) -> list[ast.For | ast.While | ast.If]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While | ast.If)]
