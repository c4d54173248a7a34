"""Reads from the user's source whether a loop takes every batch that its loader has."""

import ast
import functools
import linecache
from types import CodeType

_WAYS_OUT = (ast.Break, ast.Continue, ast.Return, ast.Yield)
_LIMITERS = frozenset({"cycle", "islice", "takewhile", "zip", "zip_longest"})


@functools.cache
def trains_on_every_batch(code: CodeType, line: int) -> bool:
    """Whether that line is a `for` which only the end of its loader can end."""
    if not _LIMITERS.isdisjoint(code.co_names):
        return False
    tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    for node in ast.walk(tree):
        # In DDP's `join`, a rank that is done stands in for itself in the others' collectives.
        is_around = isinstance(node, ast.With) and node.lineno < line <= (node.end_lineno or 0)
        if is_around and "join" in ast.unparse(node).partition("\n")[0].lower():
            return False
        if isinstance(node, ast.For) and node.lineno <= line <= (node.iter.end_lineno or 0):
            return not any(isinstance(each, _WAYS_OUT) for each in ast.walk(node))
    return False
